"""Tests of fleet file parsing, with common syntax variants and errors."""

import pytest

from radioscape.errors import InputError
from radioscape.scheduling.fleet import Fleet, Receiver, parse_fleet, read_fleet

TEXT = """[perception]
power_w = 0.7
[[receiver]]
name = "café 1"
active_w = 30
standby_w = 10
wake_s = 0.5
bands_hz = [[2.4e9, 2.5e9]]
[[receiver]]
name = "b"
active_w = 1200
standby_w = 16.2
wake_s = 2
[priority]
"zigbee*" = 2
"""
FLEET = Fleet(0.7, (Receiver("café 1", 30, 10, 0.5, ((2.4e9, 2.5e9),)), Receiver("b", 1200, 16.2, 2)), {"zigbee*": 2})


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("[perception]", "\ufeff[Perception]"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        (" ", "\xa0"),
        ("é", "e\u0301"),
        ("active_w", "Active_W"),
        ("zigbee", "ZigBee"),
        ("16.2", "16,2  # measured"),
        ("0.7", "0,700"),
        ("16.2", '"16.2"'),
        ("16.2", "'16,2'"),
        ('"b"', "“b”"),
        ('"b"', "\u2018b\u2019"),
        ('"café 1"', "„café 1“ # roof"),
        ('"zigbee*"', "“zigbee*”"),
        ("[[receiver]]", "[receiver]"),
        ('[[receiver]]\nname = "b"', '[[ Receivers ]]\nname = "b"'),
        ("[[2.4e9, 2.5e9]]", "[2.4e9, 2.5e9]"),
    ],
)
def test_unambiguous_syntax_variants_are_accepted(original, replacement, tmp_path):
    (path := tmp_path / "fleet.toml").write_bytes(TEXT.replace(original, replacement).encode())
    assert read_fleet(path) == FLEET


def test_curly_quotes_inside_name_are_preserved():
    assert parse_fleet(TEXT.replace('"b"', '"the “b” one"')).receivers[1].name == "the “b” one"


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("standby_w = 16", "stanby_w = 16", "line 12: there is no key 'stanby_w'; did you mean standby_w"),
        ("[priority]", "[priorty]", "line 14: .*did you mean priority"),
        ("= 10", "= 40", r"line 6: 'café 1': standby_w \(40\) is above active_w \(30\)"),
        ("wake_s = 2", "", "line 9: wake_s is missing"),
        ("wake_s = 2", "wake_s = 2\nWake_s = 3", "line 13: 'wake_s' is specified twice"),
        ("0.5", "nan", "line 7: wake_s must be a number"),
        ("0.5", "true", "line 7: wake_s must be a number"),
        ("0.5", '"500 ms"', "line 7: wake_s must be a number"),
        ("0.5", "500 ms", "line 7: 'wake_s = 500 ms' is not TOML"),
        ("= 30", "= 0", "line 5: active_w must be a number of at least"),
        ("1200", "1,200", "line 11: active_w is 1,200, which is ambiguous; write 1200 or 1.200"),
        ('"b"', "b", "line 10: .* text in quotes"),
        ('"b"', '"café 1"', "line 10: two receivers are named"),
        ('[[receiver]]\nname = "b"', 'name = "b"', r"line 9: .* its own \[\[receiver\]\]"),
        ("2.4e9, 2.5e9", "2400, 2483.5", "line 8: bands_hz must be ascending pairs in hertz"),
        ("2.4e9, 2.5e9", "2,4e9, 2,5e9", "line 8: bands_hz must be"),
        ("= 0.7", "= -3", "line 2: power_w must be a number of at least 0; got -3"),
        ("= 0.7", "= 2e12", "line 2: power_w must be less than 1000000000000; got 2000000000000.0"),
        ("2.4e9, 2.5e9", "2.4e9", r"line 8: bands_hz must be ascending pairs .*; got \[2400000000.0\]"),
        ('*" = 2', '*" = "high"', r"line 15: zigbee\* must be a number, with no unit; got 'high'"),
        ("[perception]\npower_w = 0.7", "perception = 1", "line 1: perception must be a table of keys.*; got 1"),
        ("[perception]\npower_w = 0.7", "", "perception is missing"),
        ('"zigbee*" = 2', "silence_s = 9", r"line 15: silence_s is under \[priority\]"),
        pytest.param("1200", "1" * 5000, "too many digits", id="long number"),
        pytest.param('"b"', "0x" + "f" * 5000, "line 10: name must be", id="long name"),
        pytest.param("1200", "[" * 5000, "nested too deeply", id="deep brackets"),
        pytest.param("power_w", "a." * 5000 + "a", "line 2: .*dotted parts", id="deep key"),
    ],
)
def test_error_names_line_key_and_value(original, replacement, expected_message):
    with pytest.raises(InputError, match=rf"^fleet\.toml[,:] .*{expected_message}"):
        parse_fleet(TEXT.replace(original, replacement), "fleet.toml")


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 4)])
def test_non_utf8_encoding_is_rejected_with_advice(encoding, line, tmp_path):
    (path := tmp_path / "fleet.toml").write_bytes(TEXT.encode(encoding))
    with pytest.raises(InputError, match=f"line {line}: .*save it with the encoding UTF-8"):
        read_fleet(path)
