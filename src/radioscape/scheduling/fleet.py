"""The receivers that can be woken, and the TOML fleet file that describes them."""

import difflib
import math
import re
import tomllib
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    FailFast,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from radioscape.errors import InputError

MAX_RECEIVERS = 10_000
MAX_BANDS = 50_000  # over all receivers
MAX_PRIORITIES = 1000
MAX_FLEET_BYTES = 2_000_000
MAX_KEY_PARTS = 16  # tomllib's time and memory grow with the square of the number of dotted parts in a key
_MAX_NAME_LENGTH = 64
_MAX_PATTERN_LENGTH = 200
_MAX_MAGNITUDE = 1e12  # of a power, duration or priority
_MAX_EXCERPT_LENGTH = 40  # characters of the file quoted in an error message
_MIN_FREQUENCY_HZ = 1e4  # a lower band edge was probably written in MHz
_MIN_ACTIVE_W = 1e-6
_MIN_SILENCE_S = 0.5

_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}""")
_ASSIGNMENT = r"^([ \t]*+[^\s=#]++[ \t]*+=[ \t]*+)"
# Patterns and replacements for invalid TOML with only one meaning: [receiver], curly quotes and decimal commas.
_SYNTAX_CORRECTIONS = (
    (r"^[ \t]*+\[\[?[ \t]*+receivers?[ \t]*+\]\]?", "[[receiver]]"),
    (
        rf"(?:{_ASSIGNMENT}|^[ \t]*+)[\u2018-\u201e]([^\"\n\u201c-\u201e]*?)[\u2018-\u201e](?=[ \t]*+(?:[=#]|$))",
        r'\1"\2"',
    ),
    (rf"{_ASSIGNMENT}([-+]?\d++,\d++)(?=[ \t]*+(?:#|$))", r'\1"\2"'),
)
_DECIMAL_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Receiver:
    name: str
    active_w: float
    standby_w: float
    wake_s: float
    bands_hz: tuple[tuple[float, float], ...] = ()  # empty if the receiver tunes to any frequency


@dataclass(frozen=True)
class Fleet:
    perception_w: float
    receivers: tuple[Receiver, ...]
    priorities: dict[str, float] = field(default_factory=dict)  # by glob pattern of signal names, in lower case
    silence_s: float = 5.0  # timeout without a message from perception, after which all receivers wake

    @property
    def always_on_w(self) -> float:
        return math.fsum(receiver.active_w for receiver in self.receivers)

    def get_priority(self, signal: str) -> float:
        """Return the priority of the first matching pattern, or 0. A signal below 0 gets no receiver."""
        return next((value for pattern, value in self.priorities.items() if fnmatchcase(signal.casefold(), pattern)), 0)


def read_fleet(path: Path | str) -> Fleet:
    """Read a fleet file.

    Parameters
    ----------
    path
        A UTF-8 TOML file with a `[perception]` table, `[[receiver]]` tables and an optional `[priority]` table.

    Raises
    ------
    InputError
        If the file is unreadable or invalid. The message names the line, the key and its value.
    """
    return parse_fleet(read_fleet_text(path), str(path))


def read_fleet_text(path: Path | str) -> str:
    """Return the decoded text of a fleet file of at most `MAX_FLEET_BYTES`."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FLEET_BYTES + 1)
        _check_size(len(content), str(path))
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text; save it with the encoding UTF-8") from None


def parse_fleet(text: str, name: str = "the fleet") -> Fleet:
    """Parse the text of a fleet file, as `read_fleet` does.

    Parameters
    ----------
    text
        The TOML document.
    name
        The file name to show in error messages.
    """
    _check_size(len(text.encode(errors="replace")), name)
    text = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text).replace("\xa0", " ").removeprefix("\ufeff"))
    for pattern, replacement in _SYNTAX_CORRECTIONS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE | re.IGNORECASE)
    try:
        document = _FleetDocument.model_validate(_load_toml(text, name))
    except ValidationError as error:
        raise _convert_validation_error(error.errors(include_url=False)[0], text, name) from None
    receivers = tuple(
        Receiver(table.name, table.active_w, table.standby_w, table.wake_s, tuple(table.bands_hz))
        for table in document.receiver
    )
    return Fleet(document.perception.power_w, receivers, document.priority, document.perception.silence_s)


def _check_size(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_FLEET_BYTES:
        raise InputError(f"{name}: a fleet file may have at most {MAX_FLEET_BYTES // 10**6} MB")


def _load_toml(text: str, name: str) -> dict[str, Any]:
    """Parse `text` with tomllib, and raise `InputError` with the line of a syntax error."""
    if deep_key := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep_key.start()) + 1
        raise InputError(f"{name}, line {line}: a key has at most {MAX_KEY_PARTS} dotted parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{name}: brackets are nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        reason, _, position = str(error).rpartition(" (at ")  # "line L, column C)" or "end of document)"
        lines = text.rstrip("\n").split("\n")
        line = min(int(match[1]), len(lines)) if (match := re.match(r"line (\d+)", position)) else len(lines)
        hint = "write key = value, with text in quotes and numbers with no unit"
        if reason.startswith("Cannot"):
            hint = "specify each key and header once, and start each receiver with its own [[receiver]]"
        excerpt = lines[line - 1].strip()[:_MAX_EXCERPT_LENGTH]
        raise InputError(f"{name}, line {line}: {excerpt!r} is not TOML ({reason[:80].lower()}); {hint}") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise InputError(f"{name}: an integer has too many digits") from None


def _create_table_error(message: str, *location: str | int) -> PydanticCustomError:
    """Return a validation error with a complete `message`, at `location` relative to the validated table."""
    return PydanticCustomError("table", "{message}", {"location": location, "message": message})


def _casefold_keys(table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError("must be a table of keys, under a header")
    casefolded_table = {key.casefold(): value for key, value in table.items()}
    if len(casefolded_table) < len(table):
        key = Counter(map(str.casefold, table)).most_common(1)[0][0]
        message = f"{key[:_MAX_EXCERPT_LENGTH]!r} is specified twice, in different letter cases; remove one"
        raise _create_table_error(message, key)
    return casefolded_table


def _parse_quoted_number(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        alternatives = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise PydanticCustomError("ambiguous_number", f"is {text}, which is ambiguous; write {alternatives}")
    return float(text.replace(",", ".")) if _DECIMAL_NUMBER.fullmatch(text) else value


def _parse_name(value: object) -> str:
    name = str(value).strip() if type(value) is str or (type(value) is int and abs(value) < 2**63) else ""
    if not (1 <= len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"must be 1 to {_MAX_NAME_LENGTH} visible characters, in quotes")
    return name


def _wrap_single_band(value: object) -> object:
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


def _check_band(band_hz: tuple[float, float]) -> tuple[float, float]:
    if not _MIN_FREQUENCY_HZ <= band_hz[0] < band_hz[1]:
        raise ValueError(f"must be increasing, and at least {_MIN_FREQUENCY_HZ:g} Hz")
    return band_hz


_Number = Annotated[
    float,
    Field(strict=True, allow_inf_nan=False, gt=-_MAX_MAGNITUDE, lt=_MAX_MAGNITUDE),
    BeforeValidator(_parse_quoted_number),
]
_Band = Annotated[tuple[float, float], AfterValidator(_check_band)]


class _Table(BaseModel):
    """A TOML table with case-insensitive keys."""

    @model_validator(mode="before")
    @classmethod
    def check_keys(cls, value: object) -> dict[str, Any]:
        """Reject the first unknown key, with a suggestion, before it is reported as a missing one."""
        table = _casefold_keys(value)
        valid_keys = cls.model_fields
        for key in table:
            if key not in valid_keys:
                matches = difflib.get_close_matches(key[:_MAX_EXCERPT_LENGTH], valid_keys, 1)
                hint = f"did you mean {matches[0]}?" if matches else f"the valid keys are {', '.join(valid_keys)}"
                raise _create_table_error(f"there is no key {key[:_MAX_EXCERPT_LENGTH]!r}; {hint}", key)
        return table


class _PerceptionTable(_Table):
    power_w: _Number = Field(ge=0)
    silence_s: _Number = Field(Fleet.silence_s, ge=_MIN_SILENCE_S)


class _ReceiverTable(_Table):
    name: Annotated[str, BeforeValidator(_parse_name)]
    active_w: _Number = Field(ge=_MIN_ACTIVE_W)
    standby_w: _Number = Field(ge=0)
    wake_s: _Number = Field(ge=0)
    bands_hz: Annotated[list[_Band], FailFast(), BeforeValidator(_wrap_single_band)] = Field(default_factory=list)

    @model_validator(mode="after")
    def check_standby_power(self) -> Self:
        if self.standby_w > self.active_w:
            message = f"{self.name!r}: standby_w ({self.standby_w:g}) is above active_w ({self.active_w:g})"
            raise _create_table_error(message, "standby_w")
        return self


class _FleetDocument(_Table):
    perception: _PerceptionTable
    receiver: Annotated[list[_ReceiverTable], FailFast()]
    priority: dict[str, _Number] = Field(default_factory=dict)

    @field_validator("receiver", mode="before")
    @classmethod
    def check_receiver_count(cls, tables: object) -> object:
        if not isinstance(tables, list) or not 1 <= len(tables) <= MAX_RECEIVERS:
            raise _create_table_error(f"it needs 1 to {MAX_RECEIVERS:,} receivers, each under [[receiver]]")
        return tables

    @field_validator("receiver")
    @classmethod
    def check_receivers(cls, tables: list[_ReceiverTable]) -> list[_ReceiverTable]:
        first_indices: dict[str, int] = {}
        for index, table in enumerate(tables):
            if first_indices.setdefault(table.name, index) != index:
                raise _create_table_error(f"two receivers are named {table.name!r}; rename one", index, "name")
        if sum(len(table.bands_hz) for table in tables) > MAX_BANDS:
            raise _create_table_error(f"a fleet has at most {MAX_BANDS:,} bands in all")
        return tables

    @field_validator("priority", mode="before")
    @classmethod
    def check_patterns(cls, value: object) -> dict[str, Any]:
        table = _casefold_keys(value)
        if len(table) > MAX_PRIORITIES or any(len(pattern) > _MAX_PATTERN_LENGTH for pattern in table):
            message = f"there may be {MAX_PRIORITIES:,} priorities, each of {_MAX_PATTERN_LENGTH} characters"
            raise _create_table_error(message)
        # A key appended to the file falls under [priority], where it would be read as a signal name.
        for table_name, model in (("[perception]", _PerceptionTable), ("[[receiver]]", _ReceiverTable)):
            for key in model.model_fields:
                if key in table:
                    raise _create_table_error(f"{key} is under [priority]; move it up under {table_name}", key)
        return table


def _convert_validation_error(error: ErrorDetails, text: str, name: str) -> InputError:
    """Return an `InputError` that names the line, key and value of a pydantic `error`."""
    context = error.get("ctx", {})
    location = (*error["loc"], *context.get("location", ()))
    key = [part for part in location if isinstance(part, str)][-1][:_MAX_EXCERPT_LENGTH]
    if error["type"] == "table":
        message = context["message"]
    elif error["type"] == "missing" and "bands_hz" not in location:
        message = f"{key} is missing" + (f" from this {location[0]} section" if len(location) > 1 else "")
        location = location[:-1]
    elif error["type"] == "ambiguous_number":
        message = f"{key} {error['msg']}"
    else:
        message = f"{key} {_describe_requirement(error)}; got {_format_value(error['input'])}"
    return InputError(f"{name}{_describe_location(text, location)}: {message}")


def _describe_requirement(error: ErrorDetails) -> str:
    """Return what the value of a pydantic `error` must be, in the terms of a fleet file."""
    context = error.get("ctx", {})
    if "bands_hz" in error["loc"]:
        return "must be ascending pairs in hertz, such as [[2400e6, 2483.5e6]]"
    if error["type"] in ("float_type", "finite_number"):
        return "must be a number, with no unit"
    if error["type"] == "greater_than_equal":
        return f"must be a number of at least {context['ge']:g}"
    return str(context.get("error") or error["msg"].replace("Input should", "must"))


def _format_value(value: object) -> str:
    try:
        return repr(value)[:_MAX_EXCERPT_LENGTH]
    except (ValueError, RecursionError):  # an integer with too many digits, or too deep a nesting
        return "a value too large to print"


def _describe_location(text: str, location: tuple[str | int, ...]) -> str:
    """Return ", line N" for the key at `location`, or else for its table. tomllib keeps no line numbers."""
    if not location:
        return ""
    table, *path = location
    index = path.pop(0) if path and isinstance(path[0], int) else 0
    flags = re.MULTILINE | re.IGNORECASE
    key_pattern = r"""^[ \t\[]*+["']?{}["']?[ \t]*+[=\].]"""
    table_pattern = key_pattern.format(re.escape(str(table)[:_MAX_PATTERN_LENGTH]))
    match = next(islice(re.finditer(table_pattern, text, flags), int(index), None), None)
    if not match:
        return f": {table} {int(index) + 1}" if index else ""
    if path:
        pattern = re.compile(key_pattern.format(re.escape(str(path[0])[:_MAX_PATTERN_LENGTH])), flags)
        match = pattern.search(text, match.start()) or match
    line = text.count("\n", 0, match.start()) + 1
    return f", line {line}"
