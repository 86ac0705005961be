"""The shared command line of studies that compute one row of results per directory of real data."""

import argparse
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from scipy.stats import gmean


def print_study(evaluate_case: Callable[[Path], dict[str, float]], description: str, marker_filename: str) -> None:
    """Print a row for each case named on the command line, by default each that contains `marker_filename`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.parent.name for path in arguments.directory.glob(f"*/{marker_filename}"))
    table = pd.DataFrame({name: evaluate_case(arguments.directory / name) for name in names}).T
    table.loc["geometric mean"] = gmean(table, nan_policy="omit")
    print(table.round(2).to_string())
