from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.kernel import power_image
from radioscape.spectrum.imaging.windows import (
    STEP_DB,
    WINDOW_COLUMNS,
    dequantize_power,
    generate_windows,
    quantize_power,
)
from radioscape.spectrum.recording import Block

GEOMETRY = select_geometry(2e6)
IQ_SAMPLES = np.random.default_rng(0).integers(-100, 100, (90_000, 2), np.int8)


@settings(max_examples=60)
@given(st.lists(st.integers(1, len(IQ_SAMPLES)), min_size=1, max_size=8, unique=True))
def test_valid_regions_tile_stream_for_any_block_boundaries(split_indices):
    edges = [0, *sorted(split_indices)]
    windows = list(
        generate_windows([Block(IQ_SAMPLES[start:end], start, None) for start, end in pairwise(edges)], GEOMETRY)
    )
    column_samples = GEOMETRY.column_samples
    assert windows[0].start_sample == windows[0].valid_start_column == 0
    assert windows[-1].valid_end_column is None
    assert windows[-1].start_sample + windows[-1].sample_count == edges[-1]
    for previous, current in pairwise(windows):
        assert (
            previous.start_sample + previous.valid_end_column * column_samples
            == current.start_sample + current.valid_start_column * column_samples
        )
    for window in windows:
        assert window.spectrogram.shape[1] == WINDOW_COLUMNS or len(windows) == 1
        samples = IQ_SAMPLES[window.start_sample : window.start_sample + window.sample_count]
        np.testing.assert_array_equal(window.spectrogram, power_image(samples, GEOMETRY))


def test_windows_are_split_at_retune():
    blocks = [Block(IQ_SAMPLES[:1000], 0, 1e9, 0), Block(IQ_SAMPLES[:3000], 1000, 2e9, 1)]
    windows = [
        (window.start_sample, window.sample_count, window.center_hz) for window in generate_windows(blocks, GEOMETRY)
    ]
    assert windows == [(0, 1000, 1e9), (1000, 3000, 2e9)]


def test_quantization_error_is_within_half_step_and_zero_is_exact():
    spectrogram = (10 ** np.random.default_rng(0).uniform(-12, -3, (20, 30))).astype(np.float32)
    spectrogram[:, 7] = 0
    restored_spectrogram = dequantize_power(*quantize_power(spectrogram))
    assert not restored_spectrogram[:, 7].any()
    assert (
        abs(10 * np.log10(np.delete(restored_spectrogram, 7, 1) / np.delete(spectrogram, 7, 1))).max()
        <= STEP_DB / 2 + 0.05
    )


def test_single_sample_blocks_produce_same_spectrogram():
    (window,) = generate_windows([Block(IQ_SAMPLES[start : start + 1], start, None) for start in range(9000)], GEOMETRY)
    np.testing.assert_array_equal(window.spectrogram, power_image(IQ_SAMPLES[:9000], GEOMETRY))
