"""The commands that run a tracker: `radioscape track run`, `track evaluate` and `track plot`."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape._core.filesystem import check_output_path
from radioscape.errors import InputError
from radioscape_cli.messages import print_message, stop_on_signal
from radioscape_cli.options import (
    baud_option,
    json_option,
    output_option,
    prefix_errors_with_paths,
    server_option,
    table_options,
)
from radioscape_cli.track.options import (
    TIME_S,
    ground_truth_options,
    read_ground_truth,
    select_ground_truth_file,
    tracker_argument,
)

if TYPE_CHECKING:
    from radioscape.tracking.results import Moment
    from radioscape.tracking.tracker import Tracker

_FRAME_BATCH_SIZE = 1000


@click.command("run")
@tracker_argument
@click.argument("links")
@click.option("--live", is_flag=True, help="Process standard input (-) as it arrives, like a serial port.")
@baud_option
@table_options
@server_option
def run_command(tracker_name: str, links: str, live: bool, baud: int, server: str | None) -> None:
    """Print each person's position in each frame.

    LINKS is a file, - for standard input, a serial device, or mqtt://HOST[:PORT]/TOPIC or mqtts://.
    Live sources run until Ctrl-C.
    """
    from radioscape.tracking.live import is_live
    from radioscape_cli.track.source import open_tracker_source

    if live and links != "-" and not is_live(links):
        raise click.UsageError("--live is for standard input, which is named -")
    source = open_tracker_source(tracker_name, server)
    if live or is_live(links):
        _track_live_source(source.tracker, links, baud)
    else:
        _print_tracks(source.run(source.read_links(links)), _FRAME_BATCH_SIZE)


def _track_live_source(tracker: "Tracker", links: str, baud: int) -> None:
    """Track a live source locally. To track it on a platform, users run `radioscape stream`."""
    from radioscape.tracking.live import open_source
    from radioscape.tracking.reading import Tally

    session = tracker.start()
    skip_counters = Tally()
    stop_event = threading.Event()
    stream = open_source(links, tracker.nodes, piped=True, baud=baud, tally=skip_counters, stop=stop_event)
    with stop_on_signal(stop_event), closing(stream):
        _print_tracks(chain.from_iterable(map(session.feed, stream)), 1)
    if str(skip_counters):
        print_message(f"skipped {skip_counters}")


def _print_tracks(moments: "Iterable[Moment]", batch_size: int) -> None:
    from radioscape.tracking.conversion import build_track_columns
    from radioscape.tracking.results import Tracks
    from radioscape_cli.output import print_table_chunks
    from radioscape_cli.track.source import report_node_changes

    def generate_batches(moments: "Iterator[Moment]") -> Iterator[Tracks]:
        for first_moment in moments:
            yield Tracks.from_moments(chain([first_moment], islice(moments, batch_size - 1)))

    print_table_chunks(
        map(build_track_columns, chain([Tracks.from_moments([])], generate_batches(report_node_changes(moments))))
    )


@click.command("evaluate")
@tracker_argument
@click.argument("links")
@ground_truth_options
@json_option("Print one JSON object.")
@server_option
def evaluate_command(
    tracker_name: str,
    links: str,
    positions_file: str | None,
    waypoints_file: str | None,
    as_json: bool,
    server: str | None,
) -> None:
    """Evaluate a tracker on a recording with known positions."""
    if not (ground_truth_path := select_ground_truth_file(positions_file, waypoints_file)):
        raise click.UsageError("give the ground truth with --positions or --waypoints")

    import orjson

    from radioscape._core.csv_output import OutputColumn
    from radioscape.tracking.evaluation import evaluate_tracks
    from radioscape.tracking.results import Tracks
    from radioscape_cli.output import print_table
    from radioscape_cli.track.source import open_tracker_source, report_node_changes

    source = open_tracker_source(tracker_name, server)
    frames = source.read_links(links)
    positions = read_ground_truth(ground_truth_path, bool(waypoints_file), frames.time_s)
    tracks = Tracks.from_moments(report_node_changes(source.run(frames)))
    with prefix_errors_with_paths([links, ground_truth_path]):
        evaluation = evaluate_tracks(tracks, positions, source.tracker.nodes, frames.time_s)
    scores = {
        "occupied_frames": evaluation.occupied_frames,
        "empty_frames": evaluation.empty_frames,
        "mean_m": evaluation.mean_m,
        "median_m": evaluation.median_m,
        "percentile_90_m": evaluation.percentile_90_m,
        "rho": evaluation.rho,
        "count_right": evaluation.count_right,
        "false_presence": evaluation.false_presence,
        "identity_switches": evaluation.identity_switches,
    }
    if as_json:
        click.echo(orjson.dumps(scores | {"simulated": frames.simulated or source.tracker.simulated}).decode())
    else:
        print_table([OutputColumn(name, [value], 0 if isinstance(value, int) else 3) for name, value in scores.items()])


@click.command("plot")
@tracker_argument
@click.argument("links", required=False)
@output_option("A PNG, PDF or SVG file, or a GIF for an animation.")
@ground_truth_options
@click.option("--at", "at_s", type=TIME_S, metavar="TIME", help="Plot the probability map of the nearest frame.")
@click.option("--during", "during_s", type=(TIME_S, TIME_S), metavar="START END", help="Plot only this interval.")
@server_option
def plot_command(
    tracker_name: str,
    links: str | None,
    output: Path,
    positions_file: str | None,
    waypoints_file: str | None,
    at_s: float | None,
    during_s: tuple[float, float] | None,
    server: str | None,
) -> None:
    """Plot a site or, with LINKS, the tracks of the people in it."""
    ground_truth_path = select_ground_truth_file(positions_file, waypoints_file)
    is_animated = output.suffix.lower() == ".gif"
    if not links and (ground_truth_path or is_animated or during_s or at_s is not None):
        raise click.UsageError("a plot with --positions, --waypoints, --at, --during or a GIF output needs LINKS")
    if at_s is not None and (is_animated or during_s):
        raise click.UsageError("--at plots one frame, so it cannot be used with --during or a GIF output")
    check_output_path(output, [tracker_name, links, ground_truth_path], (".png", ".pdf", ".svg", ".gif"))

    from radioscape._core.plot_style import save_figure
    from radioscape.tracking.plotting.site import PlotContext, draw_site
    from radioscape.tracking.plotting.tracks import (
        TrackHistory,
        draw_moment,
        draw_paths,
        select_animation_frames,
        write_animation,
    )
    from radioscape_cli.track.source import open_tracker_source, report_node_changes

    source = open_tracker_source(tracker_name, server)
    if not links:
        save_figure(draw_site(PlotContext(source.tracker, source.name, source.tracker.simulated)), output)
    else:
        frames = source.read_links(links)
        plot_context = PlotContext(source.tracker, Path(links).name, source.tracker.simulated or frames.simulated)
        positions = (
            read_ground_truth(ground_truth_path, bool(waypoints_file), frames.time_s) if ground_truth_path else None
        )
        start, end = _select_frame_range(links, frames.time_s.tolist(), at_s, during_s)
        # Tracking starts at the first frame, so that the plot matches the output of `track run`.
        moments = report_node_changes(source.run(frames[:end]))
        if at_s is not None:
            save_figure(draw_moment(plot_context, TrackHistory.from_moments(moments, [start]), positions), output)
        elif is_animated:
            history = TrackHistory.from_moments(islice(moments, start, None), select_animation_frames(end - start))
            write_animation(plot_context, history, positions, output)
        else:
            save_figure(
                draw_paths(plot_context, TrackHistory.from_moments(islice(moments, start, None)), positions), output
            )
    print_message(f"wrote {output}")


def _select_frame_range(
    links: str, time_s: list[float], at_s: float | None, during_s: tuple[float, float] | None
) -> tuple[int, int]:
    """Return the half-open index range of the frames that `at_s` or `during_s` selects."""
    low_s, high_s = (at_s - 5, at_s + 5) if at_s is not None else during_s or (-math.inf, math.inf)
    if not (rows := [row for row, frame_time_s in enumerate(time_s) if low_s <= frame_time_s <= high_s]):
        range_text = f"its frames run from {min(time_s):.12g} to {max(time_s):.12g} s"
        raise InputError(f"{links}: it has no frame between {low_s:.12g} and {high_s:.12g} s; {range_text}")
    if at_s is not None:
        rows = [min(rows, key=lambda row: abs(time_s[row] - at_s))]
    return rows[0], rows[-1] + 1
