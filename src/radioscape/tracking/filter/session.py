"""Per-stream state around the Bayes filter: time steps, link registration, dead-node detection and track IDs."""

import math
from collections.abc import Iterator

import numpy as np

from radioscape._core.archive import NamedArrays, add_prefix, select_prefix
from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.errors import InputError, make_type_error
from radioscape.tracking.filter.baselines import BaselineFilter
from radioscape.tracking.filter.bayes import GridBayesFilter, TrackState, compute_gate_radius_m
from radioscape.tracking.links import MAX_LINKS, Frames, Link, warn_if_uncalibrated
from radioscape.tracking.measurement.site import SiteModel
from radioscape.tracking.results import Moment, Person

MAX_STREAM_LINKS = 2 * MAX_LINKS
_MAX_STEP_S = 1e6  # also the time step before the first frame
# A time step is a gap if it exceeds both thresholds.
_MIN_GAP_S = 3.0
_MIN_GAP_FRAMES = 5
# A node is dead once its inactivity reaches both timeouts.
_NODE_TIMEOUT_S = 5.0
_NODE_TIMEOUT_FRAMES = 8
# A new track within this time and distance of a lost track is associated with it.
_REASSOCIATION_TIMEOUT_S = 5.0
_REASSOCIATION_RADIUS_M = 2.0


class FilterSession:
    """The default tracker's `Session`. `state` is a checkpoint from `to_arrays` to resume from."""

    def __init__(self, model: SiteModel, state: NamedArrays | None = None) -> None:
        node_count = len(model.nodes.names)
        self._model = model
        self._column_by_link = {link: index for index, link in enumerate(model.links)}
        self._filter = GridBayesFilter(model, BaselineFilter.from_model(model))
        self._time_s = np.nan
        self._last_track_id = 0
        self._node_inactivity = np.zeros((2, node_count))  # rows: seconds, frames
        self._lost_tracks = np.empty((0, 4))  # columns: track ID, x_m, y_m, age in seconds
        self._is_calibrated_node = np.isin(range(node_count), model.endpoints[: len(model.links)])
        self._last_links: tuple[Link, ...] = ()
        self._last_columns: IndexArray = np.empty(0, int)
        if state is not None:
            self._restore_state(state)

    def feed(self, frames: Frames) -> Iterator[Moment]:
        """Yield one `Moment` for each of `frames`."""
        if not isinstance(frames, Frames):
            raise make_type_error("frames", "Frames from read_links", frames)
        if np.isnan(self._time_s):
            warn_if_uncalibrated(frames.links, self._model.links)
        if frames.links != self._last_links:  # cached, because a live source repeats the links with every frame
            self._last_columns = self._register_links(frames.links)
            self._last_links = frames.links
        columns = self._last_columns
        for time_s, received_dbm in zip(frames.time_s.tolist(), frames.mask_sentinels().rssi_dbm, strict=True):
            rssi_dbm = np.full(len(self._column_by_link), np.nan, np.float32)
            rssi_dbm[columns] = received_dbm
            yield self._process_frame(time_s, rssi_dbm)

    def _process_frame(self, time_s: float, rssi_dbm: Float32Array) -> Moment:
        frame_s = self._model.frame_s
        step_s = _MAX_STEP_S if np.isnan(self._time_s) else time_s - self._time_s
        step_s = min(max(step_s, 0.01) if step_s > 0 else frame_s, _MAX_STEP_S)  # the clock may restart or be coarse
        is_gap = step_s > max(_MIN_GAP_S, _MIN_GAP_FRAMES * frame_s)
        self._time_s = time_s
        previous_people = self._get_people()
        if new_track := self._filter.step(rssi_dbm, step_s, is_gap):
            self._assign_track_id(new_track)
            previous_people = tuple(person for person in previous_people if person.track != new_track.track_id)
        people = self._get_people()
        self._update_lost_tracks(previous_people, people, step_s, is_gap)
        grid = self._model.grid
        occupancy = sum((track.belief for track in self._filter.tracks[:-1]), np.zeros(grid.rows * grid.columns))
        dead_nodes = self._detect_dead_nodes(rssi_dbm, frame_s if is_gap else step_s)
        return Moment(time_s, people, np.minimum(occupancy, 1, dtype=np.float32).reshape(grid.shape), dead_nodes)

    def _get_people(self) -> tuple[Person, ...]:
        return tuple(sorted(Person(track.track_id, *track.xy_m.tolist()) for track in self._filter.tracks[:-1]))

    def _update_lost_tracks(
        self, previous_people: tuple[Person, ...], people: tuple[Person, ...], step_s: float, is_gap: bool
    ) -> None:
        """Record the last position of each track that was deleted or left its gate, and expire old records.

        A track can leave its gate when a new person gives stronger evidence than the one that it was tracking.
        """
        position_by_id = {person.track: person[1:] for person in people}
        lost_tracks = self._lost_tracks
        newly_lost = [person for person in previous_people if person.track not in position_by_id]
        if newly_lost:
            lost_tracks = lost_tracks[~np.isin(lost_tracks[:, 0], [person.track for person in newly_lost])]
        for person in previous_people:
            displacement_m = math.dist(person[1:], position_by_id.get(person.track, person[1:]))
            has_left_gate = not is_gap and displacement_m > compute_gate_radius_m(step_s)
            if has_left_gate and person.track not in lost_tracks[:, 0]:
                newly_lost.append(person)
        if len(lost_tracks) or newly_lost:
            lost_tracks = np.vstack(
                [lost_tracks + np.array([0, 0, 0, step_s]), *((*person, 0) for person in newly_lost)]
            )
            self._lost_tracks = lost_tracks[lost_tracks[:, 3] < _REASSOCIATION_TIMEOUT_S]

    def _assign_track_id(self, new_track: TrackState) -> None:
        """Associate `new_track` with the nearest lost track and give it that ID, or else give it a new ID.

        If a track that is farther from the lost position still has the ID, that track gets the new ID instead.
        """
        track_by_id = {track.track_id: track for track in self._filter.tracks[:-1]}
        distances_m = np.hypot(*(self._lost_tracks[:, 1:3] - new_track.xy_m).T)
        unassigned_track = new_track
        if (distances_m < _REASSOCIATION_RADIUS_M).any():
            nearest_index = distances_m.argmin()
            lost_id, *lost_xy_m = self._lost_tracks[nearest_index, :3]
            existing_track = track_by_id.get(int(lost_id))
            self._lost_tracks = np.delete(self._lost_tracks, nearest_index, 0)
            if existing_track is None:
                new_track.track_id = int(lost_id)
                return
            if math.dist(existing_track.xy_m, lost_xy_m) > distances_m[nearest_index]:
                new_track.track_id = existing_track.track_id
                unassigned_track = existing_track
        self._last_track_id += 1
        unassigned_track.track_id = self._last_track_id

    def _detect_dead_nodes(self, rssi_dbm: Float32Array, step_s: float) -> tuple[str, ...]:
        """Advance the nodes' inactivity timers, and return the names of the nodes that have timed out."""
        active_nodes = self._model.endpoints[self._filter.baselines.table_rows[np.isfinite(rssi_dbm)]].ravel()
        self._node_inactivity += np.array([[step_s], [1]])
        self._node_inactivity[:, active_nodes] = 0
        inactive_s, inactive_frames = self._node_inactivity
        is_dead = self._is_calibrated_node & (inactive_s >= _NODE_TIMEOUT_S) & (inactive_frames >= _NODE_TIMEOUT_FRAMES)
        return tuple(self._model.nodes.names[node] for node in np.flatnonzero(is_dead))

    def _register_links(self, links: tuple[Link, ...]) -> IndexArray:
        """Return the column index of each of `links`, adding a baseline for any new link, such as on a new channel."""
        if new_links := [link for link in dict.fromkeys(links) if link not in self._column_by_link]:
            if len(self._column_by_link) + len(new_links) > MAX_STREAM_LINKS:
                raise InputError(f"the stream has more than {MAX_STREAM_LINKS:,} different links")
            self._filter.baselines.add_links(self._model.get_pair_rows(new_links))
            self._column_by_link |= {link: index for index, link in enumerate(new_links, len(self._column_by_link))}
        return np.array([self._column_by_link[link] for link in links], int)

    def to_arrays(self) -> NamedArrays:
        """Return a checkpoint from which `Tracker.start` resumes with identical results."""
        tracks = self._filter.tracks
        return {
            "new_links": np.array(list(self._column_by_link)[len(self._model.links) :], str),
            "scalars": np.array([self._time_s, self._last_track_id, *self._filter.attenuation_scale]),
            "silent": self._node_inactivity.copy(),
            "lost": self._lost_tracks,
            **add_prefix("baselines", {key: array.copy() for key, array in self._filter.baselines.get_state().items()}),
            "walkers/belief": np.array([track.belief for track in tracks]),
            "walkers/track": np.array([track.track_id for track in tracks]),
            "walkers/log_odds": np.array([track.log_odds for track in tracks]),
            "walkers/xy_m": np.array([track.xy_m for track in tracks]),
            "walkers/velocity_m_s": np.array([track.velocity_m_s for track in tracks]),
            "walkers/unnoticed_s": np.array([track.undetected_s for track in tracks]),
        }

    def _restore_state(self, state: NamedArrays) -> None:
        self._register_links(tuple(Link(*fields) for fields in state["new_links"].tolist()))
        self._time_s, last_track_id, *self._filter.attenuation_scale[:] = state["scalars"].tolist()
        self._last_track_id = int(last_track_id)
        self._node_inactivity[:] = state["silent"]
        self._lost_tracks = state["lost"]
        baselines = self._filter.baselines.get_state()
        for key, array in select_prefix("baselines", state).items():
            baselines[key][:] = array
        self._filter.tracks = [
            TrackState(
                belief=state["walkers/belief"][index].reshape(self._model.grid.shape).flatten(),
                track_id=int(state["walkers/track"][index]),
                log_odds=float(state["walkers/log_odds"][index]),
                xy_m=state["walkers/xy_m"][index],
                velocity_m_s=state["walkers/velocity_m_s"][index],
                undetected_s=float(state["walkers/unnoticed_s"][index]),
            )
            for index in range(len(state["walkers/track"]))
        ]
