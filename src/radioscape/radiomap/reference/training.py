"""Training of the perceptron with scikit-learn. The architecture and step count are the same for every method."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPRegressor

from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.radiomap.reference.perceptron import FeatureScaler, Perceptron
from radioscape.radiomap.survey import Survey

STEPS = 1500  # Adam updates
_BATCH_SIZE = 128  # scans per update
_HIDDEN_LAYER_SIZES = (128, 128)
_LEARNING_RATE = 4e-3
_ADAM_BETA_2 = 0.99
_AVERAGED_FRACTION = 0.3  # final fraction of the updates over which the parameters are averaged
_MAX_CHUNK_STEPS = 15  # updates per `partial_fit` call, which amortizes its input validation
_MAX_CHUNK_VALUES = 2**20  # dense input or target values per `partial_fit` call: 4 MB
_MAX_UNSCALED_ZONES = 16  # above this count the one-hot targets are scaled up; tuned on 13 floors and 300 rooms
_CLASSIFIER_SCAN_COUNT = 4096  # scans sampled to fit the zone scores


def train_perceptron(training_sets: Sequence[Survey], scaler: FeatureScaler, rng: np.random.Generator) -> Perceptron:
    """Train on batches drawn equally from each of `training_sets`.

    `MLPRegressor` learns the hidden layers and the position from targets of standardized position and one-hot zone.
    Logistic regression on the last hidden layer then gives zone scores whose softmax is a probability.
    """
    rssi_matrix = csr_array(vstack([survey.scans.rssi_matrix for survey in training_sets]))
    zone = np.concatenate([survey.points.zone for survey in training_sets]).astype(np.int64)
    xy_m = np.vstack([survey.points.xy_m for survey in training_sets])
    position = np.nan_to_num((xy_m - scaler.center_m[zone]) / scaler.scale_m[zone]).astype(np.float32)
    offsets = np.cumsum([0, *map(len, training_sets)])
    set_index = np.arange(_BATCH_SIZE) % len(training_sets)
    batches = rng.integers(offsets[set_index], offsets[set_index + 1], (STEPS, _BATCH_SIZE))
    seed = int(rng.integers(2**32))
    network = _fit_regressor(rssi_matrix, scaler, position, zone, batches, seed)

    # A random sample of scans, and one more per zone so that every surveyed zone is a class.
    rows = np.append(batches.ravel()[:_CLASSIFIER_SCAN_COUNT], np.unique(zone, return_index=True)[1])
    chunks = np.array_split(rows, len(rows) * rssi_matrix.shape[1] // _MAX_CHUNK_VALUES + 1)
    features = np.vstack([network.compute_activations(scaler.transform(rssi_matrix[chunk]))[-2] for chunk in chunks])

    # The stored output layer has (x, y, score) for each zone.
    zone_count = len(scaler.center_m)
    weight = np.zeros((features.shape[1], zone_count, 3), np.float32)
    bias = np.zeros((zone_count, 3), np.float32)
    weight[..., :2] = network.weights[-1][:, np.newaxis, :2]
    bias[:, :2] = network.biases[-1][:2]
    weight[..., 2], bias[:, 2] = _fit_zone_scores(features, zone[rows], zone_count)
    weights = (*network.weights[:-1], weight.reshape(len(weight), -1))
    return Perceptron(scaler, weights, (*network.biases[:-1], bias.ravel()))


def _fit_regressor(
    rssi_matrix: csr_array,
    scaler: FeatureScaler,
    position: Float32Array,
    zone: IndexArray,
    batches: IndexArray,
    seed: int,
) -> Perceptron:
    """Return the network whose outputs are x, y and the one-hot zone. `batches` has a row of scan indices per step."""
    regressor = MLPRegressor(
        hidden_layer_sizes=_HIDDEN_LAYER_SIZES,
        batch_size=_BATCH_SIZE,
        learning_rate_init=_LEARNING_RATE,
        beta_2=_ADAM_BETA_2,
        shuffle=False,
        random_state=seed,
    )
    zones = np.unique(zone)
    # With many zones, unit targets are nearly always 0, and the hidden units become inactive.
    zone_target = np.clip(len(zones) / _MAX_UNSCALED_ZONES, 1, np.sqrt(len(zones)))
    values_per_step = _BATCH_SIZE * max(rssi_matrix.shape[1], len(zones))
    chunk_steps = int(np.clip(_MAX_CHUNK_VALUES // values_per_step, 1, _MAX_CHUNK_STEPS))
    averages: list[Float32Array] = []
    average_count = 0
    for start in range(0, len(batches), chunk_steps):
        rows = batches[start : start + chunk_steps].ravel()
        targets = np.hstack([position[rows], zone_target * (zone[rows, np.newaxis] == zones)], dtype=np.float32)
        regressor.partial_fit(scaler.transform(rssi_matrix[rows]), targets)
        if regressor.t_ < start * _BATCH_SIZE + len(rows):  # scikit-learn catches KeyboardInterrupt and returns early
            raise KeyboardInterrupt
        # scikit-learn's Adam has a constant learning rate, so Polyak averaging removes the noise of the last updates.
        if start + chunk_steps > (1 - _AVERAGED_FRACTION) * len(batches):
            parameters = [*regressor.coefs_, *regressor.intercepts_]
            averages = averages or [np.zeros_like(parameter) for parameter in parameters]
            average_count += 1
            for average, parameter in zip(averages, parameters, strict=True):
                average += (parameter - average) / average_count
    layer_count = len(regressor.coefs_)
    return Perceptron(scaler, tuple(averages[:layer_count]), tuple(averages[layer_count:]))


def _fit_zone_scores(features: Float32Array, zone: IndexArray, zone_count: int) -> tuple[Float32Array, Float32Array]:
    """Return the weights (features, zones) and biases of the zones' logits. A zone with no scan has a bias of -inf."""
    zones = np.unique(zone)
    weight = np.zeros((features.shape[1], zone_count), np.float32)
    bias = np.full(zone_count, -np.inf, np.float32)
    bias[zones] = 0
    if len(zones) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier = LogisticRegression().fit(features, zone)
        scored_zones = zones[-len(classifier.coef_) :]  # of two classes, only the second has coefficients
        weight[:, scored_zones] = classifier.coef_.T
        bias[scored_zones] = classifier.intercept_
    return weight, bias
