"""Building radio maps, locating, interpolating, exporting, and the mapper's gRPC methods."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle

import grpc
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import RBFInterpolator
from scipy.optimize import least_squares
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.impute import IterativeImputer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from radioscape._core.csv_output import write_csv
from radioscape._core.plot_style import save_figure
from radioscape.radiomap.building import build_map, fit_locator
from radioscape.radiomap.comparison import compare as compare_methods
from radioscape.radiomap.emitters import find_emitters
from radioscape.radiomap.export import build_grid_table, build_point_columns, build_rssi_columns, write_geojson
from radioscape.radiomap.grid import build_grid
from radioscape.radiomap.interpolation import interpolate
from radioscape.radiomap.localization.ensemble import PRIOR_WEIGHTS
from radioscape.radiomap.localization.smoothing import smooth_fixes
from radioscape.radiomap.maps import open_map
from radioscape.radiomap.plotting.heatmap import draw_map
from radioscape.radiomap.sensing.emitters import PathLossLocator
from radioscape.radiomap.sensing.sensors import Sensors
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.suggestions import suggest_positions
from radioscape.radiomap.survey import Origin, Points
from radioscape.v1.mapper_pb2 import LocateRequest
from radioscape.v1.mapper_pb2_grpc import MapperServiceStub
from tools.benchmarks.timing import cpu_timer, feature, measure_cpu_times_s, measure_time_s, target
from tools.testing.measurement import run_command
from tools.testing.processes import Platform

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class SurveyedSite:
    """A simulated site with five scans per surveyed position. Its map is built on first use."""

    def __init__(self, directory, seed, size_m, transmitter_count, floor_count, position_count):
        rng = np.random.default_rng(seed)
        self._directory = directory
        self.site = simulate_site(rng, size_m, transmitter_count, floor_count)
        self.survey = self.site.simulate_survey(position_count, rng, 5)

    @cached_property
    def radio_map(self):
        return build_map(self.survey)

    @cached_property
    def map_path(self):
        self.radio_map.save(self._directory / "site.map")
        return self._directory / "site.map"

    def simulate_scans(self, rng, scan_count):
        return self.site.simulate_survey(scan_count, rng, 1).scans


@pytest.fixture(scope="module")
def office(tmp_path_factory, pytestconfig):
    return SurveyedSite(tmp_path_factory.mktemp("office"), pytestconfig.option.input_seed, (120, 60), 120, 3, 400)


@pytest.fixture(scope="module")
def floor(tmp_path_factory, pytestconfig):
    return SurveyedSite(tmp_path_factory.mktemp("floor"), pytestconfig.option.input_seed, (60, 30), 12, 1, 150)


@pytest.fixture(scope="module")
def maps(server, office, floor):
    """Return the client's map API, with the sites `office` and `floor` uploaded."""
    server.client.maps.upload("office", office.radio_map)
    server.client.maps.upload("floor", floor.radio_map)
    return server.client.maps


@pytest.fixture
def scans(office, rng, size):
    return office.simulate_scans(rng, size)


@pytest.fixture
def scaled_survey(rng, size):
    """Return a survey of `size` RSSI values: 5 scans per 40 m², and one transmitter per 12 positions."""
    position_count = round((size * 12 / 5) ** 0.5)
    side_m = (20 * position_count) ** 0.5
    return simulate_site(rng, (2 * side_m, side_m), round(position_count / 12)).simulate_survey(position_count, rng, 5)


@pytest.fixture
def knn_map(tmp_path, rng, size):
    """Return a map of `size` transmitters, also saved as site.map."""
    radio_map = build_map(simulate_site(rng, (40, 25), size).simulate_survey(60, rng, 5), "knn")
    radio_map.save(tmp_path / "site.map")
    return radio_map


def write_table(directory, points=None, scans=None, decimals=0):
    columns = build_point_columns(points) if points else []
    columns += build_rssi_columns(scans.transmitters, scans.to_dense(), decimals) if scans else []
    write_csv(columns, directory / "table.csv")
    return directory / "table.csv"


def split_scans(scans):
    return [scans[row : row + 1] for row in range(len(scans))]


def fill_missing_rssi(scans):
    return np.nan_to_num(scans.to_dense(), nan=-105)


def fit_knn(survey):
    model = KNeighborsRegressor(algorithm="brute", metric="manhattan")
    return model.fit(fill_missing_rssi(survey.scans), survey.points.xy_m)


def build_knn_baseline(survey, scans):
    return partial(fit_knn(survey).predict, fill_missing_rssi(scans))


def fit_mlp(survey, step_count=1500, batch_size=128):
    """Fit scikit-learn's MLP with the library's layers, batch size and step count."""
    epochs = int(np.ceil(step_count / np.ceil(len(survey) / batch_size)))
    model = MLPRegressor(hidden_layer_sizes=(128, 128), batch_size=batch_size, max_iter=epochs, n_iter_no_change=epochs)
    features = fill_missing_rssi(survey.scans)
    return make_pipeline(StandardScaler(), model).fit(features, survey.points.xy_m.astype(np.float32))


def average_by_position(survey):
    return pd.DataFrame(survey.scans.to_dense()).groupby(list(survey.points.xy_m.T)).mean()


def split_by_transmitter(survey):
    """Yield the positions where each transmitter was detected, and its mean RSSI there."""
    for _, rssi_dbm in average_by_position(survey).items():
        detected_dbm = rssi_dbm.dropna()
        yield np.array(detected_dbm.index.tolist()), detected_dbm.to_numpy()


def fit_gaussian_process(xy_m, rssi_dbm):
    kernel = ConstantKernel() * Matern(10, nu=0.5) + WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel, normalize_y=True).fit(xy_m, rssi_dbm)


def fit_path_loss(xy_m, rssi_dbm):
    def predict(parameters, query_m):
        return parameters[2] - 5 * parameters[3] * np.log10(np.sum((query_m - parameters[:2]) ** 2, 1) + 1.5**2)

    initial = *xy_m[rssi_dbm.argmax()], rssi_dbm.max(), 2
    return partial(predict, least_squares(lambda parameters: predict(parameters, xy_m) - rssi_dbm, initial).x)


# Each fits one transmitter's positions and RSSI, and returns a function of query positions.
BASELINE_INTERPOLATORS = {
    "gp": lambda *data: fit_gaussian_process(*data).predict,
    "knn": lambda *data: KNeighborsRegressor(5).fit(*data).predict,
    "idw": lambda *data: KNeighborsRegressor(8, weights=lambda distance: 1 / (distance**2 + 1e-9)).fit(*data).predict,
    "dct": partial(RBFInterpolator, smoothing=10),
    "path-loss": fit_path_loss,
}


@feature("values", 500, 15_000, rpcs="MapperService/BuildMap")
def test_build_map(compare, server, tmp_path, scaled_survey):
    def build_on_server():
        server.client.maps.add_survey("built", scaled_survey, replace=True)
        server.client.maps.build("built")

    path = write_table(tmp_path, scaled_survey.points, scaled_survey.scans)
    command = ["map", "build", path, "-o", tmp_path / "site.map"]
    compare(library=lambda: build_map(scaled_survey), command=command, grpc=build_on_server)


@feature("scans", 10, 2000, rpcs="IngestService/AddSurvey")
def test_add_survey(compare, server, office, rng, size):
    survey = office.site.simulate_survey(size // 10, rng)
    compare(grpc=lambda: server.client.maps.add_survey("stored", survey, replace=True))


@feature("transmitters", 3, 3)
def test_compare_methods(compare, rng, size):
    """With 900 positions each network is trained once; smaller surveys use up to four folds."""
    survey = simulate_site(rng, (250, 125), size).simulate_survey(900, rng, 1)
    compare(library=lambda: compare_methods(survey))


@feature("candidates", 20, 2000)
def test_suggest_positions(compare, floor, tmp_path, rng, size):
    candidates = floor.site.sample_points(size, rng)
    command = ["map", "suggest", floor.map_path, "--among", write_table(tmp_path, candidates)]
    compare(library=lambda: suggest_positions(floor.radio_map, 10, candidates), command=command)


@feature("transmitters", 3, 12)
def test_find_emitters(compare, tmp_path, knn_map):
    path = tmp_path / "site.map"
    compare(library=lambda: find_emitters(open_map(path)), command=["map", "emitters", path])


@feature("bursts", 1, 64)
def test_locate_emitters_by_path_loss(compare, rng, size):
    locator = PathLossLocator(Sensors(tuple("abcdef"), rng.uniform(0, 40, (6, 2)), np.zeros(6)))
    compare(library=partial(locator.locate, rng.normal(-50, 8, (size, 6))))


@feature("cells", 100, 5000)
@pytest.mark.parametrize("suffix", ["csv", "geojson"])
def test_export_grid(compare, floor, tmp_path, size, suffix):
    radio_map = floor.radio_map
    path = tmp_path / f"grid.{suffix}"
    cell_m = (np.prod(floor.site.size_m) / size) ** 0.5

    def export_grid():
        grid = build_grid(radio_map.survey, [0], size, cell_m)
        table = build_grid_table(partial(radio_map.predict, detected_only=True), grid, radio_map.transmitters)
        if suffix == "csv":
            write_csv(table, path)
        else:
            write_geojson(path, table, grid.centers.xy_m, Origin(52, 0), cell_m)

    command = ["map", "export", floor.map_path, "-o", path, "--cell", cell_m]
    compare(library=export_grid, command=command if suffix == "csv" else None)


@feature("transmitters", 1, 4)
def test_plot_map(compare, tmp_path, knn_map):
    predict = partial(knn_map.predict, detected_only=True)
    path = tmp_path / "map.png"
    compare(
        library=lambda: save_figure(draw_map(knn_map.survey, predict, "strongest", [0], name="site"), path),
        command=["map", "plot", tmp_path / "site.map", "-o", path],
    )


@feature(
    "cycles",
    1,
    1,
    rpcs="MapperService/UploadMap,ActivateMap,RollBackMap,ListSites,GetMap,DownloadMap,SetSensors,DeleteSite",
)
def test_manage_maps(compare, server, floor, rng, size):
    maps = server.client.maps
    radio_map = floor.radio_map
    sensors = Sensors(tuple("abc"), rng.uniform(0, 40, (3, 2)), np.zeros(3))

    def manage_maps():
        for _ in range(size):
            maps.upload("managed", radio_map)
            maps.upload("managed", replace(radio_map, missing_dbm=-110))
            maps.roll_back("managed")
            maps.activate("managed", maps.versions("managed")[-1].version)
            maps.download("managed", maps.describe("managed").map.version)
            maps.set_sensors("managed", sensors)
            maps.delete("managed")

    compare(grpc=manage_maps)


@feature("points", 10, 2000)
@pytest.mark.parametrize("method", [*BASELINE_INTERPOLATORS, "mice"])
def test_interpolate(compare, floor, rng, size, method):
    points = floor.site.sample_points(size, rng)

    def interpolate_with_baseline():
        if method != "mice":
            return [BASELINE_INTERPOLATORS[method](*data)(points.xy_m) for data in split_by_transmitter(floor.survey)]
        training_set = average_by_position(floor.survey).reset_index().to_numpy()
        queries = np.column_stack([points.xy_m, np.full((size, training_set.shape[1] - 2), np.nan)])
        return IterativeImputer().fit(training_set).transform(queries)

    compare(library=lambda: interpolate(floor.survey, points, method), baseline=interpolate_with_baseline)


@feature("points", 10, 2000, rpcs="MapperService/Predict", is_batch=True)
def test_predict_with_uncertainty(compare, maps, floor, tmp_path, rng, size):
    points = floor.site.sample_points(size, rng)
    models = [fit_gaussian_process(*data) for data in split_by_transmitter(floor.survey)]
    compare(
        library=lambda: floor.radio_map.predict(points),
        command=["map", "predict", floor.map_path, write_table(tmp_path, points)],
        grpc=lambda: maps.predict("floor", points),
        baseline=lambda: [model.predict(points.xy_m, return_std=True) for model in models],
    )


@feature("scans", 10, 500, rpcs="MapperService/LocateBatch", is_batch=True)
def test_locate_batch(compare, maps, office, tmp_path, scans):
    compare(
        library=lambda: office.radio_map.locate(scans),
        command=["locate", office.map_path, write_table(tmp_path, scans=scans)],
        grpc=lambda: maps.locate("office", scans),
        baseline=build_knn_baseline(office.survey, scans),
    )


@feature("scans", 10, 500)
@pytest.mark.parametrize("method", ["knn", "gp"])
def test_locate_with_ensemble_member(compare, office, scans, method):
    ensemble = office.radio_map.locator
    locator = replace(
        ensemble, weights=PRIOR_WEIGHTS[method], cell_predictions=None if method == "knn" else ensemble.cell_predictions
    )
    radio_map = replace(office.radio_map, locator=locator)
    radio_map.locate(scans[:1])  # builds the lookup tables
    compare(library=lambda: radio_map.locate(scans), baseline=build_knn_baseline(office.survey, scans))


@feature("scans", 10, 500)
def test_locate_with_12_transmitters(compare, floor, rng, size):
    scans = floor.simulate_scans(rng, size)
    compare(library=partial(floor.radio_map.locate, scans), baseline=build_knn_baseline(floor.survey, scans))


@pytest.fixture(scope="module")
def mlp_models(office):
    locator = fit_locator(office.radio_map.survey, "raw-mlp", np.random.default_rng(0))
    return replace(office.radio_map, locator=locator), fit_mlp(office.survey)


@feature("scans", 10, 500)
def test_locate_with_mlp(compare, mlp_models, scans):
    radio_map, model = mlp_models
    compare(library=lambda: radio_map.locate(scans), baseline=partial(model.predict, fill_missing_rssi(scans)))


@feature("values", 500, 15_000)
def test_train_mlp(compare, rng, scaled_survey):
    compare(library=lambda: fit_locator(scaled_survey, "raw-mlp", rng), baseline=lambda: fit_mlp(scaled_survey))


@feature("scans", 1, 50, rpcs="MapperService/Locate")
def test_locate_single_scans(compare, server, maps, office, scans):
    single_scans = split_scans(scans)
    model = fit_knn(office.survey)
    features = fill_missing_rssi(scans)
    rows = pd.DataFrame(scans.to_dense(), columns=scans.transmitters)
    requests = [LocateRequest(site="office", rssi_dbm=row.dropna().to_dict()) for _, row in rows.iterrows()]

    def locate_on_server():
        with grpc.insecure_channel(server.service.address) as channel:
            return list(map(MapperServiceStub(channel).Locate, requests))

    compare(
        library=lambda: list(map(office.radio_map.locate, single_scans)),
        grpc=locate_on_server,
        baseline=lambda: list(map(model.predict, features[:, None])),
    )


@feature("scans", 1, 50, rpcs="MapperService/StreamLocate")
def test_locate_stream(compare, maps, scans):
    single_scans = split_scans(scans)
    compare(grpc=lambda: list(maps.locate_stream("office", single_scans)))


@feature("scans", 10, 500, rpcs="IngestService/SendScans MapperService/Watch")
def test_send_scans_and_watch_fixes(compare, server, office, scans, size):
    maps = server.client.maps
    site = f"live-{size}"
    resume_token = "0"
    maps.upload(site, office.radio_map)
    scans = replace(scans, device=np.arange(size).astype(str))

    def send_and_wait():
        nonlocal resume_token
        remaining_fixes = size
        maps.send_scans(site, scans)
        with closing(maps.watch([site], resume_token=resume_token)) as responses:
            while remaining_fixes > 0:
                response = next(responses)
                resume_token = response.resume_token
                remaining_fixes -= sum(len(batch.fixes) for batch in response.batches)

    compare(grpc=send_and_wait)


@feature("fixes", 10, 1000)
def test_smooth_trajectory(compare, floor, rng, size):
    xy_m = (1 + np.sin(np.arange(size)[:, None] / (40, 25))) / 2 * floor.site.size_m
    fixes = floor.radio_map.locate(floor.site.simulate_scans(Points.from_xy(xy_m), rng).scans)
    compare(library=lambda: smooth_fixes(fixes))


def simulate_survey(size_m, transmitter_count, floor_count, position_count, scans_per_position):
    rng = np.random.default_rng(0)
    return simulate_site(rng, size_m, transmitter_count, floor_count).simulate_survey(
        position_count, rng, scans_per_position
    )


@pytest.fixture(scope="module")
def campus_build(tmp_path_factory, pytestconfig, dry_run):
    """Return the map of --survey, or of a simulated survey of UJIIndoorLoc's size, and its command's result."""
    directory = tmp_path_factory.mktemp("campus")
    path = pytestconfig.option.survey
    if path is None:
        survey = simulate_survey((40, 25), 8, 1, 50, 3) if dry_run else simulate_survey((500, 300), 520, 4, 933, 21)
        path = write_table(directory, survey.points, survey.scans, decimals=2)
    result = run_command(["map", "build", path, "--output", directory / "campus.map"])
    return open_map(directory / "campus.map"), result


@target
def test_build_time_and_memory(record, tmp_path, campus_build):
    room = simulate_survey((17.4, 10.75), 3, 1, 50, 10)
    path = write_table(tmp_path, room.points, room.scans, decimals=2)
    campus_result = campus_build[1]
    record("room_s", run_command(["map", "build", path, "--output", tmp_path / "room.map"]).wall_s, maximum=15)
    record("campus_s", campus_result.wall_s, maximum=180)
    record("campus_peak_mb", campus_result.peak_mb, maximum=2000)


@target
@cpu_timer
@pytest.mark.parametrize("area_factor", [10, 1], ids=["constant_density", "constant_area"])
def test_build_growth(benchmark, record, dry_run, area_factor):
    """The larger survey has ten times the positions, and `area_factor` times the area and the transmitters."""
    transmitter_count, position_count = (3, 10) if dry_run else (60, 400)
    small = simulate_survey((200, 100), transmitter_count, 1, position_count, 5)
    size_m = tuple(round(side_m * area_factor**0.5) for side_m in (200, 100))
    large = simulate_survey(size_m, area_factor * transmitter_count, 1, 10 * position_count, 5)
    build_small = partial(build_map, small)
    large_s, *small_s = measure_cpu_times_s(benchmark, partial(build_map, large), build_small, build_small, rounds=1)
    record("growth_ratio", large_s / min(small_s), maximum=15)


@target
@cpu_timer
def test_locate_speed(benchmark, record, campus_build):
    radio_map = campus_build[0]
    rng = np.random.default_rng(0)
    scans = radio_map.survey.scans[rng.choice(len(radio_map.survey), 1000)]
    scans.rssi_matrix.data += rng.normal(0, 4, scans.rssi_matrix.nnz).astype(np.float32)  # prevents exact matches
    single_scans = split_scans(scans)
    baseline = build_knn_baseline(radio_map.survey, scans)
    batch_s, sequential_s, knn_s = measure_cpu_times_s(
        benchmark,
        lambda: radio_map.locate(scans),
        lambda: list(map(radio_map.locate, single_scans)),
        baseline,
        rounds=2,
    )
    record("single_scan_ms", 1e3 * sequential_s / len(scans), maximum=2)
    record("batch_scans_per_s", len(scans) / batch_s)
    record("speedup_over_knn", knn_s / batch_s, minimum=2)


@pytest.fixture
def mapper(tmp_path, dry_run):
    """Return the map API of a dedicated mapper with the site `office`, its survey, and scans from other positions."""
    rng = np.random.default_rng(0)
    site = simulate_site(rng, (120, 60), 8 if dry_run else 120, 3)
    survey = site.simulate_survey(60 if dry_run else 400, rng, 5)
    scans = site.simulate_survey(20 if dry_run else 2000, rng).scans
    with Platform(tmp_path) as platform:
        maps = platform.client(platform.serve("ingest", "mapper", max_calls_per_s=1e6)).maps
        maps.add_survey("office", survey)
        maps.build("office")
        yield maps, survey, scans


def measure_times_ms(functions, inputs):
    """Return the time of each function on each input, in shape (inputs, functions). The calls are interleaved."""
    return 1e3 * np.array([[measure_time_s(partial(function, item)) for function in functions] for item in inputs])


@target
def test_locate_latency_through_grpc(record, mapper):
    maps, _, scans = mapper
    single_scans = split_scans(scans[:10_000:10])
    functions = maps.download("office").locate, partial(maps.locate, "office")
    with closing(maps.locate_stream("office", single_scans)) as responses:
        times_ms = measure_times_ms([*functions, lambda _: next(responses)], single_scans)
    library_ms, unary_ms, stream_ms = np.median(times_ms, axis=0)
    record("unary_median_ms", unary_ms, maximum=5)
    record("stream_median_ms", stream_ms)
    record("library_median_ms", library_ms)
    library_ms, grpc_ms = measure_times_ms(functions, [scans] * 5).min(axis=0)
    record("batch_grpc_to_library_ratio", grpc_ms / library_ms, maximum=1.25)
    record("batch_scans_per_s", 1e3 * len(scans) / grpc_ms)


@target
def test_locate_latency_during_build(record, mapper):
    maps, survey, scans = mapper
    single_scans = split_scans(scans[:10_000:10])
    locate = partial(maps.locate, "office")
    busy_ms = []
    record("idle_p99_ms", np.percentile(measure_times_ms([locate], single_scans), 99))
    maps.add_survey("office", survey[:-5], replace=True)
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(maps.build, "office")
        inputs = cycle(single_scans)
        while not build.done():
            busy_ms.append(1e3 * measure_time_s(partial(locate, next(inputs))))
        build.result()
    record("p99_ms", np.percentile(busy_ms, 99), maximum=20)
    record("median_ms", np.median(busy_ms))
    record("max_ms", max(busy_ms))
