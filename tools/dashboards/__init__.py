"""The chart's Grafana dashboards. `python -m tools.dashboards` writes them."""

from pathlib import Path

from tools.dashboards import energy, health, occupancy, positioning
from tools.dashboards.grafana import render_dashboard

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "charts" / "radioscape" / "dashboards"


def render_dashboards() -> dict[Path, str]:
    """Return the JSON text of each dashboard, keyed by its output path."""
    modules = {"health": health, "occupancy": occupancy, "positioning": positioning, "energy": energy}
    return {
        OUTPUT_DIRECTORY / f"radioscape-{name}.json": render_dashboard(name, module.DASHBOARD)
        for name, module in modules.items()
    }
