"""Observation windows of signals that are already in progress: sample rates, burst timing, gating and normalization."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.waveform import Region, Waveform

Span = tuple[float, float]  # start and end, in seconds from the observation window's first sample

RATE_STEP_HZ = 10e3
# An unmodulated carrier has no bandwidth in which to define its SNR, so narrow signals use about one spectrogram row.
MIN_NOISE_BANDWIDTH_HZ = 200e3


def round_up_sample_rate(width_hz: float) -> float:
    """Return the lowest multiple of `RATE_STEP_HZ` that is at least `width_hz` and `MIN_NOISE_BANDWIDTH_HZ`."""
    return math.ceil(max(width_hz, MIN_NOISE_BANDWIDTH_HZ) / RATE_STEP_HZ) * RATE_STEP_HZ


def count_samples(duration_s: float, sample_rate_hz: float) -> int:
    """Return the number of samples in `duration_s`, at least 1."""
    return max(1, round(duration_s * sample_rate_hz))


def generate_periodic_spans(rng: np.random.Generator, duration_s: float, burst_s: float, period_s: float) -> list[Span]:
    """Return spans of length `burst_s` every `period_s`, of which at least one overlaps the observation window."""
    first_start_s = rng.uniform(-burst_s, min(period_s - burst_s, duration_s))
    return [(start_s, start_s + burst_s) for start_s in np.arange(first_start_s, duration_s, period_s).tolist()]


def generate_burst_spans(rng: np.random.Generator, duration_s: float, burst_s: float, gap_s: float) -> list[Span]:
    """Return periodic or random spans of about `burst_s`, about `gap_s` apart. At least one overlaps the window."""
    if rng.random() < 0.5:
        return generate_periodic_spans(rng, duration_s, burst_s, burst_s + gap_s)
    duration_jitter = rng.uniform(0, 0.7)
    start_s = rng.uniform(-burst_s * (1 - duration_jitter), min(gap_s, duration_s))
    spans = []
    while start_s < duration_s:
        end_s = start_s + burst_s * rng.uniform(1 - duration_jitter, 1 + duration_jitter)
        spans.append((start_s, end_s))
        start_s = end_s + gap_s * (0.2 + rng.exponential(0.8))
    return spans


def build_gate_envelope(
    spans: Iterable[Span], sample_count: int, sample_rate_hz: float, ramp_s: float = 0.0
) -> NDArray[np.float32]:
    """Return an envelope that is 1 inside `spans` and 0 elsewhere, with linear ramps of `ramp_s` inside each edge."""
    envelope = np.zeros(sample_count, np.float32)
    ramp_samples = np.float32(max(ramp_s * sample_rate_hz, 1))
    for start_s, end_s in spans:
        start = round(start_s * sample_rate_hz)
        end = round(end_s * sample_rate_hz)
        first_sample = max(start, 0)
        end_sample = min(end, sample_count)
        if first_sample < end_sample:
            indices = np.arange(first_sample, end_sample, dtype=np.float32)
            envelope[first_sample:end_sample] = np.minimum(
                np.minimum(indices + (1 - start), end - indices) / ramp_samples, 1
            )
    return envelope


def build_regions(spans: Iterable[Span], width_hz: float, center_hz: float = 0.0) -> list[Region]:
    """Return one region for each span, all `width_hz` wide around `center_hz`."""
    return [Region(start_s, end_s, center_hz - width_hz / 2, center_hz + width_hz / 2) for start_s, end_s in spans]


def find_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start index and the exclusive end index of each run of true values in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def build_waveform(
    samples: Samples, sample_rate_hz: float, detail: str, bandwidth_hz: float, regions: Iterable[Region]
) -> Waveform:
    """Clip `regions` to the window, and normalize `samples` to unit power inside them. Zero power gives no regions."""
    duration_s = len(samples) / sample_rate_hz
    nyquist_hz = sample_rate_hz / 2
    active_mask = np.zeros(len(samples), bool)
    clipped_regions = []
    for region in regions:
        start_s = max(float(region.start_s), 0.0)
        end_s = min(float(region.end_s), duration_s)
        first_sample = round(start_s * sample_rate_hz)
        end_sample = round(end_s * sample_rate_hz)
        if first_sample < end_sample:
            active_mask[first_sample:end_sample] = True
            low_hz = max(float(region.low_hz), -nyquist_hz)
            high_hz = min(float(region.high_hz), nyquist_hz)
            clipped_regions.append(Region(start_s, end_s, low_hz, high_hz))
    samples = np.ascontiguousarray(samples, np.complex64)
    components = samples.view(np.float32)
    power = float(np.einsum("i,i", components, components)) / max(int(np.count_nonzero(active_mask)), 1)
    return Waveform(
        samples=samples * np.float32(power**-0.5) if power else samples,
        sample_rate_hz=float(sample_rate_hz),
        label=OTHER,
        detail=detail,
        bandwidth_hz=float(max(bandwidth_hz, MIN_NOISE_BANDWIDTH_HZ)),
        regions=tuple(clipped_regions) if power else (),
    )
