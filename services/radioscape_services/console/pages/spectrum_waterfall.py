"""A sensor's latest spectrograms as two views: a detail of the last milliseconds and a peak hold of the last seconds.

Times in a view are ages, measured back from its newest sample. Its tiles are pixel rectangles, earliest line first.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from radioscape._core.channels import format_channel, get_band
from radioscape.rpc.spectrograms import FULL_SCALE_LEVEL, decode_picture
from radioscape.spectrum.imaging.windows import QuantizedPower
from radioscape.v1.classifier_pb2 import Picture
from radioscape.v1.spectrum_pb2 import Burst, Gap, Sightings

View = dict[str, Any]
DETAIL_S = 0.025
OVERVIEW_S = 20.0
_OVERVIEW_LINE_COUNT = 200
_OVERVIEW_WIDTH = 256  # pixels
_LINE_S = OVERVIEW_S / _OVERVIEW_LINE_COUNT
_MAX_PICTURES = 16
_MAX_TUNINGS = 256
_MAX_BOXES = 300
_MAX_DETAIL_TUNINGS = 6  # in multiples of the sample rate; in a wider sweep each tuning would be too narrow to read
_MIN_RANGE_DB = 20
_SMOOTHING_FACTOR = 0.02  # per picture


class Waterfall:
    """Accumulates one sensor's spectrograms. `version` changes with every update and is empty before the first."""

    def __init__(self) -> None:
        self.version = ""
        self._pictures = deque[Picture](maxlen=_MAX_PICTURES)
        self._peaks: dict[tuple[float, float, int], QuantizedPower] = {}  # by tuning; line n is at n % _LINES
        self._newest_line = 0  # index counted from the Unix epoch
        self._noise_floor = 0.0
        self._peak_power = 0.0

    def add_picture(self, picture: Picture) -> None:
        """Add the spectrogram `picture` to both views and update the color scale."""
        quantized_power = decode_picture(picture)
        line = int(_get_interval_s(picture.stretch)[1] / _LINE_S)
        if self._pictures and self._pictures[-1].stretch.source.stream_id != picture.stretch.source.stream_id:
            self._pictures.clear()
        self._pictures.append(picture)
        self._advance_to_line(line)
        tuning = picture.low_hz, picture.high_hz, picture.width
        if tuning not in self._peaks:
            if len(self._peaks) == _MAX_TUNINGS:
                del self._peaks[next(iter(self._peaks))]
            self._peaks[tuning] = np.zeros((_OVERVIEW_LINE_COUNT, picture.width), np.uint8)
        peaks = self._peaks[tuning][line % _OVERVIEW_LINE_COUNT]
        np.maximum(peaks, quantized_power.max(0), out=peaks)
        # Smooth the color scale, so that a color represents the same power in consecutive frames.
        sample = np.sort(quantized_power[::8], axis=None, kind="stable")
        weight = _SMOOTHING_FACTOR if self.version else 1
        self._noise_floor += weight * (int(sample[len(sample) // 8]) - self._noise_floor)
        self._peak_power = max(self._peak_power - _SMOOTHING_FACTOR, float(sample[-1]))
        self.version = uuid.uuid4().hex[:8]

    def render_detail(self, gaps: Sequence[Sightings]) -> tuple[View, bytes]:
        """Return the metadata and pixels of the last `DETAIL_S` seconds, with burst boxes and `gaps`."""
        source = self._pictures[-1].stretch.source
        rate_hz = source.sample_rate_hz
        gaps = [gap for gap in gaps if gap.source.stream_id == source.stream_id]
        sample_count = round(DETAIL_S * rate_hz)
        end = self._find_contiguous_end(gaps, sample_count)
        pictures = [
            picture
            for picture in self._pictures
            if picture.start_sample < end < picture.stretch.end_sample + sample_count
        ]
        pictures.sort(key=lambda picture: picture.start_sample)
        tiles = []
        pixels = []
        for picture in pictures:
            skipped_line_count = max(end - sample_count - picture.start_sample, 0) // picture.line_samples
            quantized_power = decode_picture(picture)[skipped_line_count:]
            start = picture.start_sample + skipped_line_count * picture.line_samples
            ages_s = (end - start - len(quantized_power) * picture.line_samples) / rate_hz, (end - start) / rate_hz
            tiles.append(_describe_tile(quantized_power, (picture.low_hz, picture.high_hz), ages_s))
            pixels.append(quantized_power.tobytes())
        bursts = [
            _encode_burst_box(burst, age_s)
            for picture in pictures
            for burst in picture.stretch.bursts
            if (age_s := end / rate_hz - burst.start_s) - burst.duration_s < DETAIL_S
        ]
        band_hz = self._get_band_hz()
        newest_picture = pictures[-1]
        if band_hz[1] - band_hz[0] > _MAX_DETAIL_TUNINGS * rate_hz:
            band_hz = newest_picture.low_hz, newest_picture.high_hz
        gap_intervals = ((gap, (end - gap.end_sample) / rate_hz, (end - gap.start_sample) / rate_hz) for gap in gaps)
        view = self._build_view(band_hz, DETAIL_S, tiles, gap_intervals)
        return view | {"bursts": bursts[-_MAX_BOXES:]}, b"".join(pixels)

    def render_overview(self, gaps: Sequence[Sightings]) -> tuple[View, bytes]:
        """Return the metadata and pixels of the peak power over the last `OVERVIEW_S` seconds, with `gaps`."""
        band_hz = self._get_band_hz()
        quantized_power = np.zeros((_OVERVIEW_LINE_COUNT, _OVERVIEW_WIDTH), np.uint8)
        edges_hz = np.linspace(*band_hz, _OVERVIEW_WIDTH + 1)
        for (low_hz, high_hz, width), peaks in self._peaks.items():
            columns = np.flatnonzero((edges_hz[1:] > low_hz) & (edges_hz[:-1] < high_hz))
            starts = ((edges_hz[columns] - low_hz) / (high_hz - low_hz) * width).astype(int).clip(0, width - 1)
            quantized_power[:, columns] = np.maximum(
                quantized_power[:, columns], np.maximum.reduceat(peaks, starts, axis=1)
            )
        quantized_power = np.roll(quantized_power, -(self._newest_line + 1) % _OVERVIEW_LINE_COUNT, axis=0)
        end_s = (self._newest_line + 1) * _LINE_S
        gap_intervals = ((gap, end_s - _get_interval_s(gap)[1], end_s - _get_interval_s(gap)[0]) for gap in gaps)
        tile = _describe_tile(quantized_power, band_hz, (0, OVERVIEW_S))
        return self._build_view(band_hz, OVERVIEW_S, [tile], gap_intervals), quantized_power.tobytes()

    def _advance_to_line(self, line: int) -> None:
        if abs(line - self._newest_line) >= _OVERVIEW_LINE_COUNT:
            self._peaks = {}
            self._newest_line = line
        elif line > self._newest_line:
            for peaks in self._peaks.values():
                peaks[np.arange(self._newest_line + 1, line + 1) % _OVERVIEW_LINE_COUNT] = 0
            self._peaks = {tuning: peaks for tuning, peaks in self._peaks.items() if peaks.any()}
            self._newest_line = line

    def _find_contiguous_end(self, gaps: Sequence[Sightings], sample_count: int) -> int:
        """Return the newest end sample preceded by `sample_count` contiguous samples, else the newest end sample.

        Classifiers finish out of order, so results just before the newest picture are often still missing.
        """
        starts = {gap.end_sample: gap.start_sample for gap in gaps}
        starts |= {picture.stretch.end_sample: picture.start_sample for picture in self._pictures}
        ends = sorted((picture.stretch.end_sample for picture in self._pictures), reverse=True)
        for end in ends[:4]:
            start = end
            while start in starts and end - start < sample_count:
                start = starts.pop(start)
            if end - start >= sample_count:
                return end
        return ends[0]

    def _get_band_hz(self) -> tuple[float, float]:
        return min(tuning[0] for tuning in self._peaks), max(tuning[1] for tuning in self._peaks)

    def _build_view(
        self,
        band_hz: tuple[float, float],
        span_s: float,
        tiles: list[View],
        gap_intervals: Iterable[tuple[Sightings, float, float]],
    ) -> View:
        gaps: list[list[Any]] = []
        visible = [
            (gap, min_age_s, max_age_s)
            for gap, min_age_s, max_age_s in gap_intervals
            if min_age_s < span_s and max_age_s > 0
        ]
        for gap, min_age_s, max_age_s in sorted(visible, key=itemgetter(1)):
            if gaps and gaps[-1][0] == Gap.Name(gap.gap) and min_age_s - gaps[-1][2] < span_s / 1000:
                gaps[-1][2] = max_age_s
            else:
                gaps.append([Gap.Name(gap.gap), min_age_s, max_age_s])
        floor = round(self._noise_floor)
        return {
            "version": self.version,
            "band_hz": band_hz,
            "is_offset": not self._pictures[-1].stretch.HasField("center_hz"),
            "tunings": len(self._peaks),
            "span_s": span_s,
            "levels": (floor, max(round(self._peak_power), floor + _MIN_RANGE_DB)),
            "full_scale_level": FULL_SCALE_LEVEL,
            "tiles": tiles,
            "gaps": gaps[:_OVERVIEW_LINE_COUNT],
        }


def _encode_burst_box(burst: Burst, age_s: float) -> tuple[object, ...]:
    band = get_band((burst.low_hz + burst.high_hz) / 2)
    channel = format_channel(burst.technology, burst.channel, band) if burst.HasField("channel") else None
    ages_s = round(age_s - burst.duration_s, 6), round(age_s, 6)
    return burst.technology, channel, round(burst.low_hz), round(burst.high_hz), *ages_s


def _describe_tile(quantized_power: QuantizedPower, band_hz: tuple[float, float], ages_s: tuple[float, float]) -> View:
    return {"lines": quantized_power.shape[0], "width": quantized_power.shape[1], "band_hz": band_hz, "ages_s": ages_s}


def _get_interval_s(sightings: Sightings) -> tuple[float, float]:
    start_s = sightings.start_time.seconds + sightings.start_time.nanos / 1e9
    return start_s, start_s + (sightings.end_sample - sightings.start_sample) / sightings.source.sample_rate_hz
