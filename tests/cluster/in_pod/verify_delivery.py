"""Send recordings, scans and frames until stdin closes, then verify that each produced exactly one result."""

import itertools
import select
import sys
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from radioscape.client import Client
from radioscape.radiomap.reading import read_scans
from radioscape.spectrum.recording import open_recording
from radioscape.tracking.reading.files import read_links
from radioscape.tracking.reading.positions import read_nodes

run_id = uuid.uuid4().hex[:8]
client = Client()
nodes = read_nodes("room/nodes.csv")
client.tracking.calibrate(run_id, nodes, read_links("room/empty.csv", nodes))
frames = read_links("room/test.csv", nodes)
scan = read_scans("scans.csv")[:1]
send_durations_s = []


def generate_ticks(period_s):
    for tick in itertools.count():
        start_s = time.monotonic()
        yield tick
        send_durations_s.append(time.monotonic() - start_s)
        if select.select([sys.stdin], [], [], period_s)[0]:
            return


def verify_recordings():
    sample_counts = [client.stream(open_recording("band.sigmf-meta"), run_id) for _ in generate_ticks(1)]
    spans = defaultdict(list)
    received_sample_count = 0
    for response in client.watch([run_id], include_quiet=True, resume_token="0"):
        for sightings in response.sightings:
            assert not sightings.gap, sightings
            spans[sightings.source.stream_id].append((sightings.start_sample, sightings.end_sample))
            received_sample_count += sightings.end_sample - sightings.start_sample
        if received_sample_count >= sum(sample_counts):
            break
    assert len(spans) == len(sample_counts)
    for stream_spans in spans.values():
        starts, ends = zip(*sorted(stream_spans), strict=True)
        assert (*starts, sample_counts[0]) == (0, *ends)
    return f"{len(sample_counts)} recordings"


def verify_scans():
    sent_devices = []
    received_devices = []
    for tick in generate_ticks(0.2):
        sent_devices.append(f"{run_id}-{tick}")
        client.maps.send_scans("office", replace(scan, device=np.array(sent_devices[-1:])))
    for response in client.maps.watch(["office"], resume_token="0"):
        received_devices += [
            fix.device for batch in response.batches for fix in batch.fixes if fix.device.startswith(run_id)
        ]
        if len(received_devices) >= len(sent_devices):
            break
    assert sorted(received_devices) == sorted(sent_devices)
    return f"{len(sent_devices)} scans"


def verify_links():
    """Send all frames in one long-lived stream, and verify that their results arrive in order."""
    batches = (replace(frames[[tick % len(frames)]], time_s=np.array([tick / 4])) for tick in generate_ticks(0.25))
    frame_count = client.tracking.send_links(run_id, nodes, batches)
    received_times_s = []
    for response in client.tracking.watch([run_id], resume_token="0"):
        received_times_s += [moment.time_s for batch in response.batches for moment in batch.moments]
        if len(received_times_s) >= frame_count:
            break
    assert received_times_s == [tick / 4 for tick in range(frame_count)]
    return f"{frame_count} frames"


with ThreadPoolExecutor() as pool:
    futures = [pool.submit(job) for job in (verify_recordings, verify_scans, verify_links)]
    print("sending", flush=True)
    print(
        *(future.result() for future in futures),
        f"all delivered; maximum delay {max(send_durations_s):.0f} s",
        sep=", ",
    )
