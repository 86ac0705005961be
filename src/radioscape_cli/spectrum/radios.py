"""`radioscape radios` and `radioscape plan`."""

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from radioscape.errors import InputError
from radioscape_cli.messages import escape_unprintable, print_message
from radioscape_cli.options import create_client, json_option, server_option
from radioscape_cli.spectrum.radio_options import PlanOptions, center_option, plan_options

if TYPE_CHECKING:
    from radioscape.scheduling.hopping import Plan
    from radioscape.spectrum.radios.discovery import RadioInfo
    from radioscape.v1.plans_pb2 import GetPlanResponse

_SENSOR_IDLE_TIMEOUT_S = 3.0  # a sensor that has not reported for this long is not waited for
_POLL_INTERVAL_S = 0.1
_PLAN_APPLY_TIMEOUT_S = 5.0


@click.command("radios")
@click.argument("address_filter", metavar="[RADIO]", default="")
@json_option("Print a line of JSON per radio.")
def radios_command(address_filter: str, as_json: bool) -> None:
    """List the radios that SoapySDR finds, with their capabilities.

    RADIO filters the search, such as soapy:driver=hackrf. Without it, some drivers also search the local network.
    """
    from radioscape.spectrum.radios.address import parse_address
    from radioscape.spectrum.radios.discovery import describe_missing_driver, list_radios

    if not (radios := list_radios(address_filter)):
        hint = "each kind needs its SoapySDR module, such as Debian's soapysdr-module-hackrf"
        print_message(f"no radio was found; {describe_missing_driver(parse_address(address_filter)) or hint}")
    for radio in radios:
        click.echo(
            json.dumps(_encode_radio(radio)) if as_json else "\n".join(map(escape_unprintable, _format_radio(radio)))
        )


def _format_radio(radio: "RadioInfo") -> Iterator[str]:
    from radioscape.spectrum.radios.discovery import format_ranges

    capabilities = radio.capabilities
    if capabilities is None:
        yield f"{radio.address}  {radio.label}"
        yield f"  It cannot be opened: {radio.error_message}"
        return
    yield f"{radio.address}  {radio.label}{'  (simulated)' * capabilities.simulated}"
    stage_gains = (f"{name} {format_ranges(ranges)}" for name, ranges in capabilities.stage_gains_db.items())
    for label, text in {
        "Centre, MHz": format_ranges(capabilities.tuning_hz, 1e6),
        "Rate, MS/s": format_ranges(capabilities.sample_rates_hz, 1e6),
        "Gain, dB": format_ranges(capabilities.gains_db),
        "Stages, dB": ", ".join(stage_gains),
        "Antennas": ", ".join(capabilities.antennas),
        "Samples": f"{capabilities.native_format}, full scale {capabilities.full_scale:g}",
    }.items():
        yield f"  {label:13}{text or '-'}"


@click.command("plan")
@click.argument("sensor")
@center_option
@plan_options
@json_option("Print the GetPlanResponse as JSON.")
@server_option
def plan_command(sensor: str, center_hz: float | None, hopping: PlanOptions, as_json: bool, server: str | None) -> None:
    """Show or change the tuning plan of a running sensor.

    Without --center or --band, unset options retain their current values.
    """
    from radioscape.rpc.plans import decode_plan
    from radioscape_cli.output import format_json_line

    plans = create_client(server).plans
    response = plans.get(sensor)
    if plan := hopping.build_plan(center_hz, decode_plan(response.state.plan)):
        plans.set(sensor, plan)
        deadline_s = time.monotonic() + _PLAN_APPLY_TIMEOUT_S
        while _is_pending(response := plans.get(sensor)) and time.monotonic() < deadline_s:
            time.sleep(_POLL_INTERVAL_S)
        if response.state.HasField("refusal"):
            raise InputError(f"the sensor {sensor} keeps its old plan: {response.state.refusal.cause}")
    if as_json:
        click.echo(format_json_line(response))
        return
    state_text = "not yet taken up" if _is_pending(response) else "running"
    if response.silent_s >= _SENSOR_IDLE_TIMEOUT_S:
        state_text = f"the sensor has been silent for {response.silent_s:,.0f} s"
    click.echo(f"{sensor}: {_describe_plan(decode_plan(response.state.plan))} ({state_text})")
    if response.state.HasField("refusal"):
        rejection = response.state.refusal
        click.echo(escape_unprintable(f"It refused {_describe_plan(decode_plan(rejection.plan))}: {rejection.cause}"))


def _is_pending(response: "GetPlanResponse") -> bool:
    return response.state.running != response.state.plan and response.silent_s < _SENSOR_IDLE_TIMEOUT_S


def _describe_plan(plan: "Plan") -> str:
    if plan.mode == "fixed":
        return f"fixed at {(plan.low_hz + plan.high_hz) / 2e6:g} MHz"
    phrases = [f"{plan.mode} over {plan.low_hz / 1e6:g} to {plan.high_hz / 1e6:g} MHz"]
    phrases += [f"dwell {1e3 * plan.dwell_s:g} ms"] if plan.dwell_s else []
    phrases += [f"revisit within {plan.revisit_s:g} s"] if plan.revisit_s else []
    return ", ".join(phrases)


def _encode_radio(radio: "RadioInfo") -> dict[str, object]:
    """Return the object that `radios --json` prints."""
    capabilities = radio.capabilities
    return {
        "address": radio.address,
        "label": radio.label,
        "abilities": None
        if capabilities is None
        else {
            "tuning_hz": capabilities.tuning_hz,
            "sample_rates_hz": capabilities.sample_rates_hz,
            "bandwidths_hz": capabilities.bandwidths_hz,
            "gains_db": capabilities.gains_db,
            "antennas": capabilities.antennas,
            "native_format": capabilities.native_format,
            "full_scale": capabilities.full_scale,
            "simulated": capabilities.simulated,
            "stage_gains_db": capabilities.stage_gains_db,
        },
        "problem": radio.error_message,
    }
