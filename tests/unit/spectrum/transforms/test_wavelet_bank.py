import numpy as np
import pytest
import pywt

from radioscape.spectrum.transforms import cwt

RATE_HZ = 10e6
SAMPLE_COUNT = 200


def compute_direct_cwt(evaluate_signal, name, center_hz, frequencies_hz, times_s, bandwidth_hz):
    """Evaluate the defining integral over the RF signal with PyWavelets' wavelet, on a grid finer than the carrier."""
    wavelet = pywt.ContinuousWavelet(name)
    if name.startswith(("shan", "fbsp")):
        # PyWavelets truncates their slowly decaying tails at 20
        wavelet.lower_bound = -600
        wavelet.upper_bound = 600
    mother_wavelet, grid = wavelet.wavefun(length=1 << 15)
    step = grid[1] - grid[0]
    if name.startswith("cgau"):
        mother_wavelet = mother_wavelet.conj()
        decimated_wavelet = mother_wavelet[::128]
        peak_frequency = np.abs(np.fft.fft(decimated_wavelet, 1 << 18)).argmax() / ((1 << 18) * 128 * step)
    else:
        peak_frequency = wavelet.center_frequency
    envelope = mother_wavelet * np.exp(-2j * np.pi * peak_frequency * grid)
    envelope /= envelope.sum() * step
    if bandwidth_hz:
        peak_frequency = np.sum(np.abs(envelope) ** 2) * step * center_hz / bandwidth_hz

    fine_times_s = np.arange(0, SAMPLE_COUNT, 1 / 16) / RATE_HZ
    rf_signal = evaluate_signal(fine_times_s * RATE_HZ) * np.exp(2j * np.pi * center_hz * fine_times_s)
    rows = []
    for scale_s in peak_frequency / frequencies_hz:
        scaled_times = (fine_times_s - times_s[:, np.newaxis]) / scale_s
        daughter_wavelets = np.interp(scaled_times, grid, envelope, 0, 0) * np.exp(
            2j * np.pi * peak_frequency * scaled_times
        )
        rows.append(daughter_wavelets.conj() @ rf_signal * fine_times_s[1] / scale_s)
    return np.array(rows) * np.exp(-2j * np.pi * center_hz * times_s)


@pytest.mark.parametrize(("center_hz", "bandwidth_rows"), [(2.44e9, 1.5), (12e6, 1.5), (12e6, None)])
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("cmor1.5-1.0", 1e-4),
        ("cgau1", 1e-3),
        ("cgau8", 1e-3),
        ("fbsp2-1-1.5", 1e-3),
        ("fbsp5-0.5-1", 1e-3),
        ("shan0.5-1", 1e-2),  # infinite support, which the two implementations truncate differently
    ],
)
def test_cwt_matches_direct_convolution(make_gaussian_atoms, name, tolerance, center_hz, bandwidth_rows):
    evaluate_signal = make_gaussian_atoms(SAMPLE_COUNT)
    result = cwt(
        evaluate_signal(np.arange(SAMPLE_COUNT)),
        RATE_HZ,
        center_hz,
        wavelet=name,
        rows=12,
        hop_samples=19,
        bandwidth_rows=bandwidth_rows,
    )
    bandwidth_hz = bandwidth_rows and bandwidth_rows * RATE_HZ / 12
    expected = compute_direct_cwt(evaluate_signal, name, center_hz, result.frequencies_hz, result.times_s, bandwidth_hz)
    np.testing.assert_allclose(result.values, expected, atol=tolerance * np.abs(expected).max())


def test_cwt_is_independent_of_center_frequency():
    times = np.arange(2000)

    def compute_burst_power(center_hz):
        burst = np.exp(-(((times - 1000) / 30) ** 2) + 2j * np.pi * (40e6 - center_hz) / RATE_HZ * times)
        result = cwt(burst, RATE_HZ, center_hz, rows=100, wavelet="cmor2-60", bandwidth_rows=None)
        return result.power[np.abs(result.frequencies_hz - 40e6) < 0.95e6]

    assert compute_burst_power(40e6).max() > 0.5
    np.testing.assert_allclose(compute_burst_power(43e6), compute_burst_power(40e6), atol=1e-6)


def test_cwt_center_frequency_defaults_to_2440_mhz(make_noise):
    default_result = cwt(make_noise(999), RATE_HZ)
    explicit_result = cwt(make_noise(999), RATE_HZ, 2.44e9)
    np.testing.assert_array_equal(default_result.values, explicit_result.values)
    np.testing.assert_allclose(default_result.frequencies_hz + 2.44e9, explicit_result.frequencies_hz, rtol=1e-12)


def test_cwt_omits_rows_near_and_below_zero_hz():
    result = cwt(np.exp(2j * np.pi * 0.25 * np.arange(4000)), RATE_HZ, 1e6, rows=64)
    assert 0 < result.frequencies_hz[0] < 0.5e6
    assert result.frequencies_hz[result.power[:, 60].argmax()] == 3.5e6
