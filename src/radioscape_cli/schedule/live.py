"""`radioscape schedule fleet`, `show`, `watch` and `override`: the schedule of a running platform."""

from contextlib import suppress
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape_cli.messages import escape_unprintable, format_count, print_message
from radioscape_cli.options import FILE, SECONDS, band_option, create_client, json_option, resume_option, server_option

if TYPE_CHECKING:
    from radioscape._core.csv_output import OutputTable
    from radioscape.v1.scheduler_pb2 import ReceiverStatus, Schedule

_AWAKE_BY_STATE = {"awake": True, "standby": False, "auto": None}


@click.command("fleet")
@click.argument("file", type=FILE, required=False)
@click.option("--reset-ledger", is_flag=True, help="Reset the energy counters to zero.")
@server_option
def set_fleet_command(file: Path | None, reset_ledger: bool, server: str | None) -> None:
    """Set a platform's receivers from a fleet file.

    Without FILE, print the current fleet.
    """
    from radioscape.scheduling.fleet import read_fleet_text

    schedule = create_client(server).schedule
    if file is None and reset_ledger:
        schedule.set_fleet(schedule.fleet().toml, reset_ledger=True)
        return print_message("the ledger starts again")
    if file is None:
        return click.echo("\n".join(map(escape_unprintable, schedule.fleet().toml.expandtabs().splitlines())))
    receivers = schedule.set_fleet(read_fleet_text(file), escape_unprintable(str(file)), reset_ledger).receivers
    count_text = format_count(len(receivers), "receiver")
    return print_message(f"the fleet has {count_text}; each needs its agent, `radioscape receiver NAME`")


@click.command("show")
@json_option("Print the Schedule as JSON.")
@server_option
def show_command(as_json: bool, server: str | None) -> None:
    """Show each receiver's assigned signal, and the energy saved."""
    from radioscape_cli.output import format_json_line, print_tables

    schedule = create_client(server).schedule.status()
    if schedule.stale:
        print_message(f"the schedule is stale: no leader has written for {schedule.age_s:.0f} s")
    if not schedule.HasField("perception_age_s"):
        print_message("no live sensor has looked at the air yet; recordings do not count")
    if as_json:
        click.echo(format_json_line(schedule))
    else:
        print_tables(_build_schedule_tables(schedule))


@click.command("watch")
@click.argument("receivers", nargs=-1)
@resume_option
@json_option("Print each response as a line of JSON.")
@server_option
def watch_command(receivers: tuple[str, ...], resume_token: str, as_json: bool, server: str | None) -> None:
    """Print orders as they are issued, until Ctrl-C.

    The current orders of RECEIVERS, or of all receivers, are printed first.
    """
    from radioscape.agent.agent import describe_order
    from radioscape_cli.output import format_json_line

    was_stale = False
    with suppress(KeyboardInterrupt):
        for response in create_client(server).schedule.watch(receivers, resume_token=resume_token):
            if response.missed:
                print_message("some orders before these are no longer kept")
            if response.stale and not was_stale:
                print_message("no orders are being given: the server has no fleet, or no leader")
            was_stale = response.stale
            if as_json:
                click.echo(format_json_line(response))
            for order in () if as_json else response.orders:
                timestamp = f"{order.time.ToDatetime(UTC).astimezone():%H:%M:%S.%f}"[:-3]
                click.echo(escape_unprintable(f"{timestamp}  {order.receiver}  {describe_order(order)}"))


@click.command("override")
@click.argument("receiver")
@click.argument("state", type=click.Choice(list(_AWAKE_BY_STATE)))
@click.option("--signal", "signal_name", help="The signal to receive while awake, such as wifi-6.")
@band_option("The signal's band edges, if the scheduler does not know its name.")
@click.option("--duration", "duration_s", type=SECONDS, help="The override's duration, such as 30min.  [default: none]")
@server_option
def override_command(
    receiver: str,
    state: str,
    signal_name: str | None,
    band_hz: tuple[float, float] | None,
    duration_s: float | None,
    server: str | None,
) -> None:
    """Force a receiver awake or onto standby.

    The state auto returns control to the scheduling policy.
    """
    from radioscape.v1.scheduler_pb2 import Signal

    signal = Signal(name=signal_name or "manual", low_hz=band_hz[0], high_hz=band_hz[1]) if band_hz else signal_name
    create_client(server).schedule.override(receiver, _AWAKE_BY_STATE[state], signal, duration_s)


def _build_schedule_tables(schedule: "Schedule") -> "list[OutputTable]":
    from radioscape._core.csv_output import OutputColumn

    receivers = schedule.receivers
    ledger = schedule.ledger
    return [
        [
            OutputColumn("receiver", [receiver.name for receiver in receivers]),
            OutputColumn(
                "state",
                ["awake" if receiver.order.awake or not receiver.order.id else "standby" for receiver in receivers],
            ),
            OutputColumn("signal", [receiver.order.signal.name for receiver in receivers]),
            OutputColumn("reason", [receiver.order.reason for receiver in receivers]),
            OutputColumn("agent", [_describe_agent(receiver) for receiver in receivers]),
        ],
        [
            OutputColumn("joules", [ledger.joules], 0),
            OutputColumn("always_on_joules", [ledger.always_on_joules], 0),
            OutputColumn("saving_percent", [100 * ledger.saving], 1),
            OutputColumn("power_w", [ledger.power_w], 1),
            OutputColumn("signal_s", [ledger.signal_s], 1),
            OutputColumn("missed_s", [ledger.missed_s], 1),
            OutputColumn("simulated", ["yes" if ledger.simulated else "no"]),
        ],
    ]


def _describe_agent(receiver: "ReceiverStatus") -> str:
    from radioscape.v1 import scheduler_pb2 as api

    if not receiver.HasField("report"):
        return "never heard"
    return {
        api.RECEIVER_HEALTH_FAILED: f"failed: {receiver.problem}",
        api.RECEIVER_HEALTH_UNACKNOWLEDGED: "does not acknowledge",
        api.RECEIVER_HEALTH_SILENT: "silent",
    }.get(receiver.health, "acknowledged" if receiver.acknowledged else "working")


COMMANDS = (set_fleet_command, show_command, watch_command, override_command)
