import numpy as np
import pytest
import torch

from radioscape.spectrum.cuda.features import compute_features, unpack_power
from radioscape.spectrum.cuda.spectrogram import compute_spectrograms
from radioscape.spectrum.detection.features import compute_network_input
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.kernel import allocate_spectrogram, count_columns, power_image


def compute_on_device(pairs, geometry, device, starts=(0,)):
    sample_count = len(pairs) - max(starts)
    bounds = torch.tensor([(start, sample_count) for start in starts], device=device)
    samples = torch.from_numpy(pairs).to(device)
    return compute_spectrograms(samples, bounds, geometry, count_columns(sample_count, geometry)).cpu().numpy()


@pytest.mark.parametrize(
    ("rate_hz", "transform", "dtype"),
    [
        (50e6, "stft", np.int16),
        (2e6, "stft", np.uint8),
        (4.1e6, "cwt", np.uint8),
        (20e6, "cwt", np.int8),
        (56e6, "stft", np.float32),
        (125e6, "stft", np.int8),
    ],
)
def test_spectrogram_matches_cpu_kernel(device, rate_hz, transform, dtype):
    geometry = select_geometry(rate_hz, transform)
    rng = np.random.default_rng(0)
    shape = (9 * geometry.column_samples + 11, 2)
    if dtype == np.float32:
        pairs = rng.standard_normal(shape, np.float32)
    else:
        pairs = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    power = compute_on_device(pairs, geometry, device, starts=(0, 7))
    np.testing.assert_allclose(power, [power_image(pairs[:-7], geometry), power_image(pairs[7:], geometry)], rtol=2e-4)


@pytest.mark.parametrize("carrier_row", [0.0, 37.0, -90.37])
def test_full_scale_carrier_does_not_raise_noise_floor(device, carrier_row):
    geometry = select_geometry(50e6)
    sample_count = 32 * geometry.column_samples
    carrier = 32000 * np.exp(2j * np.pi * carrier_row / geometry.rows * np.arange(sample_count))
    noise = np.random.default_rng(0).normal(0, 1, (sample_count, 2))  # one least significant bit: 87 dB lower
    pairs = (carrier.view(np.float64).reshape(-1, 2) + noise).round().astype(np.int16)
    ratios = compute_on_device(pairs, geometry, device)[0].mean(1) / power_image(pairs, geometry).mean(1)
    assert np.abs(10 * np.log10(ratios)).max() < 0.1


@pytest.mark.parametrize(
    ("rows", "columns", "zero_columns"),
    [(40, 512, []), (10, 1, []), (21, 15, []), (33, 77, [16, 47]), (12, 49, [0, 48]), (12, 32, [31]), (10, 9, [4])],
)
def test_features_match_cpu(device, rows, columns, zero_columns):
    power = np.random.default_rng(0).gamma(4, 1e-7, (2, rows, columns)).astype(np.float32)
    power[0, 2:5, columns // 2 :] *= 1e10
    power[1, :, zero_columns] = 0
    outputs = compute_features(torch.from_numpy(power).to(device), torch.float32)
    for spectrogram, features, floor, packed_power in zip(power, *(x.cpu().numpy() for x in outputs), strict=True):
        expected_features, expected_floor = compute_network_input(spectrogram)
        np.testing.assert_allclose(floor, expected_floor, rtol=1e-5)
        np.testing.assert_allclose(features, expected_features, atol=2e-4)
        unpack_power(packed_power.view(np.uint16), unpacked := allocate_spectrogram(rows, columns))
        np.testing.assert_allclose(unpacked, spectrogram, rtol=2**-9)
