import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.errors import InputError
from radioscape.spectrum.transforms import COHEN_KERNELS, cohen, cwt, stft, wigner_ville

TRANSFORMS = {
    "stft": partial(stft, rows=32, hop_samples=1),
    "cwt": partial(cwt, rows=32, hop_samples=1),
    "wigner-ville": wigner_ville,
} | {kernel: partial(cohen, kernel=kernel, rows=32) for kernel in COHEN_KERNELS}
parametrize_transforms = pytest.mark.parametrize("name", TRANSFORMS)
ONES = np.ones(64, np.complex64)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@parametrize_transforms
@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(seed=st.integers(0, 999), delay=st.integers(-15, 15), shift=st.sampled_from([-1 / 32, 0, 1 / 32]))
def test_transform_is_covariant_to_time_and_frequency_shifts(make_gaussian_atoms, name, seed, delay, shift):
    evaluate_signal = make_gaussian_atoms(256, seed)
    times = np.arange(256)
    original_power = TRANSFORMS[name](evaluate_signal(times), 1e4).power
    shifted_power = TRANSFORMS[name](evaluate_signal(times - delay) * np.exp(2j * np.pi * shift * times), 1e4).power
    expected = np.roll(original_power, (round(shift * len(original_power)), delay), axis=(0, 1))
    np.testing.assert_allclose(shifted_power, expected, atol=1e-3 * original_power.max())


@parametrize_transforms
def test_power_peak_is_at_burst_time_and_frequency(name):
    times = np.arange(256)
    burst = np.exp(-(((times - 150) / 20) ** 2) - 2j * np.pi * 0.375 * times)
    result = TRANSFORMS[name](burst, 8e6, 2.44e9)
    row, column = np.unravel_index(result.power.argmax(), result.values.shape)
    assert (result.frequencies_hz[row], result.times_s[column]) == (2.437e9, 150 / 8e6)


@parametrize_transforms
def test_single_precision_is_preserved_and_matches_double(make_noise, name):
    samples = make_noise(300).astype(np.complex64)
    original_samples = samples.copy()
    single_result = TRANSFORMS[name](samples, 20e6)
    double_result = TRANSFORMS[name](samples.astype(complex), 20e6)
    assert single_result.power.dtype == np.float32
    np.testing.assert_allclose(
        single_result.values, double_result.values, atol=1e-5 * np.abs(double_result.values).max()
    )
    np.testing.assert_array_equal(samples, original_samples)


@pytest.mark.parametrize(
    ("transform", "sample_count"), [(stft, 1 << 19), (cwt, 1 << 19), (wigner_ville, 1024), (cohen, 1 << 14)]
)
def test_peak_memory_is_proportional_to_result_size(transform, sample_count):
    samples = np.ones(sample_count, np.complex64)
    result, peak_bytes = measure_peak_bytes(lambda: transform(samples, 20e6))
    assert peak_bytes < 2.5 * result.values.nbytes


@pytest.mark.parametrize(
    ("transform", "sample_count"),
    [
        (stft, 10**10),
        (partial(stft, hop_samples=1), 300_000),
        (cwt, 10**10),
        (partial(cwt, hop_samples=1), 300_000),
        (partial(cwt, bandwidth_rows=1e-9), 100),
        (partial(cwt, bandwidth_rows=None, rows=4096), 300_000),
        (wigner_ville, 6000),
        (partial(wigner_ville, hop_samples=1000), 40_000),
        (cohen, 300_000),
        (partial(cohen, rows=4096), 100),
        (partial(cohen, smoothing_samples=1e12), 100),
    ],
)
def test_oversized_input_is_rejected_before_allocation(transform, sample_count):
    def expect_size_error():
        with pytest.raises(InputError, match="too large"):
            transform(np.broadcast_to(np.complex64(1), sample_count), 20e6)

    assert measure_peak_bytes(expect_size_error)[1] < 10e6


@pytest.mark.parametrize("transform", [stft, cwt, wigner_ville, cohen])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ONES[:0], 1e6), "no samples"),
        ((ONES.real, 1e6), "complex vector"),
        ((ONES.reshape(8, 8), 1e6), "complex vector"),
        ((ONES * np.nan, 1e6), "NaN"),
        ((ONES * 1e25, 1e6), "beyond"),
        ((ONES, 0), "sample rate"),
        ((ONES, 1e6, -1), "centre"),
    ],
)
def test_invalid_samples_raise_input_error(transform, arguments, message):
    with pytest.raises(InputError, match=message):
        transform(*arguments)


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (stft, {"rows": 0}, "rows"),
        (stft, {"hop_samples": 0}, "hop_samples"),
        (stft, {"window": "hann"}, "window"),
        (stft, {"window": np.ones(300)}, "window"),
        (cwt, {"wavelet": "morl"}, "not a complex wavelet"),
        (cwt, {"wavelet": "cmor0-1"}, "not a complex wavelet"),
        (cwt, {"bandwidth_rows": 0}, "bandwidth_rows"),
        (wigner_ville, {"hop_samples": 1.5}, "hop_samples"),
        (cohen, {"kernel": "page"}, "not a kernel"),
        (cohen, {"sigma": np.nan}, "sigma"),
    ],
)
def test_invalid_options_raise_input_error(transform, options, message):
    with pytest.raises(InputError, match=message):
        transform(ONES, 1e6, **options)
