"""Tracker files with their metadata, and a replica's cache of loaded trackers."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from radioscape.rpc.tracking import check_nodes, encode_cell_map, encode_grid, encode_nodes
from radioscape.tracking.links import Frames
from radioscape.v1.tracking_pb2 import TrackedSite, TrackerLayout, TrackerVersion, WeakLink
from radioscape_services.storage.records import VersionStore

if TYPE_CHECKING:
    from radioscape.tracking.tracker import Tracker

_MAX_WEAK_LINKS = 1000

TrackerVersions = VersionStore[TrackedSite, TrackerVersion]


@dataclass(frozen=True)
class TrackerFile:
    content: bytes
    metadata: TrackerVersion  # without the site, the version and the creation time
    layout: TrackerLayout


def load_tracker(content: bytes) -> "Tracker":
    from radioscape.tracking.tracker import Tracker  # slow to import

    return Tracker.from_bytes(content)


def warm_up_tracker(tracker: "Tracker") -> None:
    """Track two synthetic frames, which compiles the JIT kernels or loads them from the cache."""
    tracker.run(Frames(tracker.links, np.arange(2.0), np.full((2, len(tracker.links)), -60, np.float32)))


def describe_tracker(content: bytes) -> TrackerFile:
    """Return `content` with its metadata and layout. A test run ensures that a broken tracker never becomes active."""
    tracker = load_tracker(content)
    check_nodes(tracker.nodes)
    warm_up_tracker(tracker)
    report = tracker.report
    metadata = TrackerVersion(
        sha256=hashlib.sha256(content).hexdigest(),
        size_bytes=len(content),
        method=tracker.method,
        expected_error_m=report.expected_error_m,
        tested=report.is_tested,
        simulated=tracker.simulated,
    )
    layout = TrackerLayout(
        nodes=encode_nodes(tracker.nodes),
        grid=encode_grid(tracker.grid),
        weak_links=[
            WeakLink(link=link[:200], cause=reason[:200]) for link, reason in report.weak_links[:_MAX_WEAK_LINKS]
        ],
    )
    encode_cell_map(layout.blind, report.blind, is_exact=True)
    return TrackerFile(content, metadata, layout)


class TrackerCache:
    """A thread-safe cache by SHA-256. References are weak, so a tracker stays only while a site or a call uses it."""

    def __init__(self, versions: TrackerVersions) -> None:
        self._versions = versions
        self._trackers: WeakValueDictionary[str, Tracker] = WeakValueDictionary()

    def get(self, metadata: TrackerVersion) -> "Tracker":
        if (tracker := self._trackers.get(metadata.sha256)) is None:
            tracker = load_tracker(self._versions.read_content(metadata))
            self._trackers[metadata.sha256] = tracker
        return tracker
