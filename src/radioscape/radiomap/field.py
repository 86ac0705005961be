"""The RSSI field: a Gaussian process per transmitter, whose mean is a path-loss model with an unknown source.

Readings are averaged by position and grouped by transmitter and building. Path-loss parameters, including the source
position, are sampled from their posterior, and a covariance shared by the whole site models the residuals. A separate
nearest-neighbor model gives the detection probability.

`coordinates` are arrays of shape (points, 3): x and y in meters, and the floor index within the building.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dtrtri
from scipy.sparse import csr_array

from radioscape._core.archive import NamedArrays
from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import Number, fast_exp, fast_log, jit_vectorize
from radioscape.radiomap.results import Levels
from radioscape.radiomap.survey import Points, Survey, rank_transmitters

__all__ = ["RssiField", "fit_field"]

POWER_PRIOR_SIGMA_DB = 30.0  # standard deviation of the prior on a transmitter's power
_LONG_RANGE_FRACTION = 0.4  # of the shadowing variance; models antenna patterns and building geometry
_DETECTION_NEIGHBOR_COUNT = 16

POSTERIOR_SAMPLE_COUNT = 24  # path-loss samples retained per transmitter
_PROPOSAL_COUNT = 512  # prior samples drawn for importance sampling
_FLOOR_HEIGHT_M = 3.5
_PRIOR_HEIGHT_M = 3.0  # minimum prior median of a source's height
_PRIOR_LOSS_DB = np.array([22.0, 6.0])  # per decade of distance, and per floor
_PRIOR_LOSS_SIGMA_DB = np.array([7.0, 4.0])

_POINT_BATCH_SIZE = 1024
_EXACT_SIGMA_POINT_COUNT = 64  # points at which `predict_approximate` computes the exact standard deviation
_POSTERIOR_CACHE_SIZE = 64
_MAX_CACHED_READINGS = 256  # bounds the cache, which all maps of a process share, to 36 MB
_MAX_STORED_READINGS = 6000  # per model in a file; a build downsamples to _MAX_FITTED_READINGS, or to one per floor
_MAX_FITTED_READINGS = 600
_COVARIANCE_TRANSMITTER_COUNT = 24  # the covariance is fitted to the transmitters with the most readings
_COVARIANCE_READING_COUNT = 250  # per transmitter

PathLossSamples = Float64Array
"""Path-loss parameters of shape (samples, 7). Columns 0 to 2 are the source's coordinates. Columns 3 and 4 are the
logarithms of its height and of the range at which the RSSI reaches the noise floor, in meters. Columns 5 and 6 are the
losses in dB per decade of distance and per floor."""


@dataclass(frozen=True)
class TransmitterReadings:
    """Mean readings of one transmitter in one building. Coordinates of different buildings may be unrelated."""

    transmitter: int
    building: int
    coordinates: Float64Array  # (readings, 3)
    rssi_dbm: Float64Array
    position_counts: Float64Array  # number of positions averaged in each reading
    scan_counts: Float64Array

    def __len__(self) -> int:
        return len(self.rssi_dbm)

    def downsample(self, max_count: int) -> "TransmitterReadings":
        """Merge adjacent readings to at most `max_count`, or one per floor. A Gaussian process has cubic cost."""
        if len(self) <= max_count:
            return self
        cell_m = np.ptp(self.coordinates[:, :2], axis=0).max() / max_count
        while (group := assign_cells(self.coordinates, cell_m)).max() >= max(
            max_count, np.ptp(self.coordinates[:, 2]) + 1
        ):
            cell_m *= max(1.1, (group.max() / max_count) ** 0.5)
        position_counts, scan_counts = (
            np.bincount(group, values).astype(float) for values in (self.position_counts, self.scan_counts)
        )
        *coordinates, rssi_dbm = (
            np.bincount(group, self.position_counts * values) / position_counts
            for values in (*self.coordinates.T, self.rssi_dbm)
        )
        return TransmitterReadings(
            self.transmitter,
            self.building,
            np.column_stack(coordinates).round(6),
            rssi_dbm,
            position_counts,
            scan_counts,
        )


def assign_cells(coordinates: Float64Array, cell_m: float) -> IndexArray:
    """Return each point's index among the occupied cells of side `cell_m`. Column 2 separates floors or zones."""
    keys = ((coordinates - coordinates.min(0)) // (cell_m or 1, cell_m or 1, 1)).astype(np.int64)
    return np.unique(np.ravel_multi_index(tuple(keys.T), tuple(keys.max(0) + 1)), return_inverse=True)[1]


def get_stacked_coordinates(points: Points) -> tuple[Float64Array, IndexArray]:
    """Return each point's coordinates and building index. Floors are assumed to be sorted and to share their axes."""
    zones_by_building: dict[str, list[int]] = {}
    for index, zone in enumerate(points.zones):
        zones_by_building.setdefault(zone.building, []).append(index)
    building, floor_index = np.empty((2, len(points.zones)), int)
    for zone_indices in zones_by_building.values():
        building[zone_indices] = zone_indices[0]
        floor_index[zone_indices] = range(len(zone_indices))
    return np.column_stack([points.xy_m, floor_index[points.zone]]), building[points.zone]


def sum_by_group(group: IndexArray, values: csr_array) -> csr_array:
    """Return the sum of the rows of `values` for each index in `group`."""
    rows = np.arange(len(group))
    sums: csr_array = csr_array((np.ones(len(group)), (group, rows))) @ values
    sums.sort_indices()
    return sums


def iter_transmitter_readings(survey: Survey) -> Iterator[TransmitterReadings]:
    """Yield the readings of each transmitter and building, averaged by position."""
    points, position_index = survey.points.find_unique()
    coordinates, building = get_stacked_coordinates(points)
    sums, counts = (
        sum_by_group(position_index, matrix).tocsc()
        for matrix in (survey.scans.rssi_matrix, survey.scans.rssi_matrix.astype(bool))
    )
    for transmitter in range(counts.shape[1]):
        entries = slice(*counts.indptr[transmitter : transmitter + 2])
        detected_positions = counts.indices[entries]
        scan_counts = counts.data[entries]
        rssi_dbm = sums[:, [transmitter]].toarray()[detected_positions, 0] / scan_counts
        for building_index in np.unique(building[detected_positions]):
            is_in_building = building[detected_positions] == building_index
            yield TransmitterReadings(
                transmitter,
                int(building_index),
                coordinates[detected_positions[is_in_building]],
                rssi_dbm[is_in_building],
                np.ones(is_in_building.sum()),
                scan_counts[is_in_building],
            )


@dataclass(frozen=True)
class Covariance:
    """Covariance of exponentially correlated shadowing (Gudmundson, 1991), fading and per-scan noise.

    It depends on the site's walls, so all transmitters of a site share it.
    """

    length_m: float
    shadowing_db: float = 4.0
    fading_db: float = 3.0
    scan_noise_db: float = 2.5
    length_floors: float = 1.0  # vertical correlation length, in floors

    def compute_matrix(self, first: Float64Array, second: Float64Array) -> Float64Array:
        """Return the shadowing covariance between two sets of coordinates, plus the prior variance of the power."""
        return _compute_kernel_matrix(
            self._normalize_coordinates(first, second),
            self._normalize_coordinates(second, second),
            self.shadowing_db**2,
            False,
        )

    def compute_cholesky(self, readings: TransmitterReadings) -> Float64Array:
        """Return the lower Cholesky factor of the covariance of `readings`."""
        normalized = self._normalize_coordinates(readings.coordinates, readings.coordinates)
        matrix = _compute_kernel_matrix(normalized, normalized, self.shadowing_db**2, True)
        matrix.flat[:: len(matrix) + 1] += (
            self.fading_db**2 / readings.position_counts + self.scan_noise_db**2 / readings.scan_counts
        )
        return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)

    def multiply_vector(
        self, query: Float64Array, training: Float64Array, weight: Float64Array
    ) -> tuple[Float64Array, Float32Array]:
        """Return `compute_matrix(query, training) @ weight`, accumulated in single precision.

        Also return each query point's squared distance to the nearest training point, in correlation lengths.
        """
        first, second = (
            self._normalize_coordinates(coordinates, training).astype(np.float32) for coordinates in (query, training)
        )
        product, min_squared_distance = _multiply_kernel_vector(first, second, weight.astype(np.float32))
        return self.shadowing_db**2 * product.astype(
            float
        ) + POWER_PRIOR_SIGMA_DB**2 * weight.sum(), min_squared_distance

    def _normalize_coordinates(self, coordinates: Float64Array, reference: Float64Array) -> Float64Array:
        """Return the offsets from `reference[0]` in correlation lengths, of shape (3, points)."""
        return np.ascontiguousarray(
            ((coordinates - reference[0]) / (self.length_m, self.length_m, self.length_floors)).T
        )

    def to_array(self) -> Float64Array:
        """Return the parameters in their stored order, which is the constructor's."""
        return np.array([self.length_m, self.shadowing_db, self.fading_db, self.scan_noise_db, self.length_floors])


@jit_vectorize
def _compute_correlation(squared_distance: Number) -> Number:
    """Return the correlation at a normalized distance. The exponent is clamped because subnormal numbers are slow."""
    bounded = np.minimum(squared_distance, np.float32(800))
    long_range = fast_exp(bounded * np.float32(-1 / 16))
    short_range = fast_exp(-np.sqrt(bounded))
    correlation: Number = short_range + np.float32(_LONG_RANGE_FRACTION) * (long_range - short_range)
    return correlation


@jit_vectorize
def _compute_kernel_matrix(
    first: Float64Array, second: Float64Array, variance: float, upper_only: bool
) -> Float64Array:
    matrix = np.zeros((first.shape[1], second.shape[1]))
    for row in range(len(matrix)):
        x = first[0, row]
        y = first[1, row]
        floor_index = first[2, row]
        for column in range(np.uint64(row if upper_only else 0), np.uint64(second.shape[1])):
            squared_distance = (
                (x - second[0, column]) ** 2 + (y - second[1, column]) ** 2 + (floor_index - second[2, column]) ** 2
            )
            matrix[row, column] = variance * _compute_correlation(squared_distance) + POWER_PRIOR_SIGMA_DB**2
    return matrix


@jit_vectorize
def _multiply_kernel_vector(
    query: Float32Array, training: Float32Array, weight: Float32Array
) -> tuple[Float32Array, Float32Array]:
    product = np.zeros_like(query[0])
    min_squared_distance = np.full_like(query[0], np.inf)
    for index in range(len(weight)):
        x = training[0, index]
        y = training[1, index]
        floor_index = training[2, index]
        coefficient = weight[index]
        for point in range(len(product)):
            squared_distance = (
                (x - query[0, point]) ** 2 + (y - query[1, point]) ** 2 + (floor_index - query[2, point]) ** 2
            )
            product[point] += coefficient * _compute_correlation(squared_distance)
            min_squared_distance[point] = min(min_squared_distance[point], squared_distance)
    return product, min_squared_distance


def whiten_values(cholesky_factor: Float64Array, values: Float64Array) -> Float64Array:
    """Return L⁻¹ `values`, where L is the lower Cholesky factor of their covariance."""
    return solve_triangular(cholesky_factor, values, lower=True, check_finite=False)


def fit_covariance(residuals: Sequence[TransmitterReadings], prior: Covariance) -> Covariance:
    """Return the MAP covariance of the path-loss `residuals`. `prior` dominates only if there are few readings."""
    from scipy.optimize import minimize

    log_prior_mean = np.log(prior.to_array())

    def compute_cost(log_parameters: Float64Array) -> float:
        total = np.sum((log_parameters - log_prior_mean) ** 2) / (2 * 0.5**2)
        for readings in residuals:
            cholesky_factor = Covariance(*np.exp(log_parameters)).compute_cholesky(readings)
            total += (
                np.sum(whiten_values(cholesky_factor, readings.rssi_dbm) ** 2) / 2
                + np.log(cholesky_factor.diagonal()).sum()
            )
        return float(total) / sum(map(len, residuals))

    bounds = [(value - 3, value + 3) for value in log_prior_mean]
    result = minimize(
        compute_cost, log_prior_mean, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-4, "eps": 1e-5}
    )
    return Covariance(*np.exp(result.x).tolist())


@dataclass(frozen=True)
class DetectionModel:
    """Detection probability, as the distance-weighted detection fraction of the nearest positions in the zone."""

    points: Points
    detection_fraction: csr_array  # (positions, transmitters)

    @classmethod
    def from_survey(cls, survey: Survey) -> Self:
        """Compute the fraction of scans at each position that detected each transmitter."""
        points, position_index = survey.points.find_unique()
        detection_fraction = sum_by_group(position_index, survey.scans.rssi_matrix.astype(bool)).multiply(
            1 / np.bincount(position_index)[:, None]
        )
        return cls(points, csr_array(detection_fraction))

    def predict_probability(self, points: Points) -> csr_array:
        """Return the detection probability, of shape (points, transmitters)."""
        distance_m, neighbor_index = self.points.find_nearest(points, _DETECTION_NEIGHBOR_COUNT)
        is_neighbor = np.isfinite(distance_m)
        width_m = np.where(is_neighbor, distance_m, 0)[:, :4].max(1, keepdims=True) + 1e-6
        weight = np.exp(-1.5 * distance_m / width_m)
        weight /= np.maximum(weight.sum(1, keepdims=True), 1e-30)
        rows = is_neighbor.nonzero()[0]
        weight_matrix = csr_array(
            (weight[is_neighbor], (rows, neighbor_index[is_neighbor])), (len(points), len(self.points))
        )
        probability: csr_array = weight_matrix @ self.detection_fraction
        return probability


@jit_vectorize
def _compute_loss_terms(
    samples: PathLossSamples, axes: Float64Array, loss_per_decade: Float64Array, loss_per_floor: Float64Array
) -> Float64Array:
    """Return the distance loss plus the floor loss, of shape (samples, points). `axes` has shape (3, points)."""
    terms = np.empty((len(samples), axes.shape[1]))
    for sample in range(len(samples)):
        x_m = samples[sample, 0]
        y_m = samples[sample, 1]
        floor_index = samples[sample, 2]
        height_m2 = np.exp(2 * samples[sample, 3])
        range_m2 = np.exp(2 * samples[sample, 4])
        log_coefficient = loss_per_decade[sample] * -0.25 / np.log(10)
        floor_coefficient = loss_per_floor[sample]
        for point in range(axes.shape[1]):
            floor_difference = abs(axes[2, point] - floor_index)
            squared_m2 = (
                (axes[0, point] - x_m) ** 2 + (axes[1, point] - y_m) ** 2 + (_FLOOR_HEIGHT_M * floor_difference) ** 2
            )
            range_ratio = np.float32(range_m2) / np.float32(squared_m2 + height_m2)
            terms[sample, point] = (
                log_coefficient * fast_log(range_ratio * range_ratio + np.float32(1))
                + floor_coefficient * floor_difference
            )
    return terms


def compute_path_gain_db(samples: PathLossSamples, coordinates: Float64Array) -> Float64Array:
    """Return the path gain up to a constant per sample, of shape (points, samples)."""
    return _compute_loss_terms(samples, np.ascontiguousarray(coordinates.T), -samples[:, 5], -samples[:, 6]).T


def sample_path_loss_models(
    readings: TransmitterReadings, cholesky_factor: Float64Array, spacing_m: float, rng: np.random.Generator
) -> PathLossSamples:
    """Draw `POSTERIOR_SAMPLE_COUNT` posterior samples by importance sampling, with the losses marginalized.

    The prior centers a source on a strong reading, at a scale between half of `spacing_m` and the readings' extent.
    """
    strength = np.exp((readings.rssi_dbm - readings.rssi_dbm.max()) / 8)
    extent_m = np.hypot(*readings.coordinates[:, :2].std(0)) + 2 * spacing_m
    samples = np.zeros((_PROPOSAL_COUNT, 7))
    samples[:, :3] = rng.choice(readings.coordinates, _PROPOSAL_COUNT, p=strength / strength.sum())
    offset_sigma_m = np.geomspace(max(spacing_m / 2, extent_m / 50), extent_m, _PROPOSAL_COUNT)
    samples[:, :2] += rng.normal(0, offset_sigma_m[:, None], (_PROPOSAL_COUNT, 2))
    samples[:, 3] = rng.normal(np.log(max(_PRIOR_HEIGHT_M, extent_m / 30)), 0.5, _PROPOSAL_COUNT)
    samples[:, 4] = rng.normal(np.log(2 * extent_m), 0.8, _PROPOSAL_COUNT)
    samples[:, 5:], log_evidence = _fit_losses(samples, readings, cholesky_factor)
    weight = np.cumsum(np.exp(log_evidence - log_evidence.max()))
    resampled: PathLossSamples = samples[
        np.searchsorted(weight, weight[-1] * (np.arange(POSTERIOR_SAMPLE_COUNT) + 0.5) / POSTERIOR_SAMPLE_COUNT)
    ]
    return resampled


def _fit_losses(
    samples: PathLossSamples, readings: TransmitterReadings, cholesky_factor: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return each sample's two losses and its log evidence, by Bayesian linear regression."""
    decades = _compute_loss_terms(
        samples, np.ascontiguousarray(readings.coordinates.T), np.ones(len(samples)), np.zeros(len(samples))
    ).T
    distance_feature = -whiten_values(cholesky_factor, decades - decades.mean(0))
    unique_floors, floor_index = np.unique(samples[:, 2], return_inverse=True)
    floor_difference = np.abs(readings.coordinates[:, 2:] - unique_floors)
    floor_feature = -whiten_values(cholesky_factor, floor_difference - floor_difference.mean(0))
    cross_product = np.einsum("pl,pl->l", distance_feature, floor_feature[:, floor_index])
    products = [
        [np.einsum("pl,pl->l", distance_feature, distance_feature), cross_product],
        [cross_product, np.sum(floor_feature**2, 0)[floor_index]],
    ]
    precision = np.transpose(products) + np.diag(_PRIOR_LOSS_SIGMA_DB**-2)
    whitened_rssi = whiten_values(cholesky_factor, readings.rssi_dbm - readings.rssi_dbm.mean())
    information_vector = (
        np.column_stack([whitened_rssi @ distance_feature, (whitened_rssi @ floor_feature)[floor_index]])
        + _PRIOR_LOSS_DB / _PRIOR_LOSS_SIGMA_DB**2
    )
    losses_db = np.linalg.solve(precision, information_vector[..., None])[..., 0]
    return losses_db, (np.sum(losses_db * information_vector, 1) - np.linalg.slogdet(precision)[1]) / 2


@dataclass(frozen=True, eq=False)
class TransmitterModel:
    """The readings and path-loss samples of one transmitter in one building."""

    readings: TransmitterReadings
    path_loss_samples: PathLossSamples


class RssiPosterior:
    """The posterior RSSI of one transmitter model. It holds a Cholesky factor, so it is constructed on demand."""

    def __init__(self, model: TransmitterModel, covariance: Covariance) -> None:
        self._training_coordinates = model.readings.coordinates
        self._path_loss_samples = model.path_loss_samples
        self._covariance = covariance
        self._cholesky_factor = covariance.compute_cholesky(model.readings)
        residual_db = model.readings.rssi_dbm[:, None] - compute_path_gain_db(
            model.path_loss_samples, self._training_coordinates
        )
        self._power_dbm = residual_db.mean(0)  # (samples,)
        self._whitened_residuals = whiten_values(self._cholesky_factor, residual_db - self._power_dbm)
        self._dual_coefficients = solve_triangular(
            self._cholesky_factor, self._whitened_residuals.mean(1), "T", lower=True, check_finite=False
        )

    def predict(self, coordinates: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the mean RSSI in dBm and its standard deviation in dB, over shadowing and path-loss samples."""
        rssi_dbm, variance = np.empty((2, len(coordinates)))
        for rows in _iter_batches(len(coordinates)):
            whitened_covariance = whiten_values(
                self._cholesky_factor, self._covariance.compute_matrix(coordinates[rows], self._training_coordinates).T
            )
            rssi_by_sample_dbm = (
                self._power_dbm[:, None]
                + compute_path_gain_db(self._path_loss_samples, coordinates[rows]).T
                + self._whitened_residuals.T @ whitened_covariance
            )
            rssi_dbm[rows] = rssi_by_sample_dbm.mean(0)
            variance[rows] = rssi_by_sample_dbm.var(0) - np.einsum("rp,rp->p", whitened_covariance, whitened_covariance)
        return rssi_dbm, np.sqrt(variance + self._covariance.shadowing_db**2 + POWER_PRIOR_SIGMA_DB**2)

    def predict_approximate(self, coordinates: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Approximate `predict`, much faster for many points.

        The mean is computed in single precision. The standard deviation is exact for a sample of the points, and is
        interpolated for the others by their distance to the nearest reading.
        """
        if len(coordinates) <= _EXACT_SIGMA_POINT_COUNT:
            return self.predict(coordinates)
        rssi_dbm, min_squared_distance = np.empty((2, len(coordinates)))
        for rows in _iter_batches(len(coordinates)):
            shadowing_db, min_squared_distance[rows] = self._covariance.multiply_vector(
                coordinates[rows], self._training_coordinates, self._dual_coefficients
            )
            rssi_dbm[rows] = shadowing_db + compute_path_gain_db(self._path_loss_samples, coordinates[rows]).mean(1)
        sample = np.argsort(min_squared_distance)[
            np.linspace(0, len(coordinates) - 1, _EXACT_SIGMA_POINT_COUNT).astype(int)
        ]
        curve = (
            values.reshape(16, -1).mean(1)
            for values in (min_squared_distance[sample], self.predict(coordinates[sample])[1])
        )
        return rssi_dbm + self._power_dbm.mean(), np.interp(min_squared_distance, *curve)

    def compute_leave_one_out(self) -> tuple[Float64Array, Float64Array]:
        """Return each reading's leave-one-out residual in dB, and its predictive variance."""
        inverse, _ = dtrtri(self._cholesky_factor, lower=True)
        variance = 1 / np.einsum("rp,rp->p", inverse, inverse)
        return variance * self._dual_coefficients, variance


# Constructing a posterior takes longer than predicting a few points.
_get_cached_posterior = lru_cache(_POSTERIOR_CACHE_SIZE)(RssiPosterior)


def _iter_batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _POINT_BATCH_SIZE) for start in range(0, count, _POINT_BATCH_SIZE))


@dataclass(frozen=True)
class RssiField:
    """The fitted RSSI and detection models of all transmitters of a site."""

    covariance: Covariance
    transmitter_models: list[TransmitterModel]
    detection_model: DetectionModel

    def to_arrays(self) -> NamedArrays:
        """Return the arrays from which `from_arrays` restores the field, given the survey."""
        all_readings = [model.readings for model in self.transmitter_models]
        return {
            "covariance": self.covariance.to_array(),
            "sources": np.array(
                [(readings.transmitter, readings.building, len(readings)) for readings in all_readings]
            ),
            "readings": np.vstack(
                [
                    np.column_stack(
                        [readings.coordinates, readings.rssi_dbm, readings.position_counts, readings.scan_counts]
                    )
                    for readings in all_readings
                ]
            ),
            "laws": np.array([model.path_loss_samples for model in self.transmitter_models]),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, survey: Survey) -> Self:
        """Restore a field, validating the shapes that compiled code trusts and the ranges that factorization needs."""
        model_index = arrays["sources"]
        readings = arrays["readings"].astype(float)
        samples = arrays["laws"].astype(float, "C")
        covariance_parameters = arrays["covariance"]
        transmitter_count = len(survey.scans.transmitters)
        if not (
            (model_index.shape, readings.shape, samples.shape)
            == ((len(samples), 3), (model_index[:, 2].sum(), 6), (len(model_index), POSTERIOR_SAMPLE_COUNT, 7))
            and (
                (model_index >= (0, 0, 1))
                & (model_index < (transmitter_count, len(survey.points.zones), _MAX_STORED_READINGS))
            ).all()
            and (model_index.dtype.kind, covariance_parameters.dtype.kind, covariance_parameters.shape)
            == ("i", "f", (5,))
            and (np.abs(readings) < 1e9).all()
            and (readings[:, 4:] >= 1).all()
            and (np.abs(samples) < (1e10, 1e10, 1e6, 30, 30, 1e4, 1e4)).all()
            and ((covariance_parameters > 0.01) & (covariance_parameters < (1e10, 1e3, 1e3, 1e3, 1e3))).all()
        ):
            raise ValueError("the arrays under field/ have inconsistent shapes, types or values")
        chunks = np.split(readings, np.cumsum(model_index[:-1, 2]))
        models = [
            TransmitterModel(
                TransmitterReadings(transmitter, building, chunk[:, :3], chunk[:, 3], chunk[:, 4], chunk[:, 5]),
                model_samples,
            )
            for (transmitter, building, _), chunk, model_samples in zip(
                model_index.tolist(), chunks, samples, strict=True
            )
        ]
        return cls(Covariance(*covariance_parameters.tolist()), models, DetectionModel.from_survey(survey))

    def predict(self, points: Points, columns: IndexArray | None = None, detected_only: bool = False) -> Levels:
        """Predict the RSSI of the transmitters in `columns`, by default all.

        With `detected_only`, entries whose detection probability is 0 are not computed and are NaN.
        """
        sparse_probability = self.detection_model.predict_probability(points)
        probability = (
            (sparse_probability if columns is None else sparse_probability[:, columns]).toarray().astype(np.float32)
        )
        rssi_dbm, sigma_db = np.full((2, *probability.shape), np.nan, np.float32)
        coordinates, building = get_stacked_coordinates(points)
        requested = np.arange(probability.shape[1]) if columns is None else np.asarray(columns)
        for model in self.transmitter_models:
            if not len(column := np.flatnonzero(requested == model.readings.transmitter)):
                continue
            is_in_building = building == model.readings.building
            rows = np.flatnonzero(is_in_building & (probability[:, column[0]] > 0) if detected_only else is_in_building)
            if len(rows):
                entries = column[:, None], rows
                get_posterior = _get_cached_posterior if len(model.readings) <= _MAX_CACHED_READINGS else RssiPosterior
                rssi_dbm.T[entries], sigma_db.T[entries] = get_posterior(model, self.covariance).predict(
                    coordinates[rows]
                )
        return Levels(rssi_dbm, sigma_db, probability)


def fit_field(survey: Survey, covariance: Covariance | None = None) -> RssiField:
    """Fit a field to `survey`. The covariance is also fitted if `covariance` is None."""
    detection_model = DetectionModel.from_survey(survey)
    spacing_m = detection_model.points.compute_spacing_m()
    all_readings = [readings.downsample(_MAX_FITTED_READINGS) for readings in iter_transmitter_readings(survey)]

    def fit_model(readings: TransmitterReadings, covariance: Covariance) -> TransmitterModel:
        cholesky_factor = covariance.compute_cholesky(readings)
        return TransmitterModel(
            readings, sample_path_loss_models(readings, cholesky_factor, spacing_m, np.random.default_rng(0))
        )

    if covariance is None:
        rank = rank_transmitters(survey.scans.transmitters)
        by_count = sorted(all_readings, key=lambda readings: (len(readings), rank[readings.transmitter]))
        sample = [
            readings.downsample(_COVARIANCE_READING_COUNT) for readings in by_count[-_COVARIANCE_TRANSMITTER_COUNT:]
        ]
        extent_m = np.median([np.hypot(*readings.coordinates[:, :2].std(0)) for readings in sample])
        prior = Covariance(max(float(extent_m) / 3, 2.0))
        covariance = prior
        for _ in range(2):
            covariance = fit_covariance(
                [_subtract_path_loss(fit_model(readings, covariance)) for readings in sample], prior
            )
    return RssiField(covariance, [fit_model(readings, covariance) for readings in all_readings], detection_model)


def _subtract_path_loss(model: TransmitterModel) -> TransmitterReadings:
    """Return the centered residuals from one path-loss sample. The samples' mean would understate the shadowing."""
    residual_db = (
        model.readings.rssi_dbm
        - compute_path_gain_db(model.path_loss_samples[POSTERIOR_SAMPLE_COUNT // 2, None], model.readings.coordinates)[
            :, 0
        ]
    )
    return replace(model.readings, rssi_dbm=residual_db - residual_db.mean())
