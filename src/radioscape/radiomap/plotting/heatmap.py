"""Heat maps of a radio map: RSSI, uncertainty and best-server regions."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_rgba_array
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import ignore_missing_glyphs
from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.grid import (
    MapGrid,
    PredictFunction,
    build_grid,
    compute_color_range,
    compute_coverage,
    mask_undetected_rssi,
)
from radioscape.radiomap.plotting.layout import MAX_PANELS, Panel, create_figure_layout
from radioscape.radiomap.plotting.overlays import (
    NO_COVERAGE_COLOR,
    RSSI_COLORMAP,
    Overlays,
    add_legend,
    collect_overlay_points,
    draw_label,
    draw_overlays,
)
from radioscape.radiomap.survey import Survey

# The Okabe-Ito palette, which is distinguishable with color blindness.
_SERVER_COLORS = to_rgba_array(["#56B4E9", "#E69F00", "#009E73", "#F0E442", "#CC79A7", "#0072B2", "#D55E00"])
_CHARACTER_WIDTH_INCHES = 0.075
_LINE_HEIGHT_INCHES = 0.17
_MIN_LABELED_AREA_INCHES2 = 0.04
_TITLES = {
    "strongest": "strongest level",
    "level": "level when heard",
    "server": "best server",
    "uncertainty": "uncertainty of the levels",
}
_BASE_CELL_COUNT = 60_000  # for one zone; scaled by the square root of the zone count
_MAX_CELL_COUNT = 200_000
_DEFAULT_PANEL_COUNT = 12  # in the level view, if no transmitter is requested


def draw_servers(
    axes: Axes, image: Float64Array, extent: tuple[float, float, float, float], names: Sequence[str]
) -> None:
    """Draw best-server regions. `image` holds indices into `names`, and -1 or NaN where there is no server."""
    server = np.nan_to_num(image, nan=-1).astype(np.int64)
    colors = np.vstack([_SERVER_COLORS[_assign_colors(server, len(names))], np.zeros(4)])
    axes.imshow(colors[server], extent=extent, origin="lower", interpolation="nearest")


def label_servers(
    axes: Axes, image: Float64Array, extent: tuple[float, float, float, float], names: Sequence[str]
) -> None:
    """Label the regions, largest first, skipping labels that would overlap. The figure's layout must be final."""
    cell_m = (extent[1] - extent[0]) / image.shape[1]
    inches_per_m = axes.bbox.width / axes.figure.dpi / np.ptp(axes.get_xlim())
    label_boxes: list[tuple[Float64Array, Float64Array]] = []
    for _, server, anchor in sorted(
        _iter_regions(image, _MIN_LABELED_AREA_INCHES2 / (cell_m * inches_per_m) ** 2), reverse=True
    ):
        xy_m = np.array([extent[0], extent[2]]) + np.array(anchor) * cell_m
        half_size_m = (
            np.array([_CHARACTER_WIDTH_INCHES * min(len(names[server]), 20), _LINE_HEIGHT_INCHES]) / inches_per_m / 2
        )
        if all(
            (np.abs(xy_m - other_m) > half_size_m + other_half_size_m).any()
            for other_m, other_half_size_m in label_boxes
        ):
            label_boxes.append((xy_m, half_size_m))
            draw_label(axes, xy_m, names[server])


def _iter_regions(image: Float64Array, min_cell_count: float) -> Iterator[tuple[int, int, tuple[float, float]]]:
    """Yield each connected region's cell count, its server, and its point farthest from the boundary, in cells."""
    for server in np.unique(image[image >= 0]):
        region, _ = ndimage.label(np.pad(image == server, 1))
        cell_counts = np.bincount(region.ravel())
        for index in np.flatnonzero(cell_counts[1:] >= min_cell_count) + 1:
            row, column = np.unravel_index(np.argmax(ndimage.distance_transform_edt(region == index)), region.shape)
            yield int(cell_counts[index]), int(server), (float(column) - 0.5, float(row) - 0.5)


def _assign_colors(server: NDArray[np.int64], server_count: int) -> NDArray[np.int64]:
    """Color servers greedily, largest first, minimizing the same-color boundary and then the color's total area."""
    if server_count <= len(_SERVER_COLORS):
        return np.arange(server_count)  # consistent across floors
    edges = np.hstack([np.stack([image[:-1].ravel(), image[1:].ravel()]) for image in (server, server.T)])
    edges = edges[:, (edges[0] != edges[1]) & (edges >= 0).all(0)]
    edge_source, edge_target = np.hstack([edges, edges[::-1]])
    cell_counts = np.bincount(server[server >= 0], minlength=server_count)
    color_index = np.full(server_count, -1)
    color_area = np.zeros(len(_SERVER_COLORS))
    for index in np.argsort(-cell_counts, kind="stable")[: np.count_nonzero(cell_counts)]:
        neighbor_colors = color_index[edge_target[edge_source == index]]
        color_index[index] = np.lexsort(
            [color_area, np.bincount(neighbor_colors[neighbor_colors >= 0], minlength=len(_SERVER_COLORS))]
        )[0]
        color_area[color_index[index]] += cell_counts[index]
    return color_index


def draw_map(
    survey: Survey,
    predict: PredictFunction,
    view: str,
    zones: Sequence[int],
    transmitters: Sequence[str] = (),
    *,
    name: str,
    title_suffix: str = "",
    overlays: Overlays | None = None,
    max_distance_m: float | None = None,
) -> Figure:
    """Draw a heat map of `zones`, restricted to `transmitters` unless that is empty.

    The views "strongest", "server" and "uncertainty" have a panel per zone; "level" has one per transmitter and zone.
    """
    overlays = overlays or Overlays()
    names = transmitters or survey.fixed_transmitters
    panels = _select_panels(survey, view, zones, transmitters)
    zones = sorted({panel.zone for panel in panels})
    grid = build_grid(
        survey, zones, min(round(_BASE_CELL_COUNT * len(zones) ** 0.5), _MAX_CELL_COUNT), max_distance_m=max_distance_m
    )
    values = list(_iter_panel_values(predict, view, grid, panels, names))
    norm = Normalize(*compute_color_range(np.concatenate(values), view))
    color_mapping = ScalarMappable(norm, "magma_r" if view == "uncertainty" else RSSI_COLORMAP)

    title = _TITLES[view] + (f", {title_suffix}" if title_suffix else "")
    figure, all_axes = create_figure_layout(
        panels, grid, collect_overlay_points(survey, panels, names, overlays), title, name, survey.simulated
    )
    images = [grid.rasterize(panel_values, panel.zone) for panel, panel_values in zip(panels, values, strict=True)]
    for panel, axes, (image, extent) in zip(panels, all_axes, images, strict=True):
        grid_mask = grid.rasterize(np.ones(len(grid.centers)), panel.zone)[0]
        axes.imshow(
            grid_mask, ListedColormap([NO_COVERAGE_COLOR]), extent=extent, origin="lower", interpolation="nearest"
        )
        if view == "server":
            draw_servers(axes, image, extent, names)
        else:
            axes.imshow(image, color_mapping.cmap, norm, extent=extent, origin="lower", interpolation="nearest")
        draw_overlays(axes, survey, panel, names, overlays, norm, len(panels))
    if view != "server":
        label = "Standard deviation (dB)" if view == "uncertainty" else "Level (dBm)"
        figure.colorbar(color_mapping, ax=all_axes, label=label, pad=0.015, aspect=35)
    has_coverage_gaps = any(
        np.isnan(panel_values[grid.centers.zone == panel.zone]).any()
        for panel, panel_values in zip(panels, values, strict=True)
    )
    add_legend(figure, all_axes, has_coverage_gaps)
    if view == "server":
        with ignore_missing_glyphs():
            figure.draw_without_rendering()
        for axes, (image, extent) in zip(all_axes, images, strict=True):
            label_servers(axes, image, extent, names)
    return figure


def _select_panels(survey: Survey, view: str, zones: Sequence[int], transmitters: Sequence[str]) -> list[Panel]:
    """Return the panels of `view`. Above the limit, retain those with the most readings and warn."""
    names = survey.scans.transmitters
    columns = [names.index(name) for name in transmitters] or [
        column for column, name in enumerate(names) if name not in survey.carried_transmitters
    ]
    reading_counts: dict[Panel, int] = {}
    for zone in zones:
        counts = np.bincount(survey.scans.rssi_matrix[survey.points.zone == zone].indices, minlength=len(names))
        if view == "level":
            reading_counts |= {Panel(zone, names[column]): counts[column] for column in columns if counts[column]}
        else:  # include zones with no readings, because a surveyor needs to see missing coverage
            reading_counts[Panel(zone)] = counts[columns].sum()
    if not reading_counts:
        raise InputError(f"the survey has no reading of {', '.join(transmitters) or 'any transmitter'} in these zones")
    max_panel_count = _DEFAULT_PANEL_COUNT if view == "level" and not transmitters else MAX_PANELS
    selected_panels = set(sorted(reading_counts, key=reading_counts.__getitem__, reverse=True)[:max_panel_count])
    if len(reading_counts) > max_panel_count:
        hint = "choose others with --transmitter, --floor or --building"
        warnings.warn(
            f"of {len(reading_counts):,} panels, the {max_panel_count} with most readings are drawn; {hint}",
            InputWarning,
            3,
        )
    return [panel for panel in reading_counts if panel in selected_panels]


def _iter_panel_values(
    predict: PredictFunction, view: str, grid: MapGrid, panels: Sequence[Panel], names: Sequence[str]
) -> Iterator[Float64Array]:
    """Yield each panel's value per grid cell, with NaN in other zones and where detection is unlikely."""
    if view == "level":
        panel_transmitters = list(dict.fromkeys(str(panel.transmitter) for panel in panels))
        rssi_dbm = mask_undetected_rssi(predict(grid.centers, panel_transmitters))
        columns = [rssi_dbm[:, panel_transmitters.index(str(panel.transmitter))] for panel in panels]
    else:
        coverage = compute_coverage(predict, grid.centers, names)
        server = np.where(coverage.best_server < 0, np.nan, coverage.best_server)
        values_by_view = {"strongest": coverage.strongest_dbm, "server": server, "uncertainty": coverage.uncertainty_db}
        columns = [values_by_view[view]] * len(panels)
    for panel, column in zip(panels, columns, strict=True):
        yield np.where(grid.centers.zone == panel.zone, column, np.nan)
