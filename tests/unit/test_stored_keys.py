"""Stored keys do not depend on attribute names, and load errors keep their cause."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import radioscape

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "format-1"
FIXTURE_PATHS = sorted([*FIXTURE_DIRECTORY.glob("maps/*.map"), *FIXTURE_DIRECTORY.glob("trackers/*.tracker")])


def read_members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=lambda path: path.name)
def test_released_file_is_rewritten_with_same_keys_and_values(path):
    open_file = radioscape.open_map if path.suffix == ".map" else radioscape.open_tracker
    expected = read_members(path.read_bytes())
    actual = read_members(open_file(path).to_bytes())
    assert actual.keys() == expected.keys()
    np.testing.assert_equal(json.loads(actual.pop("about.json")), json.loads(expected.pop("about.json")))
    for name, content in expected.items():
        np.testing.assert_array_equal(np.load(io.BytesIO(actual[name])), np.load(io.BytesIO(content)), err_msg=name)


def test_load_error_chains_cause_that_names_invalid_array(tmp_path):
    members = read_members((FIXTURE_DIRECTORY / "maps" / "auto.map").read_bytes())
    weights = io.BytesIO()
    np.save(weights, 0 * np.load(io.BytesIO(members["locator/weights.npy"])))
    with zipfile.ZipFile(tmp_path / "site.map", "w") as archive:
        for name, content in (members | {"locator/weights.npy": weights.getvalue()}).items():
            archive.writestr(name, content)
    with pytest.raises(radioscape.InputError, match="damaged") as error_info:
        radioscape.open_map(tmp_path / "site.map")
    assert "locator/weights must be in [0, 1]" in str(error_info.value.__cause__)


def test_missing_file_error_chains_os_error(tmp_path):
    with pytest.raises(radioscape.InputError) as error_info:
        radioscape.open_tracker(tmp_path / "absent.tracker")
    assert isinstance(error_info.value.__cause__, FileNotFoundError)
