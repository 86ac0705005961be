"""Batching, loss functions and the training loop, for any architecture. Losses are summed over images."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from radioscape.spectrum.detection.features import (
    CELL_COLUMNS,
    CELL_ROWS,
    GROUP_COLUMNS,
    compute_feature_shape,
    fill_features,
)
from radioscape.spectrum.imaging.windows import WINDOW_COLUMNS, dequantize_power
from radioscape.spectrum.training.examples import ABSENT, PRESENT, UNKNOWN, Example, fill_targets
from radioscape.spectrum.training.schedules import Phase, Schedule

_PIXELS_PER_GROUP = 3 * 2**18  # keeps the activations in cache
_MAX_GROUP_SIZE = 32
_PREFETCHED_GROUPS_PER_THREAD = 2
_HARD_NEGATIVE_CELLS = 3
_OTHER_WEIGHT = 0.25  # the loss weight of the last class, `other`, whose box edges are ambiguous
# Fractions of a tuned phase's steps over which the learning rate rises and falls.
_WARM_UP_FRACTION = 0.03
_DECAY_FRACTION = 0.7

ProgressCallback = Callable[[float, float], None]
"""Receives the completed fraction of the steps, and the last step's loss per image."""


class Batch(NamedTuple):
    """The input and target tensors of one group of images."""

    features: Tensor  # (images, planes, rows, groups of columns)
    targets: Tensor  # (images, classes, cell rows, cell columns) of ABSENT, PRESENT and UNKNOWN
    weights: Tensor  # the shape of `targets`; sums to about 1 over each burst
    labels: Tensor  # (images, classes) of ABSENT, PRESENT and UNKNOWN


_Group = tuple[Batch, int]  # a batch and the seed of its negative-learning loss


class BucketSampler:
    """A sampler of groups of examples with the same padded shape, in which every example is equally likely."""

    def __init__(self, examples: Sequence[Example], max_group_size: int = _MAX_GROUP_SIZE) -> None:
        examples_by_shape = defaultdict(list)
        for example in examples:
            examples_by_shape[_get_feature_shape(example)].append(example)
        self._buckets = list(examples_by_shape.values())
        self._group_sizes = [
            min(max(_PIXELS_PER_GROUP // (rows * column_groups * GROUP_COLUMNS), 1), max_group_size, len(bucket))
            for (_, rows, column_groups), bucket in examples_by_shape.items()
        ]
        groups_per_bucket = np.array([len(bucket) for bucket in self._buckets]) / self._group_sizes
        self._probabilities = groups_per_bucket / groups_per_bucket.sum()
        self.mean_group_size = len(examples) / float(groups_per_bucket.sum())

    def sample_group(self, rng: np.random.Generator) -> list[Example]:
        """Return one group of examples from a random bucket, sampled without replacement."""
        index = rng.choice(len(self._buckets), p=self._probabilities)
        bucket = self._buckets[index]
        return [
            bucket[example_index] for example_index in rng.choice(len(bucket), self._group_sizes[index], replace=False)
        ]


def make_batch(examples: Sequence[Example], class_count: int, rng: np.random.Generator) -> Batch:
    """Return a batch of augmented `examples`: cropped by a few pixels to shift the cell grid, and randomly flipped."""
    planes, rows, column_groups = _get_feature_shape(examples[0])
    features = np.empty((len(examples), planes, rows, column_groups), np.float32)
    targets = np.empty(
        (len(examples), class_count, rows // CELL_ROWS, column_groups * GROUP_COLUMNS // CELL_COLUMNS), np.uint8
    )
    weights = np.empty(targets.shape, np.float32)
    labels = np.full(targets.shape[:2], ABSENT, np.uint8)
    for index, example in enumerate(examples):
        quantized_power = example.quantized_power
        boxes = example.boxes.copy()
        if rng.random() < 0.5:
            quantized_power = quantized_power[::-1]
            boxes[:, 1:3] = len(quantized_power) - boxes[:, 2:0:-1]
        cropped_rows, cropped_columns = (
            int(rng.random() * min(size // 24 + 1, max_crop))
            for size, max_crop in zip(quantized_power.shape, (4, 16), strict=True)
        )
        boxes[:, 1:5] -= cropped_rows, cropped_rows, cropped_columns, cropped_columns
        image = dequantize_power(
            np.ascontiguousarray(quantized_power[cropped_rows:, cropped_columns : cropped_columns + WINDOW_COLUMNS]),
            1.0,
        )
        fill_features(image, features[index])
        fill_targets(boxes, image, targets[index], weights[index])
        if example.labels is None:
            labels[index, boxes[boxes[:, 0] >= 0, 0].astype(int)] = UNKNOWN
            labels[index, weights[index].any(axis=(1, 2))] = PRESENT
        else:
            labels[index, list(example.labels)] = PRESENT
    return Batch(*map(torch.from_numpy, (features, targets, weights, labels)))


def _get_feature_shape(example: Example) -> tuple[int, int, int]:
    rows, columns = example.quantized_power.shape
    return compute_feature_shape(rows, min(columns, WINDOW_COLUMNS))


def compute_positive_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy loss of the image labels and, if the network predicts cells, of the cell targets."""
    image_logits = logits.amax(dim=(2, 3))
    image_miss_loss = softplus(-image_logits) * (batch.labels == PRESENT)
    if logits.shape[2:] == (1, 1):
        return (image_miss_loss + softplus(image_logits) * (batch.labels == ABSENT)).sum()
    logits = logits.flatten(2)
    targets = batch.targets.flatten(2)
    weights = batch.weights.flatten(2)
    absent_loss = softplus(logits)
    false_positive_loss = absent_loss * (targets == ABSENT)
    false_negative_loss = (absent_loss - logits) * (targets == PRESENT)
    # The square root prevents a signal that fills the image from dominating a packet of three cells.
    cell_loss = (1 + (false_positive_loss + false_negative_loss).sum(2) / 2).sqrt() - 1
    burst_loss = (false_negative_loss * weights).sum(2) / weights.sum(2).clamp(min=1).sqrt()
    # A single false-positive cell causes a false image label, so the worst cells have their own term.
    hard_negative_loss = false_positive_loss.topk(_HARD_NEGATIVE_CELLS).values.mean(2)
    class_losses = 0.5 * cell_loss + burst_loss + hard_negative_loss + 0.5 * image_miss_loss
    class_losses = class_losses * torch.tensor([1.0] * (logits.shape[1] - 1) + [_OTHER_WEIGHT], device=logits.device)
    # The square root prevents one unresolvable collision from outweighing many learnable scenes.
    return (4 * (1 + class_losses / 2).sqrt() - 4).sum()


def compute_negative_loss(logits: Tensor, batch: Batch, generator: torch.Generator) -> Tensor:
    """Return -log(1 - P(c)) for a random complementary class set c (negative learning; Kim et al., 2019).

    A complementary label is almost always correct, even if the image's label is wrong. P(c) is the product of the
    per-class probabilities; penalizing single absent classes instead would train a multi-label network to predict none.
    """
    image_logits = logits.amax(dim=(2, 3))
    valid_mask = batch.labels != UNKNOWN
    random_values = torch.rand(image_logits.shape, generator=generator).to(logits.device) * valid_mask
    is_flipped = (random_values > 0.5) | (random_values == random_values.amax(1, keepdim=True))
    is_in_set = (batch.labels == PRESENT) ^ is_flipped
    log_probability = (logsigmoid(torch.where(is_in_set, image_logits, -image_logits)) * valid_mask).sum(1)
    return -(torch.log(1e-6 - torch.expm1(log_probability)) * valid_mask.any(1)).sum()


def fit(
    network: nn.Module,
    examples: Sequence[Example],
    class_count: int,
    schedule: Schedule,
    seed: int = 0,
    thread_count: int = 1,
    progress: ProgressCallback | None = None,
    device: torch.device | None = None,
    prefetch: bool | None = None,
) -> None:
    """Train `network` in place on `device`, by default the CPU, and leave it on the CPU.

    Without `prefetch`, each thread computes the gradients of whole groups of images, which scales far better on a CPU
    than splitting each small layer. With it, the default on other devices, the threads only prepare groups in advance,
    and the calling thread runs the network. The groups are the same either way.
    """
    device = device or torch.device("cpu")
    prefetch = device.type != "cpu" if prefetch is None else prefetch
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")  # each image shape has its own compiled layers
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    sampler = BucketSampler(examples)
    parameters = list(network.parameters())
    groups_per_step = max(1, round(schedule.images_per_step / sampler.mean_group_size))
    images_per_step = groups_per_step * sampler.mean_group_size
    steps = list(_generate_steps(schedule, len(examples) / images_per_step))

    is_cuda = device.type == "cuda"

    def prepare_group(step: int, group_index: int) -> _Group:
        rng = np.random.default_rng([seed, step, group_index])
        batch = make_batch(sampler.sample_group(rng), class_count, rng)
        return Batch(*map(Tensor.pin_memory, batch)) if is_cuda else batch, int(rng.integers(2**62))

    def compute_gradients(step: int, group_index: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        host_batch, loss_seed = next(prefetched_groups) if prefetch else prepare_group(step, group_index)
        batch = Batch(*(tensor.to(device, non_blocking=is_cuda) for tensor in host_batch))
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_fast_bfloat16(device)):
            logits = network(batch.features.contiguous(memory_format=torch.channels_last))
        if steps[step][0].is_negative:
            loss = compute_negative_loss(logits.float(), batch, torch.Generator().manual_seed(loss_seed))
        else:
            loss = compute_positive_loss(logits.float().contiguous(), batch)
        return loss.detach(), torch.autograd.grad(loss / images_per_step, parameters)

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            keys = product(range(len(steps)), range(groups_per_step))
            prefetch_count = groups_per_step + _PREFETCHED_GROUPS_PER_THREAD * thread_count
            prefetched_groups = _prefetch_groups(pool, prepare_group, keys, prefetch_count)
            for step, (phase, learning_rate) in enumerate(steps):
                if step == 0 or phase is not steps[step - 1][0]:
                    optimizer = _Optimizer(parameters, schedule.is_tuned)
                results = (map if prefetch else pool.map)(partial(compute_gradients, step), range(groups_per_step))
                losses, group_gradients = zip(*results, strict=True)
                optimizer.step(
                    [sum(gradients[1:], gradients[0]) for gradients in zip(*group_gradients, strict=True)],
                    learning_rate,
                )
                if progress:
                    progress((step + 1) / len(steps), float(sum(losses)) / images_per_step)
    finally:
        torch.set_num_threads(original_thread_count)
        network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def _prefetch_groups(
    executor: Executor,
    prepare_group: Callable[[int, int], _Group],
    keys: Iterable[tuple[int, int]],
    prefetch_count: int,
) -> Iterator[_Group]:
    """Yield the group of each (step, group index) in order, with `prefetch_count` more submitted to `executor`."""
    futures = (executor.submit(prepare_group, *key) for key in keys)
    pending: deque[Future[_Group]] = deque(islice(futures, prefetch_count))
    while pending:
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()


def _generate_steps(schedule: Schedule, steps_per_epoch: float) -> Iterator[tuple[Phase, float]]:
    """Yield the phase and the learning rate of each optimizer step."""
    for phase in schedule.phases:
        step_count = max(1, round(phase.epochs * steps_per_epoch))
        for fraction in (np.arange(step_count) + 0.5) / step_count:
            scale = min(fraction / _WARM_UP_FRACTION, 1, (1 - fraction) / _DECAY_FRACTION) if schedule.is_tuned else 1
            yield phase, phase.learning_rate * float(scale)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


class _Optimizer:
    """Adam, combined with Muon for the channel-mixing layers if `is_tuned`."""

    def __init__(self, parameters: list[nn.Parameter], is_tuned: bool) -> None:
        self._is_tuned = is_tuned
        self._parameter_views = [
            nn.Parameter(self._view_as_matrix_or_vector(parameter.data)) for parameter in parameters
        ]
        matrices = [view for view in self._parameter_views if is_tuned and view.ndim == 2]
        other_views = [view for view in self._parameter_views if not (is_tuned and view.ndim == 2)]
        self._optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(other_views, fused=True)]
        if matrices:
            self._optimizers.append(torch.optim.Muon(matrices, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"))

    def step(self, gradients: list[Tensor], learning_rate: float) -> None:
        for view, gradient in zip(self._parameter_views, gradients, strict=True):
            view.grad = self._view_as_matrix_or_vector(
                gradient.contiguous(memory_format=_select_memory_format(gradient))
            )
        if self._is_tuned:
            nn.utils.clip_grad_norm_(self._parameter_views, 5.0, foreach=True)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()

    @staticmethod
    def _view_as_matrix_or_vector(values: Tensor) -> Tensor:
        """Return a view of `values`: a matrix if the layer mixes channels, and otherwise a vector."""
        values = values.permute(0, 2, 3, 1) if values.ndim == 4 else values
        return values.view(len(values), -1) if values.ndim > 1 and values.shape[-1] > 1 else values.view(-1)


def _select_memory_format(values: Tensor) -> torch.memory_format:
    return torch.channels_last if values.ndim == 4 else torch.contiguous_format
