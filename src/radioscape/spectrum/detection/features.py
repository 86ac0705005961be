"""Network input features. Each group of four columns in a row produces one value in each of four planes:

- log power relative to the row's noise floor, with enough resolution for bursts below the noise;
- log power relative to the median noise floor, which preserves the shape of strong and of continuous signals;
- the slope of the power within the four columns;
- the fluctuation of the power within the four columns.

`radioscape.spectrum.cuda.features` computes the same values on a GPU, and must change with this module.
"""

import numpy as np

from radioscape._core.arrays import Float32Array
from radioscape._core.jit import fast_log2, jit_vectorize
from radioscape.spectrum.imaging.kernel import Spectrogram

PLANE_COUNT = 4
GROUP_COLUMNS = 4
# The network outputs one logit per class for each cell of this many pixels.
CELL_ROWS = 4
CELL_COLUMNS = 8
# The network input is padded to multiples of these.
ROW_MULTIPLE = 32
COLUMN_MULTIPLE = 64
EFFECTIVE_SAMPLES_PER_PIXEL = 4.2  # independent samples in eight overlapping frames
BLOCK_COLUMNS = 16  # the noise floor is estimated from the lowest-power blocks of this width
MAX_NOISE_BLOCK_RATIO = 1.35  # noise blocks differ by about 9%; a block with a burst at -5 dB is 32% higher
DYNAMIC_RANGE = 1e-8  # only synthetic signals have structure below this fraction of the peak


def compute_feature_shape(row_count: int, column_count: int) -> tuple[int, int, int]:
    """Return the padded shape (planes, rows, column groups) of a spectrogram's features."""
    return (
        PLANE_COUNT,
        row_count + -row_count % ROW_MULTIPLE,
        (column_count + -column_count % COLUMN_MULTIPLE) // GROUP_COLUMNS,
    )


def compute_network_input(spectrogram: Spectrogram) -> tuple[Float32Array, Float32Array]:
    """Return the features and each row's noise floor, which is NaN if the row has a non-finite value."""
    features = np.empty(compute_feature_shape(*spectrogram.shape), np.float32)
    return features, fill_features(spectrogram, features)


@jit_vectorize
def fill_features(spectrogram: Spectrogram, features: Float32Array) -> Float32Array:
    """Write `features`, with zeros in the padding, and return each row's noise floor."""
    row_count, column_count = spectrogram.shape
    noise_floor, peak_power = _estimate_noise_floor(spectrogram)
    epsilon = np.float32(peak_power * DYNAMIC_RANGE + 1e-37)
    log_median_floor = fast_log2(np.sort(noise_floor)[row_count // 2] + epsilon)
    group_count = -(-column_count // GROUP_COLUMNS)
    padded_row = np.empty(group_count * GROUP_COLUMNS, np.float32)
    for row in range(row_count):
        log_row_floor = fast_log2(noise_floor[row] + epsilon)
        power = np.ascontiguousarray(spectrogram[row])
        if len(padded_row) > column_count:
            padded_row[:column_count] = power
            padded_row[column_count:] = power[-1]
            power = padded_row
        row_snr_plane = features[0, row]
        global_snr_plane = features[1, row]
        slope_plane = features[2, row]
        fluctuation_plane = features[3, row]
        for group in range(group_count):
            a = power[4 * group]
            b = power[4 * group + 1]
            c = power[4 * group + 2]
            d = power[4 * group + 3]
            log_power = fast_log2((a + b + c + d) * np.float32(0.25) + epsilon)
            row_snr_plane[group] = min(max(log_power - log_row_floor, np.float32(-2)), np.float32(3)) * np.float32(1.5)
            global_snr_plane[group] = max(log_power - log_median_floor, np.float32(-16)) * np.float32(
                0.25
            ) + np.float32(1)
            slope_plane[group] = (c + d - a - b) / (a + b + c + d + epsilon) * np.float32(1.5)
            fluctuation_plane[group] = np.float32(1) - np.float32(2) * (min(a, b, c, d) + epsilon) / (
                max(a, b, c, d) + epsilon
            )
        features[:, row, group_count:] = 0
    features[:, row_count:] = 0
    return noise_floor


@jit_vectorize
def _estimate_noise_floor(spectrogram: Spectrogram) -> tuple[Float32Array, float]:
    """Return each row's mean over its lowest-power blocks, and the peak block power. Zero samples are excluded."""
    row_count, column_count = spectrogram.shape
    block_count = max(1, column_count // BLOCK_COLUMNS)
    zero_block_penalty = np.zeros(block_count, np.float32)
    for column in range(column_count):
        if spectrogram[0, column] == 0 and spectrogram[row_count // 3, column] == 0:
            for neighbor_column in (max(column - 1, 0), column + 1):
                zero_block_penalty[min(neighbor_column // BLOCK_COLUMNS, block_count - 1)] = np.inf
    noise_floor = np.empty(row_count, np.float32)
    block_means = np.empty(block_count, np.float32)
    peak_power = np.float32(0)
    for row in range(row_count):
        power = np.ascontiguousarray(spectrogram[row])
        min_block_mean = np.float32(np.inf)
        row_sum = np.float32(0)
        for block in range(block_count - 1):
            total = np.float32(0)
            for column in range(BLOCK_COLUMNS):
                total += power[np.uint64(block * BLOCK_COLUMNS + column)]
            block_means[block] = total / np.float32(BLOCK_COLUMNS)
        block_means[-1] = power[(block_count - 1) * BLOCK_COLUMNS :].mean()
        for block in range(block_count):
            peak_power = max(peak_power, block_means[block])
            row_sum = row_sum + block_means[block]
            min_block_mean = min(min_block_mean, block_means[block] + zero_block_penalty[block])
        total = np.float32(0)
        count = np.float32(0)
        for block in range(block_count):
            noise_weight = np.float32(
                block_means[block] + zero_block_penalty[block] < np.float32(MAX_NOISE_BLOCK_RATIO) * min_block_mean
            )
            total = total + noise_weight * block_means[block]
            count = count + noise_weight
        noise_floor[row] = total / max(count, np.float32(1)) if np.isfinite(row_sum) else np.nan
    return noise_floor, float(peak_power)
