"""The inference interface, its CPU back end, and device selection. PyTorch is imported only when a GPU is selected."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

from radioscape._core.devices import get_driver_error, resolve_device_name
from radioscape.errors import InputError, InputWarning
from radioscape.spectrum.detection.detector import BurstDetector, WindowDetections
from radioscape.spectrum.imaging.windows import QuantizedWindow, SampleWindow, WindowExtent
from radioscape.spectrum.recording.storage import prefix_errors

DEFAULT_DEVICE = "cpu"  # "auto" once `make gpu-test` and `make gpu-bench` have passed on a GPU
MIN_CUDA_SAMPLE_COUNT = 3_000_000_000  # 7 s of CPU time: an estimate of the CUDA back end's start-up

SampleJob = tuple[SampleWindow, tuple[BurstDetector, ...]]
"""A window, and the detectors to run on its spectrogram."""

QuantizedJob = tuple[QuantizedWindow, BurstDetector]
Detection = tuple[WindowExtent, BurstDetector, WindowDetections]
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


class DeviceMemoryError(MemoryError):
    """A batch does not fit in GPU memory. The back end remains usable, and the batch may be retried or split."""


class Backend(ABC):
    """Computes spectrograms, features and logits for `BurstDetector.postprocess`. It is thread-safe."""

    description: str

    @abstractmethod
    def detect_samples(
        self, jobs: Iterable[SampleJob], source_name: str, low_latency: bool = False
    ) -> Generator[Detection, None, None]:
        """Detect bursts in a stream of samples.

        Parameters
        ----------
        jobs
            The windows, each with its detectors. A back end may read a bounded number ahead.
        source_name
            The prefix of error messages about the samples.
        low_latency
            Yield each window's detections before reading the next window.

        Yields
        ------
        Detection
            One for each window and detector, in the order of `jobs`.
        """

    @abstractmethod
    def detect_quantized(self, jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
        """Detect bursts in a batch of quantized spectrograms.

        Parameters
        ----------
        jobs
            The windows, each with its detector. Sensors, sample rates, tunings and models may be mixed.

        Returns
        -------
        list of WindowDetections
            One for each job, in order.

        Raises
        ------
        DeviceMemoryError
            If the batch does not fit in GPU memory.
        """


class CpuBackend(Backend):
    """Runs one window at a time on the calling thread, with the LLVM kernel and ONNX Runtime."""

    description = "cpu"

    def detect_samples(
        self, jobs: Iterable[SampleJob], source_name: str, low_latency: bool = False
    ) -> Generator[Detection, None, None]:
        for sample_window, detectors in jobs:
            window = sample_window.compute_window()
            for detector in detectors:
                with prefix_errors(source_name):
                    detections = detector.detect(window)
                yield sample_window.extent, detector, detections

    def detect_quantized(self, jobs: Sequence[QuantizedJob]) -> list[WindowDetections]:
        return [detector.detect(window.compute_window()) for window, detector in jobs]


def run_within_memory(
    jobs: Sequence[_Job],
    run_on_device: Callable[[Sequence[_Job]], list[_Result]],
    run_on_cpu: Callable[[Sequence[_Job]], list[_Result]],
    on_out_of_memory: Callable[[], None] = lambda: None,
) -> list[_Result]:
    """Return one result for each job, in order, halving the batch size after each `DeviceMemoryError`.

    If a single job does not fit on the device, it and all later jobs are passed to `run_on_cpu`.
    """
    results: list[_Result] = []
    batch_size = len(jobs)
    while batch_size and (batch := jobs[len(results) : len(results) + batch_size]):
        try:
            results += run_on_device(batch)
        except DeviceMemoryError:
            on_out_of_memory()
            batch_size = len(batch) // 2
    remaining_jobs = jobs[len(results) :]
    return results + run_on_cpu(remaining_jobs) if remaining_jobs else results


def resolve_device(device: str | None) -> str:
    """Return `device`, or else RADIOSCAPE_DEVICE, or else `DEFAULT_DEVICE`. Raise InputError for an unknown name."""
    return resolve_device_name(device, DEFAULT_DEVICE)


def select_backend(device: str | None = None, sample_count: int | None = None) -> Backend:
    """Return the back end for a job.

    Parameters
    ----------
    device
        "cpu", "cuda", or "auto" for a GPU if one is usable and the job is long enough to repay its start-up.
        The default is RADIOSCAPE_DEVICE, or else "cpu".
    sample_count
        The length of the job. None is an unbounded job, such as a service.

    Raises
    ------
    InputError
        If `device` is unknown, or is "cuda" and no GPU is usable. The message gives the reason.
    """
    device = resolve_device(device)
    is_short = sample_count is not None and sample_count < MIN_CUDA_SAMPLE_COUNT
    if device == "cpu" or (device == "auto" and (is_short or get_driver_error())):
        return CpuBackend()
    try:
        return _load_cuda_backend()
    except InputError as error:
        if device == "cuda":
            raise InputError(f"device cuda is not usable: {error}") from None
        warnings.warn(f"using the CPU, because the GPU is not usable: {error}", InputWarning, stacklevel=2)
        return CpuBackend()


@cache
def _load_cuda_backend() -> Backend:
    if driver_error := get_driver_error():
        raise InputError(driver_error)
    if missing_packages := [name for name in ("torch", "triton", "onnx") if not find_spec(name)]:
        raise InputError(f"it needs {', '.join(missing_packages)}; install them with: pip install 'radioscape[gpu]'")
    from radioscape.spectrum.cuda.backend import open_cuda_backend

    return open_cuda_backend()
