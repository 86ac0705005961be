"""The continuous wavelet transform, as a bank of filters on the true radio frequency, with PyWavelets' wavelets."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError
from radioscape.spectrum.transforms.grid import (
    DEFAULT_ROWS,
    MAX_PRODUCTS,
    MAX_SAMPLES,
    Samples,
    TimeFrequency,
    check_grid,
    check_output_size,
    check_positive,
    check_size,
    compute_column_times_s,
    compute_row_frequencies_hz,
    validate_samples,
)

ASSUMED_CENTER_HZ = 2.44e9
_ROW_BATCH_SIZE = 4  # SciPy computes this many FFTs in the lanes of one SIMD vector
_MAX_DILATION = 16  # a wavelet's support grows without bound as its frequency approaches 0 Hz
_DEFAULT_NAMES = {"morlet": "cmor2-1", "cmor": "cmor2-1", "shan": "shan1-1", "fbsp": "fbsp2-1-1", "cgau": "cgau4"}
_NUMBER_PATTERN = r"(\d{1,9}(?:\.\d{0,9})?)"
_TABLE_HALF_SPAN = 2048  # in the wavelet's time units; sets the frequency resolution of the spectrum, 1 / 4096
_TABLE_SIZE = 2**15  # 8 samples per time unit, for a Nyquist frequency of twice the band edge of cgau8
_NEGLIGIBLE_AMPLITUDE = 1e-6  # relative to the peak, in time or in frequency
_MAX_HALF_SUPPORT = 256.0  # a sinc has infinite support; after this many lobes it is 58 dB down


@dataclass(frozen=True)
class Wavelet:
    """A wavelet's spectrum, tabulated where it is not negligible. Time and frequency are in the wavelet's units."""

    frequency_offsets: Float64Array  # from `peak_frequency`, evenly spaced
    gains: Float64Array  # 1 at `peak_frequency`
    peak_frequency: float
    half_support: float  # in time, on each side of the center

    @property
    def band(self) -> tuple[float, float]:
        return float(self.frequency_offsets[0]), float(self.frequency_offsets[-1])

    @property
    def noise_bandwidth(self) -> float:
        return float(np.trapezoid(self.gains**2, self.frequency_offsets))

    def compute_response(self, offsets: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
        """Return the gain at `offsets` from `peak_frequency`, in the dtype of `offsets`."""
        return np.asarray(np.interp(offsets, self.frequency_offsets, self.gains), offsets.dtype)


def create_wavelet(name: str) -> Wavelet:
    """Return `morlet`, or PyWavelets' cmorB-C, shanB-C, fbspM-B-C or cgauN. A bare family name has default values."""
    full_name = _DEFAULT_NAMES.get(name, name)
    if re.fullmatch("cgau[1-8]", full_name):
        return _tabulate_wavelet(full_name)
    match = re.fullmatch(f"(cmor|shan|fbsp[1-8]-){_NUMBER_PATTERN}-{_NUMBER_PATTERN}", full_name)
    if not match or not float(match[2]) or not float(match[3]):
        raise InputError(
            f"{name!r} is not a complex wavelet; use morlet, cgau1 to cgau8, shan, fbsp, or cmorB-C, shanB-C or"
            " fbspM-B-C with B and C above 0 and M from 1 to 8"
        )
    # B only dilates the envelope and C only shifts the spectrum, so one table with B = C = 1 serves each family.
    prototype = _tabulate_wavelet(f"{match[1]}1-1")
    dilation = math.sqrt(float(match[2])) if match[1] == "cmor" else 1 / float(match[2])
    frequency_offsets = prototype.frequency_offsets / dilation
    return Wavelet(frequency_offsets, prototype.gains, float(match[3]), prototype.half_support * dilation)


@cache
def _tabulate_wavelet(name: str) -> Wavelet:
    """Sample PyWavelets' wavelet function `name`, and return its Fourier transform."""
    import pywt

    wavelet = pywt.ContinuousWavelet(name)
    time_step = 2 * _TABLE_HALF_SPAN / _TABLE_SIZE
    wavelet.lower_bound = -_TABLE_HALF_SPAN
    wavelet.upper_bound = _TABLE_HALF_SPAN - time_step
    psi, times = wavelet.wavefun(length=_TABLE_SIZE)
    half_support = np.abs(times[np.abs(psi) > _NEGLIGIBLE_AMPLITUDE * np.abs(psi).max()]).max() + time_step
    frequencies = fft.fftshift(fft.fftfreq(_TABLE_SIZE, time_step))
    if name.startswith("cgau"):
        psi = psi.conj()  # PyWavelets' cgau has its main lobe at negative frequencies
    # The Hann window suppresses the Gibbs ripple of a truncated sinc.
    spectrum = fft.fftshift(fft.fft(fft.ifftshift(psi * np.hanning(_TABLE_SIZE + 1)[:-1])))
    peak_frequency = wavelet.center_frequency or _interpolate_peak(frequencies, np.abs(spectrum))
    gains = (spectrum / np.interp(peak_frequency, frequencies, spectrum)).real
    first_index, last_index = np.flatnonzero(np.abs(gains) > _NEGLIGIBLE_AMPLITUDE)[[0, -1]]
    band = slice(first_index, last_index + 1)
    half_support = min(float(half_support), _MAX_HALF_SUPPORT)
    return Wavelet(frequencies[band] - peak_frequency, gains[band], peak_frequency, half_support)


def _interpolate_peak(frequencies: Float64Array, magnitudes: Float64Array) -> float:
    """Return the frequency of the vertex of the parabola through the largest magnitude and its neighbors."""
    index = magnitudes.argmax()
    left, center, right = magnitudes[index - 1 : index + 2]
    offset_bins = (left - right) / (2 * (left - 2 * center + right))
    return float(frequencies[index] + offset_bins * (frequencies[1] - frequencies[0]))


def cwt(
    samples: ArrayLike,
    sample_rate_hz: float,
    center_hz: float | None = None,
    *,
    wavelet: str = "morlet",
    rows: int = DEFAULT_ROWS,
    hop_samples: int | None = None,
    bandwidth_rows: float | None = 1.5,
) -> TimeFrequency:
    """Compute the continuous wavelet transform at the radio frequency.

    ``W[f, t] = integral of s(u) conj(psi((u - t) / a)) du / a``, where ``s(u) = x(u) exp(2 pi j center u)``. The scale
    a puts the wavelet's peak at the radio frequency f; scales relative to 0 Hz would make a burst's width depend on
    the tuning. The result is mixed back to baseband, and scaled so that a tone at a row's frequency retains its
    amplitude.

    Parameters
    ----------
    samples : array_like of complex, shape (sample_count,)
        Baseband samples.
    sample_rate_hz : float
        Sample rate in hertz.
    center_hz : float, optional
        Center frequency in hertz. If None, 2.44 GHz is assumed, and the result's frequencies are offsets.
    wavelet : str
        "morlet", or one of PyWavelets' complex wavelets: cmorB-C, shanB-C, fbspM-B-C or cgauN.
    rows : int
        Number of frequencies across the sampled band. Rows near or below 0 Hz are omitted.
    hop_samples : int, optional
        Samples between columns. Defaults to `rows // 2`.
    bandwidth_rows : float or None
        The wavelet's noise bandwidth at the center frequency, in rows. It sets the number of cycles, because a wavelet
        of a few cycles is wider than the sampled band. None uses the cycle count that `wavelet` specifies.

    Returns
    -------
    TimeFrequency
        Complex amplitudes in the precision of `samples`.

    Raises
    ------
    InputError
        If an argument is invalid, or the input, wavelet or result exceeds its size limit.
    """
    signal = validate_samples(samples, sample_rate_hz, center_hz)
    check_grid(rows, 1 if hop_samples is None else hop_samples)
    check_positive(bandwidth_rows=bandwidth_rows)
    mother_wavelet = create_wavelet(wavelet)
    hop_samples = min(hop_samples or rows // 2, signal.size)
    column_count = math.ceil(signal.size / hop_samples)
    check_output_size(rows, column_count)

    carrier_hz = center_hz or max(ASSUMED_CENTER_HZ, sample_rate_hz)
    reference_hz = max(carrier_hz, sample_rate_hz / 2)
    offsets_hz = compute_row_frequencies_hz(rows, sample_rate_hz, None)
    row_mask = carrier_hz + offsets_hz >= min(reference_hz / _MAX_DILATION, carrier_hz + offsets_hz[-1])
    offsets_hz = offsets_hz[row_mask]
    peak_frequency = mother_wavelet.peak_frequency
    if bandwidth_rows is not None:
        peak_frequency = mother_wavelet.noise_bandwidth * reference_hz / (bandwidth_rows * sample_rate_hz / rows)
    scales_s = peak_frequency / (carrier_hz + offsets_hz)

    # Zero padding prevents circular wrap-around from the end to the start.
    padding_samples = mother_wavelet.half_support * scales_s[0] * sample_rate_hz
    check_size(padding_samples, MAX_SAMPLES, "samples in the longest wavelet", "use fewer or wider rows")
    padded_columns = fft.next_fast_len(math.ceil((signal.size + padding_samples) / hop_samples))
    bin_count = padded_columns * hop_samples
    bin_hz = sample_rate_hz / bin_count
    min_bin = -(bin_count // 2)
    band_edges = (offsets_hz[:, np.newaxis] + np.outer(1 / scales_s, mother_wavelet.band)) / bin_hz
    band_bins = np.clip(np.ceil(band_edges), min_bin, min_bin + bin_count).astype(np.int64)
    check_size(int(np.diff(band_bins).sum()) + rows * padded_columns, MAX_PRODUCTS, "products to compute")

    spectrum = fft.fftshift(fft.fft(signal, bin_count, norm="forward"))
    values = np.empty((offsets_hz.size, column_count), signal.dtype)
    for batch_start in range(0, offsets_hz.size, _ROW_BATCH_SIZE):
        aliased_spectra = np.zeros((min(_ROW_BATCH_SIZE, offsets_hz.size - batch_start), padded_columns), signal.dtype)
        for row, (start_bin, end_bin) in enumerate(
            band_bins[batch_start : batch_start + _ROW_BATCH_SIZE].tolist(), batch_start
        ):
            bins_from_peak = np.arange(end_bin - start_bin, dtype=signal.real.dtype) + float(
                start_bin - offsets_hz[row] / bin_hz
            )
            response = mother_wavelet.compute_response(bins_from_peak * float(bin_hz * scales_s[row]))
            _alias_spectrum(
                spectrum[start_bin - min_bin : end_bin - min_bin] * response,
                start_bin,
                aliased_spectra[row - batch_start],
            )
        values[batch_start : batch_start + _ROW_BATCH_SIZE] = fft.ifft(
            aliased_spectra, norm="forward", overwrite_x=True
        )[:, :column_count]
    times_s = compute_column_times_s(column_count, hop_samples, sample_rate_hz)
    return TimeFrequency(values, times_s, (center_hz or 0.0) + offsets_hz)


def _alias_spectrum(band: Samples, first_bin: int, output: Samples) -> None:
    """Sum the bins of `band` into `output` modulo its size, which decimates the inverse FFT by the hop."""
    start_index = first_bin % output.size
    head = band[: output.size - start_index]
    remainder = band[output.size - start_index :]
    output[start_index : start_index + head.size] = head
    full_period_bins = remainder.size - remainder.size % output.size
    if full_period_bins:
        output += remainder[:full_period_bins].reshape(-1, output.size).sum(axis=0)
    output[: remainder.size - full_period_bins] += remainder[full_period_bins:]
