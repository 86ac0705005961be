"""Run the soak test: python -m tools.soak. The exit status is 1 if any check fails."""

import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import click

from radioscape_cli.options import SECONDS
from tools.soak.cluster import Cluster
from tools.soak.faults import find_missing_faults, generate_fault_sequence
from tools.soak.runner import SoakRunner
from tools.testing.measurement import interrupt_on_sigterm

_FULL_RUN_MINUTES = 20


@click.command()
@click.argument("name_filters", nargs=-1)
@click.option("--duration", "duration_s", type=SECONDS, default=f"{_FULL_RUN_MINUTES}min", show_default=True)
@click.option("--rest", "rest_s", type=SECONDS, default="10s", show_default=True, help="Mean interval between faults.")
@click.option("--seed", type=click.IntRange(0), help="Seed of the data and the fault order.  [default: random]")
def main(name_filters: list[str], duration_s: float, rest_s: float, seed: int | None) -> None:
    """Run all three workloads on simulated data, injecting the faults that match NAME_FILTERS (default: all)."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    interrupt_on_sigterm()
    directory = Path(tempfile.mkdtemp(prefix="radioscape-soak-"))
    print(
        f"Seed {seed}; {duration_s:g} s of simulated data. Logs are retained in {directory} on failure.\n", flush=True
    )
    try:
        with Cluster(directory) as cluster:
            cluster.start()
            soak = SoakRunner(cluster, seed)
            failures = soak.run(generate_fault_sequence(seed, name_filters), duration_s, rest_s)
    finally:
        shutil.rmtree(directory / "redis" / "appendonlydir", ignore_errors=True)
    if not name_filters and duration_s >= 60 * _FULL_RUN_MINUTES:
        failures += [f"never injected: {name}" for name in find_missing_faults(soak.injected_faults)]
    print(
        "", *(f"FAILED {failure}" for failure in failures), sep="\n", end="\n" if failures else "\nAll checks passed.\n"
    )
    if not failures:
        shutil.rmtree(directory)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
