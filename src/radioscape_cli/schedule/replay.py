"""`radioscape schedule replay` and `simulate`."""

import json
import math
from pathlib import Path

import click

from radioscape._core.filesystem import check_output_path, write_atomically
from radioscape.errors import InputError
from radioscape_cli.messages import print_message
from radioscape_cli.options import (
    FILE,
    duration_option,
    get_table_options,
    json_option,
    prefix_errors_with_paths,
    seed_option,
    sheet_option,
)


@click.command("replay")
@click.argument("fleet_file", metavar="FLEET", type=FILE)
@click.argument("sightings", type=FILE)
@duration_option("--timeout", "30s", "1ms", "24h", "The idle timeout of the fixed-timeout baseline.")
@click.option("--picture", "plot_path", type=FILE, help="Plot the timeline in a PNG, PDF or SVG file.")
@sheet_option
@json_option("Print one JSON object.")
def replay_command(
    fleet_file: Path, sightings: Path, timeout_s: float, plot_path: Path | None, sheet: str | None, as_json: bool
) -> None:
    """Estimate a fleet's energy saving from logged sightings."""
    from radioscape.scheduling.fleet import read_fleet

    fleet = read_fleet(fleet_file)  # before the slow imports

    from radioscape._core.csv_output import OutputColumn
    from radioscape.scheduling.replay import read_sightings, replay_sightings
    from radioscape_cli.output import print_table

    if plot_path:
        from radioscape._core.plot_style import check_plot_path, save_figure
        from radioscape.scheduling.plotting import draw_replay

        check_plot_path(plot_path, [fleet_file, sightings])
    sighting_log = read_sightings(sightings, sheet, **get_table_options())
    with prefix_errors_with_paths([str(sightings)]):
        result = replay_sightings(fleet, sighting_log, timeout_s)
    has_band_limits = any(receiver.bands_hz for receiver in fleet.receivers)
    if has_band_limits and any(math.isnan(signal.low_hz) for signal in sighting_log.times_s):
        print_message("some signals have no frequency_hz, so any receiver is taken to tune them")
    rows = {
        "policy": result.policy,
        "always_on": result.always_on,
        "timeout": result.timeout,
        "optimum": result.optimum,
    }
    if as_json:
        metrics = {
            name: {"joules": row.joules, "saving": row.saving, "covered": row.coverage, "wakes": row.wake_count}
            for name, row in rows.items()
        }
        metadata = {
            "duration_s": result.span_s[1] - result.span_s[0],
            "timeout_s": timeout_s,
            "simulated": sighting_log.simulated,
        }
        click.echo(json.dumps(metrics.pop("policy") | metrics | metadata))
    else:
        if sighting_log.simulated:
            print_message("the sightings are simulated")
        print_table(
            [
                OutputColumn(
                    "schedule", ["this policy", "always on", f"{timeout_s:g} s time-out", "optimum with hindsight"]
                ),
                OutputColumn("energy_wh", [row.joules / 3600 for row in rows.values()], 1),
                OutputColumn("saving_percent", [100 * row.saving for row in rows.values()], 1),
                OutputColumn("covered_percent", [100 * row.coverage for row in rows.values()], 2),
                OutputColumn("wakes", [row.wake_count for row in rows.values()], 0),
            ]
        )
    if plot_path:
        save_figure(draw_replay(fleet, result, timeout_s, sightings.name, sighting_log.simulated), plot_path)
        print_message(f"wrote {plot_path}")


@click.command("simulate")
@click.argument("fleet_file", metavar="FLEET", type=FILE)
@click.argument("sightings", type=FILE)
@duration_option("--duration", "24h", "2h", "240h", "The time that the sightings cover.")
@seed_option
def simulate_command(fleet_file: Path, sightings: Path, duration_s: float, seed: int) -> None:
    """Write a fleet and simulated sightings to replay.

    The fleet is the reference fleet of six receivers.
    """
    import numpy as np

    from radioscape._core.csv_output import write_csv
    from radioscape.scheduling.simulator import build_sightings_table, format_reference_fleet, simulate_day

    if fleet_file.resolve() == sightings.resolve():
        raise InputError(f"{sightings}: it is named twice; FLEET and SIGHTINGS must be different files")
    for path in (fleet_file, sightings):
        check_output_path(path)
        if path.exists():
            raise InputError(f"{path}: it exists already; remove it, or give another name")
    table = build_sightings_table(simulate_day(np.random.default_rng(seed), duration_s=duration_s)[0])
    write_csv(table, sightings)
    with write_atomically(fleet_file) as temporary_path:
        temporary_path.write_text(format_reference_fleet())
    print_message(f"wrote {fleet_file}, and {len(table[0].values):,} simulated sightings to {sightings}")


COMMANDS = (replay_command, simulate_command)
