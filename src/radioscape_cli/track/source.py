"""Resolve a command's TRACKER argument to a file or a version on a platform, and describe trackers as text."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from radioscape._core.filesystem import write_atomically
from radioscape.errors import InputError
from radioscape.tracking.links import Frames
from radioscape.tracking.reading import read_links
from radioscape.tracking.report import BLIND_THRESHOLD, find_blind_areas
from radioscape.tracking.results import Moment
from radioscape.tracking.tracker import Tracker, open_tracker
from radioscape_cli.messages import escape_unprintable, format_count, print_message
from radioscape_cli.options import create_client, get_table_options
from radioscape_cli.versions import find_stored_version, match_site_reference

_MAX_LISTED_LINES = 12
_COLLINEAR_STD_M = 0.1  # nodes are collinear if their standard deviation about a line is below this


@dataclass(frozen=True)
class TrackerSource:
    """A tracker, and the function that runs it locally or on a platform."""

    name: str
    tracker: Tracker
    run: Callable[[Frames], Iterable[Moment]]

    def read_links(self, path: str) -> Frames:
        frames = read_links(path, self.tracker.nodes, **get_table_options())
        if set(frames.links).isdisjoint(self.tracker.links):
            examples = f"it has such as {frames.links[0]}, and the tracker such as {self.tracker.links[0]}"
            raise InputError(f"{path}: none of its links were calibrated; {examples}")
        if frames.simulated and not self.tracker.simulated:
            print_message(f"{path}: it is simulated")
        return frames


def open_tracker_source(name: str, server: str | None) -> TrackerSource:
    """Open the file, SITE or SITE@VERSION that `name` refers to."""
    if server and (site_reference := match_site_reference(name)):
        tracking = create_client(server).tracking
        site, version = site_reference
        # Pin the version, in case another is activated while the command runs.
        version = version or tracking.sites(site)[0].tracker.version or None
        source = TrackerSource(
            f"{site}@{version}", tracking.download(site, version), partial(tracking.run, site, version=version)
        )
    else:
        tracker = open_tracker(name)
        source = TrackerSource(Path(name).name, tracker, lambda frames: tracker.start().feed(frames))
        if server:
            tracking = create_client(server).tracking
            if stored_version := find_stored_version(name, tracking.versions(), server, "tracker", "track"):
                source = TrackerSource(
                    source.name, tracker, partial(tracking.run, stored_version.site, version=stored_version.version)
                )
    if source.tracker.simulated:
        print_message(f"{name}: its calibration is simulated")
    return source


def write_tracker(tracker: Tracker, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(tracker.to_bytes())
    print_message(f"wrote {path}")


def report_node_changes(moments: Iterable[Moment]) -> Iterator[Moment]:
    """Yield `moments`, and print a message whenever a node fails or recovers."""
    previous_dead_nodes: tuple[str, ...] = ()
    for moment in moments:
        print_node_changes(previous_dead_nodes, moment.dead_nodes, moment.time_s)
        previous_dead_nodes = moment.dead_nodes
        yield moment


def print_node_changes(
    previous_dead_nodes: Iterable[str], dead_nodes: Iterable[str], time_s: float, prefix: str = ""
) -> None:
    for node in sorted(set(previous_dead_nodes) ^ set(dead_nodes)):
        change = "has gone silent; tracking goes on without it" if node in dead_nodes else "is heard again"
        print_message(f"{prefix}at {time_s:.1f} s, node {node} {change}")


def describe_tracker(tracker: Tracker) -> str:
    """Return the calibration report: node and link counts, expected error, weak links and blind areas."""
    nodes = format_count(len(tracker.nodes.names), "simulated node" if tracker.simulated else "node")
    lines = [f"Calibrated {nodes} with {format_count(len(tracker.links), 'link')}", _describe_expected_error(tracker)]
    if _has_collinear_nodes(tracker):
        lines.append("The nodes are on one line, so they cannot tell one side of it from the other; move some off it")
    return "\n".join(map(escape_unprintable, [*lines, *_describe_weak_links(tracker), *_describe_blind_areas(tracker)]))


def _has_collinear_nodes(tracker: Tracker) -> bool:
    return bool(np.linalg.eigvalsh(np.cov(tracker.nodes.xy_m.T))[0] < _COLLINEAR_STD_M**2)


def _describe_expected_error(tracker: Tracker) -> str:
    if not math.isfinite(error_m := tracker.report.expected_error_m):
        return "There is too little to tell what error to expect"
    if tracker.report.is_tested:
        return f"Expect an error of {error_m:.2f} m on average for one person (tested on held-out parts of the walk)"
    return f"Expect an error of up to {error_m:.1f} m on average for one person (untested: judged from the layout only)"


def _describe_weak_links(tracker: Tracker) -> Iterator[str]:
    weak_links = tracker.report.weak_links
    yield f"{format_count(len(weak_links), 'weak link')}:" if weak_links else "No link is weak"
    yield from _format_list([f"{link}: {reason}" for link, reason in weak_links])


def _describe_blind_areas(tracker: Tracker) -> Iterator[str]:
    areas = find_blind_areas(tracker.report.blind, tracker.grid)
    blind_fraction = (tracker.report.blind > BLIND_THRESHOLD).mean()
    yield (
        f"A person may go unnoticed in {blind_fraction:.0%} of the area:"
        if areas
        else "No blind area could hold a person"
    )
    yield from _format_list(
        [
            f"{area_m2:.1f} m² around ({x:z.1f}, {y:z.1f}), within x {left:z.1f} to {right:z.1f}"
            f" and y {bottom:z.1f} to {top:z.1f} m"
            for area_m2, (x, y), (left, bottom), (right, top) in areas
        ]
    )
    if areas:
        yield "Move or add nodes so that links cross there"


def _format_list(lines: list[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_MAX_LISTED_LINES])
    if len(lines) > _MAX_LISTED_LINES:
        yield f"  and {len(lines) - _MAX_LISTED_LINES:,} more"
