import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.spectrum.recording import from_samples, open_recording, read_samples

SAMPLE_COUNT = 6000
SAMPLE_INDICES = np.arange(SAMPLE_COUNT)


def generate_noise(rng):
    return rng.normal(0, 0.5**0.5, 2 * SAMPLE_COUNT).view(complex)


def generate_symbols(rng, levels):
    return np.repeat(rng.choice(levels, SAMPLE_COUNT), rng.choice([1, 2, 8]))[:SAMPLE_COUNT]


SIGNALS = {
    "noise": generate_noise,
    "silence": lambda rng: np.zeros(SAMPLE_COUNT, complex),
    "carrier": lambda rng: np.ones(SAMPLE_COUNT, complex),
    "tone": lambda rng: np.exp(1j * SAMPLE_INDICES * 10 ** rng.uniform(-3, 0.4)),
    "chirp": lambda rng: np.exp(1j * SAMPLE_INDICES**2 / SAMPLE_COUNT),
    "bpsk": lambda rng: generate_symbols(rng, [1 + 0j, -1]),
    "qam": lambda rng: (generate_symbols(rng, [-3, -1, 1, 3]) + 1j * generate_symbols(rng, [-3, -1, 1, 3])) / 3,
    "msk": lambda rng: np.exp(0.2j * np.cumsum(generate_symbols(rng, [1, -1]))),
    "pulses": lambda rng: np.convolve(SAMPLE_INDICES % 500 == 0, np.hanning(50), "same") + 0j,
    "ring-down": lambda rng: np.exp((0.3j - 0.1) * SAMPLE_INDICES),
}


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    signal=st.sampled_from(list(SIGNALS)),
    datatype=st.sampled_from(["cf64_le", "cf32_le", "ci32_le", "ci16_le", "ci16_be", "cu16_le", "ci8", "cu8"]),
    amplitude=st.sampled_from([2e-4, 0.01, 0.1, 0.5, 0.8, 1.5, 30]),
    noise_level=st.sampled_from([0, 0.003, 0.1]),
    dc_offset=st.sampled_from([0, 0.7 - 0.4j]),
    active_fraction=st.sampled_from([1, 0.05]),
    seed=st.integers(0, 1000),
)
def test_correctly_typed_samples_are_accepted(
    write_pair, encode_samples, signal, datatype, amplitude, noise_level, dc_offset, active_fraction, seed
):
    rng = np.random.default_rng(seed)
    samples = amplitude * (SIGNALS[signal](rng) + noise_level * generate_noise(rng)) + dc_offset
    samples[int(active_fraction * SAMPLE_COUNT) :] = 0
    assert open_recording(write_pair(encode_samples(samples, datatype), datatype=datatype)).sample_count == SAMPLE_COUNT


@pytest.mark.parametrize(
    ("actual_type", "declared_type", "likely_type"),
    [
        ("cf32_le", "cf64_le", "32-bit floats"),
        ("cf32_be", "cf32_le", "big-endian 32-bit floats"),
        ("cf64_le", "cf32_le", "64-bit floats"),
        ("cf32_le", "ci32_le", "32-bit floats"),
        ("cf32_le", "ci16_le", "32-bit floats"),
        ("cf32_le", "cu8", "32-bit floats"),
        ("ci16_le", "cf32_le", "integers"),
        ("ci8", "cf32_le", "integers"),
        ("ci8", "cu8", "signed integers"),
        ("cu8", "ci8", "unsigned integers"),
        ("ci16_le", "cu16_le", "signed integers"),
        ("ci16_be", "ci16_le", "the other byte order"),
        ("ci16_le", "ci8", "16-bit integers"),
        ("ci8", "ci16_le", "8-bit integers"),
        ("cu8", "ci16_le", "8-bit integers"),
        ("ci8", "ci16_be", "8-bit integers"),
        ("ci8", "ci32_le", "8-bit integers"),
        ("ci16_le", "ci32_le", "16-bit integers"),
    ],
)
@pytest.mark.parametrize("noise_level", [0.015, 0.1])
def test_wrong_sample_type_is_rejected(
    write_pair, encode_samples, expect_error, actual_type, declared_type, likely_type, noise_level
):
    burst = 0.4 * np.exp(0.37j * SAMPLE_INDICES) * (SAMPLE_INDICES % 2000 < 600)
    samples = burst + noise_level * generate_noise(np.random.default_rng(1))
    reason = expect_error(write_pair(encode_samples(samples, actual_type), datatype=declared_type))
    assert f"implausible for {declared_type}: they look like {likely_type}" in reason
    assert "--datatype" in reason


def test_quantized_floats_are_detected(write_pair, encode_samples, expect_error, samples):
    floats = (np.frombuffer(encode_samples(samples, "cu8"), np.uint8) - np.float32(127.4)) / 128
    assert "look like 32-bit floats" in expect_error(write_pair(floats, datatype="ci16_le"))
    assert "look like 32-bit floats" in expect_error(write_pair(floats, datatype="cf64_le"))


def test_wrong_type_is_reported_before_truncation(write_pair, expect_error, samples):
    assert "implausible" in expect_error(write_pair(samples[:-1], datatype="cf64_le"))


@pytest.mark.parametrize("datatype", ["cf32_le", "ci16_le", "cu8"])
@pytest.mark.parametrize(
    ("axis", "expected"), [(1, "Q is always zero"), (1j, "I is always zero"), (1 + 1j, "equals I")]
)
def test_real_samples_in_complex_type_are_rejected(
    write_pair, encode_samples, expect_error, samples, datatype, axis, expected
):
    assert expected in expect_error(write_pair(encode_samples(samples.real * axis, datatype), datatype=datatype))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_samples_are_rejected(write_pair, expect_error, value):
    assert "NaN" in expect_error(write_pair(np.full(2000, value, np.float32)))


@pytest.mark.parametrize("is_nan", [True, False], ids=["NaN", "real"])
def test_one_valid_sample_between_probes_prevents_rejection(write_pair, samples, is_nan):
    long_samples = np.tile(samples.real * (np.nan if is_nan else 1), 50).astype(np.complex64)
    long_samples[5000] = 0.1 + 0.2j
    assert read_samples(open_recording(write_pair(long_samples)), 5000, 1) == long_samples[5000]


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_float64_beyond_float32_range_is_scaled(write_pair, samples, scale):
    recording = open_recording(write_pair(samples.astype(complex) * scale, datatype="cf64_le"))
    gains = read_samples(recording) / samples
    np.testing.assert_allclose(gains, gains[0], rtol=1e-5)
    assert 0.5 < abs(gains[0]) < 4
    assert "power is relative" in recording.notices[0]


@pytest.mark.parametrize("declared_type", ["ci16_le", "ci8"])
@pytest.mark.parametrize("amplitude", [20, 2000])
def test_packed_12_bit_samples_are_rejected(write_pair, expect_error, samples, declared_type, amplitude):
    i, q = (np.rint(samples.view(np.float32) * amplitude).astype(int) & 0xFFF).reshape(-1, 2).T
    packed_bytes = np.stack([i & 0xFF, i >> 8 | (q & 0xF) << 4, q >> 4], axis=1).astype(np.uint8)
    assert "packed 12-bit" in expect_error(write_pair(packed_bytes, datatype=declared_type))


@pytest.mark.parametrize("factor", [16, 255, 256, 257])
def test_8_bit_samples_scaled_to_16_bits_are_accepted(write_pair, encode_samples, samples, factor):
    scaled_values = np.frombuffer(encode_samples(samples, "ci8"), np.int8) * np.int16(factor)
    assert open_recording(write_pair(scaled_values, datatype="ci16_le")).sample_count == len(samples)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(noise_counts=st.floats(0.5, 400), burst_counts=st.floats(2000, 60_000), duty_cycle=st.floats(0.01, 0.9))
def test_16_bit_bursts_over_weak_noise_are_accepted(write_pair, encode_samples, noise_counts, burst_counts, duty_cycle):
    rng = np.random.default_rng(0)
    samples = (
        noise_counts * generate_noise(rng)
        + burst_counts * SIGNALS["msk"](rng) * (duty_cycle * SAMPLE_COUNT > SAMPLE_INDICES)
    ) / 32768
    assert (
        open_recording(write_pair(encode_samples(samples, "ci16_le"), datatype="ci16_le")).sample_count == SAMPLE_COUNT
    )


@pytest.mark.parametrize(("scale", "has_warning"), [(1, False), (5, False), (128, True), (2048, True)])
def test_floats_holding_adc_counts_warn_of_unknown_scale(write_pair, samples, scale, has_warning):
    for recording in (open_recording(write_pair(samples * scale)), from_samples(samples * scale, 20e6)):
        assert ["scale is unknown" in warning for warning in recording.notices] == [True] * has_warning


def test_strong_burst_between_probes_warns_of_unknown_scale(write_pair, samples):
    long_samples = np.tile(samples, 50)
    long_samples[5000:6000] *= 2048
    assert "scale is unknown" in open_recording(write_pair(long_samples)).notices[0]


@pytest.mark.parametrize("deviation", [3, 20, 45])
@pytest.mark.parametrize("quantize", [np.rint, np.trunc, lambda values: np.rint(values / 16) * 16])
@pytest.mark.parametrize("peak", [32752, 32767])
def test_8_bit_samples_normalized_to_16_bit_peak_are_accepted(write_pair, deviation, quantize, peak):
    counts = np.rint(np.random.default_rng(0).normal(0, deviation, 2 * SAMPLE_COUNT)).clip(-128, 127)
    data = quantize(counts / 128 * peak).astype("<i2")
    assert open_recording(write_pair(data, datatype="ci16_le")).sample_count == SAMPLE_COUNT


@pytest.mark.parametrize("deviation", [3, 20])
@pytest.mark.parametrize("filter_coefficient", [1e-5, 1e-4, 1e-3])
def test_8_bit_samples_scaled_after_dc_removal_are_accepted(write_pair, deviation, filter_coefficient):
    counts = np.rint(np.random.default_rng(0).normal(0, deviation, (SAMPLE_COUNT, 2)))
    offsets = np.array([0.3, -0.45]) + filter_coefficient * np.cumsum(counts, axis=0)
    data = np.rint((counts - offsets) * 256).astype("<i2")
    assert open_recording(write_pair(data, datatype="ci16_le")).sample_count == SAMPLE_COUNT


@pytest.mark.parametrize("datatype", ["ci8", "cu8"])
@pytest.mark.parametrize("amplitude", [0.8, 0.95])
def test_strong_constant_envelope_8_bit_samples_are_rejected(
    write_pair, encode_samples, expect_error, datatype, amplitude
):
    rng = np.random.default_rng(0)
    data = encode_samples(amplitude * SIGNALS["msk"](rng) + 0.02 * generate_noise(rng), datatype)
    assert "implausible for ci16_le" in expect_error(write_pair(data, datatype="ci16_le"))


@pytest.mark.parametrize("is_big_endian", [False, True])
def test_full_scale_packed_12_bit_samples_are_rejected(write_pair, expect_error, is_big_endian):
    rng = np.random.default_rng(0)
    spectrum = np.fft.fft(generate_noise(rng)) * (np.abs(np.fft.fftfreq(SAMPLE_COUNT)) < 0.05)
    values = np.fft.ifft(spectrum).view(float)
    i, q = (np.rint(values / values.std() * 1000).clip(-2048, 2047).astype(int) & 0xFFF).reshape(-1, 2).T
    words = (i << 12 | q).astype(">u4") if is_big_endian else (q << 20 | i << 8).astype("<u4")
    packed_bytes = words.view(np.uint8).reshape(-1, 4)[:, 1:]
    assert "packed 12-bit" in expect_error(write_pair(packed_bytes.copy(), datatype="ci16_le"))
