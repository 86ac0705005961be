"""Reference locators: a multilayer perceptron trained on the survey, or on scans imputed or generated from it.

They follow "Three-Way Deep Neural Network for Radio Frequency Map Generation and Source Localization".
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from radioscape._core.devices import select_training_device
from radioscape.errors import InputError, MissingExtraError
from radioscape.radiomap.reference.perceptron import Perceptron
from radioscape.radiomap.survey import Scans, Survey, as_rssi_matrix, rank_transmitters

__all__ = ["REFERENCE_METHODS", "Perceptron", "fit_reference"]

REFERENCE_METHODS = ("raw-mlp", "knn-mlp", "mice-mlp", "paper-gan", "gan")
DEFAULT_GAN_DEVICE = "cpu"  # where maps are reproducible bit for bit


def fit_reference(survey: Survey, method: str, rng: np.random.Generator, device: str | None = None) -> Perceptron:
    """Train the perceptron of `method`. On the CPU it is deterministic given `rng`. Only a GAN uses `device`."""
    if method not in REFERENCE_METHODS:
        raise InputError(f"there is no reference method {method!r}; choose from {', '.join(REFERENCE_METHODS)}")
    if method != "raw-mlp" and not survey.has_coordinates:
        raise InputError(f"{method} needs coordinates, and the survey has only rooms")
    if not survey.scans.rssi_matrix.nnz:
        raise InputError("no transmitter was detected in the survey")
    if method.endswith("gan") and find_spec("torch") is None:
        raise MissingExtraError(f'{method} needs PyTorch; in a clone of Radioscape, run: pip install ".[learn]"')
    from radioscape.radiomap.reference.methods import TRAINING_SET_BUILDERS, fit_perceptron

    # Training draws random numbers per column, so it uses the names' order; the inputs are then permuted back.
    rank = rank_transmitters(survey.scans.transmitters)
    order = np.argsort(rank)
    scans = Scans(
        tuple(survey.scans.transmitters[index] for index in order), as_rssi_matrix(survey.scans.rssi_matrix[:, order])
    )
    frequency_hz = None if survey.frequency_hz is None else survey.frequency_hz[order]
    with _use_gan_device(device) if method.endswith("gan") else nullcontext():
        perceptron = fit_perceptron(
            TRAINING_SET_BUILDERS[method], replace(survey, scans=scans, frequency_hz=frequency_hz), rng
        )
    scaler = replace(perceptron.scaler, feature_means=perceptron.scaler.feature_means[rank])
    return replace(perceptron, scaler=scaler, weights=(perceptron.weights[0][rank], *perceptron.weights[1:]))


def _use_gan_device(device: str | None) -> AbstractContextManager[object]:
    """Return a context in which this thread's new tensors are on `device`."""
    torch_device = select_training_device(device, DEFAULT_GAN_DEVICE)
    return nullcontext() if torch_device.type == "cpu" else torch_device  # the context intercepts every PyTorch call
