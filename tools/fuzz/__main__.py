"""Run fuzz targets (default: all): python -m tools.fuzz wav --seconds 60. Corpora and findings go to build/fuzz."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tools.fuzz import MODULES_BY_TARGET

OUTPUT_DIRECTORY = Path("build/fuzz")
LIBFUZZER_FLAGS = ("-timeout=20", "-rss_limit_mb=2048", "-print_final_stats=1")
# Code compiled with bounds checks needs a separate Numba cache.
ENVIRONMENT = {
    "NUMBA_BOUNDSCHECK": "1",
    "NUMBA_CACHE_DIR": str(OUTPUT_DIRECTORY / "numba"),
    "OPENBLAS_NUM_THREADS": "1",
}


def run_target(name: str, duration_s: int) -> bool:
    """Fuzz target `name` in a subprocess, print a summary, and return whether it found no failure."""
    command = [sys.executable, "-m", "tools.fuzz._runner", name, OUTPUT_DIRECTORY / name]
    command += [f"-max_total_time={duration_s}", *LIBFUZZER_FLAGS]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, errors="replace")
    for temporary_directory in (OUTPUT_DIRECTORY / name).glob("tmp*"):
        shutil.rmtree(temporary_directory)
    if result.returncode:
        output_lines = [
            line for line in (result.stderr + result.stdout).splitlines() if not re.match("#|INFO|stat::", line)
        ]
        print(f"{name}: FAILED", *(line[:300] for line in output_lines[-40:]), sep="\n", flush=True)
    else:
        input_count, edge_count = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr)[0]
        print(f"{name}: no failure in {int(input_count):,} inputs, which covered {int(edge_count):,} edges", flush=True)
    return not result.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(MODULES_BY_TARGET))
    parser.add_argument("--seconds", type=int, default=60, help="duration per target")
    arguments = parser.parse_args()
    results = [run_target(name, arguments.seconds) for name in arguments.names or MODULES_BY_TARGET]
    sys.exit(not all(results))
