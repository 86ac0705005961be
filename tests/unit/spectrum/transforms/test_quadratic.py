import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.spectrum.transforms import COHEN_KERNELS, cohen, wigner_ville

deterministic_settings = settings(derandomize=True, max_examples=20, deadline=None, database=None)
MARGINAL_PRESERVING_KERNELS = ["pseudo", "choi-williams", "born-jordan", "generalised-rectangular"]


def build_sinc_interpolator(samples):
    """Return x(t) at integer and half-integer times, by direct sinc sums, and 0 outside `samples`."""
    indices = np.arange(samples.size)
    table = np.sinc(np.arange(0, samples.size - 0.5, 0.5)[:, np.newaxis] - indices) @ samples
    return lambda times: np.where(
        (times >= 0) & (times <= indices[-1]), table.take((2 * times).astype(int), mode="clip"), 0
    )


def compute_fourier_sum(products, lags, result):
    """Return the Fourier sum of `products[lag, time]` over `lags`, for a `result` with a sample rate of 1 Hz."""
    return np.exp(-2j * np.pi * np.outer(result.frequencies_hz, lags)) @ products / result.frequencies_hz.size


def compute_time_weights(kernel, lag, times, span, sigma, cutoff, exponent):
    window = np.where(np.abs(times) < span / 2, 0.5 + 0.5 * np.cos(2 * np.pi * times / span), 0)
    if kernel == "smoothed":
        return window
    if kernel == "pseudo" or lag == 0:
        return 1.0 * (times == 0)
    if kernel == "choi-williams":
        return window * np.exp(-sigma * times**2 / (4 * lag**2))
    if kernel == "generalised-rectangular":
        return window * np.sinc(2 * cutoff * times / abs(lag) ** exponent)
    return (np.abs(times) < abs(lag) / 2) + 0.5 * (np.abs(times) == abs(lag) / 2)


@pytest.mark.parametrize(("sample_count", "hop_samples"), [(1, 1), (2, 1), (61, 1), (300, 1), (300, 7)])
def test_wigner_ville_matches_direct_sums(make_noise, sample_count, hop_samples):
    samples = make_noise(sample_count)
    result = wigner_ville(samples, 1.0, hop_samples=hop_samples)
    evaluate_signal = build_sinc_interpolator(samples)
    lags = np.arange(-sample_count, sample_count + 1)
    times = np.arange(0, sample_count, hop_samples)
    products = (
        evaluate_signal(times + lags[:, np.newaxis] / 2) * evaluate_signal(times - lags[:, np.newaxis] / 2).conj()
    )
    np.testing.assert_allclose(result.values, compute_fourier_sum(products, lags, result), atol=1e-10)
    np.testing.assert_array_equal(result.times_s, times)


@pytest.mark.parametrize("frequency", [-0.4, 0.1, 0.35])
def test_wigner_ville_of_gaussian_matches_closed_form_without_aliasing(frequency):
    times = np.arange(256) - 128
    result = wigner_ville(np.exp(-0.5 * (times / 12) ** 2 + 2j * np.pi * frequency * times), 1.0)
    offsets = result.frequencies_hz[:, np.newaxis] - frequency
    density = 2 * 12 * np.sqrt(np.pi) * np.exp(-((times / 12) ** 2) - (2 * np.pi * 12 * offsets) ** 2)
    np.testing.assert_allclose(result.values * offsets.size, density, atol=1e-8)


@pytest.mark.parametrize(("sample_count", "rows", "hop_samples"), [(5, 16, 1), (90, 21, 1), (1300, 64, 37)])
@pytest.mark.parametrize("kernel", COHEN_KERNELS)
def test_cohen_matches_direct_sums(make_noise, kernel, sample_count, rows, hop_samples):
    samples = make_noise(sample_count)
    kernel_options = {"sigma": 3.0, "cutoff": 0.7, "exponent": 0.8}
    result = cohen(
        samples, 1.0, kernel=kernel, rows=rows, hop_samples=hop_samples, smoothing_samples=11, **kernel_options
    )

    evaluate_signal = build_sinc_interpolator(samples)
    lags = np.arange(-(rows // 2), rows // 2 + 1)
    time_offsets = np.arange(-20, 20.5, 0.5)
    times = np.arange(0, sample_count, hop_samples)[:, np.newaxis] + time_offsets
    lag_window = 0.5 + 0.5 * np.cos(2 * np.pi * lags / rows)
    if kernel == "zhao-atlas-marks":
        lag_window *= np.abs(lags) / np.average(np.abs(lags), weights=lag_window)
    products = [
        np.average(
            evaluate_signal(times + lag / 2) * evaluate_signal(times - lag / 2).conj(),
            1,
            compute_time_weights(kernel, lag, time_offsets, 11, **kernel_options),
        )
        for lag in lags
    ]
    np.testing.assert_allclose(
        result.values, compute_fourier_sum(lag_window[:, None] * products, lags, result), atol=1e-10
    )


@pytest.mark.parametrize("kernel", COHEN_KERNELS[1:])
def test_smoothing_kernels_suppress_cross_term(kernel):
    samples = np.exp(2j * np.pi * np.outer(np.arange(800), [-0.25, 0.25])).sum(axis=1)

    def measure_cross_term_ratio(kernel):
        values = np.abs(cohen(samples, 1.0, kernel=kernel, rows=128).values[:, 300:500])
        return values[64].max() / values[96].mean()

    assert measure_cross_term_ratio("pseudo") == pytest.approx(2, rel=0.01)
    assert measure_cross_term_ratio(kernel) < 0.15


@deterministic_settings
@given(
    seed=st.integers(0, 999),
    sample_count=st.integers(1, 150),
    kernel=st.sampled_from([None, *MARGINAL_PRESERVING_KERNELS]),
)
def test_time_marginal_equals_instantaneous_power(make_noise, seed, sample_count, kernel):
    samples = make_noise(sample_count, seed)
    result = cohen(samples, 1e6, kernel=kernel, rows=32) if kernel else wigner_ville(samples, 1e6)
    np.testing.assert_allclose(result.values.sum(axis=0), np.abs(samples) ** 2, atol=1e-10)


@deterministic_settings
@given(seed=st.integers(0, 999))
def test_wigner_ville_frequency_marginal_equals_energy_spectrum(make_gaussian_atoms, seed):
    samples = make_gaussian_atoms(128, seed)(np.arange(128))
    energy = np.abs(np.fft.fftshift(np.fft.fft(samples, 256))) ** 2 / 256
    np.testing.assert_allclose(wigner_ville(samples, 1e6).values.sum(axis=1), energy, atol=1e-6)
