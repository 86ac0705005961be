"""Each tutorial's `sh` and `python` blocks run, and the output matches its `text` blocks, where ... is a wildcard."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

TUTORIALS = sorted((Path(__file__).parents[2] / "docs" / "tutorials").glob("*.md"))
INTERPRETERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}


def run_script(language, script, working_directory):
    environment = {name: value for name, value in os.environ.items() if name != "RADIOSCAPE_SERVER"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    command = [*INTERPRETERS[language], script]
    result = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_produces_documented_output(path, tmp_path):
    markdown = path.read_text()
    last_stdout = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", markdown, re.S | re.M):
        if language in INTERPRETERS:
            last_stdout[language] = run_script(language, block, tmp_path)
        else:
            pattern = ".*".join(re.escape(" ".join(fragment.split())) for fragment in block.split("..."))
            assert re.match(pattern, " ".join(last_stdout["sh"].split())), last_stdout["sh"]

    if documented_scores := re.findall(r"`(\w+)` (?:is )?(about|over) (\d+\.\d+)", markdown):
        (scores,) = csv.DictReader(last_stdout["sh"].splitlines())
        for name, relation, expected in documented_scores:
            score = float(scores[name])
            assert score > float(expected) if relation == "over" else score == pytest.approx(float(expected), rel=0.5)

    (image_name,) = re.findall(r"!\[.+?\]\((.+?)\)", markdown)
    with Image.open(tmp_path / image_name) as image:
        assert len(image.convert("L").getcolors()) > 50
