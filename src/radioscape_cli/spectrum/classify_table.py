"""Format a classification as a human-readable occupancy table."""

import math
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from radioscape._core.channels import format_channel, get_band
from radioscape.spectrum.occupancy import Occupancy, summarize_occupancy
from radioscape.spectrum.results import Classification
from radioscape_cli.messages import escape_unprintable

_MAX_ROWS_PER_TECHNOLOGY = 6  # a single Bluetooth link hops over 79 channels
_COLUMN_NAMES = ("\nChannel", "Centre\nMHz", "Width\nMHz", "\nBursts", "Share\nof time", "Power\ndBFS", "SNR\ndB")
_MISSING_TEXT = "-"


def print_occupancy_table(result: Classification) -> None:
    """Print the labels of `result` and its occupancy by technology and channel."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # redirected output must not be wrapped
    recording_text = f"  {_format_duration(result.duration_s)} at {result.sample_rate_hz / 1e6:g} MS/s"
    simulated = "  (simulated)" if result.simulated else ""
    console.print(
        Text.assemble((escape_unprintable(result.name), "bold"), recording_text, (simulated, "yellow")), soft_wrap=True
    )
    console.print(_format_labels(result), soft_wrap=True)
    if len(result.bursts):
        totals, channels = summarize_occupancy(result)
        console.print()
        console.print(_build_table(result, totals, channels))
        if channels["offset"].any():
            console.print("Signed frequencies are offsets from an unknown centre; --center gives channels.")
    console.print()


def _format_labels(result: Classification) -> Text:
    if not result.models:
        return Text("Not classified: no model covers it")
    labels = [
        f"{label} ({_format_probability(result.probabilities[label])})" if label in result.probabilities else label
        for label in result.labels
    ]
    return Text.assemble("On the air: ", (escape_unprintable(", ".join(labels)) or "nothing found", "bold green"))


def _build_table(result: Classification, totals: Occupancy, channels: Occupancy) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("\nTechnology", overflow="fold")
    for column_name in _COLUMN_NAMES:
        table.add_column(column_name, justify="right", overflow="fold")
    for total in totals:
        technology = result.technologies[total["technology"]]
        first_row, *remaining_rows = _generate_rows(
            technology, total, channels[channels["technology"] == total["technology"]]
        )
        table.add_row(Text(escape_unprintable(technology)), *first_row, style="bold")
        for cells in remaining_rows:
            table.add_row("", *cells)
    return table


def _generate_rows(technology: str, total: np.void, channels: Occupancy) -> Iterator[tuple[str, ...]]:
    """Yield a technology's total if it has several channels, then its busiest channels in order of frequency."""
    if len(channels) > 1:
        yield "all", "", "", *_format_occupancy(total)
    listed_count = len(channels) if len(channels) <= _MAX_ROWS_PER_TECHNOLOGY else _MAX_ROWS_PER_TECHNOLOGY - 1
    occupancy_order = np.argsort(-channels["share"], kind="stable")
    for row in channels[np.sort(occupancy_order[:listed_count])]:
        center = _format_number(row["center_hz"] / 1e6, "+z.1f" if row["offset"] else ".1f")
        channel = _MISSING_TEXT
        if math.isfinite(row["channel"]):
            channel = format_channel(technology, int(row["channel"]), get_band(row["center_hz"]))
        yield channel, center, _format_number(row["bandwidth_hz"] / 1e6, ".1f"), *_format_occupancy(row)
    if listed_count < len(channels):
        yield (
            f"{len(channels) - listed_count} more",
            "",
            "",
            f"{channels['bursts'][occupancy_order[listed_count:]].sum():,}",
        )


def _format_occupancy(row: np.void) -> tuple[str, ...]:
    occupancy_text = "<0.1%" if row["share"] < 0.001 else f"{row['share']:.1%}"
    return (
        f"{row['bursts']:,}",
        occupancy_text,
        _format_number(row["power_dbfs"], "z.1f"),
        _format_number(row["snr_db"], "z.1f"),
    )


def _format_number(value: float, format_spec: str) -> str:
    return format(float(value), format_spec) if math.isfinite(value) else _MISSING_TEXT


def _format_probability(probability: float) -> str:
    return ">99%" if probability > 0.99 else f"{probability:.0%}"


def _format_duration(duration_s: float) -> str:
    return f"{duration_s * 1e3:.4g} ms" if duration_s < 1 else f"{duration_s:.6g} s"
