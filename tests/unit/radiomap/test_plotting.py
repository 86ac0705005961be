"""Heat maps of a simulated site whose true RSSI is known."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from radioscape._core.plot_style import save_figure
from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.plotting.comparison import draw_comparison
from radioscape.radiomap.plotting.heatmap import draw_map
from radioscape.radiomap.plotting.layout import read_floor_plan
from radioscape.radiomap.plotting.overlays import Overlays
from radioscape.radiomap.results import Levels
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Zone


@pytest.fixture(autouse=True)
def _use_coarse_grid(monkeypatch):
    monkeypatch.setattr("radioscape.radiomap.plotting.heatmap._BASE_CELL_COUNT", 4000)


def make_site(transmitter_count=3, floor_count=1, names=None):
    rng = np.random.default_rng(0)
    site = simulate_site(rng, transmitter_count=transmitter_count, floor_count=floor_count)
    survey = site.simulate_survey(40 * floor_count, rng, 2)
    survey = replace(survey, scans=replace(survey.scans, transmitters=names or site.names))

    def predict(points, requested_names):
        rssi_dbm = site.compute_mean_dbm(points)[:, [survey.scans.transmitters.index(name) for name in requested_names]]
        return Levels(rssi_dbm, np.ones_like(rssi_dbm), 1.0 * (rssi_dbm > -75))

    return site, survey, predict


def get_image_value(axes, xy_m):
    image = axes.images[1]
    left, right, bottom, top = image.get_extent()
    values = image.get_array()
    return values[
        int((xy_m[1] - bottom) / (top - bottom) * len(values)), int((xy_m[0] - left) / (right - left) * values.shape[1])
    ]


def test_heat_map_shows_rssi_at_correct_position():
    site, survey, predict = make_site()
    figure = draw_map(survey, predict, "level", [0], name="a.map")
    assert figure.get_suptitle() == "a.map (simulated): level when heard"
    assert [axes.get_title("left") for axes in figure.axes[:3]] == list(site.names)
    drawn_dbm = [get_image_value(axes, survey.points.xy_m[0]) for axes in figure.axes[:3]]
    np.testing.assert_allclose(drawn_dbm, site.compute_mean_dbm(survey.points[:1])[0], atol=1.5)


def test_server_labels_are_inside_their_regions():
    site, survey, predict = make_site(transmitter_count=9)
    [axes] = draw_map(survey, predict, "server", [0], name="a").axes
    assert len(axes.texts) >= 7
    best_servers = site.compute_mean_dbm(Points.from_xy(np.array([text.xy for text in axes.texts]))).argmax(1)
    assert [text.get_text() for text in axes.texts] == [site.names[index] for index in best_servers]


def test_large_site_has_panel_per_floor_and_limited_transmitter_panels():
    _, survey, predict = make_site(transmitter_count=20, floor_count=3)
    figure = draw_map(survey, predict, "uncertainty", [0, 1, 2], name="a")
    assert [axes.get_title("left") for axes in figure.axes[:-1]] == ["floor 0", "floor 1", "floor 2"]
    with pytest.warns(InputWarning, match="the 12 with most readings"):
        assert len(draw_map(survey, predict, "level", [0], name="a").axes) == 12 + 1


@pytest.mark.parametrize("view", ["level", "server"])
def test_names_are_not_parsed_as_mathtext(tmp_path, view):
    site, survey, predict = make_site(names=("$\\bad{$", "会議\x00", "_" + "x" * 500))
    survey = replace(survey, points=replace(survey.points, zones=(Zone(floor="$\\bad{$"),)))
    overlays = Overlays(None, site.transmitters, np.array([1, np.nan, 1e6]), survey.points[:2])
    save_figure(draw_map(survey, predict, view, [0], name="$\\bad{$", overlays=overlays), tmp_path / "a.png")


@pytest.mark.parametrize(
    ("mode", "background", "foreground"),
    [("L", 255, 0), ("RGB", "navy", "white"), ("RGBA", (0, 0, 0, 0), "black"), ("I;16", 60_000, 1000)],
)
def test_floor_plan_lines_are_opaque(tmp_path, mode, background, foreground):
    image = Image.new(mode, (8, 4), background)
    image.paste(Image.new(mode, (8, 1), foreground))
    image.save(tmp_path / "plan.png")
    opacity = read_floor_plan(tmp_path / "plan.png", (0, 0, 8, 4)).ink[..., 3]
    assert opacity[0].min() > 200
    assert not opacity[1:].any()


def test_floor_plan_must_be_image(tmp_path):
    (tmp_path / "plan.png").write_text("%PDF")
    with pytest.raises(InputError, match="not an image"):
        read_floor_plan(tmp_path / "plan.png", (0, 0, 1, 1))


def test_comparison_plot_sorts_by_error_and_supports_rooms():
    errors_m = {"knn": np.array([2.0, 4.0]), "auto": np.array([1.0, np.nan])}
    cdf_axes, _ = draw_comparison(errors_m, {}, {"gp": 4.0}, name="a").axes
    assert [text.get_text() for text in cdf_axes.get_legend().texts] == ["auto: 1.00 m", "knn: 3.00 m"]
    [bar_axes] = draw_comparison({}, {"auto": 0.75}, {}, name="a").axes
    assert bar_axes.patches[0].get_width() == 25


def test_floor_without_readings_has_panel():
    _, survey, predict = make_site(floor_count=2)
    rssi_dbm = np.where(survey.points.zone[:, None], np.nan, survey.scans.to_dense())
    survey = replace(survey, scans=survey.scans.from_dense(survey.scans.transmitters, rssi_dbm))
    figure = draw_map(survey, predict, "strongest", [0, 1], name="a")
    assert "floor 1" in [axes.get_title("left") for axes in figure.axes]
