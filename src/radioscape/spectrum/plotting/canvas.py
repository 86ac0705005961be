"""The base figure of recording plots: power in decibels over time and frequency."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import NDArray

from radioscape._core.plot_style import DOTS_PER_INCH, sanitize_label

_SIZE_INCHES = (12.0, 6.0)
# About the size of the axes in pixels; a larger image adds no detail.
MAX_ROWS = 600
MAX_COLUMNS = 1200

# Limits on the dynamic range of the color scale.
_MIN_RANGE_DB = 20.0
_MAX_RANGE_DB = 70.0
_POWER_FLOOR = 1e-30  # replaces zero power before the logarithm


@dataclass(frozen=True)
class Canvas:
    """A figure and its main axes. Data coordinates are seconds and hertz; only the tick labels use other units."""

    figure: Figure
    axes: Axes


def draw_power(
    power: NDArray[np.floating],
    time_edges_s: tuple[float, float],
    frequency_edges_hz: tuple[float, float],
    *,
    name: str,
    caption: str = "",
    simulated: bool = False,
    is_center_known: bool = True,
    colorbar_label: str = "Power (dBFS)",
    colormap: str = "viridis",
) -> Canvas:
    """Plot linear `power` of shape (rows, columns), lowest frequency first, between the given outer edges.

    NaN values are left blank. The default colormap is monotonic in lightness, so it is readable with color blindness.
    """
    figure = Figure(figsize=_SIZE_INCHES, dpi=DOTS_PER_INCH, layout="constrained")
    axes = figure.add_subplot()
    power_db = 10 * np.log10(np.maximum(power, _POWER_FLOOR))
    min_db, max_db = _compute_color_range_db(power_db)
    image = axes.imshow(
        power_db,
        cmap=colormap,
        vmin=min_db,
        vmax=max_db,
        origin="lower",
        aspect="auto",
        interpolation_stage="data",  # one channel to resample, not four
        extent=(*time_edges_s, *frequency_edges_hz),
    )
    axes.set_autoscale_on(False)
    figure.colorbar(image, label=colorbar_label, pad=0.015, aspect=30)

    unit_symbol, unit_s = select_time_unit((time_edges_s[1] - time_edges_s[0]) / 2)
    _format_axis(axes.xaxis, f"Time ({unit_symbol})", unit_s)
    _format_axis(axes.yaxis, "Frequency (MHz)" if is_center_known else "Offset from the centre frequency (MHz)", 1e6)
    axes.set_title(
        sanitize_label(Path(name).name) + (" (simulated)" if simulated else ""), loc="left", parse_math=False
    )
    axes.set_title(caption, loc="right", fontsize="medium", parse_math=False)
    return Canvas(figure, axes)


def select_time_unit(duration_s: float) -> tuple[str, float]:
    """Return the symbol and the length in seconds of the largest of s, ms and µs that does not exceed `duration_s`."""
    if duration_s >= 1:
        return "s", 1.0
    if duration_s >= 1e-3:
        return "ms", 1e-3
    return "µs", 1e-6


def _compute_color_range_db(power_db: NDArray[np.floating]) -> tuple[float, float]:
    """Return color limits from just below the noise floor to the peak, ignoring values of zero power."""
    valid_db = power_db[np.isfinite(power_db) & (power_db > 10 * np.log10(_POWER_FLOOR) + 1)]
    if valid_db.size == 0:
        return -_MAX_RANGE_DB, 0.0
    noise_floor_db = float(np.percentile(valid_db, 15))
    peak_db = float(valid_db.max())
    min_db = min(max(noise_floor_db, peak_db - _MAX_RANGE_DB), peak_db - 1)
    return min_db, max(peak_db, min_db + _MIN_RANGE_DB)


def _format_axis(axis: Axis, label: str, unit_scale: float) -> None:
    axis.set_label_text(label)
    axis.set_major_formatter(
        lambda value, _: f"{round(value / unit_scale, 6) + 0.0:.12g}".replace("-", "\N{MINUS SIGN}")
    )
