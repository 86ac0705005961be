"""Plots of fixes and predicted signal strengths, with one panel per zone."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from radioscape._core.plot_style import create_figure, sanitize_label
from radioscape.errors import InputError
from radioscape.radiomap.results import Fixes, Levels
from radioscape.radiomap.survey import Points, Zone

_MAX_RADIUS_CIRCLES = 20  # per panel; more circles hide the fixes


def draw_fixes(fixes: Fixes) -> Figure:
    """Draw the fixes, a sample of their radii and the surveyed positions, or for a map of rooms the count per room."""
    points = fixes.points
    simulated = fixes.survey is not None and fixes.survey.simulated
    title = f"{(points.zone >= 0).sum():,} of {len(points):,} scans located"
    if np.isnan(points.xy_m).all() and any(zone.room for zone in points.zones):
        figure = create_figure((8.0, 1.5 + 0.3 * len(points.zones)), title, "Fixes", simulated)
        axes = figure.add_subplot(xlabel="Scans")
        axes.barh(range(len(points.zones)), np.bincount(points.zone[points.zone >= 0], minlength=len(points.zones)))
        axes.set_yticks(range(len(points.zones)), list(map(_format_zone, points.zones)), parse_math=False)
        return figure
    figure, axes_by_zone = _create_panels(points, title, "Fixes", simulated)
    for zone, axes in axes_by_zone.items():
        if fixes.survey is not None:
            surveyed_m = fixes.survey.points.xy_m[fixes.survey.points.zone == zone]
            axes.plot(*np.unique(surveyed_m, axis=0).T, "+", color="0.3", markersize=4, zorder=3, label="surveyed")
        xy_m = points.xy_m[points.zone == zone]
        stride = max(math.ceil(len(xy_m) / _MAX_RADIUS_CIRCLES), 1)
        diameter_m = 2 * fixes.radius_m[points.zone == zone][::stride]
        circles = EllipseCollection(
            diameter_m, diameter_m, 0, units="xy", offsets=xy_m[::stride], offset_transform=axes.transData
        )
        circles.set(facecolor="none", edgecolor="C0", alpha=0.25)
        axes.add_collection(circles, autolim=False)
        axes.plot(*xy_m.T, "o", color="C0", markersize=4, label="fix (circles: 90% radius)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_levels(levels: Levels, transmitter: str | None = None) -> Figure:
    """Draw each point, colored by the RSSI of `transmitter` or of the strongest transmitter."""
    if (points := levels.points) is None:
        raise InputError("these levels have no points to plot")
    if transmitter is None:
        rssi_dbm = np.fmax.reduce(levels.rssi_dbm, axis=1, initial=np.nan)
    elif transmitter in levels.transmitters:
        rssi_dbm = levels.rssi_dbm[:, levels.transmitters.index(transmitter)]
    else:
        raise InputError(f"transmitter must be one of the predicted transmitters, got {transmitter!r}")
    title = sanitize_label(transmitter or "strongest transmitter")
    figure, axes_by_zone = _create_panels(points, title, "Levels", levels.simulated)
    norm = Normalize()
    norm.autoscale(np.ma.masked_invalid(rssi_dbm).compressed())
    for zone, axes in axes_by_zone.items():
        x_m, y_m = points.xy_m[points.zone == zone].T
        axes.scatter(x_m, y_m, c=rssi_dbm[points.zone == zone], norm=norm)
    figure.colorbar(ScalarMappable(norm), ax=list(axes_by_zone.values()), label="RSSI (dBm)")
    return figure


def _create_panels(points: Points, title: str, name: str, simulated: bool) -> tuple[Figure, dict[int, Axes]]:
    """Return a figure and the axes of each zone that contains a point. There is at least one panel."""
    zones = np.unique(points.zone[points.zone >= 0]).tolist() or [0]
    column_count = math.ceil(math.sqrt(len(zones)))
    row_count = math.ceil(len(zones) / column_count)
    figure = create_figure((4.0 + 4.0 * column_count, 2.0 + 3.5 * row_count), title, name, simulated)
    axes_by_zone = {}
    for number, zone in enumerate(zones, 1):
        axes = figure.add_subplot(row_count, column_count, number, aspect="equal", xlabel="x (m)", ylabel="y (m)")
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.set_title(_format_zone(points.zones[zone]), loc="left", fontsize="medium", parse_math=False)
        axes_by_zone[zone] = axes
    return figure, axes_by_zone


def _format_zone(zone: Zone) -> str:
    return ", ".join(f"{key} {sanitize_label(name, 24)}" for key, name in zone.to_dict().items() if name)
