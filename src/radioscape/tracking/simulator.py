"""A simulated sensor network with people in it, for tests, benchmarks and demonstrations.

`paths` arrays have the shape (frames, people, 2) and are in meters, with NaN while a person is absent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, permutations, repeat

import numpy as np

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.tracking.links import Frames, Link, Nodes, Positions

FRAME_S = 0.5
# Both as in IEEE 802.15.4 at 2.4 GHz.
_FIRST_CHANNEL = 11
_SENSITIVITY_DBM = -92.0
_WAVE_COUNT = 6  # plane waves in each link's ripple
_DRIFT_COMPONENT_COUNT = 3  # sinusoids in each node's gain drift
_BATCH_VALUES = 2**18  # frames times links
_WALL_MARGIN_M = 0.3
_MAX_LANE_SPACING_M = 0.6  # of the calibration walk


@dataclass(frozen=True)
class Site:
    """A simulated site, from `simulate_site`. Both directions between two nodes share their propagation parameters.

    Attributes
    ----------
    size_m
        The area's extent along x and y.
    nodes
        The sensor network.
    links
        All links. Every array attribute except `drift_periods_s` has one row per link.
    """

    size_m: tuple[float, float]
    nodes: Nodes
    links: tuple[Link, ...]
    endpoints: IndexArray  # (links, 2): the sender and the receiver
    empty_dbm: Float64Array
    shadow_db: Float64Array  # the loss with a person on the line of sight
    shadow_width_m: Float64Array  # the lateral extent of that loss
    ripple_db: Float64Array  # the RSSI variation due to reflections from a person
    wave_vectors_per_m: Float64Array  # (links, waves, 2): the ripple is a sum of plane waves over the person's position
    wave_phase: Float64Array  # (links, waves)
    noise_db: Float64Array
    drift_periods_s: Float64Array  # (nodes, components): each node's gain drifts as a sum of slow sinusoids
    drift_db: float = 0.7  # RMS per link
    packet_loss_rate: float = 0.03  # independent of RSSI

    def compute_mean_dbm(self, paths: Float64Array, time_s: Float64Array) -> Float64Array:
        """Return the noise-free RSSI for `paths` at `time_s`, of shape (frames, links)."""
        drift_phases = 2 * np.pi * time_s[:, None, None] / self.drift_periods_s
        node_drift = np.sin(drift_phases).sum(2) / math.sqrt(_DRIFT_COMPONENT_COUNT)
        mean_dbm: Float64Array = self.empty_dbm + self.drift_db * node_drift[:, self.endpoints].sum(2)
        batch_size = max(_BATCH_VALUES // len(self.links), 1)
        for xy_m in paths.transpose(1, 0, 2):
            present_rows = np.flatnonzero(np.isfinite(xy_m).all(1))
            for rows in np.split(present_rows, range(batch_size, len(present_rows), batch_size)):
                mean_dbm[rows] += self._compute_effect_db(xy_m[rows])
        return mean_dbm

    def record(self, paths: Float64Array, time_s: Float64Array, rng: np.random.Generator) -> Frames:
        """Simulate link measurements with noise, rounding to 1 dB and packet loss.

        Parameters
        ----------
        paths
            Positions in meters, of shape (frames, people, 2). NaN is an absent person.
        time_s
            Timestamps of shape (frames,).
        rng
            The source of noise and loss.

        Returns
        -------
        Frames
        """
        mean_dbm = self.compute_mean_dbm(paths, time_s)
        attenuation_db = np.maximum(self.empty_dbm - mean_dbm, 0)
        rssi_dbm = (mean_dbm + rng.normal(0, self.noise_db + 0.15 * attenuation_db)).round()
        is_lost = rssi_dbm < rng.normal(_SENSITIVITY_DBM, 2, rssi_dbm.shape)
        rssi_dbm[is_lost | (rng.random(rssi_dbm.shape) < self.packet_loss_rate)] = np.nan
        return Frames(self.links, time_s, rssi_dbm.astype(np.float32), simulated=True)

    def empty(
        self, duration_s: float = 60, start_s: float = 0, frame_s: float = FRAME_S
    ) -> tuple[Float64Array, Float64Array]:
        """Return the input of `record` for an empty site.

        Parameters
        ----------
        duration_s, start_s, frame_s
            The duration, the first timestamp and the frame period, in seconds.

        Returns
        -------
        paths, time_s
            Arrays of shapes (frames, 0, 2) and (frames,).
        """
        time_s = start_s + np.arange(0, duration_s, frame_s)
        return np.empty((len(time_s), 0, 2)), time_s

    def generate_calibration_walk(
        self, start_s: float = 0, frame_s: float = FRAME_S, speed_m_s: float = 0.4
    ) -> tuple[Float64Array, Float64Array]:
        """Return the paths and times of one person's raster scan along x, then along y, and then in reverse."""
        x_m, y_m = (
            np.linspace(min_m, max_m, int((max_m - min_m) / _MAX_LANE_SPACING_M) + 2)
            for min_m, max_m in self._compute_walkable_bounds_m().T
        )
        x_scan = [(x, y) for lane, y in enumerate(y_m) for x in x_m[[0, -1]][:: (-1) ** lane]]
        x_m = x_m[::-1] if len(y_m) % 2 else x_m
        y_scan = [(x, y) for lane, x in enumerate(x_m) for y in y_m[[-1, 0]][:: (-1) ** lane]]
        waypoints_m = np.array(x_scan + y_scan)
        xy_m = _sample_polyline(np.vstack([waypoints_m, waypoints_m[::-1]]), speed_m_s * frame_s)
        return xy_m[:, None], start_s + frame_s * np.arange(len(xy_m))

    def wander(
        self, rng: np.random.Generator, people: int = 2, frames: int = 240, start_s: float = 0, frame_s: float = FRAME_S
    ) -> Iterator[tuple[Float64Array, Float64Array]]:
        """Generate endless random-waypoint trajectories, in which people enter, walk, pause and leave.

        Parameters
        ----------
        rng
            The source of the trajectories.
        people
            The number of people.
        frames
            The number of frames per batch.
        start_s, frame_s
            The first timestamp and the frame period, in seconds.

        Yields
        ------
        paths, time_s
            The input of `record`, of shapes (frames, people, 2) and (frames,).
        """
        trajectories = [self._generate_trajectory(person_rng, frame_s) for person_rng in rng.spawn(people)]
        for start_frame in count(0, frames):
            paths = np.array([list(islice(trajectory, frames)) for trajectory in trajectories]).reshape(
                people, frames, 2
            )
            yield paths.transpose(1, 0, 2), start_s + frame_s * np.arange(start_frame, start_frame + frames)

    def _generate_trajectory(self, rng: np.random.Generator, frame_s: float) -> Iterator[Float64Array]:
        min_xy_m, max_xy_m = self._compute_walkable_bounds_m()
        doors_m = np.array([(min_xy_m[0], 0.3 * max_xy_m[1]), (max_xy_m[0], 0.7 * max_xy_m[1])])
        while True:
            yield from repeat(np.full(2, np.nan), math.ceil(rng.uniform(5, 40) / frame_s))
            position_m = rng.choice(doors_m)
            step_m = rng.uniform(0.4, 0.8) * frame_s
            for waypoint_m in rng.uniform(min_xy_m, max_xy_m, (rng.integers(3, 8), 2)):
                yield from _sample_polyline(np.array([position_m, waypoint_m]), step_m)
                position_m = waypoint_m
                pause_s = rng.choice([0, 3, 10])
                yield from repeat(position_m, round(pause_s / frame_s))
            yield from _sample_polyline(np.array([position_m, rng.choice(doors_m)]), step_m)

    def _compute_walkable_bounds_m(self) -> Float64Array:
        """Return the minimum (x, y) and the maximum (x, y) that people reach, as two rows."""
        margin_m = np.minimum(_WALL_MARGIN_M, np.divide(self.size_m, 4))
        return np.array([margin_m, self.size_m - margin_m])

    def _compute_effect_db(self, xy_m: Float64Array) -> Float64Array:
        """Return the (positions, links) RSSI change that a person at each of `xy_m` causes."""
        sender_m, receiver_m = self.nodes.xy_m[self.endpoints.T]
        direction_m = receiver_m - sender_m
        offset_m = xy_m[:, None] - sender_m
        link_fraction = ((offset_m * direction_m).sum(2) / (direction_m**2).sum(1)).clip(0, 1)
        distance_m = np.linalg.norm(offset_m - link_fraction[..., None] * direction_m, axis=2)
        # The Fresnel zone is widest at the link's midpoint, where a person blocks less of it.
        width = 1 + 2 * link_fraction * (1 - link_fraction)
        shadow_db = self.shadow_db * 1.25 / width * np.exp(-0.5 * (distance_m / (self.shadow_width_m * width)) ** 2)
        wave_sum = np.cos(np.einsum("fd,lwd->flw", xy_m, self.wave_vectors_per_m) + self.wave_phase).sum(2)
        effect_db: Float64Array = self.ripple_db * math.sqrt(2 / _WAVE_COUNT) * wave_sum / (1 + distance_m) - shadow_db
        return effect_db


def simulate_site(
    rng: np.random.Generator, size_m: tuple[float, float] = (5, 3), nodes: int = 6, channels: int = 1
) -> Site:
    """Create a rectangular site with nodes on its perimeter. The default resembles the room of Viani et al. (2011).

    Parameters
    ----------
    rng
        The source of the links' propagation parameters.
    size_m
        The extent along x and y, in meters.
    nodes
        The number of nodes.
    channels
        The number of radio channels. Each has a link for every ordered pair of nodes.

    Returns
    -------
    Site
    """
    network = Nodes(tuple(str(index + 1) for index in range(nodes)), _distribute_on_perimeter(size_m, nodes))
    channel_indices, senders, receivers = np.array(
        [(channel, *pair) for channel in range(channels) for pair in permutations(range(nodes), 2)]
    ).T
    links = tuple(
        Link(network.names[sender], network.names[receiver], str(_FIRST_CHANNEL + channel) * (channels > 1))
        for channel, sender, receiver in zip(channel_indices, senders, receivers, strict=True)
    )
    pair_keys = np.minimum(senders, receivers) * nodes + np.maximum(senders, receivers)
    pair_indices = np.unique(pair_keys, return_inverse=True)[1]
    pair_count = pair_indices.max() + 1
    # A propagation path is one node pair on one channel.
    path_indices = channel_indices * pair_count + pair_indices
    path_count = channels * pair_count

    # Rician fading. A faded link has a weak direct path, so a person causes less shadowing and more ripple.
    fade_db = 20 * np.log10(np.abs(1 + rng.normal(0, 0.4, (path_count, 2)) @ (1, 1j))).clip(-0.75)[path_indices]
    length_m = np.linalg.norm(network.xy_m[senders] - network.xy_m[receivers], axis=1)
    log_distance_dbm = -45 - 22 * np.log10(np.maximum(length_m, 0.3))
    transmit_gain_db, receive_gain_db = rng.normal(0, 1.5, (2, nodes))
    drift_shape = nodes, _DRIFT_COMPONENT_COUNT
    return Site(
        size_m,
        network,
        links,
        endpoints=np.column_stack([senders, receivers]),
        empty_dbm=log_distance_dbm + fade_db + transmit_gain_db[senders] + receive_gain_db[receivers],
        shadow_db=rng.uniform(4, 9, pair_count)[pair_indices] + 0.7 * fade_db,
        shadow_width_m=rng.uniform(0.13, 0.22, pair_count)[pair_indices],
        ripple_db=1.5 * 10 ** (-fade_db / 30),
        wave_vectors_per_m=rng.normal(0, 3, (path_count, _WAVE_COUNT, 2))[path_indices],
        wave_phase=rng.uniform(0, 2 * np.pi, (path_count, _WAVE_COUNT))[path_indices],
        noise_db=0.5 * 10 ** (-fade_db / 40),
        drift_periods_s=rng.uniform(1500, 6000, drift_shape) * rng.choice([-1, 1], drift_shape),
    )


def convert_paths_to_positions(paths: Float64Array, time_s: Float64Array) -> Positions:
    """Return one row per present person per frame, and one NaN row per empty frame."""
    padded_paths = np.concatenate([paths, np.full((len(paths), 1, 2), np.nan)], axis=1)
    is_selected = np.isfinite(padded_paths).all(2)
    is_selected[:, -1] = ~is_selected.any(1)
    return Positions(time_s[np.nonzero(is_selected)[0]], padded_paths[is_selected])


def _sample_polyline(waypoints_m: Float64Array, step_m: float) -> Float64Array:
    """Return points at intervals of `step_m` along the polyline through `waypoints_m`."""
    path_lengths_m = np.append(0, np.linalg.norm(np.diff(waypoints_m, axis=0), axis=1).cumsum())
    sample_lengths_m = np.arange(0, path_lengths_m[-1], step_m)
    return np.column_stack([np.interp(sample_lengths_m, path_lengths_m, axis_m) for axis_m in waypoints_m.T])


def _distribute_on_perimeter(size_m: tuple[float, float], node_count: int) -> Float64Array:
    """Return node positions: one per corner, and each additional one on the wall with the largest spacing."""
    corners_m = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], float) * size_m
    counts = (np.arange(4) < node_count).astype(int)
    for _ in range(node_count - 4):
        counts[np.argmax(np.tile(size_m, 2) / counts)] += 1
    walls = [np.linspace(corners_m[wall], corners_m[wall + 1], counts[wall], endpoint=False) for wall in range(4)]
    return np.vstack(walls).round(3)
