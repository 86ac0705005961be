"""Conversion between spectrogram windows and protobuf messages, and downsampling for display."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from radioscape.errors import InputError
from radioscape.rpc.common import MAX_MESSAGE_BYTES
from radioscape.rpc.spectrum import SampleClock, check_sample_index
from radioscape.spectrum.imaging.geometry import Geometry, select_geometry
from radioscape.spectrum.imaging.kernel import count_columns, power_image
from radioscape.spectrum.imaging.windows import (
    WINDOW_COLUMNS,
    QuantizedPower,
    QuantizedWindow,
    Window,
    WindowExtent,
    quantize_power,
)
from radioscape.v1.classifier_pb2 import Picture
from radioscape.v1.spectrum_pb2 import Image, ImageBatch, Sightings

MAX_IMAGES_PER_BATCH = 32
# In real time, batches of three delay the first window by 20 ms and halve the cost of sending.
_LIVE_IMAGES_PER_BATCH = 3
_MAX_BATCH_DELAY_S = 0.025
_MAX_BATCH_BYTES = MAX_MESSAGE_BYTES // 2  # the server's overhead per batch is about the cost of three images
FULL_SCALE_LEVEL = 200  # the pixel value of 0 dBFS in a `Picture`, at 1 dB per step
_MAX_PICTURE_IMAGES = 3
_MAX_PICTURE_WIDTH = 320  # pixels
_COLUMNS_PER_LINE = 5  # spectrogram columns averaged into one line of a `Picture`


def encode_image_batches(
    windows: Iterable[Window], clock: SampleClock, is_live: bool, name: str
) -> Iterator[ImageBatch]:
    """Yield `windows` in batches that grow with the arrival rate, up to `_LIVE_IMAGES_PER_BATCH` if `is_live`."""
    batch = ImageBatch()
    size_bytes = 0
    last_sent_s = -math.inf
    max_images = _LIVE_IMAGES_PER_BATCH if is_live else MAX_IMAGES_PER_BATCH
    for window in windows:
        quantized_power, peak_power = quantize_power(window.spectrogram)
        if not math.isfinite(peak_power):
            raise InputError(f"{name}: {window.non_finite_error_message}")
        if not batch.images:
            batch = ImageBatch(center_hz=window.center_hz, start_time=clock.get_time(window.start_sample))
        batch.images.add(
            levels=quantized_power.tobytes(),
            peak_power=peak_power,
            start_sample=window.start_sample,
            sample_count=window.sample_count,
            own_start_column=window.valid_start_column,
            own_end_column=window.valid_end_column,
        )
        size_bytes += quantized_power.size
        is_full = size_bytes >= _MAX_BATCH_BYTES or len(batch.images) == max_images
        if is_full or window.valid_end_column is None or time.monotonic() - last_sent_s > _MAX_BATCH_DELAY_S:
            yield batch
            batch = ImageBatch()
            size_bytes = 0
            last_sent_s = time.monotonic()


def warm_up_spectrogram_kernels(geometry: Geometry) -> None:
    """Load the compiled kernels, so that a stream's first spectrogram is not delayed."""
    quantize_power(power_image(np.zeros((2 * geometry.span_samples, 2), np.int16), geometry))


def get_valid_sample_range(image: Image, geometry: Geometry) -> tuple[int, int]:
    """Return the start and end sample of the valid region of `image`. Raise `InputError` for inconsistent fields."""
    column_count = count_columns(image.sample_count, geometry)
    valid_end_column = image.own_end_column if image.HasField("own_end_column") else None
    if image.sample_count < 1 or column_count > WINDOW_COLUMNS:
        raise InputError(f"sample_count must span 1 sample to {WINDOW_COLUMNS} columns, got {image.sample_count}")
    if (
        not 0
        <= image.own_start_column
        < (column_count if valid_end_column is None else valid_end_column)
        <= column_count
    ):
        raise InputError(
            f"own_start_column and own_end_column must be a non-empty range within {column_count} columns, got"
            f" {image.own_start_column} and {valid_end_column}"
        )
    start_sample = check_sample_index(image.start_sample)
    start_offset = image.own_start_column * geometry.column_samples
    end_offset = image.sample_count if valid_end_column is None else valid_end_column * geometry.column_samples
    return start_sample + start_offset, start_sample + end_offset


def check_image(image: Image, geometry: Geometry) -> None:
    expected_bytes = geometry.rows * count_columns(image.sample_count, geometry)
    if (size_bytes := len(image.levels)) != expected_bytes:
        raise InputError(
            f"levels must have {expected_bytes} bytes for sample_count={image.sample_count}, got {size_bytes}"
        )
    if not 0 <= image.peak_power < 1e30:
        raise InputError(f"peak_power must be from 0 to 1e30, not {image.peak_power:g}")


def decode_quantized_window(image: Image, geometry: Geometry, center_hz: float | None) -> QuantizedWindow:
    """Return the message's window with its spectrogram still at 8 bits a pixel."""
    valid_end_column = image.own_end_column if image.HasField("own_end_column") else None
    extent = WindowExtent(
        geometry, image.start_sample, image.sample_count, center_hz, image.own_start_column, valid_end_column
    )
    return QuantizedWindow(np.frombuffer(image.levels, np.uint8).reshape(geometry.rows, -1), image.peak_power, extent)


def decode_window(image: Image, geometry: Geometry, center_hz: float | None) -> Window:
    return decode_quantized_window(image, geometry, center_hz).compute_window()


def encode_picture(sightings: Sightings, images: Sequence[Image]) -> Picture:
    """Downsample the last `images` for display. Pixels average linear power, so that short bursts remain visible."""
    geometry = select_geometry(sightings.source.sample_rate_hz)
    images = images[-_MAX_PICTURE_IMAGES:]
    windows = [decode_window(image, geometry, None) for image in images]
    power = np.concatenate(
        [window.spectrogram[:, window.valid_start_column : window.valid_end_column] for window in windows], axis=1
    )
    if padding_columns := -power.shape[1] % _COLUMNS_PER_LINE:
        power = np.pad(power, ((0, 0), (0, padding_columns)), "edge")
    rows_per_pixel = -(-geometry.rows // _MAX_PICTURE_WIDTH)
    width = geometry.rows // rows_per_pixel
    # Adding slices is much faster than a mean over a short axis.
    line_power = np.add.reduce([power[:, offset::_COLUMNS_PER_LINE] for offset in range(_COLUMNS_PER_LINE)])
    mean_power = line_power[: width * rows_per_pixel].reshape(width, rows_per_pixel, -1).mean(1) / _COLUMNS_PER_LINE
    quantized_power = (
        np.rint(10 * np.log10(np.maximum(mean_power, 1e-30)) + FULL_SCALE_LEVEL).clip(1, 255).astype(np.uint8)
    )
    low_hz = sightings.center_hz + geometry.min_offset_hz
    return Picture(
        stretch=sightings,
        levels=quantized_power.T.tobytes(),
        width=width,
        start_sample=get_valid_sample_range(images[0], geometry)[0],
        line_samples=_COLUMNS_PER_LINE * geometry.column_samples,
        low_hz=low_hz,
        high_hz=low_hz + width * rows_per_pixel * geometry.row_hz,
    )


def decode_picture(picture: Picture) -> QuantizedPower:
    """Return the pixels of `picture`, of shape (n_lines, n_frequencies)."""
    return np.frombuffer(picture.levels, np.uint8).reshape(-1, picture.width)
