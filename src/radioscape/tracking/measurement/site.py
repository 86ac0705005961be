"""The calibrated model of a site, fitted to an empty recording and an optional walk, and its derived lookup tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from radioscape._core.archive import NamedArrays, select_prefix, validate_array
from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.tracking.evaluation import compute_median_step_s
from radioscape.tracking.links import MAX_ABS_COORDINATE_M, Frames, Grid, Link, Nodes, compute_nanmean
from radioscape.tracking.measurement.estimators import MAX_EXAMPLES, LeastSquaresSvm, compute_imaging_matrix
from radioscape.tracking.measurement.physics import (
    DEGREES_OF_FREEDOM,
    MAX_CALIBRATION_POINTS,
    AttenuationModel,
    LinkCorrections,
    compute_excess_path_m,
    compute_link_lengths_m,
    estimate_fades_db,
)

ROW_BATCH_SIZE = 256  # `AttenuationModel.predict_effect` needs several times the memory of its result
_POSITIVE_RANGE = 1e-6, 1e6
_MIN_CELL_M = 0.16
_MAX_CELLS = 3000
_MAX_TABLE_ENTRIES = 12_000_000
_STATIONARY_INTERVAL_S = 60.0  # baselines drift over longer intervals
_MIN_INTERVAL_FRAMES = 20
_QUANTIZATION_VARIANCE = 0.1  # dB², from rounding to integer decibels


@dataclass(frozen=True)
class EffectTables:
    """A person's predicted effect: one row per calibrated link, then one per node pair for uncalibrated links."""

    change_db: Float32Array  # (rows, cells): the mean RSSI change for a person in each cell
    variance: Float32Array  # (rows, cells), in dB²
    median_variance: Float32Array  # (rows,), over the cells
    drift_scale: Float32Array  # (rows,); multiplies the drift variance, which is higher for a faded link


@dataclass(frozen=True)
class SiteModel:
    """The default tracker's calibrated parameters."""

    nodes: Nodes
    links: tuple[Link, ...]
    grid: Grid
    frame_s: float
    baselines_dbm: Float32Array  # (recordings, links): during the empty recording and, if there is one, the walk
    noise_variance: Float32Array  # (links,), in dB²
    fade_db: Float32Array
    attenuation_model: AttenuationModel
    corrections: LinkCorrections
    svm: LeastSquaresSvm | None

    @cached_property
    def endpoints(self) -> IndexArray:
        """The two node indices of each row of `tables`, of shape (rows, 2)."""
        return np.array([*self.nodes.get_endpoints(self.links), *combinations(range(len(self.nodes.names)), 2)])

    def get_pair_rows(self, links: Sequence[Link]) -> IndexArray:
        """Return the row of `tables` for the node pair of each of `links`."""
        first, second = np.sort(self.nodes.get_endpoints(links)).T
        node_count = len(self.nodes.names)
        return np.asarray(len(self.links) + first * (2 * node_count - first - 1) // 2 + second - first - 1)

    @cached_property
    def tables(self) -> EffectTables:
        """The corrected attenuation model, evaluated at every cell."""
        centers_m = self.grid.compute_centers_m()
        link_count = len(self.links)
        fade_db = np.pad(self.fade_db, (0, len(self.endpoints) - link_count))
        change_db, variance = np.empty((2, len(self.endpoints), len(centers_m)), np.float32)
        for start in range(0, len(self.endpoints), ROW_BATCH_SIZE):
            rows = slice(start, start + ROW_BATCH_SIZE)
            excess_m = compute_excess_path_m(self.nodes.xy_m, self.endpoints[rows], centers_m)
            change_db[rows], variance[rows] = self.attenuation_model.predict_effect(excess_m, fade_db[rows, None])
        with threadpool_limits(1):  # so that rounding does not depend on the core count
            self.corrections.apply(change_db[:link_count], variance[:link_count], self.noise_variance, centers_m)
        return EffectTables(change_db, variance, np.median(variance, 1), np.exp(np.float32(0.08) * fade_db))

    @cached_property
    def imaging_matrix(self) -> Float32Array:
        """The tomographic projection, of shape (rows, cells). The rows of uncalibrated links are zero."""
        endpoints = self.endpoints[: len(self.links)]
        std_db = np.sqrt(self.noise_variance + self.tables.median_variance[: len(endpoints)])
        with threadpool_limits(1):
            matrix = compute_imaging_matrix(
                compute_excess_path_m(self.nodes.xy_m, endpoints, self.grid.compute_centers_m()),
                compute_link_lengths_m(self.nodes.xy_m, endpoints),
                std_db,
                self.grid,
            )
        return np.pad(matrix, ((0, len(self.endpoints) - len(endpoints)), (0, 0)))

    def to_arrays(self) -> NamedArrays:
        """Return the parameters under their keys in a tracker file."""
        arrays: NamedArrays = {
            "baselines_dbm": self.baselines_dbm,
            "noise": self.noise_variance,
            "fade_db": self.fade_db,
            "frame_s": np.array(self.frame_s),
            "physics": self.attenuation_model.to_array(),
            "corrections/gain": self.corrections.mean_gain,
            "corrections/scale": self.corrections.variance_scale,
            "corrections/spots_m": self.corrections.calibration_points_m,
            "corrections/looks": self.corrections.effective_sample_counts,
            "corrections/departure": self.corrections.residuals,
        }
        if self.svm:
            arrays |= {
                "svm/examples": self.svm.examples,
                "svm/unit_db": self.svm.scale_db,
                "svm/weights": self.svm.weights,
            }
        return arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, nodes: Nodes, links: tuple[Link, ...], grid: Grid) -> Self:
        """Load a model. Raise ValueError, TypeError or LookupError if `arrays` are inconsistent."""
        link_count = len(links)
        correction_arrays = select_prefix("corrections", arrays)
        point_count = min(len(correction_arrays["looks"]), MAX_CALIBRATION_POINTS)
        recording_count = 1 + (len(arrays["baselines_dbm"]) > 1)
        coordinate_range_m = -MAX_ABS_COORDINATE_M, MAX_ABS_COORDINATE_M
        corrections = LinkCorrections(
            validate_array(correction_arrays["gain"], link_count),
            validate_array(correction_arrays["scale"], link_count, value_range=_POSITIVE_RANGE),
            validate_array(
                correction_arrays["spots_m"], point_count, 2, value_range=coordinate_range_m, dtype=np.float64
            ),
            validate_array(correction_arrays["looks"], point_count, value_range=_POSITIVE_RANGE, dtype=np.float64),
            validate_array(correction_arrays["departure"], point_count, link_count),
        )
        svm = None
        if svm_arrays := select_prefix("svm", arrays):
            example_count = len(svm_arrays["examples"])
            svm = LeastSquaresSvm(
                validate_array(svm_arrays["examples"], example_count, link_count),
                validate_array(svm_arrays["unit_db"], link_count, value_range=_POSITIVE_RANGE),
                validate_array(svm_arrays["weights"], example_count, grid.rows * grid.columns),
            )
        parameter_count = len(AttenuationModel().to_array())
        parameters = validate_array(arrays["physics"], parameter_count, value_range=_POSITIVE_RANGE, dtype=np.float64)
        model = cls(
            nodes,
            links,
            grid,
            float(validate_array(arrays["frame_s"], value_range=(1e-12, 1e12), dtype=np.float64)),
            validate_array(arrays["baselines_dbm"], recording_count, link_count, allow_nan=True),
            validate_array(arrays["noise"], link_count, value_range=(0.01, 1e6)),
            validate_array(arrays["fade_db"], link_count, value_range=(-50, 50)),
            AttenuationModel(*parameters.tolist()),
            corrections,
            svm,
        )
        tables = model.tables
        validate_array(tables.change_db, *tables.change_db.shape)
        validate_array(tables.variance, *tables.variance.shape, value_range=(0, 1e12))
        return model


def split_into_intervals(empty: Frames) -> list[Float32Array]:
    """Split the RSSI of `empty` into intervals that are short enough for drift to be negligible."""
    interval_frames = max(round(_STATIONARY_INTERVAL_S / compute_median_step_s(empty.time_s)), _MIN_INTERVAL_FRAMES)
    return np.array_split(empty.rssi_dbm, max(len(empty) // interval_frames, 1))


def fit_empty_site(nodes: Nodes, empty: Frames, walk_xy_m: Float64Array) -> SiteModel:
    """Fit baselines, noise and fades to `empty`, on a grid that covers `nodes` and `walk_xy_m`."""
    intervals = split_into_intervals(empty)
    baseline_dbm = compute_nanmean(intervals[-1])
    baseline_dbm = np.where(np.isnan(baseline_dbm), compute_nanmean(empty.rssi_dbm), baseline_dbm)
    variance = compute_nanmean(np.vstack([interval - compute_nanmean(interval) for interval in intervals]) ** 2)
    median_variance = np.nanmedian(variance)
    # The sample variance of a link with few measurements is unreliable.
    has_few_samples = np.isfinite(empty.rssi_dbm).sum(0) < 5
    variance = np.where(has_few_samples, 4 * median_variance + 1, 0.7 * variance + 0.3 * median_variance)
    noise_variance = (0.6 * variance + _QUANTIZATION_VARIANCE).astype(np.float32)  # the squared scale of Student's t
    points_m = np.vstack([nodes.xy_m, walk_xy_m])
    cell_count = min(_MAX_CELLS, _MAX_TABLE_ENTRIES // (len(empty.links) + len(nodes.names) ** 2 // 2))
    size_m = np.ptp(points_m, axis=0)
    return SiteModel(
        nodes=nodes,
        links=empty.links,
        grid=Grid.from_points(points_m, max(_MIN_CELL_M, np.sqrt(size_m.prod() / cell_count), size_m.max() / 200)),
        frame_s=compute_median_step_s(empty.time_s),
        baselines_dbm=baseline_dbm[None],
        noise_variance=noise_variance,
        fade_db=estimate_fades_db(nodes.xy_m, nodes.get_endpoints(empty.links), baseline_dbm),
        attenuation_model=AttenuationModel(),
        corrections=LinkCorrections.create_identity(len(empty.links)),
        svm=None,
    )


def fit_attenuation_model(model: SiteModel, rssi_dbm: Float32Array, xy_m: Float64Array) -> SiteModel:
    """Return `model` with its attenuation model fitted to a walk with `rssi_dbm` at the positions `xy_m`.

    The walk gets a separate baseline, because it may be recorded long after the empty site.
    """
    endpoints = model.endpoints[: len(model.links)]
    excess_m = compute_excess_path_m(model.nodes.xy_m, endpoints, xy_m).T
    baseline_dbm = compute_nanmean(rssi_dbm)
    attenuation_model = model.attenuation_model
    for _ in range(2):
        fade_db = estimate_fades_db(model.nodes.xy_m, endpoints, baseline_dbm)
        expected_db, variance = attenuation_model.predict_effect(excess_m, fade_db)
        for _ in range(3):  # iteratively reweighted least squares
            residual_db = rssi_dbm - expected_db - baseline_dbm
            weights = 1 / (variance + model.noise_variance + residual_db**2 / DEGREES_OF_FREEDOM)
            baseline_dbm = baseline_dbm + compute_nanmean(weights * residual_db) / compute_nanmean(weights)
        attenuation_model = model.attenuation_model.fit(
            excess_m, fade_db, rssi_dbm - baseline_dbm, model.noise_variance
        )
    baselines_dbm = np.vstack([model.baselines_dbm, baseline_dbm])
    return replace(model, baselines_dbm=baselines_dbm, fade_db=fade_db, attenuation_model=attenuation_model)


def fit_position_models(model: SiteModel, rssi_dbm: Float32Array, xy_m: Float64Array) -> SiteModel:
    """Return `model`, a result of `fit_attenuation_model`, with link corrections and an SVM fitted to a walk."""
    excess_m = compute_excess_path_m(model.nodes.xy_m, model.endpoints[: len(model.links)], xy_m).T
    change_db = rssi_dbm - model.baselines_dbm[-1]
    expected_db, variance = model.attenuation_model.predict_effect(excess_m, model.fade_db)
    corrections = LinkCorrections.fit(xy_m, change_db, expected_db, variance, model.noise_variance)
    rows = np.linspace(0, len(xy_m) - 1, min(len(xy_m), MAX_EXAMPLES)).astype(int)
    examples_db = np.where(np.isfinite(change_db), change_db, expected_db)[rows]
    svm = LeastSquaresSvm.fit(examples_db, np.sqrt(variance.mean(0) + model.noise_variance), xy_m[rows], model.grid)
    return replace(model, corrections=corrections, svm=svm)
