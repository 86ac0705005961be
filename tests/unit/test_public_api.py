"""The flat API, on simulated data. The commands' output is the reference for each DataFrame."""

import ast
import inspect
import io
import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

import radioscape
from radioscape.radiomap.localization.smoothing import smooth_fixes
from radioscape_cli import main

MAX_REPR_LENGTH = 120


def run_command(*arguments):
    result = CliRunner().invoke(main.radioscape, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_matches_csv(dataframe, csv_text, tolerance=1e-3):
    expected = pd.read_csv(io.StringIO(csv_text), dtype={"floor": str, "room": str})
    pd.testing.assert_frame_equal(dataframe, expected, check_dtype=False, rtol=0, atol=tolerance)


def render_figure(figure):
    """Draw the figure, and return its title."""
    assert isinstance(figure, Figure)
    figure.draw_without_rendering()
    return figure.get_suptitle()


def make_survey(kind):
    """Return a DataFrame of four transmitters under log-distance path loss."""
    rng = np.random.default_rng(0)
    xy_m = rng.uniform(0, 20, (40, 2))
    transmitters_m = np.array([[0, 0], [20, 0], [0, 20], [20, 20]])
    distance_m = np.linalg.norm(xy_m[:, None] - transmitters_m, axis=2)
    rssi_dbm = (-35 - 25 * np.log10(distance_m + 1) + rng.normal(0, 1, distance_m.shape)).round()
    positions = {
        "meters": {"x_m": xy_m[:, 0], "y_m": xy_m[:, 1]},
        "floors": {"x_m": xy_m[:, 0], "y_m": xy_m[:, 1], "floor": np.arange(40) % 2 + 1},
        "degrees": {"latitude": 48 + xy_m[:, 1] / 111e3, "longitude": 11 + xy_m[:, 0] / 74e3},
        "rooms": {"room": np.where(xy_m[:, 0] < 10, "west", "east")},
    }[kind]
    return pd.DataFrame(positions | {f"ap{index + 1}": column for index, column in enumerate(rssi_dbm.T)})


@pytest.fixture(scope="module")
def radio_map():
    return radioscape.build_map(make_survey("meters"))


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "band"
    run_command("simulate", path, "--rate", "10M", "--center", "2425M", "--signals", "zigbee,bluetooth")
    return path.with_suffix(".sigmf-meta")


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    run_command("track", "simulate", directory)
    return directory


@pytest.fixture(scope="module")
def tracker(site_directory):
    return radioscape.calibrate(pd.read_csv(site_directory / "nodes.csv"), pd.read_csv(site_directory / "empty.csv"))


def test_import_loads_no_dependency_or_submodule():
    code = "import sys; before = {*sys.modules}; import radioscape; dir(radioscape); print(*{*sys.modules} - before)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60).stdout
    assert [name for name in output.split() if name.split(".")[0] not in sys.stdlib_module_names] == ["radioscape"]


def test_all_matches_type_checker_imports_and_runtime_objects():
    tree = ast.parse(Path(radioscape.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "radioscape" in node.module]
    module_by_name = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(module_by_name) == sorted(radioscape.__all__)
    for name, module_name in module_by_name.items():
        assert getattr(radioscape, name) is getattr(sys.modules[module_name], name)
    assert set(dir(radioscape)) == {*radioscape.__all__, "__version__"}


def test_unknown_attribute_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'clasify'"):
        radioscape.clasify  # noqa: B018


def test_version_matches_command():
    assert radioscape.__version__ in run_command("--version").split()


@pytest.mark.parametrize("name", radioscape.__all__)
def test_docstring_names_every_parameter(name):
    definition = getattr(radioscape, name)
    assert definition.__doc__
    assert not definition.__doc__.startswith(f"{name}(")  # the default of a dataclass
    if inspect.isfunction(definition):
        parameters = inspect.getdoc(definition).partition("Parameters\n")[2].partition("Returns\n")
        assert parameters[1]
        assert [name for name in inspect.signature(definition).parameters if name not in parameters[0]] == []


def test_classify_gives_same_bursts_for_array_path_and_recording(recording_path):
    recording = radioscape.open_recording(recording_path)
    samples = radioscape.read_samples(recording)
    expected = radioscape.classify(recording).to_dataframe()
    assert "zigbee" in set(expected["technology"])
    pd.testing.assert_frame_equal(radioscape.classify(str(recording_path)).to_dataframe(), expected)
    actual = radioscape.classify(samples, sample_rate_hz=10e6, center_hz=2425e6).to_dataframe()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-2)


def test_bursts_dataframe_matches_command_json(recording_path):
    expected = pd.DataFrame(json.loads(run_command("classify", "--json", recording_path))["bursts"])
    actual = radioscape.classify(recording_path).to_dataframe()
    pd.testing.assert_frame_equal(actual, expected.fillna(np.nan), check_dtype=False, rtol=0, atol=0.51)


def test_classification_without_bursts_has_same_columns_and_plots(recording_path):
    result = radioscape.classify(np.zeros(100_000, np.complex64), sample_rate_hz=10e6)
    assert result.to_dataframe().empty
    assert list(result.to_dataframe()) == list(radioscape.classify(recording_path).to_dataframe())
    assert "0 bursts" in render_figure(result.plot())


def test_classification_plots_boxes_and_optional_spectrogram(recording_path):
    result = pickle.loads(pickle.dumps(radioscape.classify(recording_path)))
    figure = result.plot()
    assert "simulated" in render_figure(figure)
    assert sum(len(boxes.get_paths()) for boxes in figure.axes[0].collections) == len(result.bursts)
    samples = radioscape.read_samples(radioscape.open_recording(recording_path))
    assert result.plot(samples).axes[0].get_ylim() == pytest.approx((2420e6, 2430e6), abs=1e5)


@pytest.mark.parametrize("kind", ["meters", "floors", "degrees", "rooms"])
def test_fixes_dataframe_matches_command_csv(kind, tmp_path):
    survey = make_survey(kind)
    scans = survey.filter(like="ap").head(6).reindex(range(7))  # the last scan is empty
    scans["time_s"] = range(7)
    scans.to_csv(tmp_path / "scans.csv", index=False)
    radio_map = radioscape.build_map(survey)
    radio_map.save(tmp_path / "site.map")
    fixes = radio_map.locate(scans)
    assert repr(fixes) == "<Fixes: 6 of 7 scans located>"
    assert_matches_csv(fixes.to_dataframe(), run_command("locate", tmp_path / "site.map", tmp_path / "scans.csv"))
    assert list(smooth_fixes(fixes).to_dataframe()) == list(fixes.to_dataframe())
    assert "6 of 7" in render_figure(fixes.plot())
    assert "6 of 7" in render_figure(replace(fixes, survey=None).plot())


def test_build_map_gives_same_map_for_dataframe_path_and_survey(radio_map, tmp_path):
    survey = make_survey("meters")
    assert radioscape.build_map(radioscape.read_survey(survey)).to_bytes() == radio_map.to_bytes()
    survey.to_csv(tmp_path / "survey.csv", index=False)
    assert radioscape.build_map(tmp_path / "survey.csv").accuracy.mean_m == pytest.approx(
        radio_map.accuracy.mean_m, 1e-2
    )


def test_locate_matches_dataframe_columns_by_name_and_array_columns_by_index(radio_map):
    scans = make_survey("meters")[list(radio_map.transmitters)]
    expected = radio_map.locate(radioscape.read_scans(scans)).to_dataframe()
    pd.testing.assert_frame_equal(radio_map.locate(scans.iloc[:, ::-1]).to_dataframe(), expected)
    pd.testing.assert_frame_equal(radio_map.locate(scans.to_numpy()).to_dataframe(), expected)


def test_missing_dbm_applies_to_survey_and_scans_dataframes():
    survey = make_survey("meters")
    survey.loc[::4, "ap1"] = -88
    radio_map = radioscape.build_map(survey, missing_dbm=-88)
    assert np.isnan(radio_map.survey.scans.to_dense()[:, 0]).sum() == 10
    assert radio_map.locate(pd.DataFrame({"ap1": [-88], "ap2": [-88]})).to_dataframe()["x_m"].isna().all()


@pytest.mark.parametrize("value", ["level", "sigma", "heard"])
def test_levels_dataframe_matches_command_csv(radio_map, tmp_path, value):
    points = pd.DataFrame({"x_m": [2.0, 10.0, 17.0], "y_m": [3.0, 10.0, 5.0]})
    points.to_csv(tmp_path / "points.csv", index=False)
    radio_map.save(tmp_path / "site.map")
    csv_text = run_command("map", "predict", tmp_path / "site.map", tmp_path / "points.csv", "--value", value)
    for argument in (points, points.to_numpy(), tmp_path / "points.csv"):
        assert_matches_csv(radio_map.predict(argument).to_dataframe(value), csv_text, 1e-2)


def test_map_and_levels_plot_selected_transmitter(radio_map):
    levels = radio_map.predict(np.array([[2, 3], [10, 10]]), ["ap3", "ap2"])
    figure = levels.plot("ap2")
    assert "ap2" in render_figure(figure)
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array(), levels.to_dataframe()["ap2"])
    assert "strongest" in render_figure(levels.plot())
    assert radio_map.plot("AP2").axes[0].get_title("left") == "ap2"


@pytest.mark.parametrize("array", [np.zeros(4), np.zeros((2, 3)), np.zeros((2, 4), complex), np.full((2, 2), "a")])
def test_array_of_wrong_shape_or_dtype_raises_input_error(radio_map, array):
    with pytest.raises(radioscape.InputError, match=r"scans must be real numbers of shape \(scans, 4\)"):
        radio_map.locate(array)
    with pytest.raises(radioscape.InputError, match=r"points must be real numbers of shape \(points, 2\)"):
        radio_map.predict(array)


def test_predict_rejects_array_for_map_with_several_floors():
    with pytest.raises(radioscape.InputError, match="several zones"):
        radioscape.build_map(make_survey("floors")).predict(np.zeros((1, 2)))


def test_tracks_dataframe_matches_command_csv(tracker, site_directory, tmp_path):
    links = pd.read_csv(site_directory / "test.csv").head(100)
    links.to_csv(tmp_path / "links.csv", index=False)
    tracker.save(tmp_path / "site.tracker")
    tracks = tracker.run(links)
    assert len(tracks.to_dataframe())
    assert_matches_csv(
        tracks.to_dataframe(), run_command("track", "run", tmp_path / "site.tracker", tmp_path / "links.csv")
    )
    pd.testing.assert_frame_equal(tracker.run(tmp_path / "links.csv").to_dataframe(), tracks.to_dataframe())
    assert "simulated" in render_figure(tracks.plot())
    assert "simulated" in render_figure(tracker.plot())


def test_tracks_of_empty_site_have_columns_and_plot(tracker, site_directory):
    tracks = tracker.run(site_directory / "empty.csv")
    assert tracks.to_dataframe().empty
    assert list(tracks.to_dataframe()) == ["time_s", "track", "x_m", "y_m"]
    assert "0 positions" in render_figure(tracks.plot())


def test_calibrate_reads_walk_and_positions_from_paths(site_directory):
    paths = [site_directory / f"{name}.csv" for name in ("nodes", "empty", "walk", "walk_positions")]
    assert radioscape.calibrate(*paths).report.is_tested


def test_repr_is_one_short_line(radio_map, tracker, site_directory):
    frames = radioscape.read_links(site_directory / "test.csv", tracker.nodes)[:20]
    recording = radioscape.from_samples(np.zeros(100_000, np.complex64), 10e6, 2425e6)
    survey = radio_map.survey
    values = [recording, radioscape.classify(recording), radioscape.load_model("ism")]
    values += [radio_map, survey, survey.scans, survey.points, radio_map.predict(survey.points)]
    values += [tracker, tracker.nodes, frames, tracker.run(frames), next(tracker.start().feed(frames))]
    for value in values:
        assert repr(value).startswith(f"<{type(value).__name__}")
        assert len(repr(value)) <= MAX_REPR_LENGTH


@pytest.mark.parametrize("value", [None, 3, [1, 2], {"x_m": [1]}, b"survey.csv", io.StringIO("x_m")])
def test_unsupported_type_raises_type_error_naming_parameter(radio_map, tracker, value):
    functions_by_parameter = {
        "recording": [radioscape.classify, radioscape.read_samples],
        "source": [radioscape.open_recording],
        "path": [radioscape.open_map, radioscape.open_tracker],
        "survey": [radioscape.build_map],
        "scans": [radio_map.locate],
        "points": [radio_map.predict],
        "nodes": [
            lambda nodes: radioscape.calibrate(nodes, "empty.csv"),
            lambda nodes: radioscape.read_links("-", nodes),
        ],
        "empty": [lambda empty: radioscape.calibrate(tracker.nodes, empty)],
        "frames": [tracker.run, lambda frames: next(tracker.start().feed(frames))],
        "path_or_name": [radioscape.load_model],
        "like": [lambda like: radioscape.read_points("points.csv", like)],
        "the table": [radioscape.read_survey, radioscape.read_scans, radioscape.read_nodes, radioscape.read_positions],
    }
    for parameter_name, functions in functions_by_parameter.items():
        for function in functions:
            with pytest.raises(TypeError, match=f"^{parameter_name} must be .*, got {type(value).__name__}$"):
                function(value)


@pytest.mark.parametrize("parameter_name", ["sample_rate_hz", "center_hz"])
def test_frequency_as_text_raises_type_error_naming_parameter(recording_path, parameter_name):
    for recording in (np.zeros(1000, np.complex64), recording_path):
        with pytest.raises(TypeError, match=f"^{parameter_name} must be a number, got str$"):
            radioscape.classify(recording, **{"sample_rate_hz": 10e6, parameter_name: "10M"})


def test_read_scans_rejects_map_as_survey(radio_map):
    with pytest.raises(TypeError, match=r"like must be a Survey, such as RadioMap\.survey, got RadioMap"):
        radioscape.read_scans(make_survey("meters"), like=radio_map)


def test_report_repr_omits_blind_map(tracker):
    assert len(repr(tracker.report)) <= MAX_REPR_LENGTH


def test_fixes_plot_draws_every_fix_but_limits_radius_circles(radio_map):
    axes = radio_map.locate(pd.concat([make_survey("meters")] * 10)).plot().axes[0]
    assert len(axes.lines[-1].get_xdata()) == 400
    assert len(axes.collections[0].get_offsets()) == 20


def test_classify_rejects_missing_positional_or_redundant_sample_rate():
    samples = np.zeros(100_000, np.complex64)
    with pytest.raises(TypeError, match="sample_rate_hz is required"):
        radioscape.classify(samples)
    with pytest.raises(TypeError, match="sample_rate_hz is keyword-only"):
        radioscape.classify(samples, 10e6)
    with pytest.raises(TypeError, match="a Recording has its own"):
        radioscape.classify(radioscape.from_samples(samples, 10e6), sample_rate_hz=20e6)
