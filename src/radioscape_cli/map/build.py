"""`radioscape map build`, `map simulate` and `map compare`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape._core.devices import DEVICES, describe_device, select_training_device
from radioscape._core.filesystem import check_archive_output, check_simulation_output, write_atomically
from radioscape.errors import InputError
from radioscape_cli.map.options import reading_options, rssi_format_option
from radioscape_cli.messages import format_count, print_message, show_stage_progress
from radioscape_cli.options import (
    FILE,
    FiniteFloatRange,
    check_choice,
    create_client,
    derive_name_from_path,
    get_table_options,
    json_option,
    output_option,
    prefix_errors_with_paths,
    seed_option,
    server_option,
)

if TYPE_CHECKING:
    from radioscape._core.csv_output import OutputColumn
    from radioscape.client.maps import MapsClient
    from radioscape.radiomap.comparison import Comparison
    from radioscape.radiomap.survey import Survey

MAX_SIMULATED_VALUES = 20_000_000  # RSSI values in a simulated survey
_TEST_SCAN_COUNT = 100

_Scores = dict[str, dict[str, float]]  # method name -> metric name -> value


@click.command("build")
@click.argument("surveys", metavar="SURVEY...", nargs=-1)
@output_option("The file to write. Optional with a server.", required=False, metavar="MAP")
@click.option("--overwrite", is_flag=True, help="Replace an existing output even if it is not a map.")
@click.option("--method", default="auto", show_default=True, metavar="NAME", help="A locator that `map compare` lists.")
@click.option("--site", metavar="NAME", help="The site on the server.  [default: the output's or survey's stem]")
@click.option("--append", is_flag=True, help="Append to the site's survey on the server; by default it is replaced.")
@click.option("--replace", is_flag=True, help="Replace the site's survey even if scans have been appended to it.")
@click.option(
    "--device",
    type=click.Choice(DEVICES),
    help="The device that trains a GAN method; auto uses a GPU if available.  [default: RADIOSCAPE_DEVICE, or cpu]",
)
@reading_options
@rssi_format_option
@server_option
def build_command(
    surveys: tuple[str, ...],
    output: Path | None,
    overwrite: bool,
    method: str,
    site: str | None,
    append: bool,
    replace: bool,
    device: str | None,
    missing_dbm: float | None,
    sheet: str | None,
    rssi_format: str,
    server: str | None,
) -> None:
    """Build a map from a survey, and report its accuracy.

    Multiple files are merged into one survey. With --site and no SURVEY, the server's stored survey is rebuilt.
    If the build fails, the site's survey is unchanged.
    """
    if not (surveys or site):
        raise click.MissingParameter(param_hint="'SURVEY...'", param_type="argument")
    if not server and (site or append or replace):
        raise click.UsageError("--site, --append and --replace need --server")
    if device and server:
        raise click.UsageError("--device cannot be used with --server, which selects its own device")
    if device and not method.endswith("gan"):
        raise click.UsageError("--device applies only to --method gan and paper-gan")
    if append and replace:
        raise click.UsageError("give --append or --replace, not both")
    if not (server or output):
        raise click.UsageError("give the file to write with --output")
    if output:
        check_archive_output(output, "map", overwrite, surveys)

    from radioscape.radiomap.building import METHODS, build_map
    from radioscape.radiomap.reading import read_survey
    from radioscape.radiomap.reference import DEFAULT_GAN_DEVICE
    from radioscape_cli.map.source import describe_accuracy, describe_survey

    check_choice(method, METHODS, "--method")
    if surveys:
        survey = read_survey(
            *surveys,
            missing_dbm=missing_dbm,
            sheet=sheet,
            is_addition=append,
            rssi_format=rssi_format,
            **get_table_options(),
        )
        click.echo(f"Read {describe_survey(survey)}")
    if server:
        maps = create_client(server).maps
        site = site or derive_name_from_path(output or surveys[0])
        if surveys:
            version = _build_with_survey(maps, site, survey, method, append, replace, missing_dbm)
        else:
            with show_stage_progress() as on_progress:
                version = maps.build(site, method, on_progress).version
        print_message(f"{site}@{version} is active")
        radio_map = maps.download(site, version)
    else:
        with show_stage_progress() as on_progress, prefix_errors_with_paths(surveys):
            radio_map = build_map(survey, method, on_progress, missing_dbm, device)
        if method.endswith("gan"):
            device_name = describe_device(select_training_device(device, DEFAULT_GAN_DEVICE))
            if device or device_name != "cpu":
                print_message(f"trained on {device_name}")
    if output:
        with write_atomically(output) as temporary_path:
            temporary_path.write_bytes(radio_map.to_bytes())
        print_message(f"wrote {output}")
    click.echo(describe_accuracy(radio_map))


def _build_with_survey(
    maps: "MapsClient", site: str, survey: "Survey", method: str, append: bool, replace: bool, missing_dbm: float | None
) -> int:
    """Update the survey and the map of `site` atomically, and return the new map version."""
    previous_count = 0
    with suppress(InputError):  # the site is new
        previous_count = maps.sites(site)[0].survey.scan_count
    response = maps.submit_survey(
        site, survey, method, replace=not append, protect_additions=not replace, missing_dbm=missing_dbm
    )
    if append and response.survey.replaces_map_survey:
        print_message(
            f"the site {site} has a pending survey that replaces its active map's, so the scans are added to that one"
        )
    with show_stage_progress() as on_progress:
        built_map = maps.wait_for_build(response.build, on_progress)
    scan_count_text = format_count(
        maps.sites(site)[0].survey.scan_count, "scan"
    )  # the map's own count omits stale scans
    if response.survey.was_repeated:
        print_message(f"the site {site} already has that survey, among its {scan_count_text}")
    else:
        replacement_text = f" in place of {previous_count:,}" if previous_count and not append else ""
        print_message(f"stored the survey of the site {site}, which now has {scan_count_text}{replacement_text}")
    return built_map.version


@click.command("simulate", context_settings={"show_default": True})
@click.argument("output", type=FILE)
@click.option("--scans", "scans_path", type=FILE, help=f"Also write {_TEST_SCAN_COUNT} test scans to this file.")
@click.option("--truth", "truth_path", type=FILE, help="Also write the true positions of the test scans to this file.")
@click.option(
    "--size",
    "size_m",
    type=FiniteFloatRange(1, 10_000),
    nargs=2,
    default=(17.4, 10.75),
    metavar="X Y",
    help="In metres.",
)
@click.option("--transmitters", "transmitter_count", type=click.IntRange(1, 5000), default=3)
@click.option("--floors", "floor_count", type=click.IntRange(1, 100), default=1)
@click.option("--positions", "position_count", type=click.IntRange(1), default=50, help="Total over all floors.")
@click.option("--scans-each", "scans_per_position", type=click.IntRange(1), default=10, help="Scans per position.")
@click.option("--overwrite", is_flag=True, help="Replace existing files even if they are not simulated.")
@seed_option
def simulate_command(
    output: Path,
    scans_path: Path | None,
    truth_path: Path | None,
    size_m: tuple[float, float],
    transmitter_count: int,
    floor_count: int,
    position_count: int,
    scans_per_position: int,
    overwrite: bool,
    seed: int,
) -> None:
    """Write a simulated survey to OUTPUT, as CSV."""
    paths = [path for path in (output, scans_path, truth_path) if path]
    for path in paths:
        check_simulation_output(path, overwrite)
    if len({path.resolve() for path in paths}) < len(paths):
        raise click.UsageError("OUTPUT, --scans and --truth must be different files")
    # Simulating the shadowing costs as much as ten scans per position.
    if position_count * max(scans_per_position, 10) * (transmitter_count + 3) > MAX_SIMULATED_VALUES:
        raise InputError(
            f"the survey is too large to simulate: it exceeds {MAX_SIMULATED_VALUES:,} RSSI values;"
            " reduce --positions, --scans-each or --transmitters"
        )

    import numpy as np

    from radioscape._core.csv_output import write_csv
    from radioscape.radiomap.export import build_point_columns, build_rssi_columns, build_simulated_columns
    from radioscape.radiomap.simulator import simulate_site

    rng = np.random.default_rng(seed)
    site = simulate_site(rng, size_m, transmitter_count, floor_count)
    survey = site.simulate_survey(position_count, rng, scans_per_position)
    test_survey = site.simulate_survey(_TEST_SCAN_COUNT, rng, 1)
    survey_table = build_point_columns(survey.points) + build_rssi_columns(site.names, survey.scans.to_dense(), 0)
    for output_path, source_survey, table in (
        (output, survey, survey_table),
        (scans_path, test_survey, build_rssi_columns(site.names, test_survey.scans.to_dense(), 0)),
        (truth_path, test_survey, build_point_columns(test_survey.points)),
    ):
        if output_path:
            write_csv(table + build_simulated_columns(source_survey, len(source_survey)), output_path)
            print_message(f"wrote {output_path}")


@click.command("compare")
@click.argument("surveys", metavar="SURVEY...", nargs=-1, required=True)
@click.option("--picture", "plot_path", type=FILE, help="Plot the errors in a PNG, PDF or SVG file.")
@json_option("Print one JSON object.")
@reading_options
@rssi_format_option
def compare_command(
    surveys: tuple[str, ...],
    plot_path: Path | None,
    as_json: bool,
    missing_dbm: float | None,
    sheet: str | None,
    rssi_format: str,
) -> None:
    """Compare all methods on held-out positions of a survey."""
    import orjson

    from radioscape._core.plot_style import check_plot_path, save_figure
    from radioscape.radiomap.comparison import compare
    from radioscape.radiomap.plotting.comparison import draw_comparison
    from radioscape.radiomap.reading import read_survey
    from radioscape_cli.map.source import describe_survey, get_zone_level
    from radioscape_cli.output import print_tables

    if plot_path:
        check_plot_path(plot_path, surveys)
    survey = read_survey(*surveys, missing_dbm=missing_dbm, sheet=sheet, rssi_format=rssi_format, **get_table_options())
    print_message(f"read {describe_survey(survey)}")
    with show_stage_progress() as on_progress, prefix_errors_with_paths(surveys):
        result = compare(survey, on_progress=on_progress)
    for name, reason in result.skipped.items():
        print_message(f"skipped {name}: {reason}")
    locators = _score_locators(result, has_zones=bool(get_zone_level(survey)))
    interpolators = {name: {"rmse_db": float(rmse_db)} for name, rmse_db in result.level_rmse_db.items()}
    if as_json:
        report = {"locators": locators, "interpolators": interpolators, "skipped": result.skipped}
        click.echo(orjson.dumps(report | {"simulated": survey.simulated}).decode())
    else:
        scores_by_kind = {"locator": locators, "interpolator": interpolators}
        print_tables(
            [_build_score_table(kind, kind_scores) for kind, kind_scores in scores_by_kind.items() if kind_scores]
        )
    if plot_path:
        scores = (result.errors_m, result.zone_hit, result.level_rmse_db)
        save_figure(draw_comparison(*scores, name=Path(surveys[0]).name, simulated=survey.simulated), plot_path)
        print_message(f"wrote {plot_path}")


def _score_locators(result: "Comparison", has_zones: bool) -> _Scores:
    """Return each locator's error statistics in metres and, if `has_zones`, its zone hit rate."""
    import numpy as np

    scores: _Scores = {method: {} for method in (*result.errors_m, *result.zone_hit)}
    for method, errors_m in result.errors_m.items():
        finite_errors_m = errors_m[np.isfinite(errors_m)].astype(float)
        if len(finite_errors_m):
            median_m, percentile_90_m = np.percentile(finite_errors_m, [50, 90]).tolist()
            mean_m = float(finite_errors_m.mean())
            rms_m = math.sqrt((finite_errors_m**2).mean())
            scores[method] = {
                "mean_m": mean_m,
                "median_m": median_m,
                "percentile_90_m": percentile_90_m,
                "rms_m": rms_m,
            }
    for method, hit_rate in result.zone_hit.items() if has_zones else ():
        scores[method]["zone_hit"] = float(hit_rate)
    return scores


def _build_score_table(name_column: str, scores: _Scores) -> "list[OutputColumn]":
    """Return `scores` as a table with one row per method, sorted from best to worst."""
    from radioscape._core.csv_output import OutputColumn

    def get_sort_key(name: str) -> float:
        metrics = scores[name]
        value = metrics.get("mean_m", metrics.get("rmse_db", -metrics.get("zone_hit", math.nan)))
        return math.inf if math.isnan(value) else value

    names = sorted(scores, key=get_sort_key)
    metric_names = dict.fromkeys(metric for metrics in scores.values() for metric in metrics)
    columns = [
        OutputColumn(metric, [scores[name].get(metric, math.nan) for name in names], 3) for metric in metric_names
    ]
    return [OutputColumn(name_column, names), *columns]
