"""Tolerant parsing of SigMF metadata, which accepts the deviations of common recording tools."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pydantic_core

from radioscape.errors import InputError
from radioscape.spectrum.recording.types import Annotation, Geolocation

Fields = dict[str, Any]

META_SUFFIX = ".sigmf-meta"
DATA_SUFFIX = ".sigmf-data"
MAX_METADATA_BYTES = 256 << 20
MAX_CAPTURES = 200_000
MAX_ANNOTATIONS = 1_000_000
MAX_JSON_VALUES = 12_000_000  # each takes far more memory once parsed than its few bytes of text
MAX_NESTING = 201  # the parser's own limit
_NAMESPACES = ("core:", "radioscape:", "sdrangel:")  # keys in other namespaces are passed through unchanged
_FREQUENCY_EDGE_KEYS = ("core:freq_lower_edge", "core:freq_upper_edge")
_AMBIGUOUS_COMMA_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def check_metadata_size(size_bytes: int) -> None:
    """Raise InputError if `size_bytes` exceeds `MAX_METADATA_BYTES`."""
    if size_bytes > MAX_METADATA_BYTES:
        raise InputError(f"the metadata is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")


def parse_metadata(data: bytes) -> tuple[Fields, tuple[str, ...]]:
    """Return the metadata in `data`, with all three sections present and known keys in lower case, and warnings."""
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise InputError(f"the metadata holds more than the limit of {MAX_JSON_VALUES:,} values")
    # Invalid characters, such as an author's name in a legacy code page, must not prevent reading the samples.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text or text.isspace():
        raise InputError("the metadata is empty")
    try:
        document = pydantic_core.from_json(text)  # unlike orjson, it accepts the NaN that Python tools write
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InputError(f"the metadata is nested more than the limit of {MAX_NESTING} deep") from None
        raise InputError(f"the metadata is not valid JSON: {error}") from None
    sections = {key.strip().lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if not isinstance(sections.get("global"), dict):
        raise InputError('the metadata is not SigMF: it has no "global" object')
    metadata = {
        "global": _normalize_keys([sections["global"]])[0],
        "captures": _get_object_list(sections, "captures", MAX_CAPTURES),
        "annotations": _get_object_list(sections, "annotations", MAX_ANNOTATIONS),
    }
    if (invalid_offset := text.find("\ufffd")) < 0:
        return metadata, ()
    line_number = text.count("\n", 0, invalid_offset) + 1
    return metadata, (f"line {line_number} of the metadata has undecodable characters; save it as UTF-8",)


def _get_object_list(sections: Fields, key: str, max_count: int) -> list[Fields]:
    items = sections.get(key) or []
    if isinstance(items, dict):  # MATLAB's jsonencode writes a list of one like this
        items = [items]
    if not isinstance(items, list) or set(map(type, items)) - {dict}:
        raise InputError(f'the metadata is not SigMF: "{key}" is not a list of objects')
    if len(items) > max_count:
        raise InputError(f"the metadata has more than the limit of {max_count:,} {key}")
    return _normalize_keys(items)


def _normalize_keys(items: list[Fields]) -> list[Fields]:
    """Return `items` with known keys in lower case and null values removed. Each distinct key is checked once."""
    keys: set[str] = set().union(*items)
    normalized_keys = {
        key: normalized_key
        for key in keys
        if (normalized_key := key.strip().lower()) != key and normalized_key.startswith(_NAMESPACES)
    }
    return [
        {normalized_keys.get(key, key): value for key, value in item.items() if value is not None}
        if normalized_keys or None in item.values()
        else item
        for item in items
    ]


def coerce_number(value: Any) -> float | None:
    """Return `value` as a finite float, accepting text and a decimal comma. Return None if it is invalid or ambiguous.

    "2,400" is ambiguous, since the comma may be a thousands separator.
    """
    if type(value) is str and not _AMBIGUOUS_COMMA_NUMBER.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        return None
    return number if math.isfinite(number) and type(value) is not bool else None


def coerce_count(value: object) -> int | None:
    """Return `value` as a non-negative integer, accepting floats and text. Return None if it is invalid."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)  # an index relative to the Unix epoch exceeds the precision of a float
    number = value if type(value) is int else coerce_number(value)
    return int(number) if number is not None and 0 <= number < 2**63 and number % 1 == 0 else None


def get_number_field(fields: Fields, key: str) -> float | None:
    """Return `fields[key]` as a float, or None if it is missing or blank. Raise InputError if it is invalid."""
    value = fields.get(key, "")
    if (number := coerce_number(value)) is None and not _is_blank(value):
        raise InputError(f"{key} is {value!r:.40}, which is not an unformatted number such as 2400000.5")
    return number


def get_count_field(fields: Fields, key: str) -> int | None:
    """Return `fields[key]` as a count, or None if it is missing or blank. Raise InputError if it is invalid."""
    value = fields.get(key, "")
    if (count := coerce_count(value)) is None and not _is_blank(value):
        raise InputError(f"{key} is {value!r:.40}, which is not a non-negative integer")
    return count


def _is_blank(value: object) -> bool:
    return value == "" or (isinstance(value, float) and math.isnan(value))


def is_true(value: object) -> bool:
    """Test whether `value` is true or 1, as a JSON value or as text."""
    return str(value).strip().lower() in ("true", "1")


def normalize_annotations(annotations: list[Fields], first_index: int) -> Iterator[Fields]:
    """Yield the annotations that have valid positions, as integer indices relative to `first_index`."""
    for fields in annotations:
        start = fields.get("core:sample_start")
        count = fields.get("core:sample_count", 0)
        if type(start) is type(count) is int and 0 <= start | count < 2**63 and not first_index:  # the common case
            yield fields
            continue
        start = _round_count(fields.get("core:sample_start", 0))
        count = _round_count(count)
        if start is not None and count is not None:
            # Some tools index annotations from the start of the file despite core:offset.
            normalized_fields = fields | {"core:sample_start": start - first_index if start >= first_index else start}
            yield (
                normalized_fields | {"core:sample_count": count} if "core:sample_count" in fields else normalized_fields
            )


def _round_count(value: object) -> int | None:
    if (count := coerce_count(value)) is not None:
        return count
    number = coerce_number(value)  # a time multiplied by the sample rate is rarely an integer
    return None if number is None else coerce_count(round(number))


def to_annotation(fields: Fields, sample_count: int) -> Annotation:
    """Convert `fields` from `normalize_annotations` to an `Annotation` of `sample_count` samples."""
    low_hz = coerce_number(fields.get(_FREQUENCY_EDGE_KEYS[0], ""))
    high_hz = coerce_number(fields.get(_FREQUENCY_EDGE_KEYS[1], ""))
    if low_hz is not None and high_hz is not None and low_hz > high_hz:
        low_hz, high_hz = high_hz, low_hz
    label = _coerce_text(fields.get("core:label", fields.get("core:description", ""))).strip()
    comment = _coerce_text(fields.get("core:comment", ""))
    return Annotation(label, fields["core:sample_start"], sample_count, low_hz, high_hz, comment)


def _coerce_text(value: object) -> str:
    """Return `value` as text. NaN, which pandas writes for an empty cell, becomes an empty string."""
    return value if type(value) is str else "" if _is_blank(value) else str(value)


def has_unreadable_edge(fields: Fields) -> bool:
    """Test whether an annotation has a frequency edge that is neither a number nor blank."""
    return any(
        coerce_number(fields[key]) is None and not _is_blank(fields[key])
        for key in _FREQUENCY_EDGE_KEYS
        if key in fields
    )


def parse_capture_times(captures: Iterable[Fields]) -> Iterator[tuple[int, datetime]]:
    """Yield the first sample and the UTC time of each capture that has a valid `core:datetime`."""
    for capture in captures:
        with suppress(KeyError, TypeError, ValueError):
            start_time = datetime.fromisoformat(capture["core:datetime"])
            if 1970 < start_time.year < 2200:  # a receiver whose clock was never set reports 1970
                start_time = start_time.astimezone(UTC) if start_time.tzinfo else start_time.replace(tzinfo=UTC)
                yield int(capture["core:sample_start"]), start_time


def find_geolocation(sections: Iterable[Fields]) -> Geolocation | None:
    """Return the first valid `core:geolocation`: a GeoJSON point, which has the longitude first."""
    for fields in sections:
        point = fields.get("core:geolocation")
        coordinates = point.get("coordinates") if isinstance(point, dict) else None
        if not isinstance(coordinates, list) or len(coordinates) not in (2, 3):
            continue
        longitude_deg, latitude_deg, *altitude_m = map(coerce_number, coordinates)
        if longitude_deg is None or latitude_deg is None or abs(longitude_deg) > 180 or abs(latitude_deg) > 90:
            continue
        return Geolocation(latitude_deg, longitude_deg, *altitude_m)
    return None
