"""The timeline plot of a schedule replay."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import create_figure, sanitize_label
from radioscape.scheduling.fleet import Fleet
from radioscape.scheduling.replay import PolicyEvaluation, ReplayResult, compute_cumulative_duration_s

_MAX_ROWS = 20
_TIME_BIN_COUNT = 2500
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def draw_replay(fleet: Fleet, result: ReplayResult, timeout_s: float, name: str, simulated: bool) -> Figure:
    """Plot the most active signals, the receivers' awake intervals in matching colors, and the cumulative saving."""
    start_s, end_s = result.span_s
    unit, unit_s = next((time_unit for time_unit in _TIME_UNITS if end_s - start_s > 3 * time_unit[1]), _TIME_UNITS[-1])
    signals = sorted(result.activity_intervals, key=lambda signal: -np.diff(result.activity_intervals[signal]).sum())[
        :_MAX_ROWS
    ]
    receivers = sorted(result.policy.awake_intervals, key=lambda receiver: not result.policy.awake_intervals[receiver])[
        :_MAX_ROWS
    ]
    palette = colormaps["okabe_ito"].colors[1:]  # type: ignore[attr-defined]
    colors = dict(zip(sorted(signals), palette * _MAX_ROWS, strict=False))
    heights = 0.27 * len(signals) + 0.3, 0.27 * len(receivers) + 0.3, 2.2
    figure = create_figure((11, sum(heights) + 1.8), f"{result.policy.saving:.1%} of the energy saved", name, simulated)
    signal_axes, receiver_axes, energy_axes = figure.subplots(3, sharex=True, height_ratios=heights)

    def draw_intervals(axes: Axes, row: int, intervals_s: list[tuple[float, float]], face_colors: list[object]) -> None:
        # An interval that ends in the same time bin as the previous one would not be visible.
        end_bins = (np.reshape(intervals_s, (-1, 2))[:, 1] - start_s) // ((end_s - start_s) / _TIME_BIN_COUNT)
        visible_indices = np.flatnonzero(np.diff(end_bins, prepend=-1)).tolist()
        ranges = [
            ((intervals_s[index][0] - start_s) / unit_s, (intervals_s[index][1] - intervals_s[index][0]) / unit_s)
            for index in visible_indices
        ]
        face_colors = [face_colors[index % len(face_colors)] for index in visible_indices]
        axes.broken_barh(ranges, (row - 0.38, 0.76), facecolors=face_colors, edgecolors="face", linewidth=0.3)

    for row, signal in enumerate(colors):
        draw_intervals(signal_axes, row, result.activity_intervals[signal].tolist(), [colors[signal]])
    for row, receiver in enumerate(receivers):
        awake_intervals = result.policy.awake_intervals[receiver]
        draw_intervals(
            receiver_axes,
            row,
            [interval[:2] for interval in awake_intervals],
            [colors.get(interval[2], "0.6") for interval in awake_intervals],
        )
    _label_rows(signal_axes, [signal.name for signal in colors], len(result.activity_intervals), "Signals on the air")
    _label_rows(receiver_axes, receivers, len(fleet.receivers), "Receivers awake, in their signal's colour")
    time_s = np.linspace(start_s, end_s, 1000)
    for label, evaluation, style in (
        ("optimum with hindsight", result.optimum, {"color": "0.2", "linestyle": ":"}),
        ("this policy", result.policy, {"color": "#0072B2", "linewidth": 2}),
        (f"{timeout_s:g} s time-out", result.timeout, {"color": "#D55E00", "linestyle": "--"}),
    ):
        label = f"{label}: saves {evaluation.saving:.1%}, covers {evaluation.coverage:.2%}"
        energy_axes.plot(
            (time_s - start_s) / unit_s, _compute_saved_energy_j(fleet, evaluation, time_s) / 3600, label=label, **style
        )
    energy_axes.set(xlabel=unit, ylabel="Wh", xlim=(0, (end_s - start_s) / unit_s))
    energy_axes.set_title("Energy saved against always on", loc="left")
    energy_axes.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _label_rows(axes: Axes, names: list[str], total_count: int, title: str) -> None:
    axes.set_yticks(range(len(names)), [sanitize_label(name, 24) for name in names], parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_title(title + f" ({len(names)} of {total_count})" * (len(names) < total_count), loc="left")


def _compute_saved_energy_j(fleet: Fleet, evaluation: PolicyEvaluation, time_s: Float64Array) -> Float64Array:
    elapsed_s = time_s - time_s[0]
    saved_j = -fleet.perception_w * elapsed_s
    for receiver in fleet.receivers:
        awake_s = compute_cumulative_duration_s(
            np.array([interval[:2] for interval in evaluation.awake_intervals[receiver.name]]), time_s
        )
        saved_j += (receiver.active_w - receiver.standby_w) * (elapsed_s - awake_s)
    return np.asarray(saved_j)
