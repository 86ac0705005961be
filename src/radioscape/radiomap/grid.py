"""Evaluation of a radio map on a square grid over the surveyed area."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.results import Levels
from radioscape.radiomap.survey import Points, Survey, make_transmitter_key

PredictFunction = Callable[[Points, Sequence[str]], Levels]
"""`RadioMap.predict`, or a function with the same signature."""

MIN_DETECTION_PROBABILITY = 0.1
"""Below this detection probability, a predicted RSSI is uninformative and is masked."""
MAX_CELLS = 1_000_000
_MAX_BOUNDING_BOX_CELLS = 20 * MAX_CELLS  # before the cells far from the survey are removed
_MAX_BATCH_VALUES = 2**23  # points times transmitters


@dataclass(frozen=True)
class MapGrid:
    """Square cells whose edges are integer multiples of `cell_m`, so that floors are aligned."""

    centers: Points  # sorted by zone, y and x
    cell_m: float

    def rasterize(self, values: NDArray[Any], zone: int) -> tuple[Float64Array, tuple[float, float, float, float]]:
        """Return the `values` of `zone` as a (y, x) image, NaN outside the grid, and its extent for `imshow`."""
        is_in_zone = self.centers.zone == zone
        index = np.floor(self.centers.xy_m[is_in_zone] / self.cell_m).astype(np.int64)
        low = index.min(0)
        high = index.max(0) + 1
        image = np.full((high - low)[::-1], np.nan)
        image[*(index - low).T[::-1]] = values[is_in_zone]
        left, bottom = low * self.cell_m
        right, top = high * self.cell_m
        return image, (left, right, bottom, top)


@dataclass(frozen=True)
class Coverage:
    """Per-point coverage. Where no transmitter is likely to be detected, the server is -1 and the values are NaN."""

    best_server: IndexArray  # index into the requested transmitters
    strongest_dbm: Float64Array  # RSSI of the best server
    uncertainty_db: Float64Array  # mean standard deviation over transmitters, weighted by detection probability

    @classmethod
    def from_levels(cls, levels: Levels) -> "Coverage":
        """Compute the coverage at each point of `levels`."""
        probability = np.where(np.isnan(levels.rssi_dbm), 0, np.nan_to_num(levels.heard_probability))
        # A strong but rarely detected transmitter is not eligible as a server.
        can_serve = probability >= np.maximum(probability.max(1, keepdims=True) / 2, MIN_DETECTION_PROBABILITY)
        best_column = np.where(can_serve, levels.rssi_dbm, -np.inf).argmax(1)
        is_served = can_serve.any(1)
        weight = np.where(is_served, probability.sum(1), np.nan)
        return cls(
            np.where(is_served, best_column, -1),
            np.where(is_served, levels.rssi_dbm[np.arange(len(best_column)), best_column], np.nan),
            np.nansum(probability * levels.sigma_db, axis=1) / weight,
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Coverage"]) -> "Coverage":
        """Concatenate the coverage of consecutive batches of points."""
        return cls(*map(np.concatenate, zip(*(vars(batch).values() for batch in batches), strict=True)))


def select_zones(survey: Survey, floor: str | None = None, building: str | None = None) -> list[int]:
    """Return the indices of the zones with coordinates, filtered by `floor` and `building` if they are not None."""
    zones = survey.points.zones
    selected_zones: list[int] = np.unique(survey.points.zone[~np.isnan(survey.points.xy_m[:, 0])]).tolist()
    for key, requested_name in (("building", building), ("floor", floor)):
        if requested_name is not None:
            names = [name for name in dict.fromkeys(zones[index].to_dict()[key] for index in selected_zones) if name]
            if requested_name not in names:
                raise InputError(f"there is no {key} {requested_name!r}; the map has {', '.join(names) or 'none'}")
            selected_zones = [index for index in selected_zones if zones[index].to_dict()[key] == requested_name]
    return selected_zones


def select_transmitters(survey: Survey, names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` as the survey writes them, or all transmitters if `names` is empty."""
    name_by_key = {make_transmitter_key(name): name for name in survey.scans.transmitters}
    for name in names:
        if make_transmitter_key(name) not in name_by_key:
            close_matches = [
                name_by_key[key] for key in get_close_matches(make_transmitter_key(name), name_by_key, cutoff=0)
            ]
            raise InputError(f"there is no transmitter {name!r}; the closest matches are {', '.join(close_matches)}")
    return tuple(dict.fromkeys(name_by_key[make_transmitter_key(name)] for name in names)) or survey.scans.transmitters


def build_grid(
    survey: Survey,
    zones: Sequence[int],
    target_cell_count: int,
    cell_m: float | None = None,
    max_distance_m: float | None = None,
) -> MapGrid:
    """Return the cells of `zones` within `max_distance_m` of a surveyed position.

    If `cell_m` is None, a round size is chosen that gives at most about `target_cell_count` cells.
    """
    positions = survey.points.find_unique()[0]
    trees = {zone: KDTree(positions.xy_m[positions.zone == zone]) for zone in select_zones(survey)}
    max_distance_m, margin_m = (
        (max_distance_m, max_distance_m) if max_distance_m else _estimate_distance_and_margin_m(list(trees.values()))
    )
    sides_m = np.array([trees[zone].maxes - trees[zone].mins + 2 * margin_m for zone in zones])
    cell_m = cell_m or _round_up_cell_size(np.sqrt(sides_m.prod(1).sum() / target_cell_count))
    size_error = InputError(f"cells of {cell_m:g} m are too small for this site: a grid has at most {MAX_CELLS:,}")
    if (sides_m / cell_m + 1).prod(1).sum() > _MAX_BOUNDING_BOX_CELLS:
        raise size_error
    max_distance_m = max(max_distance_m, 0.71 * cell_m)  # half the diagonal, to include each position's cell
    centers_by_zone = [_compute_cell_centers_m(trees[zone], cell_m, max_distance_m, margin_m) for zone in zones]
    counts = [len(centers_m) for centers_m in centers_by_zone]
    if sum(counts) > MAX_CELLS:
        raise size_error
    return MapGrid(Points(np.concatenate(centers_by_zone), np.repeat(zones, counts), survey.points.zones), cell_m)


def predict_in_batches(predict: PredictFunction, points: Points, transmitters: Sequence[str]) -> Iterator[Levels]:
    """Yield predictions for batches of `points`, to bound memory use. There is at least one batch."""
    batch_size = max(_MAX_BATCH_VALUES // len(transmitters), 1)
    for start in range(0, max(len(points), 1), batch_size):
        yield predict(points[start : start + batch_size], transmitters)


def compute_coverage(predict: PredictFunction, points: Points, transmitters: Sequence[str]) -> Coverage:
    """Return the coverage of `transmitters` at `points`."""
    return Coverage.concatenate(
        [Coverage.from_levels(levels) for levels in predict_in_batches(predict, points, transmitters)]
    )


def mask_undetected_rssi(levels: Levels) -> NDArray[np.float32]:
    """Return the RSSI, with NaN where the detection probability is below `MIN_DETECTION_PROBABILITY`."""
    return np.where(levels.heard_probability >= MIN_DETECTION_PROBABILITY, levels.rssi_dbm, np.float32(np.nan))


def compute_color_range(values: NDArray[Any], view: str) -> tuple[float, float]:
    """Return color scale limits from percentiles of `values`, so that outliers do not widen the scale."""
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [0.2, 99.9]) if len(values) else (0.0, 0.0)
    return float(low), float(max(high, low + (0.5 if view == "uncertainty" else 6)))


def wrap_with_interpolator(predict: PredictFunction, survey: Survey, name: str) -> PredictFunction:
    """Return a function that takes the RSSI from interpolator `name`, and sigma and probability from `predict`."""
    from radioscape.radiomap.interpolation import interpolate

    return lambda points, names: replace(predict(points, names), rssi_dbm=interpolate(survey, points, name, names))


def _estimate_distance_and_margin_m(trees: Sequence[KDTree]) -> tuple[float, float]:
    """Return a distance that spans the gaps between adjacent positions, and the margin around the bounding box.

    The margin renders a walked line as a band, without extending far through a room's walls.
    """
    gaps_m = np.concatenate([np.asarray(tree.query(tree.data, [3])[0]).ravel() for tree in trees])
    gaps_m = gaps_m[np.isfinite(gaps_m)]
    diagonal_m = np.median([np.linalg.norm(tree.maxes - tree.mins) for tree in trees])
    margin_m = max(0.03 * float(diagonal_m), 0.5)
    gap_distance_m = 1.2 * np.percentile(gaps_m, 90) if len(gaps_m) else diagonal_m / 2
    return float(max(gap_distance_m, margin_m, 1.0)), margin_m


def _compute_cell_centers_m(tree: KDTree, cell_m: float, max_distance_m: float, margin_m: float) -> Float64Array:
    low = np.floor((tree.mins - margin_m) / cell_m)
    high = np.ceil((tree.maxes + margin_m) / cell_m)
    x_m, y_m = ((np.arange(*bounds) + 0.5) * cell_m for bounds in zip(low, high, strict=True))
    centers_m: Float64Array = np.column_stack([np.tile(x_m, len(y_m)), np.repeat(y_m, len(x_m))])
    return centers_m[np.isfinite(tree.query(centers_m, distance_upper_bound=max_distance_m)[0])]


def _round_up_cell_size(length_m: float) -> float:
    decade = 10 ** np.floor(np.log10(length_m))
    return float(min(step * decade for step in (1, 2, 2.5, 4, 5, 8, 10) if step * decade >= length_m).round(6))
