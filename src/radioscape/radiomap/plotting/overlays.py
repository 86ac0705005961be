"""Markers drawn over a heat map, and their legend. Each marker type has its own shape, so color is not needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import sanitize_label
from radioscape.radiomap.plotting.layout import FloorPlan, Panel
from radioscape.radiomap.survey import Points, Survey

RSSI_COLORMAP = "viridis"
NO_COVERAGE_COLOR = "0.88"
_MAX_LABELED_EMITTERS = 12


def draw_positions(axes: Axes, xy_m: Float64Array, area_pt2: float) -> None:
    """Draw the surveyed positions."""
    _draw_markers(axes, xy_m, area_pt2, "surveyed", c="white", edgecolors="black")


def draw_readings(axes: Axes, xy_m: Float64Array, rssi_dbm: Float64Array, norm: Normalize, area_pt2: float) -> None:
    """Draw measured RSSI with the heat map's color scale, so that large residuals are visible."""
    is_detected = ~np.isnan(rssi_dbm)
    style = {"c": rssi_dbm[is_detected], "cmap": RSSI_COLORMAP, "norm": norm, "edgecolors": "black"}
    _draw_markers(axes, xy_m[is_detected], 2 * area_pt2, "surveyed: the level measured", **style)
    if not is_detected.all():
        _draw_markers(axes, xy_m[~is_detected], 1.5 * area_pt2, "surveyed: not heard", c="0.55", marker="x")


def draw_emitters(axes: Axes, xy_m: Float64Array, radius_m: Float64Array, names: Sequence[str]) -> None:
    """Draw estimated transmitter positions, with radii and labels if there are few."""
    is_labeled = len(names) <= _MAX_LABELED_EMITTERS
    style = {"c": "black", "marker": "^", "edgecolors": "white", "zorder": 5}
    _draw_markers(axes, xy_m, 110 if is_labeled else 40, "transmitter (estimated)", **style)
    for xy, radius, name in zip(xy_m, radius_m, names, strict=True) if is_labeled else ():
        for color, line_style in (("white", "-"), ("black", (0, (4, 4)))):  # visible on any background
            axes.add_patch(Circle(tuple(xy), radius, fill=False, color=color, ls=line_style, linewidth=0.7, zorder=4))
        draw_label(axes, xy, name, offset_pt=13)


def draw_suggestions(axes: Axes, xy_m: Float64Array, ranks: Sequence[int]) -> None:
    """Draw suggested positions, labeled with `ranks`."""
    _draw_markers(axes, xy_m, 150, "measure next, in this order", c="white", marker="s", edgecolors="black", zorder=6)
    for (x_m, y_m), rank in zip(xy_m, ranks, strict=True):
        axes.text(x_m, y_m, str(rank), fontsize=7.5, ha="center", va="center_baseline", weight="bold", zorder=6)


def draw_label(axes: Axes, xy_m: Float64Array, name: str, offset_pt: float = 0) -> None:
    """Draw `name` with a white outline, `offset_pt` above `xy_m`."""
    axes.annotate(
        sanitize_label(name, 20),
        tuple(xy_m),
        (0, offset_pt),
        textcoords="offset points",
        ha="center",
        va="center",
        fontsize="small",
        path_effects=[withStroke(linewidth=2.5, foreground="white")],
        parse_math=False,
        zorder=7,
    ).set_in_layout(False)


def _draw_markers(axes: Axes, xy_m: Float64Array, area_pt2: float, label: str, **style: Any) -> None:
    style = {"zorder": 3, "linewidths": min(area_pt2 / 14, 0.7)} | style
    axes.scatter(xy_m[:, 0], xy_m[:, 1], area_pt2, label=label, **style)


@dataclass(frozen=True)
class Overlays:
    """The optional layers of a heat map."""

    floor_plan: FloorPlan | None = None
    emitters: Points | None = None  # one for each of the survey's transmitters
    emitter_radius_m: Float64Array = field(default_factory=lambda: np.empty(0))
    suggestions: Points | None = None  # best first
    show_positions: bool = True


def collect_overlay_points(survey: Survey, panels: Sequence[Panel], names: Sequence[str], overlays: Overlays) -> Points:
    """Return the overlay points that the axis limits must include."""
    zones = np.array([panel.zone for panel in panels])
    point_sets = [survey.points[:0]]
    if overlays.floor_plan:
        corners_m = np.reshape(overlays.floor_plan.corners_m, (2, 2))
        point_sets.append(Points(np.tile(corners_m, (len(zones), 1)), zones.repeat(2)))
    if overlays.emitters:  # distant estimates are excluded, because they would shrink the rest of the plot
        xy_m = overlays.emitters.xy_m
        low_m = np.nanmin(survey.points.xy_m, 0)
        high_m = np.nanmax(survey.points.xy_m, 0)
        is_near = np.linalg.norm(xy_m - xy_m.clip(low_m, high_m), axis=1) < np.linalg.norm(high_m - low_m) / 4
        point_sets += [
            overlays.emitters[is_near & _find_visible_emitters(survey, panel, names, overlays.emitters)]
            for panel in panels
        ]
    if overlays.suggestions:
        point_sets.append(overlays.suggestions)
    xy_m = np.concatenate([points.xy_m for points in point_sets])
    zone = np.concatenate([points.zone for points in point_sets])
    return Points(xy_m, zone, survey.points.zones)


def draw_overlays(
    axes: Axes,
    survey: Survey,
    panel: Panel,
    names: Sequence[str],
    overlays: Overlays,
    norm: Normalize,
    panel_count: int,
) -> None:
    """Draw the `overlays` that belong to `panel`."""
    transmitters = survey.scans.transmitters
    if overlays.floor_plan:
        overlays.floor_plan.draw(axes)
    if overlays.show_positions:
        zone_survey = survey[survey.points.zone == panel.zone]
        positions, position_index = zone_survey.points.find_unique()
        area_pt2 = float(np.clip(150 / np.sqrt(len(positions) * panel_count), 2.5, 18))
        if panel.transmitter is None:
            draw_positions(axes, positions.xy_m, area_pt2)
        else:
            rssi_dbm = zone_survey.scans.rssi_matrix[:, [transmitters.index(panel.transmitter)]].toarray().ravel()
            counts = np.bincount(position_index, rssi_dbm != 0)
            mean_dbm = np.bincount(position_index, rssi_dbm) / np.where(counts, counts, np.nan)
            draw_readings(axes, positions.xy_m, mean_dbm, norm, area_pt2)
    if overlays.emitters and len(
        rows := np.flatnonzero(_find_visible_emitters(survey, panel, names, overlays.emitters))
    ):
        visible_names = [transmitters[row] for row in rows]
        draw_emitters(axes, overlays.emitters.xy_m[rows], overlays.emitter_radius_m[rows], visible_names)
    if overlays.suggestions and len(rows := np.flatnonzero(overlays.suggestions.zone == panel.zone)):
        draw_suggestions(axes, overlays.suggestions.xy_m[rows], (rows + 1).tolist())


def add_legend(figure: Figure, all_axes: Sequence[Axes], has_coverage_gaps: bool) -> None:
    """Add one legend for the markers of all panels and the background colors."""
    entries = {
        label: handle for axes in all_axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if has_coverage_gaps:
        entries["seldom heard"] = Patch(facecolor=NO_COVERAGE_COLOR, edgecolor="0.5", linewidth=0.5)
    entries["far from the survey"] = Patch(facecolor="white", edgecolor="0.5", linewidth=0.5)
    column_count = len(entries) if figure.get_figwidth() > 2.1 * len(entries) else 3
    legend = figure.legend(entries.values(), entries, loc="outside lower left", ncols=column_count, frameon=False)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set(sizes=[36], linewidth=0.7)


def _find_visible_emitters(survey: Survey, panel: Panel, names: Sequence[str], emitters: Points) -> NDArray[np.bool_]:
    is_drawn = np.isin(survey.scans.transmitters, [panel.transmitter] if panel.transmitter else names)
    return is_drawn & np.isin(emitters.zone, panel.zone)
