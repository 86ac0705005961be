"""Selection of the next survey positions, by greedy variance reduction."""

import heapq
from dataclasses import replace

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError
from radioscape.radiomap.maps import RadioMap
from radioscape.radiomap.survey import Points

MAX_SUGGESTIONS = 1000
MAX_CANDIDATES = 200_000
_GAIN_NEIGHBOR_COUNT = 128
_GRAPH_NEIGHBOR_COUNT = 8


def suggest_positions(radio_map: RadioMap, count: int, candidates: Points | None = None) -> Points:
    """Return up to `count` positions, best first, each maximizing the reduction in total variance over `candidates`.

    `candidates` are the reachable points, by default those on the lines between adjacent surveyed positions. A point's
    variance is approximated from its nearest measurement alone. Fewer are returned if no variance remains.
    """
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise InputError(f"count must be 1 to {MAX_SUGGESTIONS}, got {count}")
    if candidates is not None and len(candidates) > MAX_CANDIDATES:
        raise InputError(f"there are {len(candidates):,} candidate points; give at most {MAX_CANDIDATES:,}")
    field = radio_map.require_field()
    surveyed_points = field.detection_model.points
    scale_m = max(surveyed_points.compute_spacing_m(), radio_map.accuracy.median_m)
    cells = (_sample_gabriel_edges(surveyed_points) if candidates is None else candidates).find_unique()[0]
    if not len(cells):
        return cells
    # A longer correlation length than the shadowing's makes a wide gap outweigh a narrow one.
    length_m = max(field.covariance.length_m, 8 * scale_m)

    def compute_variance(distance_m: Float64Array) -> Float64Array:
        return -np.expm1(-2 * distance_m / length_m)

    remaining_variance = compute_variance(surveyed_points.find_nearest(cells, 1)[0][:, 0])
    distance_m, neighbor_index = cells.find_nearest(cells, _GAIN_NEIGHBOR_COUNT)
    neighbor_index = neighbor_index.clip(max=len(cells) - 1)
    variance_if_measured = compute_variance(distance_m)

    def compute_gain(cell: int) -> float:
        return float(np.maximum(remaining_variance[neighbor_index[cell]] - variance_if_measured[cell], 0).sum())

    # Lazy greedy selection: gains never increase, so a candidate that is still best after an update is the maximum.
    gains = np.maximum(remaining_variance[neighbor_index] - variance_if_measured, 0).sum(1)
    queue = sorted(zip((-gains).tolist(), range(len(cells)), strict=True))
    selected_indices = list[int]()
    while queue and len(selected_indices) < count:
        _, cell = heapq.heappop(queue)
        current_gain = compute_gain(cell)
        if current_gain and queue and current_gain < -queue[0][0]:
            heapq.heappush(queue, (-current_gain, cell))
        elif current_gain:
            selected_indices.append(cell)
            np.minimum.at(remaining_variance, neighbor_index[cell], variance_if_measured[cell])
    return cells[np.array(selected_indices, int)]


def _sample_gabriel_edges(surveyed: Points) -> Points:
    """Return points on the edges of the Gabriel graph, which connects neighbors with no other position between them.

    These edges are probably walkable, whereas the area beside them may be a wall, a courtyard or a lake.
    """
    length_m, neighbor_index = surveyed.find_nearest(surveyed, _GRAPH_NEIGHBOR_COUNT + 1)
    is_edge = np.isfinite(length_m) & (length_m > 0)
    endpoints = np.unique(np.sort([is_edge.nonzero()[0], neighbor_index[is_edge]], 0), axis=1)
    starts = surveyed[endpoints[0]]
    step_m = surveyed.xy_m[endpoints[1]] - surveyed.xy_m[endpoints[0]]
    edge_points = [replace(starts, xy_m=starts.xy_m + fraction * step_m) for fraction in np.arange(1, 6) / 6]
    is_gabriel_edge = surveyed.find_nearest(edge_points[2], 1)[0][:, 0] > 0.4995 * np.hypot(*step_m.T)
    return Points.concatenate([points[is_gabriel_edge] for points in edge_points])
