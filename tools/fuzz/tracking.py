"""Fuzz targets for live link messages, calibration uploads, tracker files and checkpoints."""

import json
import struct
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from radioscape.errors import InputError
from radioscape.rpc.tracking import (
    CalibrationInput,
    decode_calibration_input,
    encode_calibration_input,
    encode_polygons,
)
from radioscape.tracking.calibration import METHODS, calibrate
from radioscape.tracking.links import Frames
from radioscape.tracking.live.decoder import MessageDecoder
from radioscape.tracking.live.listener import MessageSplitter, ReceivedMessage
from radioscape.tracking.reading import Tally
from radioscape.tracking.simulator import convert_paths_to_positions, simulate_site
from radioscape.tracking.tracker import Tracker, open_tracker
from radioscape.v1.tracking_pb2 import TrackedSite
from radioscape_cli.track.source import describe_tracker
from radioscape_services.tracker import tracker_files
from radioscape_services.tracker.state import SiteState
from tools.fuzz._archives import build_archive, flatten_archive

_TRACKER = open_tracker(Path("tests/compatibility/format-1/room.tracker"))
_TRACKERS = SimpleNamespace(get=lambda _: _TRACKER)


@cache
def simulate_recordings():
    """Return the nodes, empty-site frames, walk frames and walk positions of a four-node site."""
    rng = np.random.default_rng(0)
    site = simulate_site(rng, (1, 0.8), 4)
    trajectory = np.linspace([(0.1, 0.1)], [(0.9, 0.7)], 12), 10 + np.arange(12) / 2
    return (
        site.nodes,
        site.record(*site.empty(6), rng),
        site.record(*trajectory, rng),
        convert_paths_to_positions(*trajectory),
    )


@cache
def calibrate_tracker():
    return calibrate(*simulate_recordings()[:2])


def track_messages(decoder: MessageDecoder, messages: list[bytes]) -> None:
    """Decode and track `messages` as `track run` does. Frame times must be strictly increasing."""
    arrivals = [ReceivedMessage(1e9 + index / 10, message) for index, message in enumerate(messages)]
    session = calibrate_tracker().start()
    try:
        frames = [*(frame for arrival in arrivals for frame in decoder.add(arrival)), *decoder.flush()]
        moments = [moment for frame in frames[:8] for moment in session.feed(frame)]
    except InputError as error:
        raise AssertionError("an invalid message terminated a live source") from error
    assert (np.diff([0, *(frame.time_s[0] for frame in frames), np.inf]) > 0).all()
    assert all(np.isfinite(moment.people).all() for moment in moments)


def generate_mqtt_payloads_seeds(directory):
    reports = (
        {
            "receiver": index % 2 + 1,
            "rssi_dbm": {"3": -50 - index, "4": None},
            "time_s": index / 4,
            "counter": index,
            "channel": 11,
        }
        for index in range(6)
    )
    yield "|".join(map(json.dumps, reports)).encode()
    yield b'{"sender": "1",\n"receiver": "2", "rssi_dbm": -50.5, "simulated": true}'
    yield b"\x01\x00\x01\x7f\xc0\xc1\xc2\x0b\xef\xbe"
    yield b"|".join(b"%d,1,2,-50\n%d.1,2,1,-51,ch 11" % (index, index) for index in (1, 2, 3, 90, 91, 2, 3))
    yield b"|".join(b"-50 127 -61 " * 4 + b"%d" % (500 * index) for index in range(3))


def fuzz_mqtt_payloads(data, directory):
    """Track MQTT payloads separated by `|`."""
    track_messages(MessageDecoder(calibrate_tracker().nodes, Tally()), data.split(b"|"))


def generate_serial_frames_seeds(directory):
    packets = (
        struct.pack("<HB4bB", index, index % 4 + 1, -50, -60 - index, 127, -55, 11 + index // 4 % 2)
        for index in range(16)
    )
    yield b"\x07" + b"".join(packet + b"\xef\xbe" for packet in packets)
    yield b"\x20" + b"".join(b"-50 127 -61 " * 4 + b"%d\r\n" % (500 * index) for index in range(4))
    yield b"\x00" + b"".join(b"%d.5,%d,4,-50,11\n" % (index // 3, index % 3 + 1) for index in range(9))
    yield b"\xff" + b'{"receiver":1,"rssi_dbm":{"2":-50,"3":null},"counter":7}\n' * 2


def fuzz_serial_frames(data, directory):
    """Track serial data (multi-Spin packets or text lines). The first byte selects the chunk size."""
    counters = Tally()
    decoder = MessageDecoder(calibrate_tracker().nodes, counters)
    splitter = MessageSplitter(decoder.spin_decoder, counters)
    chunk_size = sum(data[:1]) + 1
    track_messages(
        decoder,
        [
            message
            for offset in range(1, len(data), chunk_size)
            for message in splitter.add(data[offset : offset + chunk_size])
        ],
    )
    splitter.reset()


def generate_calibration_upload_seeds(directory):
    for method in range(len(METHODS)):
        yield bytes([method]) + flatten_archive(encode_calibration_input(CalibrationInput(*simulate_recordings())))


def fuzz_calibration_upload(data, directory):
    """Calibrate from an uploaded archive. The resulting tracker must load."""
    content = calibrate(
        *decode_calibration_input(build_archive(data[1:])), METHODS[sum(data[:1]) % len(METHODS)]
    ).to_bytes()
    try:
        Tracker.from_bytes(content)
    except InputError as error:
        raise AssertionError("calibration wrote a tracker that cannot be loaded") from error


def generate_stored_tracker_seeds(directory):
    nodes, empty_frames, walk_frames, positions = simulate_recordings()
    for arguments in ((), (walk_frames, positions), (walk_frames, positions, "reference")):
        yield flatten_archive(calibrate(nodes, empty_frames, *arguments).to_bytes())


def fuzz_stored_tracker(data, directory):
    """Load, describe and run a tracker file."""
    tracker = Tracker.from_bytes(tracker_files.describe_tracker(build_archive(data)).content)
    describe_tracker(tracker)
    rssi_dbm = np.random.default_rng(0).normal(-55, 8, (4, len(tracker.links))).astype(np.float32)
    tracks = tracker.run(Frames(tracker.links, np.arange(4) / 2, rssi_dbm))
    assert np.isfinite(tracks.xy_m).all()


def _build_frames(start_s):
    return Frames(_TRACKER.links, start_s + np.arange(2.0), np.full((2, len(_TRACKER.links)), -60, np.float32))


def generate_tracking_checkpoint_seeds(directory):
    state = SiteState("room", _TRACKERS)
    zones = encode_polygons({"door": [(0, 0), (2, 0), (2, 2)]})
    state.apply_setup(TrackedSite(name="room", trackers=[{"version": 1, "sha256": "a"}], zones=zones), 1)
    yield flatten_archive(state.to_bytes())
    state.track_frames(_build_frames(0), 2)
    yield flatten_archive(state.to_bytes())


def fuzz_tracking_checkpoint(data, directory):
    """Restore a site's checkpoint, track frames and serialize it again."""
    state = SiteState.from_bytes(build_archive(data), "room", _TRACKERS)
    if state.has_tracker:
        state.track_frames(_build_frames(2), 3)
    state.to_bytes()
