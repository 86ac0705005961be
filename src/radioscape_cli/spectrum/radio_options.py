"""Options for opening a live radio and setting its tuning plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from radioscape.spectrum.radios.address import parse_key_values
from radioscape_cli.messages import format_count, print_message
from radioscape_cli.options import HERTZ, SECONDS, band_option

if TYPE_CHECKING:
    from radioscape.perception.sensor import Sensor
    from radioscape.scheduling.hopping import Plan

_Command = Callable[..., None]


@dataclass(frozen=True)
class PlanOptions:
    """The values of --band, --plan, --dwell and --revisit."""

    band_hz: tuple[float, float] | None
    mode: str | None
    dwell_s: float | None
    revisit_s: float | None

    def build_plan(self, center_hz: float | None, previous_plan: "Plan | None" = None) -> "Plan | None":
        """Return the requested plan, or None if no option is set.

        Unset options retain their values from `previous_plan`, unless a new band or `center_hz` is given.
        """
        from radioscape.scheduling.hopping import Plan

        if self.band_hz and center_hz is not None:
            raise click.UsageError("give either --center or --band")
        if self.band_hz:
            return Plan(*self.band_hz, **self._get_overrides())
        if center_hz is not None:
            previous_plan = Plan(center_hz, center_hz, "fixed")
        if not (overrides := self._get_overrides()):
            return None if center_hz is None else previous_plan
        if previous_plan is None or (previous_plan.low_hz == previous_plan.high_hz and overrides != {"mode": "fixed"}):
            raise click.UsageError("--plan, --dwell and --revisit are for hopping, which needs --band LOW HIGH")
        return replace(previous_plan, **overrides)

    def _get_overrides(self) -> dict[str, Any]:
        """Return the options that were set, under `Plan`'s public keywords."""
        values = {"mode": self.mode, "dwell_s": self.dwell_s, "revisit_s": self.revisit_s}
        return {keyword: value for keyword, value in values.items() if value is not None}


@dataclass(frozen=True)
class RadioOptions:
    """The values of --gain, --antenna, --stream-args and --settle."""

    gain_db: float | dict[str, float] | None
    antenna: str | None
    stream_arguments: dict[str, str]
    settle_s: float | None

    def open_sensor(self, address: str, sample_rate_hz: float | None, plan: "Plan | None", swap_iq: bool) -> "Sensor":
        """Open the radio at `address` as a sensor that is closed when the command ends."""
        from radioscape.perception.sensor import Sensor
        from radioscape.perception.tuner import SETTLE_S
        from radioscape.spectrum.radios.radio import RadioSettings

        settings = RadioSettings(address, sample_rate_hz, self.gain_db, self.antenna, self.stream_arguments, swap_iq)
        settle_s = SETTLE_S if self.settle_s is None else self.settle_s
        sensor = Sensor(settings, settle_s, lambda message: print_message(f"{address}: {message}"))
        click.get_current_context().with_resource(sensor)
        if plan:
            sensor.follow(plan)
        return sensor


# Click's parameter names, in the order of each group's constructor.
_PARAMETER_NAMES = {
    PlanOptions: ("band_hz", "mode", "dwell_s", "revisit_s"),
    RadioOptions: ("gain_db", "antenna", "stream_arguments", "settle_s"),
}
RADIO_PARAMETER_NAMES = (*_PARAMETER_NAMES[PlanOptions], *_PARAMETER_NAMES[RadioOptions])
RADIO_ONLY_MESSAGE = "is for a live radio, such as soapy:driver=hackrf"


def _group_options(name: str, group: Any, *options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `options` and passes their values as one `group` instance, the argument `name`."""

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def invoke_command(**arguments: Any) -> None:
            values = group(*map(arguments.pop, _PARAMETER_NAMES[group]))
            command(**arguments, **{name: values})

        decorated_command: _Command = invoke_command
        for option in reversed(options):
            decorated_command = option(decorated_command)
        return decorated_command

    return decorate


def _parse_gain(text: str) -> float | dict[str, float]:
    try:
        return {name: float(value) for name, value in parse_key_values(text).items()} if "=" in text else float(text)
    except ValueError:
        raise ValueError(f"expected a gain in dB, or stages such as LNA=16,VGA=16, got {text!r}") from None


gain_option = click.option(
    "--gain",
    "gain_db",
    type=_parse_gain,
    metavar="DB|STAGE=DB,...",
    help="A radio's total gain, or its gain per stage, such as LNA=16,VGA=16.  [default: by driver]",
)
antenna_option = click.option("--antenna", help="A radio's antenna, as `radioscape radios` names it.")
stream_arguments_option = click.option(
    "--stream-args",
    "stream_arguments",
    default="",
    type=parse_key_values,
    metavar="KEY=VALUE,...",
    help="SoapySDR's stream arguments, such as bufflen=131072.  [default: by driver]",
)
plan_options = _group_options(
    "hopping",
    PlanOptions,
    band_option("The band to cover. A radio with a narrower bandwidth hops across it."),
    click.option("--plan", "mode", metavar="fixed|sweep|adaptive", help="The hopping mode.  [default: adaptive]"),
    click.option("--dwell", "dwell_s", type=SECONDS, help="The mean dwell time on each segment, such as 30ms."),
    click.option("--revisit", "revisit_s", type=SECONDS, help="The maximum revisit interval of an adaptive plan."),
)
radio_options = _group_options(
    "radio",
    RadioOptions,
    gain_option,
    antenna_option,
    stream_arguments_option,
    click.option(
        "--settle",
        "settle_s",
        type=SECONDS,
        help="The time discarded after each retune, in addition to the driver's buffers.  [default: 5ms]",
    ),
)
center_option = click.option("--center", "center_hz", type=HERTZ, help="Tune to this fixed frequency, such as 2.44G.")


def describe_sample_loss(sensor: "Sensor") -> list[str]:
    """Return a list with one warning if `sensor` lost samples, otherwise an empty list."""
    lost_ms = 1e3 * sensor.lost_samples / sensor.sample_rate_hz
    return [f"lost {lost_ms:,.1f} ms in {format_count(sensor.gap_count, 'gap')}"] * (sensor.gap_count > 0)
