"""Localization by the posterior over a grid of candidate cells that covers the surveyed area.

The RSSI field predicts each transmitter's reading in each cell. A reading's error follows Student's t distribution, and
each scan has an unknown device offset. Cells are grouped into tiles, and a block holds one transmitter's values for
one tile.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from radioscape._core.archive import NamedArrays
from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import fast_log2, jit_vectorize
from radioscape.radiomap.field import Covariance, RssiField, RssiPosterior, TransmitterModel, get_stacked_coordinates
from radioscape.radiomap.localization.votes import LOG_WEIGHT_CUTOFF, Votes, add_votes
from radioscape.radiomap.survey import Points, RssiMatrix

TILE_SIZE = 64
"""The number of adjacent cells in a tile, which is scored or skipped as a unit."""
PADDING_LOG_PRIOR = -30  # of the duplicate cells that fill the last tile
INVERSE_TEMPERATURES = np.array([0.3, 0.45, 0.7, 1], np.float32)
"""The likelihood's exponent for each variant. Values below 1 compensate for errors correlated across transmitters."""

OUT_OF_RANGE_SIGMA_DB = 10.0
_MIN_BLOCK_PROBABILITY = 0.01  # a block is omitted unless some cell's detection probability exceeds this
_PRIOR_READING_COUNT = 10  # pseudo-count that shrinks a variance scale toward its prior
_RSSI_BANDWIDTH_DB = 4.0  # of the kernel that smooths the variance scale over RSSI
_FALSE_DETECTION_PROBABILITY = 0.02  # of a transmitter that is out of range
_MISS_PROBABILITY = 0.1  # of a transmitter that is in range
_MISS_WEIGHT = 0.5  # a miss is weak evidence: the transmitter may be removed, or the device less sensitive
_READING_DOF = 20.0  # degrees of freedom of a reading's error
_OFFSET_SCALE_DB = 3.0
_OFFSET_DOF = 3.0  # heavy-tailed: most devices are close to the survey's device, but a few differ greatly


def build_candidates(points: Points, log_prior: Float64Array | float = 0.0) -> Float64Array:
    """Return the `candidates` array of `add_votes`, of shape (points, 4)."""
    return np.column_stack([np.nan_to_num(points.xy_m), points.zone, np.broadcast_to(log_prior, len(points))])


def split_into_blocks(values: csr_array, threshold: float = 0) -> tuple[IndexArray, IndexArray, Float32Array]:
    """Split `values` of shape (candidates, transmitters) into the blocks that have a value above `threshold`.

    Return each transmitter's offset into the blocks, each block's tile, and the values of shape (blocks, TILE_SIZE).
    """
    entries = values.tocsc().tocoo()
    tile_count = -(-values.shape[0] // TILE_SIZE)
    key = entries.col.astype(np.int64) * tile_count + entries.row // TILE_SIZE
    is_first = np.diff(key, prepend=-1) > 0
    blocks = np.zeros((np.count_nonzero(is_first), TILE_SIZE), np.float32)
    blocks[is_first.cumsum() - 1, entries.row % TILE_SIZE] = entries.data
    is_retained = blocks.max(1) > threshold
    key = key[is_first][is_retained]
    return np.searchsorted(key, np.arange(values.shape[1] + 1) * tile_count), key % tile_count, blocks[is_retained]


def sum_by_tile(blocks: Float32Array, block_tiles: IndexArray, tile_count: int) -> Float32Array:
    """Sum `blocks` of shape (blocks, TILE_SIZE) by `block_tiles`, giving shape (tile_count, TILE_SIZE)."""
    membership = csr_array(
        (np.ones(len(block_tiles), np.float32), (block_tiles, np.arange(len(block_tiles)))),
        (tile_count, len(block_tiles)),
    )
    return np.asarray(membership @ blocks)


def build_candidate_cells(surveyed: Points, resolution_m: float) -> tuple[Points, Float64Array]:
    """Return the cells and their log prior, given unique `surveyed` positions and the k-NN error `resolution_m`."""
    spacing_m = surveyed.compute_spacing_m()
    margin_m = max(1.5 * spacing_m, resolution_m)
    cell_m = max(resolution_m / 3, margin_m / 4.5)
    margin_cells = int(margin_m / cell_m)
    cell_offsets = np.mgrid[:1, -margin_cells : margin_cells + 1, -margin_cells : margin_cells + 1].reshape(3, -1).T
    cell_offsets = cell_offsets[np.linalg.norm(cell_offsets, axis=1) <= margin_m / cell_m]
    occupied = np.unique(np.column_stack([surveyed.zone, np.round(surveyed.xy_m / cell_m)]).astype(np.int64), axis=0)
    zone, column, row = (occupied[:, None] + cell_offsets).reshape(-1, 3).T
    # Sorting into strips 8 cells wide makes each tile approximately square.
    zone, _, row, column = np.unique(np.column_stack([zone, column // 8, row, column]), axis=0).T
    cells = Points(np.column_stack([column, row]) * cell_m, zone, surveyed.zones)
    width_m = 0.7 * np.hypot(spacing_m, 0.6 * resolution_m)
    density = np.exp(-0.5 * (surveyed.find_nearest(cells, 8)[0] / width_m) ** 2).sum(1)
    # The prior follows the surveyed area. It is clipped so that densely surveyed regions are not favored.
    log_prior = np.log(np.clip(density, 1e-3, 2))
    padding = 0, -len(cells) % TILE_SIZE
    padded = cells[np.pad(np.arange(len(cells)), padding, "edge")]
    return padded, np.pad(log_prior, padding, constant_values=PADDING_LOG_PRIOR)


@dataclass(frozen=True)
class CellPredictions:
    """The predicted reading in each cell, as a block for each transmitter and each tile in its range."""

    candidates: Float64Array  # (cells, 4), see `add_votes`
    block_offsets: IndexArray  # (transmitters + 1,)
    block_tiles: IndexArray  # (blocks,)
    rssi_dbm: NDArray[np.float16]  # (blocks, TILE_SIZE), like the next two
    sigma_db: NDArray[np.float16]
    probability: NDArray[np.float16]

    @classmethod
    def from_field(cls, field: RssiField, resolution_m: float, noise_floor_dbm: float) -> Self:
        """Evaluate `field` on a grid whose cell size is derived from `resolution_m`."""
        cells, log_prior = build_candidate_cells(field.detection_model.points, resolution_m)
        block_offsets, block_tiles, probability = split_into_blocks(
            field.detection_model.predict_probability(cells).astype(np.float32), _MIN_BLOCK_PROBABILITY
        )
        rssi_dbm, sigma_db = (
            np.full(probability.shape, fill_value, np.float16)
            for fill_value in (noise_floor_dbm, OUT_OF_RANGE_SIGMA_DB)
        )
        coordinates, building = get_stacked_coordinates(cells)
        for model in field.transmitter_models:
            model_blocks = slice(*block_offsets[model.readings.transmitter : model.readings.transmitter + 2])
            cell = block_tiles[model_blocks, None] * TILE_SIZE + np.arange(TILE_SIZE)
            is_in_building = building[cell] == model.readings.building
            rssi_dbm[model_blocks][is_in_building], sigma_db[model_blocks][is_in_building] = (
                _predict_reading_distribution(model, field.covariance, coordinates[cell[is_in_building]])
            )
        return cls(
            build_candidates(cells, log_prior),
            block_offsets,
            block_tiles,
            rssi_dbm,
            sigma_db,
            probability.astype(np.float16),
        )

    def validate_arrays(self, transmitter_count: int, zone_count: int) -> None:
        """Raise `ValueError` if a shape, dtype or index is invalid. Compiled code does not check bounds."""
        block_count = len(self.block_tiles)
        tile_count = len(self.candidates) // TILE_SIZE
        if not (
            self.candidates.shape == (tile_count * TILE_SIZE, 4)
            and self.rssi_dbm.shape == self.sigma_db.shape == self.probability.shape == (block_count, TILE_SIZE)
            and np.isin(self.candidates[:, 2], range(zone_count)).all()
            and self.candidates.dtype == np.float64
            and self.block_offsets.dtype == self.block_tiles.dtype == np.int64
            and self.rssi_dbm.dtype == self.sigma_db.dtype == self.probability.dtype == np.float16
            and self.block_offsets.shape == (transmitter_count + 1,)
            and (self.block_offsets[0], self.block_offsets[-1], self.block_tiles.ndim) == (0, block_count, 1)
            and (np.diff(self.block_offsets) >= 0).all()
            and 0 <= self.block_tiles.min() <= self.block_tiles.max() < tile_count
        ):
            raise ValueError("the arrays under locator/expected have inconsistent shapes, types or values")

    def to_arrays(self) -> NamedArrays:
        """Return the arrays under their stored keys."""
        return {
            "places": self.candidates,
            "starts": self.block_offsets,
            "tile": self.block_tiles,
            "rssi_dbm": self.rssi_dbm,
            "sigma_db": self.sigma_db,
            "probability": self.probability,
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Invert `to_arrays`, without validation."""
        return cls(
            candidates=arrays["places"],
            block_offsets=arrays["starts"],
            block_tiles=arrays["tile"],
            rssi_dbm=arrays["rssi_dbm"],
            sigma_db=arrays["sigma_db"],
            probability=arrays["probability"],
        )


def _predict_reading_distribution(
    model: TransmitterModel, covariance: Covariance, coordinates: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the mean and standard deviation of a single scan's reading at `coordinates`.

    The variance is rescaled by leave-one-out residuals: it differs by transmitter, and decreases at the noise floor.
    """
    posterior = RssiPosterior(model, covariance)
    rssi_dbm, sigma_db = posterior.predict_approximate(coordinates)
    residual_db, variance = posterior.compute_leave_one_out()
    normalized_squared_residual = np.minimum(residual_db**2 / variance, 9)
    mean_scale = (normalized_squared_residual.sum() + _PRIOR_READING_COUNT) / (
        len(normalized_squared_residual) + _PRIOR_READING_COUNT
    )
    predicted_dbm = model.readings.rssi_dbm - residual_db
    knots_dbm = np.linspace(predicted_dbm.min() - 10, predicted_dbm.max() + 10, 32)
    kernel = np.exp(-0.5 * ((knots_dbm[:, None] - predicted_dbm) / _RSSI_BANDWIDTH_DB) ** 2)
    scale = (kernel @ normalized_squared_residual + _PRIOR_READING_COUNT * mean_scale) / (
        kernel.sum(1) + _PRIOR_READING_COUNT
    )
    # The field's variance is halved; at full weight it would bias fixes away from unsurveyed areas.
    variance = 0.5 * sigma_db**2 + covariance.fading_db**2 + covariance.scan_noise_db**2
    return rssi_dbm, np.sqrt(variance * np.interp(rssi_dbm, knots_dbm, scale))


@dataclass(frozen=True)
class LikelihoodModel:
    """The ensemble member that scores cells by log likelihood, with terms precomputed from `cell_predictions`."""

    cell_predictions: CellPredictions
    terms: Float32Array  # (blocks, 3, TILE_SIZE): mean, precision, and log-likelihood increment of a detection
    empty_scan_scores: Float32Array  # (tiles, TILE_SIZE): log likelihood of a scan with no readings
    block_bounds: Float32Array  # (blocks, 4): midrange and half range of the means, min precision, max increment
    max_empty_scan_scores: Float32Array  # (tiles,)

    @classmethod
    def from_predictions(cls, predictions: CellPredictions) -> Self:
        """Precompute the likelihood terms and their per-block bounds."""
        probability = _FALSE_DETECTION_PROBABILITY + (
            1 - _FALSE_DETECTION_PROBABILITY - _MISS_PROBABILITY
        ) * predictions.probability.astype(np.float32)
        sigma_db = predictions.sigma_db.astype(np.float32)
        miss_scores = _MISS_WEIGHT * np.log1p(-probability)
        miss_scores -= _MISS_WEIGHT * np.log1p(-_FALSE_DETECTION_PROBABILITY)
        empty_scan_scores = sum_by_tile(
            miss_scores.astype(np.float32), predictions.block_tiles, len(predictions.candidates) // TILE_SIZE
        )
        terms = np.stack(
            [predictions.rssi_dbm, sigma_db**-2, np.log(probability / sigma_db) - miss_scores], 1, dtype=np.float32
        )
        low = terms.min(2).T
        high = terms.max(2).T
        block_bounds = np.column_stack([(high[0] + low[0]) / 2, (high[0] - low[0]) / 2, low[1], high[2]])
        return cls(predictions, terms, empty_scan_scores, block_bounds, empty_scan_scores.max(1))

    def accumulate_votes(
        self, rssi_matrix: RssiMatrix, noise_floor_dbm: float, votes: Votes, inverse_temperatures: Float32Array
    ) -> Float32Array:
        """Add each scan's votes to `votes`, and return its device offset in dB relative to the survey."""
        predictions = self.cell_predictions
        offset_db = np.zeros(len(votes), np.float32)
        model_arrays = (
            predictions.candidates,
            predictions.block_offsets,
            predictions.block_tiles,
            self.terms,
            self.empty_scan_scores,
            self.block_bounds,
            self.max_empty_scan_scores,
        )
        _accumulate_votes(
            votes,
            offset_db,
            rssi_matrix.indptr,
            rssi_matrix.indices,
            rssi_matrix.data,
            noise_floor_dbm,
            *model_arrays,
            inverse_temperatures,
        )
        return offset_db


@jit_vectorize
def _compute_student_t_nll(squared_z_score: np.float32, degrees_of_freedom: float) -> np.float32:
    """Return the negative log likelihood of Student's t distribution, up to a constant."""
    return np.float32(0.693 * (degrees_of_freedom + 1) / 2) * (
        fast_log2(np.float32(1) + squared_z_score * np.float32(1 / degrees_of_freedom)) - np.float32(127)
    )


@jit_vectorize
def _compute_robust_weight(error: np.float32, precision: np.float32) -> np.float32:
    """Return a reading's weight in the robust estimate of the device offset."""
    return precision / (np.float32(1) + error * error * precision * np.float32(1 / _READING_DOF))


@jit_vectorize
def _compute_tile_bounds(
    columns: IndexArray,
    rssi_dbm: Float32Array,
    out_of_range_scores: Float32Array,
    block_offsets: IndexArray,
    block_tiles: IndexArray,
    block_bounds: Float32Array,
    empty_scan_scores: Float32Array,
) -> Float32Array:
    """Return an optimistic score for each tile, in which every reading is matched to its own best cell.

    No single cell approaches it. It is -inf for a tile in range of under half as many readings as the best-covered one.
    """
    upper_bounds: Float32Array = empty_scan_scores + out_of_range_scores.sum()
    in_range_counts = np.zeros(len(empty_scan_scores), np.int32)
    offset_db = np.zeros_like(empty_scan_scores)
    weight = np.full_like(empty_scan_scores, _OFFSET_SCALE_DB**-2)
    for reading in range(len(columns)):
        block_range = slice(block_offsets[columns[reading]], block_offsets[columns[reading] + 1])
        reading_dbm = rssi_dbm[reading]
        tiles_in_range = block_tiles[block_range]
        reading_bounds = block_bounds[block_range]
        for block in range(len(tiles_in_range)):
            tile = np.uint32(tiles_in_range[block])
            error = reading_dbm - reading_bounds[block, 0]
            robust_weight = _compute_robust_weight(error, reading_bounds[block, 2])
            offset_db[tile] += robust_weight * error
            weight[tile] += robust_weight
            in_range_counts[tile] += 1
    offset_db /= weight
    for reading in range(len(columns)):
        block_range = slice(block_offsets[columns[reading]], block_offsets[columns[reading] + 1])
        reading_dbm = rssi_dbm[reading]
        tiles_in_range = block_tiles[block_range]
        reading_bounds = block_bounds[block_range]
        for block in range(len(tiles_in_range)):
            tile = np.uint32(tiles_in_range[block])
            error = max(
                abs(reading_dbm - reading_bounds[block, 0] - offset_db[tile]) - reading_bounds[block, 1], np.float32(0)
            )
            upper_bounds[tile] += (
                reading_bounds[block, 3]
                - out_of_range_scores[reading]
                - _compute_student_t_nll(error * error * reading_bounds[block, 2], _READING_DOF)
            )
    min_in_range_count = max(in_range_counts.max() / 2, 1)
    for index in range(len(upper_bounds)):
        if in_range_counts[index] < min_in_range_count:
            upper_bounds[index] = -np.inf
    return upper_bounds


@jit_vectorize
def _score_tile(
    score: Float32Array,
    workspace: Float32Array,
    rssi_dbm: Float32Array,
    out_of_range_scores: Float32Array,
    blocks: IndexArray,
    terms: Float32Array,
) -> None:
    """Add each cell's log likelihood to `score`. `blocks` has -1 for a reading that is out of the tile's range.

    `workspace` has shape (2, TILE_SIZE). On return, its first row holds each cell's device offset in dB.
    """
    cells = len(score)  # with a constant length, the loops would be unrolled instead of vectorized
    offset_db = workspace[0]
    weight = workspace[1]
    out_of_range_total = np.float32(0)
    for cell in range(cells):
        offset_db[cell] = 0
        weight[cell] = _OFFSET_SCALE_DB**-2
    for reading in range(len(blocks)):
        reading_dbm = rssi_dbm[reading]
        block = blocks[reading]
        if block < 0:
            out_of_range_total += out_of_range_scores[reading]
            continue
        for cell in range(cells):
            error = reading_dbm - terms[block, 0, cell]
            robust_weight = _compute_robust_weight(error, terms[block, 1, cell])
            offset_db[cell] += robust_weight * error
            weight[cell] += robust_weight
    for cell in range(cells):
        offset_db[cell] /= weight[cell]
        score[cell] += out_of_range_total - _compute_student_t_nll(
            offset_db[cell] ** 2 * np.float32(_OFFSET_SCALE_DB**-2), _OFFSET_DOF
        )
    for reading in range(len(blocks)):
        reading_dbm = rssi_dbm[reading]
        block = blocks[reading]
        if block >= 0:
            for cell in range(cells):
                error = reading_dbm - terms[block, 0, cell] - offset_db[cell]
                score[cell] += terms[block, 2, cell] - _compute_student_t_nll(
                    error * error * terms[block, 1, cell], _READING_DOF
                )


@jit_vectorize
def _find_blocks(
    blocks: IndexArray, first_blocks: IndexArray, end_blocks: IndexArray, block_tiles: IndexArray, target_tile: int
) -> None:
    """Set `blocks` to each reading's block in `target_tile`, or -1. The searches are interleaved to hide latency."""
    is_dense = True  # typical of a small site, where each transmitter has a block for every tile
    for reading in range(len(blocks)):
        blocks[reading] = first_blocks[reading] + target_tile
        is_dense &= blocks[reading] < end_blocks[reading] and block_tiles[blocks[reading]] == target_tile
    if is_dense:
        return
    max_block_count = 0
    for reading in range(len(blocks)):
        blocks[reading] = first_blocks[reading] - 1
        max_block_count = max(max_block_count, end_blocks[reading] - first_blocks[reading])
    for power in range(int(np.log2(max_block_count)), -1, -1):
        for reading in range(len(blocks)):
            probe = np.uint64(max(min(blocks[reading] + (1 << power), end_blocks[reading] - 1), 0))
            blocks[reading] += (np.int64(probe) - blocks[reading]) * (block_tiles[probe] <= target_tile)
    for reading in range(len(blocks)):
        if (
            not first_blocks[reading] <= blocks[reading] < end_blocks[reading]
            or block_tiles[blocks[reading]] != target_tile
        ):
            blocks[reading] = -1


@jit_vectorize
def _count_above(score: Float32Array, threshold: np.float32) -> int:
    count = np.int32(0)
    for cell in range(len(score)):
        count += score[cell] > threshold
    return int(count)


@jit_vectorize
def _accumulate_votes(
    votes: Votes,
    scan_offset_db: Float32Array,
    scan_offsets: IndexArray,
    transmitter: IndexArray,
    scan_dbm: Float32Array,
    noise_floor_dbm: float,
    candidates: Float64Array,
    block_offsets: IndexArray,
    block_tiles: IndexArray,
    terms: Float32Array,
    empty_scan_scores: Float32Array,
    block_bounds: Float32Array,
    max_empty_scan_scores: Float32Array,
    inverse_temperatures: Float32Array,
) -> None:
    """Score tiles in descending order of their bound, until no remaining tile can receive a vote."""
    score = np.empty_like(empty_scan_scores)
    workspace = np.empty((2, TILE_SIZE), np.float32)
    margin = np.float32(LOG_WEIGHT_CUTOFF) / inverse_temperatures.min()
    candidate_scores = np.empty(empty_scan_scores.size, np.float32)
    candidate_indices = np.empty(empty_scan_scores.size, np.uint32)
    for scan in range(len(votes)):
        readings = slice(scan_offsets[scan], scan_offsets[scan + 1])
        columns = transmitter[readings]
        rssi_dbm = scan_dbm[readings]
        out_of_range_scores = np.empty_like(rssi_dbm)
        spans = np.empty((3, len(columns)), np.int64)
        first_blocks = spans[0]
        end_blocks = spans[1]
        blocks = spans[2]
        for reading in range(len(columns)):
            first_blocks[reading] = block_offsets[columns[reading]]
            end_blocks[reading] = block_offsets[columns[reading] + 1]
            squared_z_score = np.float32((max(rssi_dbm[reading] - noise_floor_dbm, 0) / OUT_OF_RANGE_SIGMA_DB) ** 2)
            out_of_range_scores[reading] = np.log(
                _FALSE_DETECTION_PROBABILITY / OUT_OF_RANGE_SIGMA_DB
            ) - _compute_student_t_nll(squared_z_score, _READING_DOF)
        upper_bounds = _compute_tile_bounds(
            columns, rssi_dbm, out_of_range_scores, block_offsets, block_tiles, block_bounds, max_empty_scan_scores
        )
        best_score = np.float32(-np.inf)
        has_candidates = np.zeros(len(upper_bounds), np.bool_)
        for _ in range(len(upper_bounds)):
            tile = int(upper_bounds.argmax())
            if not upper_bounds[tile] > best_score - margin:
                break
            tile_scores = score[tile]
            upper_bounds[tile] = -np.inf
            for cell in range(len(tile_scores)):
                tile_scores[cell] = empty_scan_scores[tile, cell]
            _find_blocks(blocks, first_blocks, end_blocks, block_tiles, tile)
            _score_tile(tile_scores, workspace, rssi_dbm, out_of_range_scores, blocks, terms)
            has_candidates[tile] = _count_above(tile_scores, best_score - margin) > 0
            if _count_above(tile_scores, best_score):
                best_score = tile_scores.max()
                scan_offset_db[scan] = workspace[0, tile_scores.argmax()]
        count = 0
        for tile in range(len(upper_bounds)):
            for cell in range(TILE_SIZE if has_candidates[tile] else 0):
                candidate_scores[count] = score[tile, cell] - best_score
                candidate_indices[count] = tile * TILE_SIZE + cell
                count += score[tile, cell] > best_score - margin
        add_votes(votes[scan], candidate_scores[:count], candidate_indices[:count], candidates, inverse_temperatures)
