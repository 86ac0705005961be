"""Classify and stream through one client, until standard input closes."""

import select
import sys

from radioscape.client import Client
from radioscape.spectrum.recording import open_recording

with Client() as client:
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(6):  # mostly Classify calls: streaming loads the client more than the classifier
            client.classify(open_recording("band.sigmf-meta"))
        client.stream(open_recording("band.sigmf-meta"), "load")
