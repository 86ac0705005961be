"""PromQL builders and panels shared by the dashboards."""

from tools.dashboards.grafana import Panel

SIMULATION_VALUE_MAPPINGS = {0: ("None simulated", "text"), 1: ("SIMULATED", "orange")}


def build_rate_query(metric: str, labels: str = "") -> str:
    """Return a query for the per-second rate of `metric`, summed by the comma-separated `labels`."""
    return f"sum{f' by ({labels}) ' if labels else ''}(rate(radioscape_{metric}[$__rate_interval]))"


def build_p95_query(histogram: str, labels: str = "") -> str:
    """Return a query for the 95th percentile of `histogram`, grouped by `labels`."""
    return f"histogram_quantile(0.95, {build_rate_query(f'{histogram}_bucket', f'le, {labels}' if labels else 'le')})"


def build_simulation_panel(title: str, sensor_kind: str) -> Panel:
    query = f'max(radioscape_sensors{{kind="{sensor_kind}", state="sending", data="simulated"}}) > bool 0'
    return Panel(
        title,
        f"Whether any {sensor_kind} sent simulated data in the last 30 s.",
        "none",
        {"": query},
        SIMULATION_VALUE_MAPPINGS,
    )
