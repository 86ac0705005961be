"""A backup of store format 2, from simulated sites, restores each survey with its map. Never regenerate it.

`expected.json` lists the x coordinate, in metres, of each scan that a site's next build includes.
"""

import json
import subprocess
from pathlib import Path

import pytest

from radioscape.errors import InputError, InputWarning
from tools.testing.processes import RADIOSCAPE, Platform, build_environment

FIXTURE_DIRECTORY = Path(__file__).with_name("store-format-2")
EXPECTED_X_M = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def maps(tmp_path):
    with Platform(tmp_path) as platform:
        command = [RADIOSCAPE, "restore", FIXTURE_DIRECTORY / "backup.zip"]
        subprocess.run(command, env=build_environment(redis_url=platform.redis.url), check=True)
        yield platform.client(platform.serve("mapper")).maps


def assert_build_matches(maps, site, key):
    maps.build(site, "knn")
    assert maps.download(site).survey.points.xy_m[:, 0].tolist() == pytest.approx(EXPECTED_X_M[key], abs=1e-3)


def test_builds_include_pending_additions_and_replacements(maps):
    with pytest.raises(InputError, match="replace its survey"):
        maps.activate("replaced", 1)
    for site in ("office", "uploaded", "replaced", "unbuilt"):
        assert_build_matches(maps, site, site)


def test_roll_back_restores_earlier_survey(maps):
    with pytest.warns(InputWarning, match=r"pending scans \(5\)"):
        maps.roll_back("office")
    assert_build_matches(maps, "office", "office_rolled_back")
