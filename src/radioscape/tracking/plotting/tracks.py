"""Plots of tracks: one frame's probability map, an animation of those maps, and complete paths over time."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape._core.filesystem import write_atomically
from radioscape._core.plot_style import create_figure, ignore_missing_glyphs, sanitize_label
from radioscape.tracking.evaluation import MAX_INTERPOLATION_GAP_S, compute_median_step_s, interpolate_paths
from radioscape.tracking.links import Positions
from radioscape.tracking.plotting.site import (
    PlotContext,
    add_legend,
    compute_extent_m,
    draw_floor_plan,
    get_track_color,
)
from radioscape.tracking.results import Moment, Tracks

MAX_ANIMATION_FRAMES = 200
_MIN_PROBABILITY = 1e-3  # the lower end of the color scale
_GIF_FRAME_MS = 120
_GIF_DOTS_PER_INCH = 80
_TRAIL_FRAMES = 12
_PROBABILITY_COLORMAP = LinearSegmentedColormap.from_list("probability", ["white", "#F0E442", "#B08000", "#3B2A00"])
_MAX_PLOTTED_FRAMES = 4000
_MAX_LABELED_TRACKS = 12
_TIME_PANEL_INCHES = 0.95
_MAX_SEGMENT_M = 2.0  # consecutive positions that are farther apart are not connected


@dataclass(frozen=True)
class TrackHistory:
    """The positions of a run, with the maps of selected frames only, because all maps may not fit in memory."""

    time_s: Float64Array  # (frames,)
    frame_indices: IndexArray  # (rows,), sorted: one row per person per frame
    track_ids: IndexArray
    xy_m: Float64Array  # (rows, 2)
    retained_moments: dict[int, Moment]  # by frame index

    @classmethod
    def from_moments(cls, moments: Iterable[Moment], retained_frames: Collection[int] = ()) -> Self:
        """Collect the positions in `moments`, and retain the moments whose indices are in `retained_frames`."""
        time_s = []
        people = []
        retained_moments = {}
        retained_indices = set(retained_frames)
        for frame, moment in enumerate(moments):
            time_s.append(moment.time_s)
            people += [(frame, *person) for person in moment.people]
            if frame in retained_indices:
                retained_moments[frame] = moment
        rows = np.array(people).reshape(-1, 4)
        return cls(np.array(time_s), rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2:], retained_moments)


def select_animation_frames(frame_count: int) -> IndexArray:
    """Return at most `MAX_ANIMATION_FRAMES` evenly spaced indices below `frame_count`."""
    return np.arange(0, frame_count, -(-frame_count // MAX_ANIMATION_FRAMES))


def draw_moment(context: PlotContext, history: TrackHistory, positions: Positions | None = None) -> Figure:
    """Return a figure of the last retained moment of `history`."""
    scene = _AnimationScene(context, history, positions)
    scene.update_artists(len(history.retained_moments) - 1)
    return scene.figure


def write_animation(context: PlotContext, history: TrackHistory, positions: Positions | None, path: Path) -> None:
    """Write the retained moments of `history` to `path` as a GIF."""
    with ignore_missing_glyphs():
        first_image, *remaining_images = _render_images(
            _AnimationScene(context, history, positions), len(history.retained_moments)
        )
    with write_atomically(path) as temporary_path:
        first_image.save(
            temporary_path,
            "GIF",
            save_all=True,
            append_images=remaining_images,
            duration=_GIF_FRAME_MS,
            loop=0,
            optimize=False,
        )


class _AnimationScene:
    """A figure whose artists are updated for each retained moment."""

    def __init__(self, context: PlotContext, history: TrackHistory, positions: Positions | None) -> None:
        self._history = history
        self._moments = list(history.retained_moments.items())
        grid = context.tracker.grid
        self._max_trail_s = MAX_INTERPOLATION_GAP_S + _TRAIL_FRAMES * compute_median_step_s(history.time_s)
        self.figure = context.create_figure("where people are", (1, 0.3))
        axes = self.figure.add_subplot()
        self._axes = axes
        # A fixed logarithmic scale shows both peaked and diffuse maps, and does not amplify an empty site's map.
        norm = LogNorm(_MIN_PROBABILITY, 1)
        self._probability_image = axes.imshow(
            np.ones(grid.shape), _PROBABILITY_COLORMAP, norm, origin="lower", extent=compute_extent_m(grid)
        )
        self.figure.colorbar(self._probability_image, label="probability of a person in the cell", format="%g")
        draw_floor_plan(axes, context.tracker)
        self._trails = LineCollection([], linewidths=2)
        axes.add_collection(self._trails)
        self._track_markers = axes.scatter([], [], 420, facecolors="none", linewidths=2.5, zorder=5)
        self._track_labels: list[Artist] = []
        axes.plot(
            [], [], "o", color=get_track_color(1), fillstyle="none", markersize=11, markeredgewidth=2, label="track"
        )
        self._truth_markers = axes.plot([], [], "kX", markeredgecolor="white", markersize=9, zorder=6)[0]
        self._ground_truth = (
            None if positions is None else interpolate_paths(positions, history.time_s[list(history.retained_moments)])
        )
        if positions is not None:
            axes.plot([], [], "kX", markeredgecolor="white", markersize=9, label="known")
        self._caption = axes.set_title("0 s", loc="left", fontsize="medium", parse_math=False)
        add_legend(self.figure, axes)

    def update_artists(self, moment_index: int) -> list[Artist]:
        """Show the retained moment at `moment_index`. Return the artists that change, the probability image first."""
        frame, moment = self._moments[moment_index]
        history = self._history
        trail_rows = np.arange(*np.searchsorted(history.frame_indices, [frame - _TRAIL_FRAMES, frame + 1]))
        trail_rows = trail_rows[
            abs(history.time_s[history.frame_indices[trail_rows]] - moment.time_s) <= self._max_trail_s
        ]
        colors = [get_track_color(person.track) for person in moment.people]
        self._probability_image.set_data(moment.probability)
        trails_m = [history.xy_m[trail_rows[history.track_ids[trail_rows] == person.track]] for person in moment.people]
        self._trails.set(segments=trails_m, color=colors)
        self._track_markers.set(offsets=np.reshape([person[1:] for person in moment.people], (-1, 2)), edgecolor=colors)
        for label in self._track_labels:
            label.remove()
        self._track_labels = [
            self._axes.annotate(str(track), (x_m, y_m), (9, 9), textcoords="offset points", weight="bold", zorder=7)
            for track, x_m, y_m in moment.people
        ]
        caption_fields = [f"{moment.time_s:.1f} s", f"{len(moment.people) or 'nobody'} found"]
        if self._ground_truth is not None:
            self._truth_markers.set_data(*self._ground_truth[0][moment_index].T)
            caption_fields += ["true positions unknown"] * (not self._ground_truth[1][moment_index])
        caption_fields += [f"dead nodes: {sanitize_label(', '.join(moment.dead_nodes), 24)}"] * bool(moment.dead_nodes)
        self._caption.set_text(" · ".join(caption_fields))
        return [
            self._probability_image,
            self._trails,
            self._track_markers,
            self._truth_markers,
            *self._track_labels,
            self._caption,
        ]


def _render_images(scene: _AnimationScene, image_count: int) -> Iterator[Image.Image]:
    """Yield one image per retained moment. The static layer is rendered once, and composited over each map."""
    figure = scene.figure
    canvas = FigureCanvasAgg(figure)
    figure.set_dpi(_GIF_DOTS_PER_INCH)
    for artist in scene.update_artists(0):
        artist.set_animated(True)
    figure.axes[0].patch.set_visible(False)
    figure.patch.set_visible(False)
    figure.axes[0].images[0].set_visible(False)
    static_layer = _render_layer(canvas, [figure])
    figure.axes[0].images[0].set_visible(True)
    background = Image.new("RGBA", static_layer.size, "white")
    palette = _build_palette()
    for moment_index in range(image_count):
        probability_image, *overlay_artists = scene.update_artists(moment_index)
        image = background.copy()
        for layer in (_render_layer(canvas, [probability_image]), static_layer, _render_layer(canvas, overlay_artists)):
            image.alpha_composite(layer)
        yield image.convert("RGB").quantize(palette=palette, dither=Image.Dither.NONE)


def _render_layer(canvas: FigureCanvasAgg, artists: list[Artist]) -> Image.Image:
    renderer = canvas.get_renderer()  # type: ignore[no-untyped-call]
    renderer.clear()
    for artist in artists:
        artist.draw(renderer)
    return Image.fromarray(np.array(renderer.buffer_rgba()))


def _build_palette() -> Image.Image:
    """Return one palette for all images, so that the GIF stores only the differences between them."""
    track_colormaps = [
        LinearSegmentedColormap.from_list("", ["white", get_track_color(track)]) for track in range(1, 7)
    ]
    ramps = [(_PROBABILITY_COLORMAP, 100), (colormaps["binary"], 32), *((colormap, 8) for colormap in track_colormaps)]
    colors = np.vstack([ramp(np.linspace(0, 1, size), bytes=True) for ramp, size in ramps])[:, :3]
    colors[colors.min(1) > 245] = 255  # Pillow rounds down, and would map white to a near-white entry
    palette = Image.new("P", (1, 1))
    palette.putpalette(colors.tobytes())
    return palette


def draw_paths(context: PlotContext, history: TrackHistory, positions: Positions | None = None) -> Figure:
    """Return a figure of all tracks in plan view and over time. The time axis is the frame index, so gaps collapse."""
    stride = math.ceil(len(history.time_s) / _MAX_PLOTTED_FRAMES)
    figure = context.create_figure(
        "tracks" + f" (1 frame in {stride})" * (stride > 1), (0, 3 * _TIME_PANEL_INCHES + 0.7)
    )
    figure.set_layout_engine("constrained")
    plan_inches = figure.get_figheight() - 3 * _TIME_PANEL_INCHES - 2.1
    plan_axes, *time_panels = figure.subplots(4, height_ratios=[plan_inches, *[_TIME_PANEL_INCHES] * 3])
    draw_floor_plan(plan_axes, context.tracker)
    _configure_time_panels(time_panels, plan_axes, history.time_s)
    plotted_frames = np.arange(0, len(history.time_s), stride)
    track_counts = np.bincount(history.frame_indices, minlength=len(history.time_s))
    max_count = max(track_counts.max(), 1)
    if positions is not None:
        paths, is_labeled = interpolate_paths(positions, history.time_s[plotted_frames])
        for xy_m in paths.transpose(1, 0, 2):
            plan_axes.add_collection(
                LineCollection(_build_segments_m(xy_m, history.time_s[plotted_frames], stride), colors="k", lw=0.8)
            )
            for axes, x, y in _get_plot_series(plan_axes, time_panels, plotted_frames, xy_m):
                axes.plot(x, y, "k.", markersize=2, zorder=3)
        counts = np.where(is_labeled, np.isfinite(paths[..., 0]).sum(1), np.nan)
        time_panels[2].plot(plotted_frames, counts, "k", linewidth=1, drawstyle="steps-mid")
        plan_axes.plot([], [], "k.-", linewidth=0.8, markersize=3, label="known")
        max_count = max(max_count, paths.shape[1])
    time_panels[2].fill_between(
        plotted_frames, track_counts[plotted_frames], step="mid", color=get_track_color(1), alpha=0.4, linewidth=0
    )
    time_panels[2].set(ylim=(-0.15, max_count + 0.3), yticks=range(0, max_count + 1, math.ceil(max_count / 3)))
    _draw_tracks(plan_axes, time_panels, history, stride)
    add_legend(figure, plan_axes)
    return figure


def draw_track_positions(tracks: Tracks) -> Figure:
    """Draw tracks and nodes in plan view. Unlike `draw_paths`, it needs neither the tracker nor the empty frames."""
    figure = create_figure((8.0, 6.5), f"{len(tracks.track):,} positions", "Tracks", tracks.simulated)
    axes = figure.add_subplot(aspect="equal", xlabel="x (m)", ylabel="y (m)")
    axes.ticklabel_format(useOffset=False, style="plain")
    if tracks.nodes:
        axes.plot(*tracks.nodes.xy_m.T, "^", color="0.25", markersize=8, label="node")
    for index, track in enumerate(np.unique(tracks.track).tolist()):
        label = f"track {track}" if index < _MAX_LABELED_TRACKS else None
        axes.plot(*tracks.xy_m[tracks.track == track].T, ".-", color=get_track_color(track), linewidth=0.8, label=label)
    if axes.lines:
        add_legend(figure, axes)
    return figure


def _configure_time_panels(time_panels: list[Axes], plan_axes: Axes, time_s: Float64Array) -> None:
    decimals = 0 if np.ptp(time_s) > 20 else 1
    ticks = [int(tick) for tick in MaxNLocator(5, integer=True).tick_values(0, len(time_s)) if 0 <= tick < len(time_s)]
    for axes, label in zip(time_panels, ("x (m)", "y (m)", "people"), strict=True):
        axes.set(xlim=(-0.5, len(time_s) - 0.5), ylabel=label, xticks=ticks, xticklabels=[])
    time_panels[0].set_ylim(plan_axes.get_xlim())
    time_panels[1].set_ylim(plan_axes.get_ylim())
    time_panels[2].set(xticklabels=[f"{time_s[tick]:.{decimals}f}" for tick in ticks], xlabel="time (s)")


def _draw_tracks(plan_axes: Axes, time_panels: list[Axes], history: TrackHistory, stride: int) -> None:
    """Draw every `stride`-th frame of all tracks, with a number of artists that is independent of the track count."""
    rows = np.flatnonzero(history.frame_indices % stride == 0)
    rows = rows[history.track_ids[rows].argsort(kind="stable")]
    frame_indices = history.frame_indices[rows]
    track_ids = history.track_ids[rows]
    xy_m = history.xy_m[rows]
    colors = [get_track_color(track_id) for track_id in track_ids.tolist()]
    segments_m = _build_segments_m(xy_m, history.time_s[frame_indices], stride, np.diff(track_ids) == 0)
    plan_axes.add_collection(LineCollection(segments_m, colors=colors, lw=1.2, alpha=0.6))
    for axes, x, y in _get_plot_series(plan_axes, time_panels, frame_indices, xy_m):
        axes.scatter(x, y, 14, colors, linewidths=0, alpha=0.8, zorder=2)
    unique_ids, first_rows, counts = np.unique(track_ids, return_index=True, return_counts=True)
    for index in np.argsort(-counts)[:_MAX_LABELED_TRACKS]:
        label = plan_axes.annotate(
            str(unique_ids[index]), xy_m[first_rows[index]], ha="center", va="center", color="white", size=8
        )
        label.set(bbox={"boxstyle": "circle", "color": colors[first_rows[index]]}, weight="bold", zorder=5)
    plan_axes.plot([], [], "o-", color=get_track_color(1), markersize=4, label="tracks, numbered where they begin")


def _get_plot_series(
    plan_axes: Axes, time_panels: list[Axes], frame_indices: IndexArray, xy_m: Float64Array
) -> list[tuple[Axes, ArrayLike, ArrayLike]]:
    return [
        (plan_axes, xy_m[:, 0], xy_m[:, 1]),
        (time_panels[0], frame_indices, xy_m[:, 0]),
        (time_panels[1], frame_indices, xy_m[:, 1]),
    ]


def _build_segments_m(
    xy_m: Float64Array, time_s: Float64Array, stride: int, is_connected: NDArray[np.bool_] | bool = True
) -> list[Float64Array]:
    """Return a line segment for each pair of consecutive rows, with NaN if they are too far apart in time or space."""
    is_within_max_gap = abs(np.diff(time_s)) <= stride * MAX_INTERPOLATION_GAP_S
    is_within_max_length = np.linalg.norm(np.diff(xy_m, axis=0), axis=1) <= _MAX_SEGMENT_M
    return list(
        np.where(
            (is_connected & is_within_max_gap & is_within_max_length)[:, None, None],
            np.stack([xy_m[:-1], xy_m[1:]], 1),
            np.nan,
        )
    )
