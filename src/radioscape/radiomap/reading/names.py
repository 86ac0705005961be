"""Normalization and ordering of the names of floors, buildings and rooms."""

import math
import re

import numpy as np

from radioscape._core.arrays import IndexArray
from radioscape.radiomap.survey import Zone
from radioscape.tables import Table, TableColumn
from radioscape.tables.table import NULL_VALUES, group_keys, make_name_key, normalize_name

_FLOOR_WORDS = re.compile(r"floor|level|storey|story|[ _]")
_NUMBERED_FLOOR = re.compile(r"(?:(b|basement|ug)|[fl])?(-?\d+(?:\.\d+)?)(?:st|nd|rd|th|f|\.?og)?")
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_FLOOR_NUMBER_BY_NAME = {
    **dict.fromkeys(("b", "basement", "cellar"), -1),
    **dict.fromkeys(("lg", "lowerground"), -0.5),
    **dict.fromkeys(("g", "gf", "ground", "lobby", "eg"), 0),
    **dict.fromkeys(("m", "mezzanine"), 0.5),
    **{word: floor_number for floor_number, word in enumerate(_ORDINALS.split(), 1)},
}


def read_names(table: Table, column: TableColumn | None) -> tuple[list[str], IndexArray]:
    """Return the unique names and each row's code. 1, 1.0 and 01 are equal. If `column` is None, all are empty."""
    if column is None:
        return [""], np.zeros(len(table), np.int32)
    texts, codes = table.factorize(column)
    names = ["" if text.casefold() in NULL_VALUES else normalize_name(text) for text in texts]
    first_indices, merged_codes = group_keys(map(make_name_key, names))
    return [names[index] for index in first_indices], merged_codes.take(codes)


def make_zone_key(zone: Zone) -> tuple[str, str, str]:
    """Return a key that is equal for different formats of the same zone's names."""
    return make_name_key(zone.building), make_name_key(zone.floor), make_name_key(zone.room)


def make_zone_sort_key(zone: Zone) -> list[list[tuple[float, str]]]:
    """Return a natural sort key: floors from the bottom up, as a map stacks them, and room 2 before room 10."""
    building, floor, room = map(_split_numbers, make_zone_key(zone))
    return [building, [(_parse_floor_number(zone.floor.casefold()), ""), *floor], room]


def _split_numbers(name: str) -> list[tuple[float, str]]:
    return [(float(number or "inf"), word) for number, word in re.findall(r"((?:^-)?\d+(?:\.\d+)?)|(\D+)", name)]


def _parse_floor_number(floor: str) -> float:
    """Return the floor number. A name that does not imply one, such as `roof`, gives infinity and sorts last."""
    name = _FLOOR_WORDS.sub("", floor)
    if match := _NUMBERED_FLOOR.fullmatch(name):
        return float(match[2]) * (-1 if match[1] else 1)
    return _FLOOR_NUMBER_BY_NAME.get(name, math.inf)
