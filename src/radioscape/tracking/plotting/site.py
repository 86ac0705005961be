"""Plan view of a site: its nodes, its links and its blind areas."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import create_figure, sanitize_label
from radioscape.tracking.links import Grid
from radioscape.tracking.report import BLIND_THRESHOLD
from radioscape.tracking.tracker import Tracker

# Okabe and Ito's colorblind-safe palette. Black is reserved for ground truth.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MAX_PLAN_INCHES = np.array([7.0, 5.5])


@dataclass(frozen=True)
class PlotContext:
    """The tracker whose site is plotted, with the name and the simulation label for the figure's title."""

    tracker: Tracker
    name: str
    simulated: bool

    def create_figure(self, title: str, extra_inches: tuple[float, float] = (0, 0)) -> Figure:
        """Return a figure that fits the floor plan and its legend, enlarged by `extra_inches` (width, height)."""
        size_m = np.ptp(_compute_plot_bounds_m(self.tracker), axis=0)
        width, height = size_m * (_MAX_PLAN_INCHES / size_m).min() + (0.8, 1.4) + extra_inches
        return create_figure((max(width, 7.5), height), title, self.name, self.simulated)


def get_track_color(track_id: int) -> str:
    return _COLORS[(track_id - 1) % len(_COLORS)]


def draw_site(context: PlotContext) -> Figure:
    """Return a figure of the site's nodes, links and blind areas."""
    figure = context.create_figure("links and blind areas")
    axes = figure.add_subplot()
    draw_floor_plan(axes, context.tracker, has_links=True)
    add_legend(figure, axes)
    return figure


def draw_floor_plan(axes: Axes, tracker: Tracker, has_links: bool = False) -> None:
    """Draw the nodes and blind areas of `tracker` on `axes`, and its links if `has_links`."""
    nodes = tracker.nodes
    x_m, y_m = _compute_plot_bounds_m(tracker).T
    axes.set(xlim=x_m, ylim=y_m, aspect="equal", autoscale_on=False, xlabel="x (m)", ylabel="y (m)")
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.plot(*nodes.xy_m.T, "^", color="0.25", markeredgecolor="white", markersize=9, zorder=4, label="node")
    label_directions = nodes.xy_m - (x_m.mean(), y_m.mean())
    label_directions /= np.linalg.norm(label_directions, axis=1, keepdims=True) + 1e-9
    for name, xy_m, (x, y) in zip(nodes.names, nodes.xy_m, label_directions.tolist(), strict=True):
        label = axes.annotate(sanitize_label(name, 8), xy_m, (8 * x, 8 * y), textcoords="offset points")
        label.set(ha=("right", "center", "left")[round(x) + 1], va=("top", "center", "bottom")[round(y) + 1])
        label.set(parse_math=False, fontsize="small", in_layout=False, zorder=4)
    _draw_blind_areas(axes, tracker)
    if has_links:
        _draw_links(axes, tracker)


def add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)


def compute_extent_m(grid: Grid) -> tuple[float, float, float, float]:
    """Return the left, right, bottom and top edges of `grid`."""
    x_m = grid.x_m - grid.cell_m / 2
    y_m = grid.y_m - grid.cell_m / 2
    return x_m, x_m + grid.columns * grid.cell_m, y_m, y_m + grid.rows * grid.cell_m


def _compute_plot_bounds_m(tracker: Tracker) -> Float64Array:
    """Return the minimum (x, y) and the maximum (x, y) of the plotted area, as two rows."""
    corners_m = np.reshape(compute_extent_m(tracker.grid), (2, 2)).T
    size_m = np.ptp(corners_m, axis=0)
    size_m = np.maximum(size_m + 0.2 * size_m.max(), size_m.max() / 3)
    bounds_m: Float64Array = corners_m.mean(0) + np.outer((-0.5, 0.5), size_m)
    return bounds_m


def _draw_blind_areas(axes: Axes, tracker: Tracker) -> None:
    if not (tracker.report.blind > BLIND_THRESHOLD).any():
        return
    grid = tracker.grid
    left, right, bottom, top = compute_extent_m(grid)
    x_m = [left, *(grid.x_m + grid.cell_m * np.arange(grid.columns)), right]
    y_m = [bottom, *(grid.y_m + grid.cell_m * np.arange(grid.rows)), top]
    blind = np.pad(tracker.report.blind, 1, "edge")
    areas = axes.contourf(x_m, y_m, blind, [BLIND_THRESHOLD, 2], colors=[(0, 0, 0, 0.06)], hatches=["///"], zorder=1)
    areas.set(edgecolor="0.7", linewidth=0)
    axes.fill([], [], facecolor="0.94", edgecolor="0.7", linewidth=0, hatch="///", label="blind")


def _draw_links(axes: Axes, tracker: Tracker) -> None:
    """Draw one line per node pair, styled as weak if at least half of the pair's links are weak."""
    position_by_name = dict(zip(tracker.nodes.names, tracker.nodes.xy_m, strict=True))
    weak_links = dict(tracker.report.weak_links)
    weak_flags_by_pair: dict[frozenset[str], list[bool]] = {}
    for link in tracker.links:
        weak_flags_by_pair.setdefault(frozenset(link[:2]), []).append(str(link) in weak_links)
    for is_weak, label, color, line_style in ((False, "link", _COLORS[0], "-"), (True, "weak link", _COLORS[1], "--")):
        selected_pairs = [
            sorted(pair)
            for pair, weak_flags in weak_flags_by_pair.items()
            if (2 * sum(weak_flags) >= len(weak_flags)) == is_weak
        ]
        if selected_pairs:
            lines_m = [np.array([position_by_name[name] for name in pair]) for pair in selected_pairs]
            width = np.clip(5 / len(selected_pairs) ** 0.5, 0.3, 1.2)
            axes.add_collection(LineCollection(lines_m, colors=color, linestyles=line_style, lw=width, label=label))
