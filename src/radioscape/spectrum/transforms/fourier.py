"""The short-time Fourier transform."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from radioscape.errors import InputError
from radioscape.spectrum.transforms.grid import (
    DEFAULT_ROWS,
    TimeFrequency,
    check_grid,
    check_output_size,
    compute_column_times_s,
    compute_row_frequencies_hz,
    split_column_blocks,
    validate_samples,
)


def stft(
    samples: ArrayLike,
    sample_rate_hz: float,
    center_hz: float | None = None,
    *,
    rows: int = DEFAULT_ROWS,
    hop_samples: int | None = None,
    window: ArrayLike | None = None,
) -> TimeFrequency:
    """Compute the short-time Fourier transform.

    ``X[f, t] = sum over n of x[t + n] w[n] exp(-2 pi j f n) / sum(w)``, so a tone at a row's frequency retains its
    amplitude. Frames lie entirely inside the samples, which are zero-padded only if they are shorter than one frame.

    Parameters
    ----------
    samples : array_like of complex, shape (sample_count,)
        Baseband samples.
    sample_rate_hz : float
        Sample rate in hertz.
    center_hz : float, optional
        Center frequency in hertz. If None, the result's frequencies are offsets.
    rows : int
        Number of frequency bins, which is the FFT size.
    hop_samples : int, optional
        Samples between columns. Defaults to half the window length.
    window : array_like of float, optional
        At most `rows` real weights with a positive sum. Defaults to a Hann window of `rows` samples.

    Returns
    -------
    TimeFrequency
        Complex amplitudes in the precision of `samples`. A column's time is the center of its frame.

    Raises
    ------
    InputError
        If an argument is invalid, or the input or result exceeds its size limit.
    """
    signal = validate_samples(samples, sample_rate_hz, center_hz)
    check_grid(rows, 1 if hop_samples is None else hop_samples)
    weights = np.sin(np.pi * np.arange(rows) / rows) ** 2 if window is None else _validate_window(window, rows)
    hop_samples = hop_samples or max(1, weights.size // 2)
    if signal.size < weights.size:
        signal = np.pad(signal, (0, weights.size - signal.size))
    frames = sliding_window_view(signal, weights.size)[::hop_samples]
    check_output_size(rows, len(frames))

    # Mixing up by half the band puts the lowest frequency first, which avoids an fftshift pass over the result.
    mixer = np.exp(2j * np.pi * (np.arange(weights.size) * (rows // 2) % rows) / rows)
    taper = (weights / weights.sum() * mixer).astype(signal.dtype)
    values = np.empty((len(frames), rows), signal.dtype)
    for block in split_column_blocks(len(frames), rows):
        values[block] = fft.fft(frames[block] * taper, rows, overwrite_x=True)
    times_s = compute_column_times_s(len(frames), hop_samples, sample_rate_hz, weights.size / 2)
    return TimeFrequency(values.T, times_s, compute_row_frequencies_hz(rows, sample_rate_hz, center_hz))


def _validate_window(window: ArrayLike, rows: int) -> NDArray[np.float64]:
    weights = np.asarray(window)
    if weights.ndim != 1 or weights.dtype.kind not in "fiu" or weights.size > rows or not 0 < weights.sum() < np.inf:
        raise InputError(f"window must be a vector of at most {rows} real weights with a positive sum")
    return weights.astype(np.float64)
