"""Figure layout with all panels at one scale, and floor plans.

A floor plan is drawn over a heat map as semitransparent black lines, so that the colors still match the color bar.
"""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import create_figure, sanitize_label
from radioscape.errors import InputError
from radioscape.radiomap.grid import MapGrid
from radioscape.radiomap.survey import Points, Zone

MAX_PANELS = 30
MAX_PIXELS = 100_000_000  # of a floor plan's image
_MARGINS_INCHES = np.array([0.55, 0.6])
_MAX_PANELS_PER_BUILDING_ROW = 6
_MAX_SIDE_PIXELS = 2000  # larger floor plans are downsampled
_MAX_OPACITY = 0.85


@dataclass(frozen=True)
class Panel:
    """The zone that a subplot shows, and its transmitter in the level view."""

    zone: int
    transmitter: str | None = None


def create_figure_layout(
    panels: Sequence[Panel], grid: MapGrid, overlay_points: Points, title: str, name: str, simulated: bool
) -> tuple[Figure, list[Axes]]:
    """Create a figure and the axes of each panel, whose limits include its building's cells and `overlay_points`."""
    zones = grid.centers.zones
    buildings = [zones[panel.zone].building for panel in panels]
    bounds_m = {building: _compute_bounds_m(grid, overlay_points, building) for building in set(buildings)}
    view_size_m = np.max([high - low for low, high in bounds_m.values()], axis=0) * 1.04
    view_size_m = np.maximum(view_size_m, view_size_m.max() / 5)
    slots = _assign_slots(buildings, view_size_m)
    row_count, column_count = (int(count) for count in np.max(slots, axis=0) + 1)

    max_size_inches = np.array([10.0, 7.5]) * min(len(panels) ** 0.2, 1.7)
    panel_inches = view_size_m * (max_size_inches / (view_size_m * (column_count, row_count))).min()
    width, height = (panel_inches + _MARGINS_INCHES) * (column_count, row_count) + (1.4, 1.1)
    figure = create_figure((max(width, 9.0), height), title, name, simulated)
    grid_spec = figure.add_gridspec(row_count, column_count)
    all_axes = []
    for panel, building, (row, column) in zip(panels, buildings, slots, strict=True):
        axes = figure.add_subplot(grid_spec[row, column], aspect="equal")
        x_m, y_m = bounds_m[building].mean(0)[:, None] + np.outer(view_size_m, (-0.5, 0.5))
        axes.set(xlim=x_m, ylim=y_m, autoscale_on=False)
        axes.set(xlabel="x (m)" * ((row + 1, column) not in slots), ylabel="y (m)" * (column == 0))
        axes.tick_params(labelsize="small")
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.locator_params(nbins=5 if column_count > 1 else 8, steps=(1, 2, 5, 10))
        axes.set_title(_format_panel_title(panel, zones[panel.zone]), loc="left", fontsize="medium", parse_math=False)
        all_axes.append(axes)
    return figure, all_axes


def _compute_bounds_m(grid: MapGrid, overlay_points: Points, building: str) -> Float64Array:
    """Return [[min x, min y], [max x, max y]] of the cells and overlay points in `building`."""
    zones = [index for index, zone in enumerate(overlay_points.zones) if zone.building == building]
    xy_m = np.concatenate([points.xy_m[np.isin(points.zone, zones)] for points in (grid.centers, overlay_points)])
    return np.array([np.nanmin(xy_m, 0) - grid.cell_m, np.nanmax(xy_m, 0) + grid.cell_m])


def _assign_slots(buildings: Sequence[str], view_size_m: Float64Array) -> list[tuple[int, int]]:
    """Return each panel's row and column: one row per building if that is compact, otherwise a 3:2 arrangement."""
    counts = Counter(buildings)
    if len(counts) > 1 and len(counts) <= max(counts.values()) <= _MAX_PANELS_PER_BUILDING_ROW:
        return [
            (list(counts).index(building), buildings[:index].count(building))
            for index, building in enumerate(buildings)
        ]

    def compute_required_size_m(column_count: int) -> float:
        return float(
            max(column_count * view_size_m[0] / 1.5, math.ceil(len(buildings) / column_count) * view_size_m[1])
        )

    column_count = min(range(1, len(buildings) + 1), key=compute_required_size_m)
    return [divmod(index, column_count) for index in range(len(buildings))]


def _format_panel_title(panel: Panel, zone: Zone) -> str:
    fields = (("", panel.transmitter), ("building ", zone.building), ("floor ", zone.floor), ("", zone.room))
    return ", ".join(prefix + sanitize_label(text, 24) for prefix, text in fields if text)


@dataclass(frozen=True)
class FloorPlan:
    """A floor plan's image, registered to the site's coordinates."""

    ink: NDArray[np.uint8]  # RGBA of shape (rows, columns, 4): black with varying opacity, top row first
    corners_m: tuple[float, float, float, float]  # x and y of the image's bottom left corner, then of its top right

    def draw(self, axes: Axes) -> None:
        """Draw the floor plan on `axes`, above the heat map."""
        left, bottom, right, top = self.corners_m
        axes.imshow(self.ink, extent=(left, right, bottom, top), origin="upper", zorder=2)


def read_floor_plan(path: Path, corners_m: tuple[float, float, float, float]) -> FloorPlan:
    """Read an image. Opacity is the contrast to the median luminance, so light-on-dark images also work."""
    if corners_m[0] == corners_m[2] or corners_m[1] == corners_m[3]:
        raise InputError(f"{path}: its extent has no width or no height")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            file.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise InputError(f"{path}: it has too many pixels; scale it down to {MAX_PIXELS:,} or fewer") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is not an image such as PNG or JPEG, or it is damaged"
        raise InputError(f"{path}: {reason[0].lower()}{reason[1:]}") from None
    opacity = np.asarray(image.convert("RGBA").getchannel("A")) / 255
    luminance = np.asarray(image.convert("F")) * opacity
    luminance += max(luminance.max(), 255) * (1 - opacity)  # composite on white
    contrast = np.abs(luminance - np.median(luminance))
    rgba = np.zeros((*luminance.shape, 4), np.uint8)
    rgba[..., 3] = 255 * _MAX_OPACITY * contrast / max(contrast.max(), 1)
    return FloorPlan(rgba, corners_m)
