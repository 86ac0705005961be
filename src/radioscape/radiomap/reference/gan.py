"""Two generative adversarial networks that augment a survey. All random draws use `rng`, not PyTorch's generator.

The tabular GAN generates a position and its RSSI values from noise alone, as in "Three-Way Deep Neural Network for
Radio Frequency Map Generation and Source Localization".

The residual GAN generates a scan's deviation from the smooth map: noise, dropouts and the device offset. It is
conditioned on the map's predictions at a position. All transmitters share its weights, so a few positions suffice for
training, and its cost is independent of the site's size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import softplus

from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.radiomap.reference.perceptron import FeatureScaler
from radioscape.radiomap.reference.smooth_map import ResidualSampler, SlotPredictions, SmoothMap
from radioscape.radiomap.survey import Points, Scans, Survey

TABULAR_GAN_STEPS = 1500
_TABULAR_BATCH_SIZE = 64
_TABULAR_HIDDEN_SIZE = 64
_TABULAR_LATENT_SIZE = 8
_TABULAR_LEARNING_RATE = 1e-3
_GENERATED_ROW_COUNT = 10_000

RESIDUAL_GAN_STEPS = 500
_RESIDUAL_BATCH_SIZE = 64
_TRAINING_SLOT_COUNT = 12  # transmitters sampled from each training scan
_RESIDUAL_HIDDEN_SIZE = 32
_RESIDUAL_LEARNING_RATE = 2e-3
_CONDITION_SIZE = 4  # features per slot
_CONDITION_NOISE_SCALE = 4.0  # divided by the square root of the position count


def to_tensor(values: ArrayLike) -> Tensor:
    """Return `values` as a float32 tensor."""
    return torch.as_tensor(np.asarray(values, np.float32))  # on the default device, unlike from_numpy


def sample_normal(rng: np.random.Generator, *shape: int) -> Tensor:
    """Return a standard normal tensor of `shape`, drawn from `rng`."""
    return to_tensor(rng.standard_normal(shape, np.float32))


def build_mlp(rng: np.random.Generator, *widths: int, last_gain: float = 1.0) -> nn.Sequential:
    """Return linear layers of sizes `widths` with leaky ReLUs between. `last_gain` scales the last layer's weights."""
    modules: list[nn.Module] = []
    for index, (input_size, output_size) in enumerate(pairwise(widths), 2):
        linear = nn.Linear(input_size, output_size, device="meta")
        gain = last_gain if index == len(widths) else 1.0
        linear.weight = nn.Parameter(sample_normal(rng, output_size, input_size) * gain / input_size**0.5)
        linear.bias = nn.Parameter(torch.zeros(output_size))
        modules += [linear, nn.LeakyReLU(0.2)]
    return nn.Sequential(*modules[:-1])


class LinearDecayAdam:
    """Adam with a learning rate that decays linearly to 0 over `step_count` steps."""

    def __init__(self, network: nn.Module, step_count: int, learning_rate: float) -> None:
        self._parameters = list(network.parameters())
        self._adam = torch.optim.Adam(self._parameters, betas=(0.5, 0.99), fused=True)
        self._learning_rates = iter(np.linspace(learning_rate, 0, step_count, endpoint=False).tolist())

    def step(self, loss: Tensor) -> None:
        """Update the network's parameters by the gradient of `loss`."""
        for parameter, gradient in zip(self._parameters, torch.autograd.grad(loss, self._parameters), strict=True):
            parameter.grad = gradient
        self._adam.param_groups[0]["lr"] = next(self._learning_rates)
        self._adam.step()


class GanTrainer:
    """Adversarial training (Goodfellow et al., 2014) with the non-saturating generator loss."""

    def __init__(self, generator: nn.Module, discriminator: nn.Module, step_count: int, learning_rate: float) -> None:
        self._discriminator = discriminator
        self._generator_optimizer = LinearDecayAdam(generator, step_count, learning_rate)
        self._discriminator_optimizer = LinearDecayAdam(discriminator, step_count, 2 * learning_rate)

    def train_step(self, real: Tensor, generated: Tensor) -> None:
        """Update the discriminator and then the generator on one batch."""
        real_logits, generated_logits = self._discriminator(torch.cat([real, generated.detach()])).chunk(2)
        self._discriminator_optimizer.step(softplus(-real_logits).mean() + softplus(generated_logits).mean())
        self._generator_optimizer.step(softplus(-self._discriminator(generated)).mean())


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run PyTorch on one thread. Small layers gain nothing from more, and results are independent of the core count."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def generate_tabular_survey(survey: Survey, scaler: FeatureScaler, rng: np.random.Generator) -> Survey:
    """Train the tabular GAN on `survey` and return generated scans. Both networks are conditioned on the zone."""
    points = survey.points
    zone_count = len(survey.points.zones)
    scaled_xy = (points.xy_m - scaler.center_m[points.zone]) / scaler.scale_m[points.zone]
    real = to_tensor(
        np.hstack([np.eye(zone_count)[points.zone], scaled_xy, scaler.transform(survey.scans.rssi_matrix)])
    )
    generator = build_mlp(
        rng, zone_count + _TABULAR_LATENT_SIZE, _TABULAR_HIDDEN_SIZE, _TABULAR_HIDDEN_SIZE, real.shape[1] - zone_count
    )
    trainer = GanTrainer(
        generator,
        build_mlp(rng, real.shape[1], _TABULAR_HIDDEN_SIZE, _TABULAR_HIDDEN_SIZE, 1),
        TABULAR_GAN_STEPS,
        _TABULAR_LEARNING_RATE,
    )

    def generate_rows(rows: IndexArray) -> Tensor:
        zone_one_hot = real[rows, :zone_count]
        return torch.cat(
            [
                zone_one_hot,
                generator(torch.cat([zone_one_hot, sample_normal(rng, len(rows), _TABULAR_LATENT_SIZE)], 1)),
            ],
            1,
        )

    for rows in rng.integers(len(real), size=(TABULAR_GAN_STEPS, _TABULAR_BATCH_SIZE)):
        trainer.train_step(real[rows], generate_rows(rows))

    rows = rng.integers(len(real), size=_GENERATED_ROW_COUNT)
    generated_rows = generate_rows(rows).numpy(force=True)[:, zone_count:]
    zone = points.zone[rows]
    xy_m = scaler.center_m[zone] + generated_rows[:, :2] * scaler.scale_m[zone]
    rssi_dbm = scaler.missing_dbm + (generated_rows[:, 2:] + scaler.feature_means) * scaler.scale_db
    rssi_dbm[rssi_dbm <= scaler.missing_dbm] = np.nan
    return Survey(Points(xy_m, zone, points.zones), Scans.from_dense(survey.scans.transmitters, rssi_dbm))


def train_residual_gan(smooth_map: SmoothMap, scaler: FeatureScaler, rng: np.random.Generator) -> ResidualSampler:
    """Train the residual GAN on the held-out residuals of `smooth_map`, and return its sampler."""
    is_detected = np.isfinite(smooth_map.residual_db)
    noise_db = smooth_map.noise_db
    conditions = _build_conditions(smooth_map.held_out_predictions, scaler, noise_db)
    real = torch.cat(
        [conditions, to_tensor(np.stack([is_detected, np.nan_to_num(smooth_map.residual_db) / noise_db], 2))], 2
    )
    generator = _Generator(rng)
    trainer = GanTrainer(generator, _Discriminator(rng), RESIDUAL_GAN_STEPS, _RESIDUAL_LEARNING_RATE)
    # With few positions, exact conditions would identify each one, and the generator would memorize its residuals.
    condition_sigma = (
        to_tensor([0, 0, 1, 1])
        * _CONDITION_NOISE_SCALE
        / len(np.unique(smooth_map.held_out_predictions.rssi_dbm, axis=0)) ** 0.5
    )
    is_unused = smooth_map.held_out_predictions.probability == 0
    for rows in rng.integers(len(real), size=(RESIDUAL_GAN_STEPS, _RESIDUAL_BATCH_SIZE)):
        slots = np.argsort(rng.random(is_unused[rows].shape) + is_unused[rows])[:, :_TRAINING_SLOT_COUNT]
        batch = real[rows[:, None], slots]
        batch[..., :_CONDITION_SIZE] += condition_sigma * sample_normal(rng, *slots.shape, _CONDITION_SIZE)
        trainer.train_step(batch, generator(batch[..., :_CONDITION_SIZE]))

    @torch.no_grad()
    def sample_residuals(predictions: SlotPredictions) -> Float32Array:
        detection_mask, residual = generator(_build_conditions(predictions, scaler, noise_db))[
            ..., _CONDITION_SIZE:
        ].unbind(2)
        return np.where(
            detection_mask.numpy(force=True) > 0.5, residual.numpy(force=True) * noise_db, np.float32(np.nan)
        )

    return sample_residuals


def _build_conditions(predictions: SlotPredictions, scaler: FeatureScaler, noise_db: float) -> Tensor:
    """Return the usage mask, detection logit, RSSI and uncertainty, of shape (points, slots, _CONDITION_SIZE)."""
    is_used = predictions.probability > 0
    probability = predictions.probability.clip(0.002, 0.998)
    scaled_rssi = (predictions.rssi_dbm - scaler.missing_dbm) / scaler.scale_db - 2
    columns = [is_used, np.log(probability / (1 - probability)) / 4, scaled_rssi, predictions.sigma_db / noise_db]
    return to_tensor(np.stack(columns, 2) * is_used[..., None])


class _Generator(nn.Module):
    """Appends each slot's detection flag and residual to the conditions. The initial residual is Gaussian noise."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng = rng
        self._layers = build_mlp(rng, _CONDITION_SIZE + 4, _RESIDUAL_HIDDEN_SIZE, _RESIDUAL_HIDDEN_SIZE, 2, last_gain=0)

    def forward(self, conditions: Tensor) -> Tensor:
        scan_count, slot_count, _ = conditions.shape
        slot_noise = sample_normal(self._rng, scan_count, slot_count, 2)
        scan_noise = sample_normal(self._rng, scan_count, 1, 2).expand(-1, slot_count, -1)
        shift, logit = self._layers(torch.cat([conditions, slot_noise, scan_noise], 2)).unbind(2)
        logit = 4 * (conditions[..., 1] + logit) + to_tensor(self._rng.logistic(size=(scan_count, slot_count)))
        # Straight-through estimator: a hard threshold forward, and the sigmoid's gradient backward.
        detection_mask = (logit > 0) + torch.sigmoid(logit) - torch.sigmoid(logit).detach()
        return torch.cat([conditions, torch.stack([detection_mask, slot_noise[..., 0] + shift], 2)], 2)


class _Discriminator(nn.Module):
    """Encodes each slot and scores the scan from the pooled features, which reveal a common offset."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._detected_encoder = build_mlp(rng, _CONDITION_SIZE + 1, _RESIDUAL_HIDDEN_SIZE, _RESIDUAL_HIDDEN_SIZE)
        self._missed_encoder = build_mlp(rng, _CONDITION_SIZE, _RESIDUAL_HIDDEN_SIZE, _RESIDUAL_HIDDEN_SIZE)
        self._scan_head = build_mlp(rng, _RESIDUAL_HIDDEN_SIZE, _RESIDUAL_HIDDEN_SIZE, 1)

    def forward(self, scans: Tensor) -> Tensor:
        conditions, detection_mask, residual = torch.split(scans, [_CONDITION_SIZE, 1, 1], 2)
        slot_features = torch.lerp(
            self._missed_encoder(conditions),
            self._detected_encoder(torch.cat([conditions, residual], 2)),
            detection_mask,
        )
        logit: Tensor = self._scan_head((slot_features * conditions[..., :1]).sum(1) / scans.shape[1] ** 0.5)
        return logit
