"""Entry and exit events of tracks in named polygonal zones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError
from radioscape.tracking.links import MAX_ABS_COORDINATE_M
from radioscape.tracking.results import Moment


class ZoneEvent(NamedTuple):
    """A track's entry into a zone, or its exit.

    Attributes
    ----------
    time_s
        The timestamp of the frame that confirmed the event.
    zone
        The zone's name.
    track
        The track's ID.
    entered
        True for an entry, and False for an exit.
    """

    time_s: float
    zone: str
    track: int
    entered: bool


def validate_zones(zones: Mapping[str, ArrayLike]) -> dict[str, Float64Array]:
    """Return each polygon as a (vertices, 2) array in meters. Raise InputError if one is malformed or degenerate."""
    polygons = {}
    for name, polygon in zones.items():
        try:
            vertices_m = np.array(polygon, np.float64)
        except (TypeError, ValueError):
            vertices_m = np.empty(0)
        if vertices_m.shape[1:] != (2,) or len(vertices_m) < 3 or not (np.abs(vertices_m) < MAX_ABS_COORDINATE_M).all():
            raise InputError(f"the zone {name!r} needs at least three corners, each a finite x and y")
        if np.linalg.matrix_rank(vertices_m - vertices_m[0], 1e-6) < 2:
            raise InputError(f"the zone {name!r} has no area: its corners lie on one line")
        polygons[name] = vertices_m
    return polygons


def compute_polygon_distance_m(vertices_m: Float64Array, xy_m: Float64Array) -> Float64Array:
    """Return the distance from each of `xy_m` (points, 2) to a polygon. It is 0 inside, by the even-odd rule."""
    next_vertices_m = np.concatenate([vertices_m[1:], vertices_m[:1]])
    edges_m = next_vertices_m - vertices_m
    offsets_m = xy_m[:, None] - vertices_m
    edge_fraction = np.clip((offsets_m * edges_m).sum(2) / np.maximum((edges_m**2).sum(1), 1e-18), 0, 1)
    distances_m = np.sqrt(((offsets_m - edge_fraction[..., None] * edges_m) ** 2).sum(2).min(1))
    spans_y = (vertices_m[:, 1] > xy_m[:, 1:]) != (next_vertices_m[:, 1] > xy_m[:, 1:])
    is_left = (edges_m[:, 0] * offsets_m[..., 1] > edges_m[:, 1] * offsets_m[..., 0]) == (edges_m[:, 1] > 0)
    return np.where((spans_y & is_left).sum(1) % 2, 0.0, distances_m)


class ZoneWatcher:
    """Detects zone entries and exits, with hysteresis and debouncing.

    A track that jitters at a boundary causes one event. For each track and zone, entries and exits alternate.

    Parameters
    ----------
    zones
        Each zone's polygon by name, of shape (vertices, 2), in meters.
    margin_m
        A track that has entered counts as inside until it is deleted or is more than this distance outside.
    dwell_s
        How long a track must stay inside before an entry, or outside before an exit, in seconds.
    """

    def __init__(self, zones: Mapping[str, ArrayLike], margin_m: float = 0.5, dwell_s: float = 1.0) -> None:
        self._zones = validate_zones(zones)
        self._margin_m = margin_m
        self._dwell_s = dwell_s
        self._inside: set[tuple[str, int]] = set()  # (zone, track ID)
        self._pending_s: dict[tuple[str, int], float] = {}  # the age of each unconfirmed transition
        self._time_s = 0.0

    def feed(self, moment: Moment) -> list[ZoneEvent]:
        """Process one frame's tracks.

        Parameters
        ----------
        moment
            The next result of `Session.feed`.

        Returns
        -------
        list of ZoneEvent
            The events that `moment` confirms, with exits before entries.
        """
        step_s = max(moment.time_s - self._time_s, 0)  # the clock may jump backward
        self._time_s = float(moment.time_s)
        transitions = self._inside ^ self._find_occupants(moment)
        ages_s = {key: self._pending_s[key] + step_s if key in self._pending_s else 0.0 for key in transitions}
        self._pending_s = {key: age_s for key, age_s in ages_s.items() if age_s < self._dwell_s}
        return self._commit_transitions(transitions - self._pending_s.keys())

    def set_zones(self, zones: Mapping[str, ArrayLike]) -> list[ZoneEvent]:
        """Replace all zones.

        Parameters
        ----------
        zones
            Each zone's polygon by name, of shape (vertices, 2), in meters.

        Returns
        -------
        list of ZoneEvent
            An exit for each track in a zone that is changed or removed.
        """
        previous_zones = self._zones
        self._zones = validate_zones(zones)
        changed_names = {
            name for name, polygon in previous_zones.items() if not np.array_equal(polygon, self._zones.get(name, ()))
        }
        self._pending_s = {key: age_s for key, age_s in self._pending_s.items() if key[0] not in changed_names}
        return self._commit_transitions({key for key in self._inside if key[0] in changed_names})

    def state(self) -> dict[str, Any]:
        """Return a JSON-serializable checkpoint for `restore`. It does not include the zones."""
        pending = [[*key, age_s] for key, age_s in self._pending_s.items()]
        return {"inside": sorted(self._inside), "crossed_s": pending, "time_s": self._time_s}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`, a checkpoint of a watcher with the same zones."""
        self._inside = {(zone, track) for zone, track in state["inside"]}
        self._time_s = state["time_s"]
        self._pending_s = {(zone, track): age_s for zone, track, age_s in state["crossed_s"]}

    def _find_occupants(self, moment: Moment) -> set[tuple[str, int]]:
        if not (moment.people and self._zones):
            return set()
        xy_m = np.array([(person.x_m, person.y_m) for person in moment.people])
        return {
            (name, int(person.track))
            for name, polygon in self._zones.items()
            for person, distance_m in zip(
                moment.people, compute_polygon_distance_m(polygon, xy_m).tolist(), strict=True
            )
            if distance_m <= self._margin_m * ((name, person.track) in self._inside)
        }

    def _commit_transitions(self, keys: set[tuple[str, int]]) -> list[ZoneEvent]:
        self._inside ^= keys
        transitions = sorted((key in self._inside, key) for key in keys)
        return [ZoneEvent(self._time_s, zone, track, has_entered) for has_entered, (zone, track) in transitions]
