import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from radioscape.spectrum.transforms import stft

deterministic_settings = settings(derandomize=True, max_examples=20, deadline=None, database=None)


@pytest.mark.parametrize(
    ("rows", "window", "hop_samples"), [(256, None, None), (75, None, 11), (128, signal.get_window("blackman", 50), 7)]
)
def test_stft_matches_scipy(make_noise, rows, window, hop_samples):
    samples = make_noise(40_000)
    result = stft(samples, 20e6, 2.44e9, rows=rows, window=window, hop_samples=hop_samples)

    window = signal.get_window("hann", rows) if window is None else window
    overlap = window.size - (hop_samples or rows // 2)
    offsets_hz, times_s, values = signal.stft(
        samples, 20e6, window, window.size, overlap, rows, return_onesided=False, boundary=None, padded=False
    )
    np.testing.assert_allclose(result.values, np.fft.fftshift(values, axes=0), atol=1e-12)
    np.testing.assert_allclose(result.times_s, times_s)
    np.testing.assert_allclose(result.frequencies_hz, 2.44e9 + np.fft.fftshift(offsets_hz), rtol=1e-12)


def test_stft_pads_input_shorter_than_window(make_noise):
    samples = make_noise(100)
    np.testing.assert_array_equal(stft(samples, 1e6).values, stft(np.pad(samples, (0, 156)), 1e6).values)


@deterministic_settings
@given(seed=st.integers(0, 999), hop_samples=st.integers(1, 40))
def test_stft_conserves_energy(make_noise, seed, hop_samples):
    rows = 4 * hop_samples
    samples = np.pad(make_noise(500, seed), rows)
    power = stft(samples, 1e6, rows=rows, hop_samples=hop_samples).power
    assert power.sum() * hop_samples / 1.5 == pytest.approx(np.sum(np.abs(samples) ** 2))  # Hann's noise bandwidth
