"""Construction of each reference method's training sets, which is the only difference between the methods."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, vstack
from threadpoolctl import threadpool_limits

from radioscape.radiomap.field import sum_by_group
from radioscape.radiomap.interpolation import PlanarInterpolator
from radioscape.radiomap.interpolation.gridded import InterpolationGrid, interpolate_mice
from radioscape.radiomap.interpolation.spatial import interpolate_knn
from radioscape.radiomap.reference.perceptron import FeatureScaler, Perceptron
from radioscape.radiomap.reference.smooth_map import SmoothMap
from radioscape.radiomap.reference.training import train_perceptron
from radioscape.radiomap.survey import Points, Scans, Survey

TrainingSetBuilder = Callable[[Survey, FeatureScaler, np.random.Generator], list[Survey]]


def impute_survey(survey: Survey, interpolator: PlanarInterpolator, missing_dbm: float) -> Survey:
    """Return one interpolated scan per grid cell.

    A missing reading counts as `missing_dbm`; otherwise every cell would detect every transmitter.
    """
    excess = survey.scans.rssi_matrix.copy()
    excess.data = np.maximum(excess.data - np.float32(missing_dbm), 0)
    zones = np.unique(survey.points.zone)
    centers_m = []
    rssi_matrices = []
    for zone in zones:
        is_in_zone = survey.points.zone == zone
        positions, position_index = survey.points[is_in_zone].find_unique()
        mean_excess_db = (
            sum_by_group(position_index, excess[is_in_zone]).toarray() / np.bincount(position_index)[:, None]
        )
        centers_m.append(InterpolationGrid.from_positions(positions.xy_m).centers_m)
        imputed_db = np.zeros((len(centers_m[-1]), excess.shape[1]), np.float32)
        detected_columns = np.flatnonzero(mean_excess_db.any(0))
        if len(detected_columns):
            imputed_db[:, detected_columns] = (
                interpolator(positions.xy_m, missing_dbm + mean_excess_db[:, detected_columns], centers_m[-1])
                - missing_dbm
            )
        rssi_matrices.append(csr_array(np.where(imputed_db > 0.01, imputed_db + np.float32(missing_dbm), 0)))
    points = Points(np.vstack(centers_m), np.repeat(zones, list(map(len, centers_m))), survey.points.zones)
    return Survey(points, Scans(survey.scans.transmitters, csr_array(vstack(rssi_matrices))))


def _build_tabular_gan_sets(survey: Survey, scaler: FeatureScaler, rng: np.random.Generator) -> list[Survey]:
    from radioscape.radiomap.reference.gan import generate_tabular_survey, limit_to_one_thread

    with limit_to_one_thread():
        return [
            generate_tabular_survey(impute_survey(survey, interpolate_mice, float(scaler.missing_dbm)), scaler, rng)
        ]


def _build_residual_gan_sets(survey: Survey, scaler: FeatureScaler, rng: np.random.Generator) -> list[Survey]:
    from radioscape.radiomap.reference.gan import limit_to_one_thread, train_residual_gan

    smooth_map = SmoothMap.from_survey(survey, rng)
    with limit_to_one_thread():
        return [survey, smooth_map.generate_survey(train_residual_gan(smooth_map, scaler, rng))]


TRAINING_SET_BUILDERS: dict[str, TrainingSetBuilder] = {
    "raw-mlp": lambda survey, scaler, rng: [survey],
    "knn-mlp": lambda survey, scaler, rng: [survey, impute_survey(survey, interpolate_knn, float(scaler.missing_dbm))],
    "mice-mlp": lambda survey, scaler, rng: [
        survey,
        impute_survey(survey, interpolate_mice, float(scaler.missing_dbm)),
    ],
    "paper-gan": _build_tabular_gan_sets,
    "gan": _build_residual_gan_sets,
}


def fit_perceptron(build_training_sets: TrainingSetBuilder, survey: Survey, rng: np.random.Generator) -> Perceptron:
    """Fit a scaler to `survey`, and train a perceptron on the result of `build_training_sets`."""
    scaler = FeatureScaler.from_survey(survey)
    with threadpool_limits(1):  # so that the result does not depend on the number of cores
        return train_perceptron(build_training_sets(survey, scaler, rng), scaler, rng)
