"""Plot of a comparison of locators and interpolators on one survey."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from radioscape._core.arrays import Float64Array
from radioscape._core.plot_style import create_figure

_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_LINE_STYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))


def draw_comparison(
    errors_m: Mapping[str, Float64Array],
    zone_hit: Mapping[str, float],
    level_rmse_db: Mapping[str, float],
    *,
    name: str,
    simulated: bool = False,
) -> Figure:
    """Draw each locator's error CDF, or its room error rate, and each interpolator's RMSE."""
    finite_errors_m = {
        method: method_errors_m[np.isfinite(method_errors_m)] for method, method_errors_m in errors_m.items()
    }
    errors_m = {method: method_errors_m for method, method_errors_m in finite_errors_m.items() if len(method_errors_m)}
    level_rmse_db = {method: rmse_db for method, rmse_db in level_rmse_db.items() if np.isfinite(rmse_db)}
    figure = create_figure((12.5 if level_rmse_db else 8, 5.5), "errors on held-out data", name, simulated)
    widths = (5, 3) if level_rmse_db else (1,)
    all_axes = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0]
    if errors_m:
        _draw_distributions(all_axes[0], errors_m)
    else:
        _draw_bars(
            all_axes[0], {method: 100 * (1 - hit_rate) for method, hit_rate in zone_hit.items()}, "Wrong room (%)"
        )
    all_axes[0].set_title("Locating", loc="left")
    if level_rmse_db:
        _draw_bars(all_axes[1], level_rmse_db, "Root mean square error of the level (dB)")
        all_axes[1].set_title("Interpolating", loc="left")
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_distributions(axes: Axes, errors_m: Mapping[str, Float64Array]) -> None:
    quantiles = np.linspace(0, 1, 401)
    ranked_methods = sorted(errors_m, key=lambda method: errors_m[method].mean())
    styles = dict(zip(errors_m, zip(cycle(_COLORS), cycle(_LINE_STYLES)), strict=False))
    for method in ranked_methods:
        color, line_style = styles[method]
        label = f"{method}: {errors_m[method].mean():.2f} m"
        axes.plot(np.quantile(errors_m[method], quantiles), quantiles, color=color, linestyle=line_style, label=label)
    max_error_m = np.median([np.quantile(method_errors_m, 0.99) for method_errors_m in errors_m.values()])
    axes.set(xlim=(0, 1.1 * max_error_m or 1), ylim=(0, 1), xlabel="Error (m)", ylabel="Scans within that error")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="0.9")
    axes.legend(title="Mean error", loc="lower right", alignment="left", handlelength=3)


def _draw_bars(axes: Axes, errors: Mapping[str, float], label: str) -> None:
    ranked_methods = sorted(errors, key=errors.__getitem__, reverse=True)
    axes.bar_label(
        axes.barh(ranked_methods, [errors[name] for name in ranked_methods], 0.6, color=_COLORS[0]),
        fmt="%.2f",
        padding=3,
    )
    axes.margins(x=0.12)
    axes.set_xlabel(label)
