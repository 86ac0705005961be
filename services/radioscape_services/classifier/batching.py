"""Batching of the workers' spectrograms for a GPU, recovery from its failures, and its metrics."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from prometheus_client import Counter, Gauge, Histogram

from radioscape.spectrum.backend import Backend, CpuBackend, DeviceMemoryError, QuantizedJob, run_within_memory
from radioscape.spectrum.detection.detector import WindowDetections
from radioscape_services.runtime.telemetry import SECONDS_BUCKETS, log

if TYPE_CHECKING:
    from radioscape.spectrum.cuda.backend import TorchBackend

# Each concurrent Classify call holds up to `worker_count + 2` batches of samples, so these bound its host memory.
_CALL_BATCH_BYTES = 2**23
_CALL_WORKER_COUNT = 2

BATCH_WINDOWS = Histogram(
    "radioscape_gpu_batch_windows", "Spectrograms in each GPU batch.", buckets=[2**exponent for exponent in range(9)]
)
BATCH_SECONDS = Histogram(
    "radioscape_gpu_batch_seconds", "Duration of GPU batches, with post-processing.", buckets=SECONDS_BUCKETS
)
BATCH_WAIT_SECONDS = Histogram(
    "radioscape_gpu_batch_wait_seconds", "Time from a batch's first message to its launch.", buckets=SECONDS_BUCKETS
)
OUT_OF_MEMORY = Counter("radioscape_gpu_out_of_memory", "Batches that did not fit in GPU memory.")
FALLBACK_WINDOWS = Counter(
    "radioscape_gpu_fallback_windows", "Spectrograms classified on the CPU because the GPU failed.", ["reason"]
)
MEMORY_FALLBACK_WINDOWS = FALLBACK_WINDOWS.labels("memory")
ERROR_FALLBACK_WINDOWS = FALLBACK_WINDOWS.labels("error")
ALLOCATED_BYTES = Gauge("radioscape_gpu_allocated_bytes", "GPU memory in this replica's tensors.")
RESERVED_BYTES = Gauge("radioscape_gpu_reserved_bytes", "GPU memory held by this replica's caching allocator.")
CAPACITY_BYTES = Gauge("radioscape_gpu_capacity_bytes", "Total memory of this replica's GPU.")


@dataclass
class _Batch:
    jobs: list[QuantizedJob] = field(default_factory=list)
    request_count: int = 0
    closed: threading.Event = field(default_factory=threading.Event)
    result: Future[list[WindowDetections]] = field(default_factory=Future)


class Batcher:
    """Merges concurrent requests into batches. The thread that opens a batch runs it, so batches may overlap.

    Parameters
    ----------
    backend
        The back end that runs the batches.
    max_windows
        The maximum size of a batch, unless it is a single request.
    max_delay_s
        The maximum time for which a batch waits for more requests.
    max_requests
        The number of calling threads. A batch that holds a request from each does not wait.
    """

    def __init__(self, backend: Backend, max_windows: int, max_delay_s: float, max_requests: int) -> None:
        self._backend = backend
        self._max_windows = max_windows
        self._max_delay_s = max_delay_s
        self._max_requests = max_requests
        self._lock = threading.Lock()
        self._open_batch: _Batch | None = None

    def detect_quantized(self, jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
        """Return each job's detections, in order. Only an error that these jobs also cause on the CPU is raised."""
        with self._lock:
            if self._open_batch and len(self._open_batch.jobs) + len(jobs) > self._max_windows:
                self._close_batch(self._open_batch)
            batch = self._open_batch = self._open_batch or _Batch()
            start_index = len(batch.jobs)
            batch.jobs += jobs
            batch.request_count += 1
            is_leader = batch.request_count == 1
            if len(batch.jobs) >= self._max_windows or batch.request_count >= self._max_requests:
                self._close_batch(batch)
        if is_leader:
            self._run_batch(batch)
        if (error := batch.result.exception()) is None:
            return batch.result.result()[start_index : start_index + len(jobs)]
        # The cause is the device or one of the requests. Repeating each on the CPU fails only an invalid request.
        detections = CpuBackend().detect_quantized(jobs)
        _record_fallback(len(jobs), error)
        return detections

    def _close_batch(self, batch: _Batch) -> None:
        """Stop `batch` from accepting requests. The caller holds the lock."""
        if self._open_batch is batch:
            self._open_batch = None
        batch.closed.set()

    def _run_batch(self, batch: _Batch) -> None:
        start_time = time.monotonic()
        batch.closed.wait(self._max_delay_s)
        with self._lock:
            self._close_batch(batch)
        BATCH_WAIT_SECONDS.observe(time.monotonic() - start_time)
        try:
            detections = run_within_memory(batch.jobs, self._detect_on_device, _detect_on_cpu, OUT_OF_MEMORY.inc)
        except Exception as error:
            batch.result.set_exception(error.with_traceback(None))  # its frames hold tensors, in a reference cycle
        else:
            batch.result.set_result(detections)

    def _detect_on_device(self, jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
        start_time = time.monotonic()
        detections = self._backend.detect_quantized(jobs)
        BATCH_SECONDS.observe(time.monotonic() - start_time)
        BATCH_WINDOWS.observe(len(jobs))
        return detections


def configure_backend(backend: "TorchBackend") -> None:
    """Bound the host memory of direct calls, and export the back end's memory use and fallbacks as metrics."""
    backend.max_batch_bytes = _CALL_BATCH_BYTES
    backend.worker_count = _CALL_WORKER_COUNT
    backend.on_fallback = _record_fallback
    ALLOCATED_BYTES.set_function(lambda: backend.get_memory_usage().allocated_bytes)
    RESERVED_BYTES.set_function(lambda: backend.get_memory_usage().reserved_bytes)
    CAPACITY_BYTES.set(backend.get_memory_usage().capacity_bytes)


def _detect_on_cpu(jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
    detections = CpuBackend().detect_quantized(jobs)
    MEMORY_FALLBACK_WINDOWS.inc(len(jobs))
    return detections


def _record_fallback(window_count: int, error: BaseException) -> None:
    if isinstance(error, DeviceMemoryError):
        OUT_OF_MEMORY.inc()
        MEMORY_FALLBACK_WINDOWS.inc(window_count)
    else:
        ERROR_FALLBACK_WINDOWS.inc(window_count)
        _log_device_error(f"{type(error).__name__}: {error}")


@lru_cache(1)  # suppresses consecutive duplicates
def _log_device_error(error_message: str) -> None:
    log.warning("GPU batch failed and was repeated on the CPU", cause=error_message)
