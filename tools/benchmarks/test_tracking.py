"""Calibration, tracking, plots, live decoders, and the tracker service."""

import json
import math
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import product, takewhile
from uuid import uuid4

import numpy as np
import pytest
from sklearn.svm import SVC

from radioscape._core.csv_output import write_csv
from radioscape._core.plot_style import save_figure
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.conversion import build_link_columns, build_node_columns, build_position_columns
from radioscape.tracking.evaluation import evaluate_tracks
from radioscape.tracking.live.decoder import MessageDecoder
from radioscape.tracking.live.listener import MessageSplitter, ReceivedMessage
from radioscape.tracking.measurement.site import fit_attenuation_model, fit_empty_site, fit_position_models
from radioscape.tracking.plotting.site import PlotContext, draw_site
from radioscape.tracking.plotting.tracks import (
    TrackHistory,
    draw_moment,
    draw_paths,
    select_animation_frames,
    write_animation,
)
from radioscape.tracking.reading import Tally
from radioscape.tracking.reference import PENALTY, select_examples
from radioscape.tracking.results import Tracks
from radioscape.tracking.simulator import FRAME_S, convert_paths_to_positions, simulate_site
from tools.benchmarks.timing import CpuMeter, cpu_timer, feature, measure_cpu_times_s, measure_time_s, target
from tools.testing.processes import Platform, wait_until

SERIAL_READ_BYTES = 32  # a typical read from a serial port
LIVE_FRAME_S = 0.5
MISSING_RSSI = 127


class Room:
    """A simulated sensor network; by default six nodes around 5 by 3 m."""

    def __init__(self, rng, size_m=(5, 3), node_count=6, channel_count=1, walk_frame_count=150):
        self._rng = rng
        self._walk_frame_count = walk_frame_count
        self.name = uuid4().hex
        self.site = simulate_site(rng, size_m, node_count, channel_count)
        self.empty_frames = self.site.record(*self.site.empty(), rng)

    @classmethod
    def from_link_count(cls, rng, link_count, **options):
        return cls(rng, (8, 8), round(math.sqrt(link_count) + 0.5), **options)

    @cached_property
    def calibration_data(self):
        """The arguments of `calibrate`: nodes, empty frames, walk frames and walk positions."""
        paths = self.site.generate_calibration_walk()[0]
        paths = paths[np.linspace(0, len(paths) - 1, self._walk_frame_count).astype(int)]
        time_s = 100 + FRAME_S * np.arange(self._walk_frame_count)
        return (
            self.site.nodes,
            self.empty_frames,
            self.site.record(paths, time_s, self._rng),
            convert_paths_to_positions(paths, time_s),
        )

    def calibrate_without_walk(self):
        return calibrate(self.site.nodes, self.empty_frames)

    def simulate_people(self, frame_count):
        """Return the frames and true positions of two people. The first 80 frames, in which they enter, are dropped."""
        paths, time_s = (array[80:] for array in next(self.site.wander(self._rng, 2, frame_count + 80, 200)))
        return self.site.record(paths, time_s, self._rng), convert_paths_to_positions(paths, time_s)


def write_table(path, columns):
    write_csv(columns, path)
    return path


def write_track_arguments(directory, tracker, frames, positions=None):
    """Write the input files of a `track` subcommand, and return its arguments."""
    tracker.save(directory / "room.tracker")
    arguments = [directory / "room.tracker", write_table(directory / "links.csv", build_link_columns(frames))]
    if positions is not None:
        arguments += ["--positions", write_table(directory / "positions.csv", build_position_columns(positions))]
    return arguments


def fit_svc(examples):
    model = SVC(C=PENALTY, gamma=0.5, class_weight="balanced", cache_size=500)
    return model.fit(examples.build_features(examples.change_db), examples.is_occupied.ravel())


@pytest.fixture
def room(rng):
    return Room(rng)


@pytest.fixture
def tracker(room):
    return calibrate(*room.calibration_data)


@feature("frames", 200, 700, rpcs="TrackerService/Calibrate")
@pytest.mark.parametrize("method", ["auto", "reference"])
def test_calibrate_with_walk(compare, server, tmp_path, rng, size, method):
    """Time calibration with a walk. The library also cross-validates, which the baseline does not."""
    room = Room(rng, walk_frame_count=size)
    command = ["track", "calibrate", "--method", method, "-o", tmp_path / "room.tracker"]
    encoders = {
        "nodes": build_node_columns,
        "empty": build_link_columns,
        "walk": build_link_columns,
        "positions": build_position_columns,
    }
    for (option, encode), data in zip(encoders.items(), room.calibration_data, strict=True):
        command += [f"--{option}", write_table(tmp_path / f"{option}.csv", encode(data))]
    compare(
        library=lambda: calibrate(*room.calibration_data, method),
        command=command,
        grpc=lambda: server.client.tracking.calibrate(room.name, *room.calibration_data, method),
        baseline=lambda: fit_svc(select_examples(*room.calibration_data)),
    )


@feature("links", 30, 756)
def test_calibrate_large_network(compare, rng, size):
    compare(library=partial(calibrate, *Room.from_link_count(rng, size, walk_frame_count=500).calibration_data))


@feature("m2", 15, 60, rpcs="TrackerService/CalibrateRecorded")
def test_calibrate_without_walk(compare, server, rng, size):
    room = Room(rng, (size**0.5,) * 2, 10, 2)
    tracking = server.client.tracking
    tracking.send_links(room.name, room.site.nodes, [room.empty_frames])
    compare(library=room.calibrate_without_walk, grpc=lambda: tracking.calibrate_recorded(room.name, (0, 60)))


@feature("frames", 10, 300, rpcs="TrackerService/RunTracker", is_batch=True)
@pytest.mark.parametrize("method", ["auto", "reference"])
def test_track(compare, server, tmp_path, room, size, method):
    """Time tracking. The baseline computes only each cell's decision value."""
    tracker = calibrate(*room.calibration_data, method)
    frames = room.simulate_people(size)[0]
    examples = select_examples(*room.calibration_data)
    model = fit_svc(examples)
    server.client.tracking.upload(room.name, tracker)
    compare(
        library=lambda: tracker.run(frames),
        command=["track", "run", *write_track_arguments(tmp_path, tracker, frames)],
        grpc=lambda: Tracks.from_moments(server.client.tracking.run(room.name, frames)),
        baseline=lambda: model.decision_function(
            examples.build_features(np.nan_to_num(frames.rssi_dbm - examples.empty_dbm))
        ),
    )


@feature("links", 30, 756)
def test_track_large_network(compare, rng, size):
    room = Room.from_link_count(rng, size)
    compare(library=partial(room.calibrate_without_walk().run, room.simulate_people(100)[0]))


@feature("frames", 10, 300, rpcs="IngestService/StreamLinks TrackerService/Watch", is_batch=True)
def test_stream_links_and_watch_tracks(compare, server, room, tracker, size):
    tracking = server.client.tracking
    frames = room.simulate_people(size)[0]
    resume_token = "0"
    tracking.upload(room.name, tracker)

    def send_and_wait():
        nonlocal resume_token
        remaining_frames = tracking.send_links(room.name, room.site.nodes, [frames])
        with closing(tracking.watch([room.name], resume_token=resume_token)) as responses:
            while remaining_frames:
                response = next(responses)
                resume_token = response.resume_token
                remaining_frames -= sum(len(batch.moments) for batch in response.batches)

    compare(library=lambda: tracker.run(frames), grpc=send_and_wait)


@feature(
    "links",
    30,
    180,
    rpcs="TrackerService/UploadTracker,RollBackTracker,SetZones,ListTrackedSites,DownloadTracker,DeleteTrackedSite",
)
def test_manage_trackers(compare, server, rng, size):
    room = Room.from_link_count(rng, size)
    tracking = server.client.tracking
    trackers = calibrate(*room.calibration_data), room.calibrate_without_walk()

    def manage_trackers():
        for tracker in trackers:
            tracking.upload(room.name, tracker)
        tracking.roll_back(room.name)
        tracking.set_zones(room.name, {"desk": [(0, 0), (2, 0), (2, 3)]})
        tracking.sites(room.name)
        tracking.download(room.name)
        tracking.delete(room.name)

    compare(grpc=manage_trackers)


@feature("frames", 10, 300)
def test_evaluate_tracks(compare, tmp_path, room, tracker, size):
    frames, positions = room.simulate_people(size)
    compare(
        library=lambda: evaluate_tracks(tracker.run(frames), positions, tracker.nodes, frames.time_s),
        command=["track", "evaluate", *write_track_arguments(tmp_path, tracker, frames, positions)],
    )


@feature("frames", 10, 300)
def test_plot_tracks(compare, tmp_path, room, tracker, size):
    frames, positions = room.simulate_people(size)
    subject = PlotContext(tracker, "room", True)
    path = tmp_path / "room.png"
    compare(
        library=lambda: save_figure(
            draw_paths(subject, TrackHistory.from_moments(tracker.start().feed(frames)), positions), path
        ),
        command=["track", "plot", *write_track_arguments(tmp_path, tracker, frames, positions), "-o", path],
    )


@feature("frames", 10, 300)
def test_animate_tracks(compare, tmp_path, room, tracker, size):
    frames, positions = room.simulate_people(size)
    history = TrackHistory.from_moments(tracker.start().feed(frames), select_animation_frames(size))
    compare(
        library=lambda: write_animation(PlotContext(tracker, "room", True), history, positions, tmp_path / "room.gif")
    )


@feature("links", 30, 180)
def test_plot_network_and_probability_map(compare, tmp_path, rng, size):
    room = Room.from_link_count(rng, size)
    path = tmp_path / "room.png"
    tracker = room.calibrate_without_walk()
    subject = PlotContext(tracker, "room", True)
    history = TrackHistory.from_moments(tracker.start().feed(room.simulate_people(5)[0]), [4])
    compare(library=lambda: [save_figure(plot, path) for plot in (draw_site(subject), draw_moment(subject, history))])


@feature("frames", 10, 1200)
def test_simulate_network(compare, rng, size):
    compare(library=lambda: Room(rng, node_count=10, channel_count=2).simulate_people(size))


def encode_multi_spin(rssi_dbm):
    packets = enumerate(product(rssi_dbm, range(10)))
    return b"".join(
        struct.pack("<HB10bB2s", i, node + 1, *frame[:, node], 11, b"\xef\xbe") for i, (frame, node) in packets
    )


def encode_text_lines(rssi_dbm):
    rows = np.column_stack([rssi_dbm[:, ~np.eye(10, dtype=bool)], 500 * np.arange(len(rssi_dbm))])
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


def encode_json_reports(rssi_dbm):
    reports = (
        {"receiver": node + 1, "time_s": (index + node / 10) / 2, "rssi_dbm": dict(enumerate(values, 1))}
        for index, frame in enumerate(rssi_dbm)
        for node, values in enumerate(frame.T.tolist())
    )
    return "".join(json.dumps(report) + "\n" for report in reports).encode()


@feature("frames", 10, 120)
@pytest.mark.parametrize("encode", [encode_multi_spin, encode_text_lines, encode_json_reports])
def test_decode_serial_stream(compare, rng, size, encode):
    room = Room(rng, node_count=10)
    rssi_dbm = np.full((size, 10, 10), MISSING_RSSI)  # (frames, senders, receivers)
    rssi_dbm[:, *room.site.endpoints.T] = np.nan_to_num(room.simulate_people(size)[0].rssi_dbm, nan=MISSING_RSSI)
    content = encode(rssi_dbm)

    def decode_stream():
        counters = Tally()
        frame_count = 0
        decoder = MessageDecoder(room.site.nodes, counters)
        splitter = MessageSplitter(decoder.spin_decoder, counters)
        for start in range(0, len(content), SERIAL_READ_BYTES):
            for message in splitter.add(content[start : start + SERIAL_READ_BYTES]):
                frame_count += len(decoder.add(ReceivedMessage(0.0, message)))
        assert not counters.unreadable
        assert frame_count + len(decoder.flush()) >= 0.9 * size

    compare(library=decode_stream)


@target
@cpu_timer
def test_calibration_speed(benchmark, record, dry_run):
    data = Room(np.random.default_rng(0), walk_frame_count=100 if dry_run else 500).calibration_data
    nodes, empty_frames, walk_frames, positions = data

    def train_model():
        model = fit_attenuation_model(
            fit_empty_site(nodes, empty_frames, positions.xy_m), walk_frames.rssi_dbm, positions.xy_m
        )
        fit_position_models(model, walk_frames.rssi_dbm, positions.xy_m)

    calibration_s, training_s = measure_cpu_times_s(benchmark, lambda: calibrate(*data), train_model, rounds=3)
    svc_s = measure_time_s(lambda: fit_svc(select_examples(*data)), time.process_time)
    record("calibration_s", calibration_s, maximum=1)
    record("training_speedup_over_svc", svc_s / training_s, minimum=20)


@target
@cpu_timer
@pytest.mark.parametrize(
    ("node_count", "size_m", "person_count", "max_ms"),
    [(6, (5, 3), 1, 1), (28, (6.4, 6.4), 1, 5), (28, (6.4, 6.4), 3, 5)],
    ids=["6_nodes-1_person", "28_nodes-1_person", "28_nodes-3_people"],
)
def test_frame_time(benchmark, record, dry_run, node_count, size_m, person_count, max_ms):
    rng = np.random.default_rng(0)
    time_s = 1000 + 0.5 * np.arange(200)
    room = Room(rng, size_m, node_count, walk_frame_count=100 if dry_run else 500)
    tracker = calibrate(*room.calibration_data)
    angle = time_s[:, None] / 4 + 2 * np.pi * np.arange(person_count) / person_count
    frames = room.site.record((0.5 + 0.3 * np.stack([np.cos(angle), np.sin(angle)], 2)) * size_m, time_s, rng)
    (cpu_s,) = measure_cpu_times_s(benchmark, lambda: tracker.run(frames), rounds=3)
    record("frame_ms", 1e3 * cpu_s / len(frames), maximum=max_ms)


@contextmanager
def stream_live_sites(directory, site_count, replica_count):
    """Stream two people per site, one frame per message. Yield the platform, a client, ingest and the trackers."""
    rng = np.random.default_rng(0)
    stop_event = threading.Event()
    room = Room(rng)
    site = room.site
    tracker = calibrate(*room.calibration_data)
    frames = site.record(*next(site.wander(rng, 2, 5 * site_count + 400, frame_s=LIVE_FRAME_S)), rng)

    def generate_paced_frames(site_index):
        for step, row in enumerate(range(5 * site_index, len(frames))):
            if stop_event.wait(start_time + (step + site_index / site_count) * LIVE_FRAME_S - time.monotonic()):
                return
            yield frames[row : row + 1]

    with Platform(directory) as platform, ThreadPoolExecutor(site_count) as pool:
        services = [platform.serve(name) for name in ["ingest", *["tracker"] * replica_count]]
        client = platform.client(services[0])
        tracking = platform.client(services[-1]).tracking
        for index in range(site_count):
            report = replace(tracker.report, expected_error_m=index)  # distinct files are not deduplicated
            tracking.upload(f"site{index}", replace(tracker, report=report))
            tracking.set_zones(f"site{index}", {"west": [(0, 0), (2, 0), (2, 3), (0, 3)]})
        start_time = time.monotonic()
        send = partial(pool.submit, client.tracking.send_links)
        futures = [send(f"site{i}", site.nodes, generate_paced_frames(i), True) for i in range(site_count)]
        try:
            wait_until(lambda: all(status.latest.start_frame > 8 for status in client.status().tracked_sites))
            yield platform, client, *services
        finally:
            stop_event.set()
        for future in futures:
            future.result()


@target
def test_live_site_capacity(record, tmp_path, dry_run):
    site_count, duration_s = (2, 1) if dry_run else (100, 30)  # in 30 s every site writes a checkpoint
    with stream_live_sites(tmp_path, site_count, 1) as (platform, client, ingest, tracker):
        responses = platform.client(tracker).tracking.watch(maps=True)
        start_time = time.monotonic()
        meter = CpuMeter(ingest=ingest.process.pid, tracker=tracker.process.pid, redis=platform.redis.process.pid)
        responses = takewhile(lambda _: time.monotonic() - start_time < duration_s, responses)
        frame_count = sum(len(batch.moments) for response in responses for batch in response.batches)
        record("frames_per_s", frame_count / (time.monotonic() - start_time), minimum=0.98 * site_count / LIVE_FRAME_S)
        meter.record_cores(record, maximum=1)
        record("max_lag_s", max(status.lag_s for status in client.status().tracked_sites))


@target
def test_failover_time(record, tmp_path, dry_run):
    """The time from SIGKILL of a tracker replica until every site has tracks for a later frame."""
    with stream_live_sites(tmp_path, 2 if dry_run else 100, 2) as (_, client, _, failed_service, survivor):
        time.sleep(0 if dry_run else 15)  # accumulates frames to replay
        record("failed_replica_site_count", failed_service.read_metric("radioscape_leases_held"))
        failed_service.kill()
        start_time = time.monotonic()
        frame_counts = [status.frame_count for status in client.status().tracked_sites]

        def has_recovered():
            time.sleep(0.1)
            pairs = zip(client.status().tracked_sites, frame_counts, strict=True)
            return all(status.latest.start_frame >= frame_count for status, frame_count in pairs)

        wait_until(has_recovered)
        record("failover_s", time.monotonic() - start_time, maximum=10)
        record("takeover_count", survivor.read_metric("radioscape_takeovers_total"))
