"""Calibration in a cancellable child process, and extraction of its input from a site's frame log."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from prometheus_client import Counter

from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError
from radioscape.rpc.tracking import CalibrationInput
from radioscape.tracking.links import Frames, Nodes, Positions
from radioscape.v1.tracker_pb2 import CalibrateRecordedRequest
from radioscape.v1.tracking_pb2 import TrackedSite, TrackerLayout, TrackerVersion
from radioscape_services.runtime.children import start_child_process
from radioscape_services.runtime.interceptors import Code, StatusError
from radioscape_services.storage.networks import NetworkStore
from radioscape_services.tracker.tracker_files import TrackerFile

MAX_STANDS = 1000
_POLL_INTERVAL_S = 0.1
_CALIBRATION_TIMEOUT_S = 600
_CLOCK_RESTART_THRESHOLD_S = 1.0  # a smaller backward step is jitter
_PAGE_ENTRIES = 500

FINISHED_CALIBRATIONS = Counter("radioscape_calibrations", "Finished calibrations.", ["state"])


def calibrate_in_subprocess(files: Iterable[bytes], method: str, raise_if_cancelled: Callable[[], None]) -> TrackerFile:
    """Calibrate from `files`, whose format `calibration_process` defines, while polling `raise_if_cancelled`."""
    if len(method) > 64 or not method.isprintable():
        raise InputError("method must have at most 64 printable characters")
    deadline_s = time.monotonic() + _CALIBRATION_TIMEOUT_S
    try:
        with start_child_process(f"{__package__}.calibration_process", files, method or "auto") as pipe:
            while not pipe.poll(_POLL_INTERVAL_S):
                raise_if_cancelled()
                if time.monotonic() > deadline_s:
                    raise ChildProcessError(f"timed out after {_CALIBRATION_TIMEOUT_S} s")
            if error_message := pipe.recv_bytes():
                FINISHED_CALIBRATIONS.labels("bad_input").inc()
                raise InputError(error_message.decode())
            content, metadata, link_tuple = (pipe.recv_bytes() for _ in range(3))
    except ChildProcessError as error:
        FINISHED_CALIBRATIONS.labels("failed").inc()
        raise StatusError(Code.INTERNAL, f"the calibration failed: {error}") from None
    FINISHED_CALIBRATIONS.labels("succeeded").inc()
    return TrackerFile(content, TrackerVersion.FromString(metadata), TrackerLayout.FromString(link_tuple))


def read_recorded_files(
    networks: NetworkStore, site: TrackedSite, request: CalibrateRecordedRequest
) -> Iterator[bytes]:
    """Yield the child process's input. The log is read in pages, so as not to block Redis, up to its current end."""
    yield request.SerializeToString()
    yield site.SerializeToString()
    start = b"-"
    end = networks.store.hget(networks.format_key(site.name, "progress"), "size") or 0
    while entries := networks.store.xrange(networks.format_key(site.name, "log"), start, end, _PAGE_ENTRIES):
        start = b"(" + entries[-1][0]
        for _, fields in entries:
            if b"batch" in fields:
                yield from (fields[b"links"], fields[b"batch"])


def check_request(request: CalibrateRecordedRequest) -> None:
    """Raise InputError unless the intervals, stands and positions of `request` are valid."""
    if not request.HasField("empty"):
        raise InputError("calibration needs `empty`, the interval in which the site was empty")
    if len(request.stands) > MAX_STANDS or not np.isfinite([(stand.x_m, stand.y_m) for stand in request.stands]).all():
        raise InputError(f"there may be at most {MAX_STANDS:,} stands, each with finite coordinates")
    for interval in (request.empty, *(stand.interval for stand in request.stands)):
        if not interval.start_s < interval.end_s:
            raise InputError(f"the interval from {interval.start_s} to {interval.end_s} s must end after it starts")
    for stand_number, stand in enumerate(request.stands, 1):
        if stand.interval.start_s < request.empty.end_s and request.empty.start_s < stand.interval.end_s:
            raise InputError(f"stand {stand_number} overlaps the empty interval")
    positions = request.positions
    if not (
        len(positions.time_s) == len(positions.x_m) == len(positions.y_m) and np.isfinite(positions.time_s[:]).all()
    ):
        raise InputError("each position needs a finite time, an x_m and a y_m")


def extract_recordings(request: CalibrateRecordedRequest, nodes: Nodes, history: Sequence[Frames]) -> CalibrationInput:
    """Return the frames of `history` in the intervals of `request`, each from the latest clock epoch with any."""
    if not history:
        raise InputError(f"the site {request.site} has no frames; stream some first")
    time_s = np.concatenate([batch.time_s for batch in history])
    clock_epochs = np.cumsum(np.diff(time_s, prepend=time_s[0]) < -_CLOCK_RESTART_THRESHOLD_S)

    def find_rows(description: str, start_s: float, end_s: float) -> IndexArray:
        matching_rows = np.flatnonzero((time_s >= start_s) & (time_s <= end_s))
        if not len(matching_rows):
            raise InputError(
                f"no frame lies in {description}, from {start_s:.1f} to {end_s:.1f} s;"
                f" the retained frames of {request.site} run from {time_s.min():.1f} to {time_s.max():.1f} s"
            )
        return np.compress(clock_epochs[matching_rows] == clock_epochs[matching_rows[-1]], matching_rows)

    empty = _select_frames(history, find_rows("the empty interval", request.empty.start_s, request.empty.end_s), nodes)
    walk_rows = []
    position_tables = []
    if position_times_s := request.positions.time_s[:]:
        walk_rows.append(find_rows("the time of the positions", min(position_times_s), max(position_times_s)))
        position_tables.append(np.column_stack([position_times_s, request.positions.x_m[:], request.positions.y_m[:]]))
    for stand_number, stand in enumerate(request.stands, 1):
        matching_rows = find_rows(f"stand {stand_number}", stand.interval.start_s, stand.interval.end_s)
        walk_rows.append(matching_rows)
        stand_times_s = np.unique(time_s[matching_rows])
        position_tables.append(
            np.column_stack([stand_times_s, np.broadcast_to((stand.x_m, stand.y_m), (len(stand_times_s), 2))])
        )
    if not walk_rows:
        return CalibrationInput(nodes, empty)
    table = np.concatenate(position_tables)
    table = table[np.argsort(table[:, 0], kind="stable")]
    walk = _select_frames(history, np.unique(np.concatenate(walk_rows)), nodes)
    return CalibrationInput(nodes, empty, walk, Positions(table[:, 0].copy(), table[:, 1:].copy()))


def _select_frames(history: Sequence[Frames], rows: IndexArray, nodes: Nodes) -> Frames:
    """Return `rows` of the concatenated `history`, with all of their links whose endpoints are among `nodes`."""
    starts = np.cumsum([0, *map(len, history)])
    boundaries = np.searchsorted(rows, starts).tolist()
    batches = [
        frames[rows[lower_bound:upper_bound] - start]
        for frames, start, lower_bound, upper_bound in zip(history, starts, boundaries, boundaries[1:], strict=False)
        if upper_bound > lower_bound
    ]
    # Batches share their link tuples, and hashing a tuple is slow.
    link_tuples = {id(batch.links): batch.links for batch in batches}.values()
    all_links = dict.fromkeys(link for link_tuple in link_tuples for link in link_tuple)
    links = tuple(link for link in all_links if link.sender in nodes.names and link.receiver in nodes.names)
    return Frames(
        links,
        np.concatenate([batch.time_s for batch in batches]),
        np.concatenate([batch.select_links(links).rssi_dbm for batch in batches]),
        any(batch.simulated for batch in batches),
    )
