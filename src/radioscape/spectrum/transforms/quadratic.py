"""Quadratic time-frequency distributions: Wigner-Ville, and Cohen's class, which smooths it with a time-lag kernel."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from radioscape.errors import InputError
from radioscape.spectrum.transforms.grid import (
    DEFAULT_ROWS,
    MAX_PRODUCTS,
    MAX_ROWS,
    MAX_VALUES,
    Samples,
    TimeFrequency,
    check_grid,
    check_output_size,
    check_positive,
    check_size,
    compute_column_times_s,
    compute_row_frequencies_hz,
    split_column_blocks,
    validate_samples,
)

COHEN_KERNELS = ("pseudo", "smoothed", "choi-williams", "born-jordan", "generalised-rectangular", "zhao-atlas-marks")
MAX_WIGNER_SAMPLES = MAX_ROWS // 2
MAX_COHEN_SAMPLES = 1 << 20
_CONE_KERNELS = ("born-jordan", "zhao-atlas-marks")
_MAX_KERNEL_WEIGHTS = MAX_VALUES // 16  # processing a block allocates several arrays of this size


def compute_kernel_weights(
    kernel: str, rows: int, smoothing_samples: float | None, sigma: float, cutoff: float, exponent: float
) -> NDArray[np.float64]:
    """Return h(lag) g(u, lag) for lags of 0 to `rows // 2` samples (first axis) and times u in half samples around 0.

    See `cohen` for the equations.
    """
    if kernel not in COHEN_KERNELS:
        raise InputError(f"{kernel!r} is not a kernel of Cohen's class; use one of {', '.join(COHEN_KERNELS)}")
    check_positive(smoothing_samples=smoothing_samples, sigma=sigma, cutoff=cutoff, exponent=exponent)
    span_samples = smoothing_samples or (rows / 8 if kernel == "smoothed" else rows)
    if kernel == "pseudo":
        half_width = 0
    elif kernel in _CONE_KERNELS:
        half_width = rows // 2
    else:
        half_width = math.ceil(span_samples) - 1
    check_size((rows // 2 + 1) * (2 * half_width + 1), _MAX_KERNEL_WEIGHTS, "weights in the kernel", "use fewer rows")
    lags = np.arange(rows // 2 + 1.0)[:, np.newaxis]
    times = np.arange(-half_width, half_width + 1) / 2
    clamped_lags = np.maximum(lags, 1)

    if kernel in _CONE_KERNELS:
        weights = np.heaviside(lags / 2 - np.abs(times), 0.5)  # the trapezoid rule
    else:
        weights = np.tile(np.cos(np.pi * times / span_samples) ** 2, (lags.size, 1))
    if kernel == "choi-williams":
        weights *= np.exp(-sigma * (times / (2 * clamped_lags)) ** 2)
    if kernel == "generalised-rectangular":
        # A cutoff of 1 cycle per sample passes the entire oversampled band.
        weights *= np.sinc(2 * times * np.minimum(cutoff * clamped_lags**-exponent, 1))
    if kernel != "smoothed":
        weights[0] = times == 0
    weights /= weights.sum(axis=1, keepdims=True)

    lag_window = np.cos(np.pi * lags / rows) ** 2
    if kernel == "zhao-atlas-marks":
        two_sided_window = lag_window * np.where(lags > 0, 2, 1)
        lag_window *= lags * two_sided_window.sum() / max(float(np.sum(two_sided_window * lags)), 1.0)
    return np.asarray(weights * lag_window)


def wigner_ville(
    samples: ArrayLike, sample_rate_hz: float, center_hz: float | None = None, *, hop_samples: int = 1
) -> TimeFrequency:
    """Compute the Wigner-Ville distribution.

    ``W[f, t] = sum over all lags of x(t + lag / 2) conj(x(t - lag / 2)) exp(-2 pi j f lag) / rows``. Values between
    samples are sinc-interpolated; without this twofold oversampling, frequencies half the band apart would alias.

    Parameters
    ----------
    samples : array_like of complex, shape (sample_count,)
        Baseband samples, at most `MAX_WIGNER_SAMPLES`.
    sample_rate_hz : float
        Sample rate in hertz.
    center_hz : float, optional
        Center frequency in hertz. If None, the result's frequencies are offsets.
    hop_samples : int
        Samples between columns.

    Returns
    -------
    TimeFrequency
        Real powers, with at least two rows per sample. Each column sums to ``|x(t)|^2``.

    Raises
    ------
    InputError
        If an argument is invalid, or the input or result exceeds its size limit.
    """
    signal = validate_samples(samples, sample_rate_hz, center_hz)
    check_size(signal.size, MAX_WIGNER_SAMPLES, "samples for the Wigner-Ville distribution")
    rows = 2 * fft.next_fast_len(signal.size, real=True)
    check_grid(rows, hop_samples)
    return _compute_distribution(signal, sample_rate_hz, center_hz, rows, hop_samples, np.ones((signal.size, 1)))


def cohen(
    samples: ArrayLike,
    sample_rate_hz: float,
    center_hz: float | None = None,
    *,
    kernel: str = "choi-williams",
    rows: int = DEFAULT_ROWS,
    hop_samples: int = 1,
    smoothing_samples: float | None = None,
    sigma: float = 1.0,
    cutoff: float = 0.5,
    exponent: float = 1.0,
) -> TimeFrequency:
    """Compute a distribution of Cohen's class.

    ``C[f, t] = sum over lag and u of h(lag) g(u, lag) r(t + u, lag) exp(-2 pi j f lag) / rows``, where
    ``r(t, lag) = x(t + lag / 2) conj(x(t - lag / 2))``, h is a Hann window of `rows` lags, and u advances in half
    samples. At each lag, g sums to 1 and has the following shape, where w is a Hann window of `smoothing_samples`::

        pseudo                   1 at u = 0
        smoothed                 w(u)
        choi-williams            w(u) exp(-sigma u^2 / (4 lag^2))
        generalised-rectangular  w(u) sinc(2 cutoff u / |lag|^exponent)
        born-jordan              1 for |u| <= |lag| / 2
        zhao-atlas-marks         the same, but summing to the multiple of |lag| that preserves a tone's peak

    Parameters
    ----------
    samples : array_like of complex, shape (sample_count,)
        Baseband samples, at most `MAX_COHEN_SAMPLES`.
    sample_rate_hz : float
        Sample rate in hertz.
    center_hz : float, optional
        Center frequency in hertz. If None, the result's frequencies are offsets.
    kernel : str
        One of `COHEN_KERNELS`.
    rows : int
        Number of frequency bins.
    hop_samples : int
        Samples between columns.
    smoothing_samples : float, optional
        Length of w. Defaults to `rows / 8` for "smoothed", and otherwise to `rows`.
    sigma : float
        Parameter of "choi-williams". Smaller values smooth more.
    cutoff, exponent : float
        Parameters of "generalised-rectangular", a low-pass filter at ``cutoff / |lag|^exponent`` cycles per sample.

    Returns
    -------
    TimeFrequency
        Real powers. Each column sums to ``|x(t)|^2``, except with "smoothed" and "zhao-atlas-marks".

    Raises
    ------
    InputError
        If an argument is invalid, or the input, kernel or result exceeds its size limit.
    """
    signal = validate_samples(samples, sample_rate_hz, center_hz)
    check_size(signal.size, MAX_COHEN_SAMPLES, "samples for Cohen's class")
    check_grid(rows, hop_samples)
    check_size(signal.size * rows, MAX_PRODUCTS, "products to compute")
    weights = compute_kernel_weights(kernel, rows, smoothing_samples, sigma, cutoff, exponent)
    return _compute_distribution(signal, sample_rate_hz, center_hz, rows, hop_samples, weights)


def _compute_distribution(
    signal: Samples,
    sample_rate_hz: float,
    center_hz: float | None,
    rows: int,
    hop_samples: int,
    weights: NDArray[np.float64],
) -> TimeFrequency:
    """Return the distribution with the time-lag kernel `weights`. Negative lags follow from Hermitian symmetry."""
    column_count = math.ceil(signal.size / hop_samples)
    oversampled_hop = 2 * hop_samples
    check_output_size(rows, column_count)
    lag_count, tap_count = weights.shape
    kernel = (weights / rows).astype(signal.real.dtype)
    oversampled_signal = np.pad(_oversample_twofold(signal), lag_count - 1 + tap_count // 2)
    # leading_samples[tap_count // 2 + 2 t, lag] is x(t + lag / 2).
    leading_samples = sliding_window_view(oversampled_signal[lag_count - 1 :], lag_count)
    lagging_samples = sliding_window_view(oversampled_signal[::-1].conj(), lag_count)[::-1]

    # Smoothing is an overlap-save FFT convolution, in blocks long enough that the overlap costs little.
    blocks = list(
        split_column_blocks(
            column_count,
            lag_count * (oversampled_hop if tap_count > 1 else 2),
            max(1, 3 * tap_count // oversampled_hop),
        )
    )
    fft_size = fft.next_fast_len((blocks[0].stop - 1) * oversampled_hop + tap_count)
    kernel_spectrum = fft.fft(kernel.T, fft_size, axis=0) if tap_count > 1 else kernel.T
    values = np.empty((column_count, rows), kernel.dtype)
    for block in blocks:
        times = slice(
            block.start * oversampled_hop,
            (block.stop - 1) * oversampled_hop + tap_count,
            1 if tap_count > 1 else oversampled_hop,
        )
        products = leading_samples[times] * lagging_samples[times]
        if tap_count > 1:
            spectra = fft.fft(products, fft_size, axis=0, overwrite_x=True)
            spectra *= kernel_spectrum
            products = fft.ifft(spectra, axis=0, overwrite_x=True)[tap_count - 1 : len(products) : oversampled_hop]
        else:
            products *= kernel_spectrum
        values[block] = fft.fftshift(fft.hfft(products, rows), axes=1)
    times_s = compute_column_times_s(column_count, hop_samples, sample_rate_hz)
    return TimeFrequency(values.T, times_s, compute_row_frequencies_hz(rows, sample_rate_hz, center_hz))


def _oversample_twofold(signal: Samples) -> Samples:
    """Return `signal` interleaved with the interpolated values x(n + 1/2) = sum over m of x[m] sinc(n + 1/2 - m)."""
    fft_size = fft.next_fast_len(2 * signal.size)
    distances = fft.ifftshift(np.arange(fft_size) - fft_size // 2)
    sinc = ((1 - 2 * (distances % 2)) / (np.pi * (distances + 0.5))).astype(signal.real.dtype)
    oversampled_signal = np.empty(2 * signal.size - 1, signal.dtype)
    oversampled_signal[::2] = signal
    oversampled_signal[1::2] = fft.ifft(fft.fft(signal, fft_size) * fft.fft(sinc), overwrite_x=True)[: signal.size - 1]
    return oversampled_signal
