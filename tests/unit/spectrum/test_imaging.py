"""Tests of the spectrogram kernel against SciPy and direct convolution."""

import numpy as np
import pytest
from llvmlite import binding as llvm
from scipy import signal

from radioscape.errors import InputError
from radioscape.spectrum.imaging.geometry import FRAMES_PER_COLUMN, NOMINAL_ROW_HZ, select_geometry
from radioscape.spectrum.imaging.kernel import Cpu, count_columns, get_host_cpu, power_image
from radioscape.spectrum.recording import to_complex

SAMPLE_TYPES = ["int8", "uint8", "int16", "float32"]
OTHER_CPUS = {"avx2": Cpu("haswell", "", 8), "sse2": Cpu("x86-64", "", 4), "neon": Cpu("generic", "", 4)}


def generate_iq_samples(sample_count, sample_type):
    rng = np.random.default_rng(sample_count)
    if sample_type == "float32":
        return rng.normal(0, 0.3, (sample_count, 2)).astype(np.float32)
    limits = np.iinfo(sample_type)
    return rng.integers(limits.min, limits.max, (sample_count, 2), sample_type, endpoint=True)


def compute_frame_starts(sample_count, geometry):
    """Return each frame's first sample, shape (columns, frames). The last column ends at the last sample."""
    columns = np.arange(count_columns(sample_count, geometry)) * geometry.column_samples
    columns[-1] = max(0, sample_count - geometry.span_samples)
    return columns[:, np.newaxis] + np.arange(FRAMES_PER_COLUMN) * geometry.rows // 2


def compute_scipy_spectrogram(iq_samples, geometry):
    samples = np.pad(to_complex(iq_samples).astype(complex), (0, geometry.span_samples))
    row_count = geometry.rows
    frames = samples[compute_frame_starts(len(iq_samples), geometry)[..., np.newaxis] + np.arange(row_count)]
    _, density = signal.periodogram(frames, geometry.sample_rate_hz, "hann", detrend=False, return_onesided=False)
    return np.fft.fftshift(density.mean(axis=1).T, axes=0) * geometry.row_hz


def compute_morlet_spectrogram(iq_samples, geometry, center_hz):
    """Compute the CWT with one wavelet per row, whose length is inversely proportional to its radio frequency."""
    rate_hz = geometry.sample_rate_hz
    row_count = geometry.rows
    frequencies_hz = center_hz + (np.arange(row_count) - row_count // 2) * geometry.row_hz
    center_sigma_s = 1 / (2 * np.sqrt(np.pi) * 1.5 * geometry.row_hz)  # a noise bandwidth of 1.5 rows
    center_tap = 3 * row_count // 2 / 2
    taps = np.arange(-row_count, 3 * row_count)  # far longer than the kernel's truncated window
    cycles = np.outer((taps - center_tap) / rate_hz, frequencies_hz)
    wavelets = np.exp(2j * np.pi * cycles - 0.5 * (cycles / (center_hz * center_sigma_s)) ** 2)
    wavelets /= np.sqrt(row_count) * np.linalg.norm(wavelets, axis=0)
    samples = np.pad(to_complex(iq_samples), (row_count, 8 * row_count))
    rf_samples = samples * np.exp(2j * np.pi * center_hz / rate_hz * np.arange(samples.size))
    frames = rf_samples[compute_frame_starts(len(iq_samples), geometry)[..., np.newaxis] + row_count + taps]
    return np.mean(np.abs(frames @ wavelets.conj()) ** 2, axis=1).T


def assert_spectrograms_close(spectrogram, expected):
    np.testing.assert_allclose(spectrogram, expected, rtol=1e-4, atol=1e-6 * expected.max())


@pytest.mark.parametrize(
    ("rate_hz", "sample_type"),
    [(20e6, sample_type) for sample_type in SAMPLE_TYPES]
    + list(zip([2e6, 2.2e6, 2.5e6, 3.3e6, 8.8e6, 30.72e6, 56e6, 125e6], SAMPLE_TYPES * 2, strict=True)),
)
def test_stft_matches_scipy(rate_hz, sample_type):
    geometry = select_geometry(rate_hz)
    # Complete tiles, a partial tile and a partial column.
    iq_samples = generate_iq_samples(37 * geometry.column_samples + 5, sample_type)
    assert_spectrograms_close(power_image(iq_samples, geometry), compute_scipy_spectrogram(iq_samples, geometry))


@pytest.mark.parametrize(
    ("rate_hz", "sample_type", "center_hz", "tolerance_db"),
    [
        (2e6, "uint8", 2.44e9, 0.02),
        (2.2e6, "int16", 433e6, 0.05),
        (8.8e6, "float32", 2.44e9, 0.05),
        (20e6, "int8", 2.44e9, 0.05),
        (50e6, "int16", 2.44e9, 0.15),
        (125e6, "float32", 2.44e9, 0.3),  # at the band's edges the true wavelets are 2.6% longer and shorter
    ],
)
def test_cwt_matches_direct_convolution_at_radio_frequency(rate_hz, sample_type, center_hz, tolerance_db):
    geometry = select_geometry(rate_hz, "cwt")
    iq_samples = generate_iq_samples(18 * geometry.column_samples + 5, sample_type)
    errors_db = 10 * np.log10(
        power_image(iq_samples, geometry) / compute_morlet_spectrogram(iq_samples, geometry, center_hz)
    )
    assert np.abs(errors_db).max() < tolerance_db
    assert abs(errors_db.mean()) < 0.005


@pytest.mark.parametrize("sample_type", SAMPLE_TYPES)
def test_stft_matches_scipy_at_column_and_tile_boundaries(sample_type):
    geometry = select_geometry(20e6)
    span_samples = geometry.span_samples
    column_samples = geometry.column_samples
    boundary_lengths = [
        span_samples + columns * column_samples + extra for columns in (0, 1, 15, 16) for extra in (-1, 0, 1)
    ]
    for sample_count in boundary_lengths[1:]:
        iq_samples = generate_iq_samples(sample_count, sample_type)
        spectrogram = power_image(iq_samples, geometry)
        assert spectrogram.shape == (geometry.rows, 1 + len(range(span_samples, sample_count, column_samples)))
        assert_spectrograms_close(spectrogram, compute_scipy_spectrogram(iq_samples, geometry))


@pytest.mark.parametrize("sample_type", ["int8", "uint8", "int16", "float32"])
def test_input_shorter_than_column_is_zero_padded(sample_type):
    geometry = select_geometry(20e6)
    for sample_count in (2, 46, geometry.rows, geometry.span_samples - 1):
        iq_samples = generate_iq_samples(sample_count, sample_type)
        assert_spectrograms_close(power_image(iq_samples, geometry), compute_scipy_spectrogram(iq_samples, geometry))


@pytest.mark.parametrize(("transform", "sample_type"), [("stft", "float32"), ("cwt", "int8")])
def test_tone_has_expected_row_and_power(transform, sample_type):
    geometry = select_geometry(20e6, transform)
    phases = 2 * np.pi * -3.34e6 / 20e6 * np.arange(5000)
    iq_samples = np.stack([np.cos(phases), np.sin(phases)], axis=1)
    spectrogram = power_image(
        (np.rint(64 * iq_samples) if sample_type == "int8" else iq_samples / 2).astype(sample_type), geometry
    )
    assert set(spectrogram.argmax(axis=0)) == {(-3.34e6 - geometry.min_offset_hz) // geometry.row_hz}
    np.testing.assert_allclose(spectrogram.sum(axis=0), 0.25, rtol=0.005)


@pytest.mark.parametrize("feature", [name for name in OTHER_CPUS if llvm.get_host_cpu_features().get(name)])
@pytest.mark.parametrize(
    ("rate_hz", "transform", "sample_type"),
    [(20e6, "stft", "int16"), (20e6, "cwt", "int8"), (2e6, "stft", "int8"), (8.8e6, "cwt", "float32")],
)
def test_other_cpu_targets_match_host(feature, rate_hz, transform, sample_type):
    geometry = select_geometry(rate_hz, transform)
    iq_samples = generate_iq_samples(37 * geometry.column_samples + 5, sample_type)
    expected = power_image(iq_samples, geometry, get_host_cpu())
    np.testing.assert_allclose(power_image(iq_samples, geometry, OTHER_CPUS[feature]), expected, rtol=1e-5)


def test_non_contiguous_input_matches_scipy():
    geometry = select_geometry(20e6)
    view = generate_iq_samples(20_000, "int16")[::2]
    assert_spectrograms_close(power_image(view, geometry), compute_scipy_spectrogram(view, geometry))


def test_row_width_is_near_nominal_at_all_sample_rates():
    widths_hz = [select_geometry(rate_hz).row_hz for rate_hz in np.geomspace(2e6, 125e6, 60)]
    np.testing.assert_allclose(widths_hz, NOMINAL_ROW_HZ, rtol=0.055)


@pytest.mark.parametrize("rate_hz", [1.9e6, 126e6, float("nan")])
def test_out_of_range_sample_rate_is_rejected(rate_hz):
    with pytest.raises(InputError, match="2 to 125 MS/s"):
        select_geometry(rate_hz)
