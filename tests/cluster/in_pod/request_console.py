"""Print the HTTP status and body of the console's response to a GET of the URL argument."""

import os
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

url = urlsplit(sys.argv[1])
headers = {"Host": "localhost", "X-Radioscape": "1", "Authorization": f"Bearer {os.environ['RADIOSCAPE_TOKEN']}"}
connection = HTTPConnection(url.netloc, timeout=60)
connection.request("GET", url.path, headers=headers)
response = connection.getresponse()
print(response.status, response.read().decode())
