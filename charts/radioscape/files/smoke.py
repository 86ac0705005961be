"""`helm test`: each service named as an argument is healthy, answers a token and refuses a call with none."""

import os
import subprocess
import sys
import urllib.request

from radioscape.client import Client
from radioscape.client.connection import ServerError
from radioscape.spectrum.recording import open_recording

services, token = sys.argv[1:], os.environ["TOKENS"].split(",")[0]
for service in services:
    server = os.environ["RADIOSCAPE_SERVER"].replace("{service}", service)
    with Client(server, token=token) as client:
        replicas = [each for each in client.status().replicas if service in each.services and not each.problem]
    assert replicas, f"no replica of {service} is healthy"
    try:
        with Client(server) as stranger:
            stranger.status()
    except ServerError as error:
        if error.code.name != "UNAUTHENTICATED":
            raise
    else:
        sys.exit(f"{service} answered a call with no token")
    print(f"{service}: {len(replicas)} serving")

if (console_url := os.environ.get("CONSOLE_URL")) and "ingest" in services:
    headers = {"Host": "localhost", "X-Radioscape": "1", "Authorization": f"Bearer {token}"}
    urllib.request.urlopen(urllib.request.Request(f"{console_url}/api/system/status", headers=headers), timeout=60)
    print("console: reaches the platform")

if "classifier" in services:
    subprocess.run(["radioscape", "simulate", "/tmp/band", "--signals", "wifi"], check=True)
    with Client(token=token) as client:
        labels = client.classify(open_recording("/tmp/band.sigmf-meta")).labels
    assert "wifi" in labels, f"simulated Wi-Fi was classified as {labels}"
    print("classifier: found simulated Wi-Fi")
