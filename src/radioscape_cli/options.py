"""Options that several commands share."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from radioscape.errors import InputError

if TYPE_CHECKING:
    from radioscape.client import Client
    from radioscape.tables import TableOptions

Command = TypeVar("Command", bound=Callable[..., Any])
_PREFIXES = {"": 1.0, "u": 1e-6, "µ": 1e-6, "m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "g": 1e9}


class Quantity(click.ParamType):  # type: ignore[type-arg]
    """A click type for a number with an optional SI prefix and unit, such as 2.44G, 20 MS/s, 5ms or 2h."""

    def __init__(self, name: str, units: str, **prefixes: float) -> None:
        self.name = name
        self._prefixes = _PREFIXES | prefixes
        number_pattern = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
        prefix_pattern = "|".join(self._prefixes)
        self._pattern = re.compile(rf"({number_pattern})\s*({prefix_pattern})(?i:{units})?")

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = self._pattern.fullmatch(str(value).strip())
        if not match:
            self.fail(f"{value!r} is not a number of {self.name}", param, ctx)
        return float(match[1]) * self._prefixes[match[2]]


class FiniteFloatRange(click.FloatRange):
    """A `click.FloatRange` that also rejects NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := float(super().convert(value, param, ctx))):
            self.fail(f"{value!r} is not a finite number", param, ctx)
        return number


HERTZ = Quantity("hertz", "hz|s/s|sps", m=1e6)  # "m" is read as mega, because millihertz is never intended
SECONDS = Quantity("seconds", "s", min=60, h=3600)
FILE = click.Path(path_type=Path, readable=False)
COORDINATE_M = FiniteFloatRange(-1e9, 1e9)


def recording_options(command: Command) -> Command:
    """Add the `datatype`, `sample_rate_hz` and `center_hz` parameters of `open_recording`."""
    for option in (
        click.option("--center", "center_hz", type=HERTZ, help="Centre frequency, such as 2.44G."),
        click.option(
            "--rate", "sample_rate_hz", type=HERTZ, help="Sample rate of raw samples or a radio, such as 20M."
        ),
        click.option("--datatype", help="Type of raw samples: cf32, sc16, hackrf, rtlsdr or any SigMF name."),
    ):
        command = option(command)
    return command


def reading_options(command: Command) -> Command:
    """Add the `swap_iq` and `variable` parameters of `open_recording`. `variable` does not apply to a live radio."""
    for option in (
        click.option("--variable", metavar="NAME", help="The array to read from a .mat or .npz file with several."),
        click.option("--swap-iq", is_flag=True, help="Exchange I and Q, if the spectrum is mirrored."),
    ):
        command = option(command)
    return command


def split_names(text: str) -> list[str]:
    """Split comma-separated `text` into non-empty names."""
    return [name.strip() for name in text.split(",") if name.strip()]


def server_option(command: Command) -> Command:
    """Add `server`, which is None if neither the option nor RADIOSCAPE_SERVER is given."""
    help_text = "The address of a running platform.  [env: RADIOSCAPE_SERVER]"
    return click.option("--server", envvar="RADIOSCAPE_SERVER", metavar="HOST:PORT", help=help_text)(command)


def output_option(help_text: str, required: bool = True, metavar: str = "FILE") -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=FILE, required=required, metavar=metavar, help=help_text)


def json_option(help_text: str) -> Callable[[Command], Command]:
    """Add `--json`, as the `as_json` parameter."""
    return click.option("--json", "as_json", is_flag=True, help=help_text)


def duration_option(
    name: str, default: str, minimum: str, maximum: str, help_text: str
) -> Callable[[Command], Command]:
    """Add a duration option: `--timeout` becomes `timeout_s`. `default` and the bounds are text, such as "30s"."""

    def check_range(context: click.Context, option: click.Parameter, value_s: float) -> float:
        if not SECONDS(minimum) <= value_s <= SECONDS(maximum):
            raise click.BadParameter(f"it must be from {minimum} to {maximum}, not {value_s:g} s")
        return value_s

    parameter_name = f"{name.removeprefix('--').replace('-', '_')}_s"
    return click.option(
        name, parameter_name, type=SECONDS, default=default, show_default=True, callback=check_range, help=help_text
    )


def seed_option(command: Command) -> Command:
    help_text = "The random seed; equal seeds give equal results."
    return click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help=help_text)(command)


def table_options(command: Command) -> Command:
    """Add `--decimal` and `--time-format`, which apply to every table that the command reads."""

    def store_value(context: click.Context, option: click.Parameter, value: str | None) -> None:
        context.meta[f"radioscape.{option.name}"] = value

    add_option = partial(click.option, expose_value=False, callback=store_value)
    time_help = (
        "The format of a table's ambiguous times:"
        " a pattern such as %d/%m/%Y, s, ms, us, ns, excel, or none for a survey."
    )
    command = add_option("--time-format", metavar="FORMAT", help=time_help)(command)
    decimal_help = "The decimal separator of a table's ambiguous numbers, such as 1,234."
    return add_option("--decimal", type=click.Choice([".", ","]), help=decimal_help)(command)


def get_table_options() -> "TableOptions":
    """Return the values of `table_options`, as keywords for a reader."""
    meta = click.get_current_context().meta
    return {"decimal": meta.get("radioscape.decimal"), "time_format": meta.get("radioscape.time_format")}


def sheet_option(command: Command) -> Command:
    """Add `sheet`, and `table_options`."""
    return click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")(table_options(command))


def resume_option(command: Command) -> Command:
    help_text = "A resume token from the --json output, or 0 for all retained results."
    return click.option("--resume", "resume_token", default="", metavar="TOKEN", help=help_text)(command)


def baud_option(command: Command) -> Command:
    help_text = "The baud rate of a serial port."
    return click.option("--baud", type=click.IntRange(1), default=38_400, show_default=True, help=help_text)(command)


def propagate_server_option(server: str | None) -> None:
    """Copy a group's --server to RADIOSCAPE_SERVER, so that only a subcommand's --server overrides it."""
    if server:
        os.environ["RADIOSCAPE_SERVER"] = server


def create_client(server: str | None) -> "Client":
    """Return a client for `server` that is closed when the command ends."""
    from radioscape.client import Client

    return click.get_current_context().with_resource(Client(server))


def derive_name_from_path(path: Path | str) -> str:
    """Return the stem of `path` as a valid sensor or site name."""
    return re.sub(r"[^\w.-]", "-", Path(str(path).removesuffix(".gz")).stem)[:64]


def band_option(help_text: str) -> Callable[[Command], Command]:
    return click.option("--band", "band_hz", type=(HERTZ, HERTZ), metavar="LOW HIGH", help=help_text)


def reject_options(names: Collection[str], reason: str) -> None:
    """Raise a usage error with `reason` if any parameter in `names` was given on the command line."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}")


def check_choice(name: str, names: Collection[str], option: str) -> None:
    """Validate `name` as `click.Choice` does, for choices that are too slow to import for --help."""
    if name not in names:
        raise click.BadParameter(f"{name!r} is not one of {', '.join(names)}", param_hint=option)


@contextmanager
def prefix_errors_with_paths(paths: Sequence[str]) -> Iterator[None]:
    """Prefix an `InputError` with `paths`, for library functions that receive the data but not its file names."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{', '.join(paths)}: {error}") from None
