"""The CUDA back end: batching, pinned transfers, and post-processing on a thread pool.

A worker thread copies a batch's samples to pinned memory, takes a CUDA stream for the upload, the kernels and the
download, and then post-processes the results. Several streams overlap one batch's transfers with another's kernels.
"""

import os
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from queue import LifoQueue

import numpy as np
import torch
from torch import Tensor

from radioscape._core.arrays import Float32Array
from radioscape._core.devices import describe_device
from radioscape.errors import InputError, InputWarning
from radioscape.spectrum.backend import (
    Backend,
    CpuBackend,
    Detection,
    DeviceMemoryError,
    QuantizedJob,
    SampleJob,
    run_within_memory,
)
from radioscape.spectrum.cuda.features import compute_features, unpack_power
from radioscape.spectrum.cuda.network import Network, is_out_of_memory
from radioscape.spectrum.cuda.spectrogram import compute_spectrograms
from radioscape.spectrum.detection.detector import BurstDetector, WindowDetections
from radioscape.spectrum.imaging.geometry import Geometry
from radioscape.spectrum.imaging.kernel import allocate_spectrogram, count_columns
from radioscape.spectrum.imaging.windows import DEQUANTIZATION_TABLE, SampleWindow
from radioscape.spectrum.models import Model
from radioscape.spectrum.recording.arrays import to_complex
from radioscape.spectrum.recording.storage import prefix_errors
from radioscape.spectrum.recording.types import IqSamples

MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton's minimum, and the first with TF32
MAX_BATCH_BYTES = 2**27  # of samples; a power of two, to which the pinned allocator rounds up
MAX_BATCH_WINDOWS = 256
MAX_BATCH_SEGMENTS = 16  # each may be a file mapping, which holds a descriptor until its batch is done
_STREAM_COUNT = 3
_MAX_WORKER_COUNT = 12
_MAX_CACHED_NETWORKS = 16


@dataclass
class SampleBatch:
    """Windows of one shape, with the same detectors. Samples in which consecutive windows overlap are stored once."""

    geometry: Geometry
    column_count: int
    dtype: np.dtype[np.generic]
    detectors: tuple[BurstDetector, ...]
    windows: list[SampleWindow] = field(default_factory=list)
    bounds: list[tuple[int, int]] = field(default_factory=list)  # first sample in the batch, and sample count
    chunks: list[IqSamples] = field(default_factory=list)
    sample_count: int = 0
    segment_count: int = 0  # that end in this batch

    def append(self, window: SampleWindow, chunks: list[IqSamples]) -> None:
        extent = window.extent
        overlap = 0
        if self.windows and (previous := self.windows[-1].extent).valid_end_column is not None:
            overlap = previous.start_sample + previous.sample_count - extent.start_sample
        sample_count = max(extent.sample_count, self.geometry.span_samples)
        self.windows.append(window)
        self.bounds.append((self.sample_count - overlap, sample_count))
        self.sample_count += sample_count - overlap
        self.segment_count += extent.valid_end_column is None
        for chunk in chunks:
            if overlap < len(chunk):
                self.chunks.append(chunk[overlap:])
            overlap = max(overlap - len(chunk), 0)


@dataclass(frozen=True)
class BatchOutputs:
    """The results copied back to the host. The first axis of each array is the window."""

    floors: Float32Array
    packed_power: np.ndarray
    logits: list[Float32Array]  # for each detector


@dataclass(frozen=True)
class MemoryUsage:
    """GPU memory in tensors, held by the caching allocator, and on the device. All are 0 on the CPU."""

    allocated_bytes: int = 0
    reserved_bytes: int = 0
    capacity_bytes: int = 0


class TorchBackend(Backend):
    """Runs the Triton kernels and the network on a PyTorch device.

    Parameters
    ----------
    device
        A CUDA device, or the CPU if TRITON_INTERPRET=1 was set before Triton was imported.
    max_batch_bytes
        The maximum size of a batch's samples, unless it is a single window.

    Attributes
    ----------
    on_fallback
        Called with the window count and the error of each batch of samples that failed on the device and was repeated
        on the CPU. The default issues one InputWarning for each type of error.
    fatal_error_message
        The error that invalidated the CUDA context, or None. Only a new process can use the device again.
    """

    def __init__(self, device: torch.device, max_batch_bytes: int = MAX_BATCH_BYTES) -> None:
        self.device = device
        self.max_batch_bytes = max_batch_bytes
        self.worker_count = min(max(len(os.sched_getaffinity(0)), 2), _MAX_WORKER_COUNT)
        self._is_cuda = device.type == "cuda"
        self.description = describe_device(device) if self._is_cuda else "cpu (interpreted)"
        self.on_fallback: Callable[[int, Exception], None] = self._warn_of_fallback
        self.fatal_error_message: str | None = None
        self._reported_error_types: set[type[Exception]] = set()
        # Launches hold the GIL anyway, and this keeps two threads from compiling the same kernel.
        self._launch_lock = threading.RLock()
        self._streams: LifoQueue[torch.cuda.Stream | None] = LifoQueue()
        for _ in range(_STREAM_COUNT):
            self._streams.put(torch.cuda.Stream(device) if self._is_cuda else None)  # type: ignore[no-untyped-call]
        self._load_network = lru_cache(_MAX_CACHED_NETWORKS)(partial(_build_network, device=device))
        self._power_of_level = torch.from_numpy(DEQUANTIZATION_TABLE).to(device)

    def get_network(self, model: Model) -> Network:
        """Return the model's network on this device. It is translated on first use."""
        with self._launch_lock:
            return self._load_network(model)

    def get_memory_usage(self) -> MemoryUsage:
        """Return this process's current use of the device's memory."""
        if not self._is_cuda:
            return MemoryUsage()
        return MemoryUsage(
            torch.cuda.memory_allocated(self.device),
            torch.cuda.memory_reserved(self.device),
            torch.cuda.get_device_properties(self.device).total_memory,
        )

    def run_network(self, model: Model, features: Sequence[Float32Array]) -> list[Float32Array]:
        """Return the logits of each of `features`, which have one shape. Those that do not fit run on the CPU."""

        def run_on_device(batch: Sequence[Float32Array]) -> list[Float32Array]:
            with self._acquire_stream():
                inputs = self._upload(torch.from_numpy(np.stack(batch)))
                with self._launch_lock:
                    outputs = self._load_network(model)(inputs)
                (host_logits,) = self._download([outputs])
            # The CPU recovers from a float16 overflow.
            return [
                logits if np.isfinite(logits).all() else model.compute_logits(window_features)
                for window_features, logits in zip(batch, host_logits, strict=True)
            ]

        return run_within_memory(features, run_on_device, lambda batch: list(map(model.compute_logits, batch)))

    def detect_samples(
        self, jobs: Iterable[SampleJob], source_name: str, low_latency: bool = False
    ) -> Generator[Detection, None, None]:
        batches = self.build_batches(jobs, 1 if low_latency else MAX_BATCH_WINDOWS)
        executor = ThreadPoolExecutor(self.worker_count, "cuda-worker")
        pending: deque[Future[list[Detection]]] = deque()
        try:
            for batch in batches:
                pending.append(executor.submit(self._detect_batch, batch, source_name))
                while pending and (low_latency or len(pending) > self.worker_count + 1 or pending[0].done()):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)

    def detect_quantized(self, jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
        groups: dict[tuple[Model, tuple[int, ...]], list[int]] = defaultdict(list)
        for index, (window, detector) in enumerate(jobs):
            groups[detector.model, window.quantized_power.shape].append(index)
        results: dict[int, WindowDetections] = {}
        for (model, shape), indices in groups.items():
            quantized_windows = [jobs[index][0] for index in indices]
            with self._acquire_stream():
                quantized_power = self._allocate_pinned((len(indices), *shape), torch.uint8)
                np.stack([window.quantized_power for window in quantized_windows], out=quantized_power.numpy())
                peaks = self._upload(
                    torch.tensor([window.peak_power for window in quantized_windows], dtype=torch.float32)
                )
                power = self._power_of_level[self._upload(quantized_power).int()] * peaks[:, None, None]
                floors, _, logits = self.compute_logits(power, [model])
                host_floors, host_logits = self._download([floors, *logits])
            is_finite = _find_finite_windows(host_floors, host_logits)
            for batch_index, index in enumerate(indices):
                expanded = quantized_windows[batch_index].compute_window()
                detector = jobs[index][1]
                if is_finite[batch_index]:
                    results[index] = detector.postprocess(expanded, host_floors[batch_index], host_logits[batch_index])
                else:  # the CPU recovers from a float16 overflow
                    results[index] = detector.detect(expanded)
        return [results[index] for index in range(len(jobs))]

    def build_batches(self, jobs: Iterable[SampleJob], max_windows: int = MAX_BATCH_WINDOWS) -> Iterator[SampleBatch]:
        """Group consecutive jobs that have the same shape, sample type and detectors."""
        batch = None
        for window, detectors in jobs:
            geometry = window.extent.geometry
            chunks = _prepare_chunks(window)
            key = (geometry, count_columns(window.extent.sample_count, geometry), chunks[0].dtype, detectors)
            if batch and (
                key != (batch.geometry, batch.column_count, batch.dtype, batch.detectors)
                or 2 * batch.dtype.itemsize * (batch.sample_count + window.extent.sample_count) > self.max_batch_bytes
            ):
                yield batch
                batch = None
            batch = batch or SampleBatch(*key)
            batch.append(window, chunks)
            if len(batch.windows) == max_windows or batch.segment_count == MAX_BATCH_SEGMENTS:
                yield batch
                batch = None
        if batch:
            yield batch

    def stage_samples(self, batch: SampleBatch) -> Tensor:
        """Copy a batch's samples to pinned memory, in their native type."""
        with self._handle_device_errors():
            samples = self._allocate_pinned((batch.sample_count, 2), getattr(torch, batch.dtype.name))
        np.concatenate(batch.chunks, out=samples.numpy())
        return samples

    def run_batch(self, batch: SampleBatch, samples: Tensor) -> BatchOutputs:
        """Upload staged samples, run the kernels and the networks, and download the results."""
        with self._acquire_stream():
            bounds = self._upload(torch.from_numpy(np.array(batch.bounds, np.int64)))
            samples = self._upload(samples)
            with self._launch_lock:
                power = compute_spectrograms(samples, bounds, batch.geometry, batch.column_count)
                floors, packed_power, logits = self.compute_logits(
                    power, [detector.model for detector in batch.detectors]
                )
            host_floors, host_power, *host_logits = self._download([floors, packed_power, *logits])
        return BatchOutputs(host_floors, host_power.view(np.uint16), host_logits)

    def compute_logits(self, power: Tensor, models: Sequence[Model]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the noise floors, the packed power and each model's logits, for spectrograms on the device."""
        with self._launch_lock:
            networks = [self._load_network(model) for model in models]
            is_half = all(network.dtype == torch.float16 for network in networks)
            features, floors, packed_power = compute_features(power, torch.float16 if is_half else torch.float32)
            return floors, packed_power, [network(features) for network in networks]

    def _detect_batch(self, batch: SampleBatch, source_name: str) -> list[Detection]:
        try:
            outputs = self.run_batch(batch, self.stage_samples(batch))
        except Exception as error:
            # If the cause is the input or a model, the CPU raises its own error.
            jobs = ((window, batch.detectors) for window in batch.windows)
            detections = list(CpuBackend().detect_samples(jobs, source_name))
            self.on_fallback(len(batch.windows), error)
            return detections
        with prefix_errors(source_name):
            return _postprocess_batch(batch, outputs)

    def _warn_of_fallback(self, window_count: int, error: Exception) -> None:
        with self._launch_lock:
            if type(error) in self._reported_error_types:
                return
            self._reported_error_types.add(type(error))
        message = f"a batch failed on the GPU and was repeated on the CPU: {_summarize_error(error)}"
        warnings.warn(message, InputWarning, stacklevel=1)

    @contextmanager
    def _handle_device_errors(self) -> Iterator[None]:
        """Convert allocation failures to DeviceMemoryError. After a fatal error, raise it without calling CUDA."""
        if self.fatal_error_message:
            raise RuntimeError(self.fatal_error_message)
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise DeviceMemoryError(_summarize_error(error)) from None
            self.fatal_error_message = self.fatal_error_message or _synchronize_device(self.device)
            raise

    @contextmanager
    def _acquire_stream(self) -> Iterator[None]:
        stream = self._streams.get()
        try:
            with self._handle_device_errors(), torch.cuda.stream(stream):
                yield
        finally:
            self._streams.put(stream)

    def _allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self._is_cuda)

    def _upload(self, tensor: Tensor) -> Tensor:
        return (tensor.pin_memory() if self._is_cuda else tensor).to(self.device, non_blocking=True)

    def _download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Copy to pinned memory, and wait for the current stream."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if self._is_cuda:
            torch.cuda.current_stream().synchronize()
        return [copy.numpy() for copy in copies]


def open_cuda_backend() -> TorchBackend:
    """Return a back end on the current CUDA device, after a trial kernel. Raise InputError if it is not usable."""
    if torch.version.cuda is None:
        raise InputError(f"PyTorch {torch.__version__} was built without CUDA")
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
            raise RuntimeError(f"its compute capability is {capability}, below the minimum of {MIN_COMPUTE_CAPABILITY}")
        backend = TorchBackend(device)
        compute_features(torch.ones((1, 256, 512), device=device), torch.float16)[1].cpu()
    except Exception as error:  # the driver, PyTorch, Triton and its C compiler share no other base class
        raise InputError(_summarize_error(error)) from error
    return backend


def _build_network(model: Model, device: torch.device) -> Network:
    network = Network(model, device)
    if not network.is_translated:
        message = f"the model {model.card.name} has no translation for the GPU, so its network runs on the CPU"
        warnings.warn(message, InputWarning, stacklevel=1)
    # The allocator reuses freed weights on their own stream at once, while another stream may still be reading them.
    weakref.finalize(network, _synchronize_device, device).atexit = False
    return network


def _synchronize_device(device: torch.device) -> str | None:
    """Wait for all streams. Return the message of the fatal error, which every later CUDA call repeats, or None."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return _summarize_error(error)
    return None


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _prepare_chunks(window: SampleWindow) -> list[IqSamples]:
    """Return a window's samples. Fewer than one column needs are converted to float32 and zero-padded."""
    missing_count = window.extent.geometry.span_samples - window.extent.sample_count
    if missing_count <= 0:
        return window.chunks
    samples = np.concatenate([*map(to_complex, window.chunks), np.zeros(missing_count, np.complex64)])
    return [samples.view(np.float32).reshape(-1, 2)]


def _find_finite_windows(floors: Float32Array, logits: Float32Array) -> list[bool]:
    is_finite: list[bool] = (np.isfinite(floors[:, 0]) & np.isfinite(logits).all(axis=(1, 2, 3))).tolist()
    return is_finite


def _postprocess_batch(batch: SampleBatch, outputs: BatchOutputs) -> list[Detection]:
    spectrogram = allocate_spectrogram(batch.geometry.rows, batch.column_count)
    is_finite = [_find_finite_windows(outputs.floors, logits) for logits in outputs.logits]
    detections = []
    for index, sample_window in enumerate(batch.windows):
        unpack_power(outputs.packed_power[index], spectrogram)
        window = sample_window.extent.attach_spectrogram(spectrogram)
        for detector, logits, finite in zip(batch.detectors, outputs.logits, is_finite, strict=True):
            if finite[index]:
                window_detections = detector.postprocess(window, outputs.floors[index], logits[index])
            else:  # the CPU recovers from a float16 overflow, and reports samples that are not finite
                window_detections = detector.detect(sample_window.compute_window())
            detections.append((sample_window.extent, detector, window_detections))
    return detections
