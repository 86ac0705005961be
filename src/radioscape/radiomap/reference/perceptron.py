"""Inference and serialization of a trained multilayer perceptron, and its feature scaling."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from radioscape._core.archive import NamedArrays, add_prefix, select_prefix
from radioscape._core.arrays import Float32Array, Float64Array
from radioscape.radiomap.results import Estimates
from radioscape.radiomap.survey import RssiMatrix, Survey

_MAX_BATCH_VALUES = 2**16  # of the widest layer


@dataclass(frozen=True)
class FeatureScaler:
    """Standardization of RSSI inputs and of position targets."""

    missing_dbm: Float32Array  # (), the RSSI imputed for an undetected transmitter
    scale_db: Float32Array  # ()
    feature_means: Float32Array  # (transmitters,), subtracted from the scaled RSSI
    center_m: Float64Array  # (zones, 2); NaN for a room, or a zone that was not surveyed
    scale_m: Float64Array  # (zones, 1)

    @classmethod
    def from_survey(cls, survey: Survey) -> Self:
        """Fit the means and scales to `survey`."""
        rssi_matrix = survey.scans.rssi_matrix
        points = survey.points
        missing_dbm = np.quantile(rssi_matrix.data, 0.001) - 3
        scale_db = max(rssi_matrix.data.std(), 1.0)
        feature_means = (rssi_matrix.sum(0) - missing_dbm * rssi_matrix.astype(bool).sum(0)) / (scale_db * len(survey))
        center_m = np.full((len(points.zones), 2), np.nan)
        scale_m = np.ones((len(points.zones), 1))
        for zone in np.unique(points.zone):
            xy_m = points.xy_m[points.zone == zone]
            center_m[zone] = xy_m.mean(0)
            scale_m[zone] = np.fmax(np.sqrt(xy_m.var(0).mean()), 1.0)
        missing_dbm, scale_db, feature_means = (
            np.asarray(array, np.float32) for array in (missing_dbm, scale_db, feature_means)
        )
        return cls(missing_dbm, scale_db, feature_means, center_m, scale_m)

    def transform(self, rssi_matrix: RssiMatrix, start_row: int = 0, row_count: int | None = None) -> Float32Array:
        """Return the network inputs of `row_count` rows from `start_row`, by default all, without a sparse copy."""
        row_offsets = rssi_matrix.indptr[start_row : None if row_count is None else start_row + row_count + 1]
        entries = slice(row_offsets[0], row_offsets[-1])
        scaled_rssi = (
            np.subtract(rssi_matrix.data[entries], self.missing_dbm, dtype=np.float32).clip(0, np.inf) / self.scale_db
        )
        shape = len(row_offsets) - 1, rssi_matrix.shape[1]
        inputs = csr_array((scaled_rssi, rssi_matrix.indices[entries], row_offsets - row_offsets[0]), shape).toarray()
        inputs -= self.feature_means
        return inputs

    def to_arrays(self) -> NamedArrays:
        """Return the arrays under their stored keys."""
        return {
            "silence_dbm": self.missing_dbm,
            "unit_db": self.scale_db,
            "typical": self.feature_means,
            "centre_m": self.center_m,
            "unit_m": self.scale_m,
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Invert `to_arrays`, without validation."""
        return cls(
            missing_dbm=arrays["silence_dbm"],
            scale_db=arrays["unit_db"],
            feature_means=arrays["typical"],
            center_m=arrays["centre_m"],
            scale_m=arrays["unit_m"],
        )


@dataclass(frozen=True)
class Perceptron:
    """A ReLU network whose output layer has a position and a score for each zone."""

    scaler: FeatureScaler
    weights: tuple[Float32Array, ...]  # (inputs, outputs) each
    biases: tuple[Float32Array, ...]

    def locate(self, rssi_matrix: RssiMatrix) -> Estimates:
        """Estimate the position of each row of `rssi_matrix`, which has the survey's columns."""
        batch_size = _MAX_BATCH_VALUES // max(rssi_matrix.shape[1], *map(len, self.biases)) + 1
        batches = (
            self.scaler.transform(rssi_matrix, start_row, batch_size)
            for start_row in range(0, rssi_matrix.shape[0] or 1, batch_size)
        )
        return Estimates.concatenate([self._decode_outputs(self.compute_activations(batch)[-1]) for batch in batches])

    def compute_activations(self, inputs: Float32Array) -> list[Float32Array]:
        """Return the activations of every layer, from the inputs to the outputs."""
        activations = [inputs]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = activations[-1] @ weight
            values += bias
            if len(activations) < len(self.weights):
                values.clip(0, np.inf, out=values)  # five times as fast as `maximum` with a scalar
            activations.append(values)
        return activations

    def _decode_outputs(self, output_layer: Float32Array) -> Estimates:
        outputs = output_layer.reshape(len(output_layer), len(self.scaler.center_m), 3)
        score = outputs[..., 2].T.astype(np.float64, "C")  # NumPy is slow to reduce short rows
        zone = score.argmax(0)
        xy_m = self.scaler.center_m[zone] + outputs[np.arange(len(zone)), zone, :2] * self.scaler.scale_m[zone]
        return Estimates(xy_m, zone, np.ones(len(zone)), 1 / np.exp(score - score.max(0)).sum(0))

    def to_arrays(self) -> NamedArrays:
        """Return the arrays under their stored keys."""
        arrays = add_prefix("scaling", self.scaler.to_arrays())
        for name, layers in (("weights", self.weights), ("biases", self.biases)):
            arrays |= add_prefix(name, {str(index): layer for index, layer in enumerate(layers)})
        return arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, survey: Survey) -> Self:
        """Restore a perceptron, raising `ValueError` if the shapes of `arrays` do not match `survey`."""
        layer_indices = range(len(select_prefix("weights", arrays)))
        weights, biases = (
            tuple(arrays[f"{name}/{index}"] for index in layer_indices) for name in ("weights", "biases")
        )
        scaler = FeatureScaler.from_arrays(select_prefix("scaling", arrays))
        zone_count = len(survey.points.zones)
        widths = [len(survey.scans.transmitters), *map(len, biases[:-1]), 3 * zone_count]
        shapes = [*pairwise(widths), *zip(widths[1:]), (), (), (widths[0],), (zone_count, 2), (zone_count, 1)]
        parameters = [*weights, *biases, *scaler.to_arrays().values()]
        if [array.shape for array in parameters] != shapes or any(array.dtype.kind != "f" for array in parameters):
            raise ValueError(f"the perceptron's weights, biases and scaling must be floats of shapes {shapes}")
        return cls(scaler, weights, biases)
