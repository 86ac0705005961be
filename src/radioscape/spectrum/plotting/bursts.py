"""Plots of classified bursts: a spectrogram with a labeled box around each burst, and a timeline without one."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from radioscape._core.channels import format_channel, get_band
from radioscape._core.plot_style import create_figure, sanitize_label
from radioscape.errors import InputError
from radioscape.spectrum.imaging.geometry import Geometry, select_geometry
from radioscape.spectrum.imaging.kernel import Spectrogram, power_image
from radioscape.spectrum.plotting.canvas import MAX_COLUMNS, Canvas, draw_power
from radioscape.spectrum.recording import Recording
from radioscape.spectrum.recording.storage import prefix_errors
from radioscape.spectrum.results import OTHER, Bursts, Classification

DEFAULT_DURATION_S = 0.025  # about one classifier column per pixel, so that an acknowledgment frame is visible
_MAX_SAMPLES_PER_PIXEL = 1 << 17
_MIN_PIXELS_PER_COLUMN = 4  # so that a plot of a single packet is not a few wide columns
_MAX_BOXES = 2000
_MAX_LABELS = 40
_MAX_TUNING_LABELS = 16
_TECHNOLOGY_COLORS = {"wifi": "#ffb000", "bluetooth": "#56c4ff", "zigbee": "#2ee6a0", OTHER: "#ff7fc8"}
_CUSTOM_CLASS_COLORS = ("#f0e442", "#ff6a3d", "#b79cff", "#b5e655", "#e0b48c", "#9fe8e8")
_LABEL_FONT_POINTS = 7.5


@dataclass(frozen=True)
class _PeakSpectrogram:
    power: Spectrogram
    centers_hz: NDArray[np.float64]  # for each column; 0 where unknown
    is_subsampled: bool  # true if a column spans more samples than were read for it


def draw_bursts(
    recording: Recording, result: Classification, start_s: float | None = None, duration_s: float | None = None
) -> Canvas:
    """Plot an interval of `recording` with its bursts and, unless it is the whole recording, an activity overview.

    If `start_s` is None, select the interval with the most technologies, and among those the most bursts.
    """
    rate_hz = recording.sample_rate_hz
    with prefix_errors(recording.name):
        geometry = select_geometry(rate_hz)
        start_sample, end_sample = _select_sample_range(recording, result, start_s, duration_s)
    spectrogram = _compute_spectrogram(recording, geometry, start_sample, end_sample)
    times_s = start_sample / rate_hz, end_sample / rate_hz
    # Center frequencies can be gigahertz apart, too far for one absolute axis, so retuned intervals use offsets.
    is_retuned = np.ptp(spectrogram.centers_hz) > 0
    center_hz = 0.0 if is_retuned else float(spectrogram.centers_hz[0])

    starts_s = result.bursts["start_s"]
    bursts = result.bursts[(starts_s < times_s[1]) & (starts_s + result.bursts["duration_s"] > times_s[0])]
    boxed_bursts = bursts[np.argsort(-bursts["power_dbfs"], kind="stable")[:_MAX_BOXES]]
    if is_retuned:
        for edge_field in ("low_hz", "high_hz"):
            boxed_bursts[edge_field] -= np.nan_to_num(boxed_bursts["tuned_hz"])
    caption = f"{len(bursts):,} burst{'' if len(bursts) == 1 else 's'}" if result.models else "not classified"
    caption += f", the strongest {len(boxed_bursts):,} boxed" if len(boxed_bursts) < len(bursts) else ""
    caption += "; spectrogram sampled" if spectrogram.is_subsampled else ""

    canvas = draw_power(
        spectrogram.power,
        times_s,
        (center_hz + geometry.min_offset_hz, center_hz + geometry.min_offset_hz + rate_hz),
        name=recording.name,
        caption=caption,
        simulated=result.simulated,
        is_center_known=center_hz != 0,
        colorbar_label=f"Peak power per {geometry.row_hz / 1e3:.0f} kHz (dBFS)",
        colormap="gray",  # color is reserved for the technologies
    )
    colors = _assign_colors(result.technologies)
    _draw_boxes(canvas.axes, boxed_bursts, colors)
    if end_sample - start_sample < (recording.sample_count or 0):
        _draw_overview(canvas.axes, result, colors, times_s)
    elif len(bursts):
        _draw_legend(canvas, bursts, result.technologies, colors)
    occupied_boxes = _draw_tunings(canvas.axes, spectrogram.centers_hz, times_s) if is_retuned else []
    _draw_labels(canvas, boxed_bursts, result.technologies, colors, occupied_boxes)
    return canvas


def draw_burst_timeline(result: Classification, start_s: float = 0.0, duration_s: float | None = None) -> Figure:
    """Draw the bursts of an interval as filled boxes, without a spectrogram."""
    end_s = result.duration_s if duration_s is None else start_s + duration_s
    if not start_s < end_s < math.inf:
        raise InputError(f"start_s and duration_s must give a nonempty interval, got {start_s:g} s to {end_s:g} s")
    bursts = result.bursts
    bursts = bursts[(bursts["start_s"] < end_s) & (bursts["start_s"] + bursts["duration_s"] > start_s)]
    figure = create_figure((12.0, 6.0), f"{len(bursts):,} bursts", result.name, result.simulated)
    y_label = "Offset from the center frequency (MHz)" if np.isnan(bursts["tuned_hz"]).any() else "Frequency (MHz)"
    axes = figure.add_subplot(xlim=(start_s, end_s), xlabel="Time (s)", ylabel=y_label)
    axes.ticklabel_format(useOffset=False)
    colors = _assign_colors(result.technologies)
    for index in np.unique(bursts["technology"]).tolist():
        selected_bursts = bursts[bursts["technology"] == index]
        times_s = selected_bursts["start_s"][:, None] + selected_bursts["duration_s"][:, None] * (0, 1, 1, 0)
        edges_mhz = np.column_stack([selected_bursts["low_hz"], selected_bursts["high_hz"]]).repeat(2, axis=1) / 1e6
        boxes = list(np.stack([times_s, edges_mhz], axis=-1))
        label = sanitize_label(result.technologies[index])
        axes.add_collection(PolyCollection(boxes, color=colors[index], alpha=0.7, label=label))
    axes.autoscale_view(scalex=False)
    if len(bursts):
        figure.legend(loc="outside lower center", ncols=8, frameon=False)
    return figure


def _select_sample_range(
    recording: Recording, result: Classification, start_s: float | None, duration_s: float | None
) -> tuple[int, int]:
    """Return the start sample and the exclusive end sample of the interval to plot."""
    if recording.sample_count is None:
        raise InputError("a pipe cannot be read twice; save the samples to a file to draw them")
    total_duration_s = recording.sample_count / recording.sample_rate_hz
    duration_s = DEFAULT_DURATION_S if duration_s is None else duration_s
    if not duration_s > 0:
        raise InputError(f"the picture's duration (--duration) must be positive, got {duration_s:g} s")
    duration_s = min(duration_s, total_duration_s)
    if start_s is None:
        start_s = min(max(_find_busiest_start_s(result, duration_s), 0), total_duration_s - duration_s)
    elif not 0 <= start_s < total_duration_s:
        raise InputError(
            f"the picture's start (--start), {start_s:g} s, is outside the recording's {total_duration_s:g} s"
        )
    start_sample = min(round(start_s * recording.sample_rate_hz), recording.sample_count - 1)
    return start_sample, min(
        start_sample + max(round(duration_s * recording.sample_rate_hz), 1), recording.sample_count
    )


def _find_busiest_start_s(result: Classification, duration_s: float) -> float:
    """Return the start of the `duration_s` interval with the most technologies, then the most bursts."""
    if not len(result.bursts):
        return 0.0
    margin_s = duration_s / 20
    starts_s = result.bursts["start_s"]
    scores = np.zeros(len(starts_s))
    for technology in np.unique(result.bursts["technology"]):
        technology_starts_s = starts_s[result.bursts["technology"] == technology]
        burst_counts = np.searchsorted(technology_starts_s, starts_s + duration_s - 2 * margin_s) - np.searchsorted(
            technology_starts_s, starts_s
        )
        scores += burst_counts + (burst_counts > 0) * len(starts_s)
    return float(starts_s[scores.argmax()]) - margin_s


def _compute_spectrogram(
    recording: Recording, geometry: Geometry, start_sample: int, end_sample: int
) -> _PeakSpectrogram:
    """Return a spectrogram with the peak power of each pixel's columns, so short bursts show in a long interval."""
    pixel_count = min(
        MAX_COLUMNS, math.ceil(_MIN_PIXELS_PER_COLUMN * (end_sample - start_sample) / geometry.column_samples)
    )
    edges = np.linspace(start_sample, end_sample, pixel_count + 1).round().astype(np.int64)
    pixel_starts = edges[:-1]
    pixel_ends = np.minimum(edges[1:], edges[:-1] + _MAX_SAMPLES_PER_PIXEL)
    power = np.full((geometry.rows, pixel_count), np.nan, np.float32)
    centers_hz = np.zeros(pixel_count)
    span_samples = geometry.span_samples
    read_start_sample = max(start_sample - span_samples, 0)
    for block in recording.blocks_from(read_start_sample) if recording.blocks_from else recording.blocks():
        block_samples = len(block.pairs)
        block_starts, block_ends = np.clip(
            [pixel_starts - block.start_sample, pixel_ends - block.start_sample], 0, block_samples
        )
        for pixel in np.flatnonzero(block_ends > block_starts):
            slice_start = block_starts[pixel]
            slice_end = block_ends[pixel]
            if slice_end - slice_start < span_samples:
                slice_start = max(min((slice_start + slice_end - span_samples) // 2, block_samples - span_samples), 0)
                slice_end = slice_start + span_samples
            power[:, pixel] = np.fmax(
                power[:, pixel], power_image(block.pairs[slice_start:slice_end], geometry).max(axis=1)
            )
            centers_hz[pixel] = block.center_hz or 0
        if block.start_sample + block_samples >= end_sample:
            break
    return _PeakSpectrogram(power, centers_hz, bool((pixel_ends < edges[1:]).any()))


def _assign_colors(technologies: tuple[str, ...]) -> list[str]:
    custom_classes = [name for name in technologies if name not in _TECHNOLOGY_COLORS]
    custom_colors = {
        name: _CUSTOM_CLASS_COLORS[index % len(_CUSTOM_CLASS_COLORS)] for index, name in enumerate(custom_classes)
    }
    return [(_TECHNOLOGY_COLORS | custom_colors)[name] for name in technologies]


def _draw_boxes(axes: Axes, bursts: Bursts, colors: list[str]) -> None:
    left = bursts["start_s"]
    low = bursts["low_hz"]
    high = bursts["high_hz"]
    right = left + bursts["duration_s"]
    corners = np.array([[left, low], [right, low], [right, high], [left, high]]).transpose(2, 0, 1)
    edge_colors = [colors[technology] for technology in bursts["technology"]]
    line_width = 1.2 if len(bursts) < _MAX_BOXES / 5 else 0.5
    axes.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=edge_colors, linewidths=line_width))


def _draw_legend(canvas: Canvas, bursts: Bursts, technologies: tuple[str, ...], colors: list[str]) -> None:
    present_technologies = np.unique(bursts["technology"])
    legend = canvas.figure.legend(
        [Patch(color=colors[technology]) for technology in present_technologies],
        [technologies[technology] for technology in present_technologies],
        loc="outside lower center",
        ncols=min(len(present_technologies), 8),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_labels(
    canvas: Canvas, bursts: Bursts, technologies: tuple[str, ...], colors: list[str], occupied_boxes: list[Bbox]
) -> None:
    """Label the bursts whose labels overlap no other, starting with one of each technology.

    `occupied_boxes` is in axes fractions, and is extended in place.
    """
    axes = canvas.axes
    # Measuring the text would run the layout again, so estimate it, with a margin for the space that the layout uses.
    width_inches, height_inches = canvas.figure.get_size_inches() * (0.8, 0.6)
    character_width = 0.6 * _LABEL_FONT_POINTS / 72 / width_inches
    line_height = 1.3 * _LABEL_FONT_POINTS / 72 / height_inches
    first_indices = np.unique(bursts["technology"], return_index=True)[1]
    for burst in np.concatenate([bursts[first_indices], np.delete(bursts, first_indices)]):
        text = technologies[burst["technology"]]
        if not np.isnan(burst["channel"]):
            band = get_band((burst["low_hz"] + burst["high_hz"]) / 2)
            text += f" {format_channel(text, int(burst['channel']), band)}"
        width = character_width * (len(text) + 1)
        left, bottom = np.clip(
            axes.transLimits.transform((burst["start_s"], burst["high_hz"])), 0, (1, 1 - line_height)
        )
        label_box = Bbox.from_bounds(left, bottom, width, line_height)
        if label_box.x1 <= 1 and not any(map(label_box.overlaps, occupied_boxes)):
            occupied_boxes.append(label_box)
            _draw_label(axes, left, bottom, text, colors[burst["technology"]])
        if len(occupied_boxes) >= _MAX_LABELS:
            break


def _draw_tunings(axes: Axes, centers_hz: NDArray[np.float64], times_s: tuple[float, float]) -> list[Bbox]:
    """Mark each retune, label the tunings that are wide enough, and return the labels' bounding boxes."""
    pixel_count = len(centers_hz)
    tuning_edges = [0, *(np.flatnonzero(np.diff(centers_hz)) + 1).tolist(), pixel_count]
    if len(tuning_edges) < MAX_COLUMNS / 10:  # more lines would hide the spectrogram
        retunes_s = np.interp(tuning_edges[1:-1], (0, pixel_count), times_s)
        axes.vlines(retunes_s, *axes.get_ylim(), colors="white", linestyles="dashed", linewidths=0.8)
    occupied_boxes = []
    for left, right in pairwise(tuning_edges):
        if right - left >= pixel_count / _MAX_TUNING_LABELS:
            text = f"{centers_hz[left] / 1e6:.7g} MHz" if centers_hz[left] else "unknown"
            _draw_label(axes, left / pixel_count, 0, text, "white")
            occupied_boxes.append(Bbox.from_bounds(left / pixel_count, 0, 1 / _MAX_TUNING_LABELS, 0.03))
    return occupied_boxes


def _draw_label(axes: Axes, left: float, bottom: float, text: str, color: str) -> None:
    axes.annotate(
        text,
        (left, bottom),
        xycoords="axes fraction",
        xytext=(0.5, 1),
        textcoords="offset points",
        fontsize=_LABEL_FONT_POINTS,
        verticalalignment="bottom",
        bbox={"facecolor": color, "edgecolor": "none", "pad": 0.8},
        parse_math=False,
        in_layout=False,
    )


def _draw_overview(axes: Axes, result: Classification, colors: list[str], times_s: tuple[float, float]) -> None:
    """Plot a lane for each technology, with opacity proportional to its burst count, and outline `times_s`."""
    present_technologies = np.unique(result.bursts["technology"])
    lanes = np.zeros((max(len(present_technologies), 1), MAX_COLUMNS // 2, 4))
    edges_s = np.linspace(0, result.duration_s, lanes.shape[1] + 1)
    for lane, technology in zip(lanes, present_technologies, strict=False):
        technology_bursts = result.bursts[result.bursts["technology"] == technology]
        ends_s = np.sort(technology_bursts["start_s"] + technology_bursts["duration_s"])
        burst_counts = np.searchsorted(technology_bursts["start_s"], edges_s[1:]) - np.searchsorted(
            ends_s, edges_s[:-1], "right"
        )
        lane[:, :3] = to_rgb(colors[technology])
        lane[:, 3] = np.where(burst_counts > 0, 0.4 + 0.6 * burst_counts / max(burst_counts.max(), 1), 0)
    overview_axes = axes.inset_axes((0, -0.3, 1, 0.14))
    overview_axes.imshow(lanes, aspect="auto", interpolation="nearest", extent=(0, result.duration_s, len(lanes), 0))
    overview_axes.axvspan(*times_s, fill=False, edgecolor="black", linewidth=1.5, clip_on=False)
    names = [result.technologies[technology] for technology in present_technologies]
    overview_axes.set_yticks(np.arange(len(names)) + 0.5, names, fontsize=_LABEL_FONT_POINTS, parse_math=False)
    overview_axes.tick_params("y", length=0)
    overview_axes.set_xlabel("The whole recording (s); the black mark is the part above")
