import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from radioscape._core.plot_style import save_figure
from radioscape.tracking.links import Grid, Link, Nodes, Positions
from radioscape.tracking.plotting.site import PlotContext, draw_site
from radioscape.tracking.plotting.tracks import (
    MAX_ANIMATION_FRAMES,
    TrackHistory,
    draw_moment,
    draw_paths,
    select_animation_frames,
    write_animation,
)
from radioscape.tracking.report import find_blind_areas
from radioscape.tracking.results import Moment, Person, Report

NODES = Nodes((r"$\bad$", "門", "c\x1b"), np.array([(0, 0), (4, 0), (4, 3.0)]))
GRID = Grid.from_points(NODES.xy_m, 0.25)
BLIND_MAP = np.zeros(GRID.shape, np.float32)
BLIND_MAP[7:, :5] = BLIND_MAP[0, -1] = 1


class StubTracker:
    """The attributes of `Tracker` that the plots use."""

    nodes = NODES
    grid = GRID
    links = (Link(*NODES.names[:2]), Link(*NODES.names[1:]))
    report = Report(0.5, True, ((str(links[0]), "it is faint"),), BLIND_MAP)


CONTEXT = PlotContext(StubTracker(), r"$\room$", simulated=True)


def generate_moments(frames, people=1):
    for frame in range(frames):
        probability = np.zeros(GRID.shape, np.float32)
        probability[2, frame % 16] = bool(people)
        detected_people = tuple(Person(track, frame % 16 / 4, 1.5) for track in range(1, people + 1))
        yield Moment(frame / 2, detected_people, probability, NODES.names[:1])


def get_figure_text(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_find_blind_areas_measures_regions_and_omits_small_ones():
    ((area_m2, center_m, min_xy_m, max_xy_m),) = find_blind_areas(BLIND_MAP, GRID)
    assert area_m2 == 25 / 16
    np.testing.assert_allclose([center_m, min_xy_m, max_xy_m], [(0.625, 2.375), (0, 1.75), (1.25, 3)])


@pytest.mark.parametrize(("frames", "people"), [(1, 0), (1, 1), (30, 2)])
def test_plots_render_names_literally_and_label_simulated_data(tmp_path, frames, people):
    history = TrackHistory.from_moments(generate_moments(frames, people), [frames - 1])
    positions = Positions(history.time_s, np.full((frames, 2), 1.0 if people else np.nan))
    for figure, expected in (
        (draw_site(CONTEXT), "weak link"),
        (draw_paths(CONTEXT, history, positions), "known"),
        (draw_moment(CONTEXT, history, positions), r"dead nodes: $\bad$"),
    ):
        save_figure(figure, tmp_path / "picture.png")
        assert all(text in get_figure_text(figure) for text in (r"$\room$ (simulated)", "blind", "c?", expected))


def test_animation_updates_map_and_limits_frame_count(tmp_path):
    write_animation(
        CONTEXT, TrackHistory.from_moments(generate_moments(6), select_animation_frames(6)), None, tmp_path / "walk.gif"
    )
    with Image.open(tmp_path / "walk.gif") as gif:
        assert gif.n_frames == 6
        peak_columns = []
        for frame_index in (1, 5):
            gif.seek(frame_index)
            pixels = np.asarray(gif.convert("RGB"), int)[:, :500]
            peak_columns.append(np.nonzero(abs(pixels - (0x3B, 0x2A, 0)).sum(2) < 20)[1].mean())
    assert peak_columns[1] > peak_columns[0] + 80
    assert pixels[0, 0].tolist() == [255] * 3
    assert len(select_animation_frames(10**6 + 1)) <= MAX_ANIMATION_FRAMES
