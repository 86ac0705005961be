import itertools
import re

import numpy as np
import pytest
from scipy import signal

from radioscape.spectrum.simulator.interferers import GENERATORS, MIN_OBSERVATION_S

parametrize_families = pytest.mark.parametrize("family", GENERATORS)


def generate_waveforms(family, duration_s, waveform_count, detail=""):
    """Return the first `waveform_count` waveforms, in seed order, whose description matches the pattern `detail`."""
    candidates = (GENERATORS[family](np.random.default_rng(seed), duration_s) for seed in range(300))
    matches = list(
        itertools.islice((waveform for waveform in candidates if re.search(detail, waveform.detail)), waveform_count)
    )
    assert len(matches) == waveform_count
    return matches


def get_region_slice(waveform, region):
    return slice(round(region.start_s * waveform.sample_rate_hz), round(region.end_s * waveform.sample_rate_hz))


def estimate_spectrum(waveform, fft_size):
    frequencies_hz, power = signal.welch(
        waveform.samples, waveform.sample_rate_hz, nperseg=fft_size, detrend=False, return_onesided=False
    )
    return np.fft.fftshift(frequencies_hz), np.fft.fftshift(power)


def measure_occupied_bandwidth_hz(waveform):
    frequencies_hz, power = estimate_spectrum(waveform, 1024)
    low_hz, high_hz = np.interp([0.005, 0.995], np.cumsum(power) / power.sum(), frequencies_hz)
    return high_hz - low_hz


def find_autocorrelation_peak_s(values, rate_hz, min_lag_s, max_lag_s):
    """Return the lag between `min_lag_s` and `max_lag_s` that maximizes the autocorrelation of `values`."""
    correlation = signal.correlate(values, values, method="fft")[len(values) - 1 :]
    min_lag = round(min_lag_s * rate_hz)
    window = correlation[min_lag : round(max_lag_s * rate_hz)]
    return (min_lag + np.argmax(np.abs(window) if np.iscomplexobj(window) else window)) / rate_hz


def compute_prefix_products(waveform, useful_s):
    """Return the real part of the lag products at `useful_s`, which is large only within cyclic prefixes."""
    lag = round(useful_s * waveform.sample_rate_hz)
    return (waveform.samples[:-lag] * waveform.samples[lag:].conj()).real


def find_spectral_peak_hz(values, rate_hz, min_hz, max_hz):
    frequencies_hz, power = signal.periodogram(values, rate_hz, nfft=4 * len(values))
    return frequencies_hz[np.argmax(power * ((frequencies_hz > min_hz) & (frequencies_hz < max_hz)))]


@parametrize_families
def test_interferer_is_deterministic_for_seed(family):
    first, same_seed, other_seed = (GENERATORS[family](np.random.default_rng(seed), 1e-3) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.samples, same_seed.samples)
    assert (first.detail, first.regions) == (same_seed.detail, same_seed.regions)
    assert not np.array_equal(first.samples, other_seed.samples)


@parametrize_families
@pytest.mark.parametrize("duration_s", [MIN_OBSERVATION_S, 2e-3])
def test_interferer_has_requested_duration_and_unit_power_in_regions(family, duration_s):
    for waveform in generate_waveforms(family, duration_s, 8):
        assert (waveform.label, waveform.samples.dtype, waveform.sample_rate_hz % 10e3) == ("other", np.complex64, 0)
        assert len(waveform.samples) == pytest.approx(duration_s * waveform.sample_rate_hz, abs=1)
        active_mask = np.zeros(len(waveform.samples), bool)
        for region in waveform.regions:
            assert 0 <= region.start_s < region.end_s <= len(waveform.samples) / waveform.sample_rate_hz
            assert -waveform.sample_rate_hz / 2 <= region.low_hz < region.high_hz <= waveform.sample_rate_hz / 2
            active_mask[get_region_slice(waveform, region)] = True
        assert np.mean(np.abs(waveform.samples[active_mask]) ** 2) == pytest.approx(1, abs=0.1), waveform.detail


@parametrize_families
def test_regions_contain_interferer_energy(family):
    for waveform in generate_waveforms(family, 2e-3, 10):
        fft_size = max(round(waveform.sample_rate_hz * 20e-6), 8)
        transform = signal.ShortTimeFFT(
            signal.get_window("hann", fft_size), fft_size // 2, waveform.sample_rate_hz, fft_mode="centered"
        )
        power = transform.spectrogram(waveform.samples)
        frequencies_hz = transform.f
        times_s = transform.t(len(waveform.samples))
        region_mask = np.zeros(power.shape, bool)
        for region in waveform.regions:  # widened by the STFT's resolution
            rows = (frequencies_hz > region.low_hz - 1.5 * transform.delta_f) & (
                frequencies_hz < region.high_hz + 1.5 * transform.delta_f
            )
            columns = (times_s > region.start_s - transform.delta_t) & (times_s < region.end_s + transform.delta_t)
            region_mask[np.ix_(rows, columns)] = True
        # Short impulses and square chips have sidelobes outside their regions.
        min_fraction = 0.8 if family in ("pulses", "gnss") else 0.9
        assert power[region_mask].sum() > min_fraction * power.sum(), waveform.detail


@pytest.mark.parametrize("duration_s", [0, 1e-5, float("inf"), float("nan")])
def test_invalid_duration_raises_value_error(duration_s):
    with pytest.raises(ValueError, match="duration_s must be finite and at least"):
        GENERATORS["tone"](np.random.default_rng(0), duration_s)


@pytest.mark.parametrize(
    ("family", "detail", "spacing_hz"),
    [("lte", "FDD, load 100%", 15e3), ("nr", "15 kHz FDD, load 100%", 15e3), ("nr", "30 kHz .* load 100%", 30e3)],
)
def test_cellular_ofdm_has_cyclic_prefix_and_14_symbols_per_slot(family, detail, spacing_hz):
    for waveform in generate_waveforms(family, 3e-3, 2, detail):
        rate_hz = waveform.sample_rate_hz
        useful_s = 1 / spacing_hz
        assert find_autocorrelation_peak_s(waveform.samples, rate_hz, 0.9 * useful_s, 1.1 * useful_s) == pytest.approx(
            useful_s
        )
        products = compute_prefix_products(waveform, useful_s)
        assert find_spectral_peak_hz(products, rate_hz, 0.7 * spacing_hz, 1.3 * spacing_hz) == pytest.approx(
            14e3 * spacing_hz / 15e3, rel=0.01
        )


@pytest.mark.parametrize(("channel_mhz", "block_count"), [(5, 25), (10, 50), (20, 100)])
def test_fully_loaded_lte_cell_occupies_all_resource_blocks(channel_mhz, block_count):
    (waveform,) = generate_waveforms("lte", 1e-3, 1, f"LTE {channel_mhz} MHz FDD, load 100%")
    assert measure_occupied_bandwidth_hz(waveform) == pytest.approx(block_count * 180e3, rel=0.03)


def test_tdd_lte_has_5_ms_period_and_idle_uplink_subframes():
    (waveform,) = generate_waveforms("lte", 11e-3, 1, "DSUUDDSUUD")
    ends_s = [region.end_s for region in waveform.regions[:2]]
    assert ends_s[1] - ends_s[0] == pytest.approx(5e-3)
    gap = waveform.samples[
        get_region_slice(waveform, waveform.regions[0]).stop : get_region_slice(waveform, waveform.regions[1]).start
    ]
    assert len(gap) > 2e-3 * waveform.sample_rate_hz
    assert np.mean(np.abs(gap) ** 2) < 1e-3


def test_gsm_has_577_us_slots_in_200_khz():
    for waveform in generate_waveforms("gsm", 20e-3, 6, "on 1 of 1 "):
        assert measure_occupied_bandwidth_hz(waveform) == pytest.approx(
            245e3, rel=0.1
        )  # 99% of GMSK with BT 0.3 is 0.91 of the bit rate
        edges_s = np.array([edge for region in waveform.regions for edge in (region.start_s, region.end_s)][1:-1])
        slots = np.diff(edges_s) / (15e-3 / 26)
        np.testing.assert_allclose(slots, np.rint(slots), atol=0.01)


def test_gsm_bursts_repeat_every_eight_slots():
    bursty_waveforms = [
        waveform for waveform in generate_waveforms("gsm", 20e-3, 12, "on 1 of 1 ") if len(waveform.regions) >= 4
    ]
    lags_s = [
        find_autocorrelation_peak_s(np.abs(waveform.samples), waveform.sample_rate_hz, 4.4e-3, 4.9e-3)
        for waveform in bursty_waveforms
    ]
    assert np.median(lags_s) == pytest.approx(60e-3 / 13, rel=0.002)


@pytest.mark.parametrize(
    ("detail", "width_hz", "useful_s"),
    [
        ("DVB-T 8 MHz 2k", 7.61e6, 224e-6),
        ("DVB-T 8 MHz 8k", 7.61e6, 896e-6),
        ("DVB-T 7 MHz 2k", 6.66e6, 256e-6),
        ("DAB", 1.536e6, 1e-3),
    ],
)
def test_broadcast_ofdm_has_standard_bandwidth_and_symbol_duration(detail, width_hz, useful_s):
    (waveform,) = generate_waveforms("dvbt", 6e-3, 1, detail)
    assert measure_occupied_bandwidth_hz(waveform) == pytest.approx(width_hz, rel=0.02)
    lag_s = find_autocorrelation_peak_s(waveform.samples, waveform.sample_rate_hz, 0.95 * useful_s, 1.01 * useful_s)
    assert lag_s == pytest.approx(useful_s, rel=0.002)


@pytest.mark.parametrize(("standard", "line_hz"), [("PAL", 15_625), ("NTSC", 15_734.27)])
@pytest.mark.parametrize("link", ["FM video", "AM television"])
def test_video_has_standard_line_rate(link, standard, line_hz):
    (waveform,) = generate_waveforms("video", 3e-3, 1, f"{link} {standard}")
    demodulated_values = (
        np.angle(waveform.samples[1:] * waveform.samples[:-1].conj())
        if link == "FM video"
        else np.abs(waveform.samples)
    )
    assert find_spectral_peak_hz(demodulated_values, waveform.sample_rate_hz, 12e3, 20e3) == pytest.approx(
        line_hz, rel=0.003
    )


def test_wcdma_chip_rate_is_3840_khz():
    (waveform,) = generate_waveforms("umts", 3e-3, 1, "WCDMA")
    power = np.abs(signal.resample(waveform.samples, 2 * len(waveform.samples))) ** 2
    assert find_spectral_peak_hz(power, 2 * waveform.sample_rate_hz, 2e6, 6e6) == pytest.approx(3.84e6, rel=1e-3)


def test_gps_code_period_is_1_ms():
    (waveform,) = generate_waveforms("gnss", 5e-3, 1, "GPS C/A")
    assert find_autocorrelation_peak_s(waveform.samples, waveform.sample_rate_hz, 0.1e-3, 1.5e-3) == pytest.approx(1e-3)


def test_microwave_duty_cycle_is_at_most_half_of_mains_period():
    (waveform,) = generate_waveforms("microwave", 40e-3, 1, "^microwave oven, 50 Hz")
    active_mask = waveform.samples[::100] != 0
    first_cycle = active_mask[: len(active_mask) // 2]
    second_cycle = active_mask[len(active_mask) // 2 :][: len(active_mask) // 2]
    assert 0.3 < active_mask.mean() <= 0.5
    assert np.mean(first_cycle == second_cycle) > 0.99
