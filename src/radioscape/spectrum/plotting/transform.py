"""Plots of any time-frequency transform of an interval of a recording."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.spectrum.plotting.canvas import MAX_COLUMNS, MAX_ROWS, Canvas, draw_power, select_time_unit
from radioscape.spectrum.recording import Block, Recording, read_samples
from radioscape.spectrum.recording.storage import prefix_errors
from radioscape.spectrum.transforms import COHEN_KERNELS, TimeFrequency, cohen, cwt, stft, wigner_ville
from radioscape.spectrum.transforms.grid import DEFAULT_ROWS, MAX_SAMPLES
from radioscape.spectrum.transforms.quadratic import MAX_COHEN_SAMPLES, MAX_WIGNER_SAMPLES

_MAX_FREQUENCY_HZ = 1e12  # the limit in SigMF's schema; much larger values overflow the axes


@dataclass(frozen=True)
class TransformMethod:
    """A transform's plot title, and its default and maximum sample counts."""

    title: str
    default_sample_count: int
    max_sample_count: int


_COHEN_TITLES = (
    "Pseudo Wigner-Ville",
    "Smoothed Wigner-Ville",
    "Choi-Williams",
    "Born-Jordan",
    "Generalised rectangular",
    "Zhao-Atlas-Marks",
)
METHODS = {
    "stft": TransformMethod("STFT", 1 << 21, MAX_SAMPLES),
    "cwt": TransformMethod("CWT", 1 << 21, MAX_SAMPLES),
    # More samples would exceed the limit on the size of the result.
    "wigner-ville": TransformMethod("Wigner-Ville", 1 << 11, MAX_WIGNER_SAMPLES // 2),
} | {
    name: TransformMethod(title, 1 << 14, MAX_COHEN_SAMPLES)
    for name, title in zip(COHEN_KERNELS, _COHEN_TITLES, strict=True)
}


@dataclass(frozen=True)
class _SampleInterval:
    samples: NDArray[np.complex64]
    start_sample: int
    center_hz: float | None
    warnings: tuple[str, ...]


def draw_transform(
    recording: Recording,
    method: str = "stft",
    *,
    start_s: float = 0.0,
    duration_s: float | None = None,
    rows: int = DEFAULT_ROWS,
    wavelet: str = "morlet",
) -> tuple[Canvas, tuple[str, ...]]:
    """Plot the transform `method` of an interval, and return the plot with warnings about omitted samples.

    The interval ends early at a retune, a gap or the end of the recording.
    """
    if method not in METHODS:
        raise InputError(f"{method!r} is not a transform; use one of {', '.join(METHODS)}")
    rate_hz = recording.sample_rate_hz
    interval = _read_interval(recording, METHODS[method], start_s, duration_s)
    with prefix_errors(recording.name):
        if rate_hz < 1 or max(rate_hz, interval.center_hz or 0) > _MAX_FREQUENCY_HZ:
            raise InputError(
                f"the sample rate and center frequency must be from 1 to {_MAX_FREQUENCY_HZ:g} Hz to plot;"
                " set --rate or --center"
            )
        result, hop_samples = _compute_transform(interval, rate_hz, method, rows, wavelet)

    # Average the signed values first: taking magnitudes first would turn oscillating cross terms into constant ones.
    power = np.abs(_downsample_columns(_downsample_columns(result.power, MAX_COLUMNS).T, MAX_ROWS).T)
    times_s = result.times_s + interval.start_sample / rate_hz
    frequencies_hz = result.frequencies_hz
    half_column_s = hop_samples / rate_hz / 2
    half_row_hz = (frequencies_hz[1] - frequencies_hz[0] if frequencies_hz.size > 1 else rate_hz / rows) / 2
    canvas = draw_power(
        power,
        (times_s[0] - half_column_s, times_s[-1] + half_column_s),
        (frequencies_hz[0] - half_row_hz, frequencies_hz[-1] + half_row_hz),
        name=recording.name,
        caption=METHODS[method].title + (f", {wavelet}" if method == "cwt" else ""),
        simulated=recording.simulated,
        is_center_known=interval.center_hz is not None,
        colorbar_label="Power (dBFS)" if np.iscomplexobj(result.values) else "Magnitude per row (dBFS)",
    )
    return canvas, interval.warnings


def _compute_transform(
    interval: _SampleInterval, rate_hz: float, method: str, rows: int, wavelet: str
) -> tuple[TimeFrequency, int]:
    """Return the transform and its hop, which gives one column per pixel, or more if that hop would skip samples."""
    signal_arguments = (interval.samples, rate_hz, interval.center_hz)
    hop_samples = max(1, interval.samples.size // MAX_COLUMNS)
    if method == "wigner-ville":
        return wigner_ville(*signal_arguments, hop_samples=hop_samples), hop_samples
    hop_samples = max(1, min(hop_samples, rows // (16 if method in COHEN_KERNELS else 2)))
    if method == "stft":
        return stft(*signal_arguments, rows=rows, hop_samples=hop_samples), hop_samples
    if method == "cwt":
        return cwt(*signal_arguments, rows=rows, hop_samples=hop_samples, wavelet=wavelet), hop_samples
    return cohen(*signal_arguments, rows=rows, hop_samples=hop_samples, kernel=method), hop_samples


def _read_interval(
    recording: Recording, method: TransformMethod, start_s: float, duration_s: float | None
) -> _SampleInterval:
    rate_hz = recording.sample_rate_hz
    with prefix_errors(recording.name):
        start_sample, requested_samples = _compute_sample_range(recording, method, start_s, duration_s)
    center_hz_by_segment: dict[int, float | None] = {}

    def read_until_retune() -> Iterator[Block]:
        for block in recording.blocks_from(start_sample) if recording.blocks_from else recording.blocks():
            if block.start_sample + len(block.pairs) > start_sample:
                center_hz_by_segment[block.segment] = block.center_hz
                if len(center_hz_by_segment) > 1:
                    return
                yield block

    # Reading one extra sample shows whether the recording continues, even for a pipe.
    samples = read_samples(
        replace(recording, blocks=read_until_retune, blocks_from=None), start_sample, requested_samples + 1
    )
    if samples.size == 0:
        length_suffix = f", at {_format_duration(recording.sample_count / rate_hz)}" if recording.sample_count else ""
        raise InputError(f"{recording.name}: the start (--start) is past its end{length_suffix}")
    plotted_samples = min(samples.size, requested_samples)
    reason = ""
    if plotted_samples < requested_samples and len(center_hz_by_segment) > 1:
        reason = "a retune or a gap follows"
    elif plotted_samples < requested_samples and duration_s is not None:
        reason = "the recording ends there"
    elif samples.size > requested_samples and duration_s is None:
        reason = "select another interval with --start and --duration"
    warnings = (f"only {_format_duration(plotted_samples / rate_hz)} is drawn; {reason}",) if reason else ()
    return _SampleInterval(samples[:plotted_samples], start_sample, next(iter(center_hz_by_segment.values())), warnings)


def _compute_sample_range(
    recording: Recording, method: TransformMethod, start_s: float, duration_s: float | None
) -> tuple[int, int]:
    """Return the start sample and the sample count. Raise `InputError` if the count exceeds the limit of `method`."""
    rate_hz = recording.sample_rate_hz
    if not 0 <= start_s * rate_hz < math.inf:
        raise InputError(f"the start (--start) must be finite and not negative, got {start_s:g}")
    start_sample = round(start_s * rate_hz)
    if duration_s is None:
        return start_sample, method.default_sample_count
    if not 0.5 < duration_s * rate_hz < math.inf:
        raise InputError(f"the duration (--duration) must be finite and at least one sample, got {duration_s:g}")
    sample_count = round(duration_s * rate_hz)
    if min(sample_count, (recording.sample_count or math.inf) - start_sample) > method.max_sample_count:
        raise InputError(
            f"{method.title} takes at most {method.max_sample_count:,} samples, which is"
            f" {_format_duration(method.max_sample_count / rate_hz)} here; give a shorter --duration"
        )
    return start_sample, sample_count


def _downsample_columns(values: NDArray[np.floating], max_columns: int) -> NDArray[np.floating]:
    """Reduce `values` to at most `max_columns` by averaging adjacent columns, so that no value is dropped."""
    if values.shape[1] <= max_columns:
        return values
    edges = np.linspace(0, values.shape[1], max_columns + 1).astype(np.intp)
    return np.asarray(np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges).astype(values.dtype))


def _format_duration(duration_s: float) -> str:
    unit_symbol, unit_s = select_time_unit(duration_s)
    return f"{duration_s / unit_s:.4g} {unit_symbol}"
