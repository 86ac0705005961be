"""The dashboard of device localization, emitter localization and people tracking."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.queries import build_p95_query, build_rate_query, build_simulation_panel

DASHBOARD = Dashboard(
    "positioning",
    [
        build_simulation_panel("Link data", "network"),
        Panel("People", "In the last frame of every site.", "none", {"": "sum(radioscape_people)"}),
        Panel("Dead nodes", "In the last frame of every site.", "none", {"": "sum(radioscape_dead_nodes)"}),
        build_simulation_panel("Radio data", "radio"),
        Panel("Emitters", "Remembered at sites with placed radios.", "none", {"": "sum(radioscape_emitters)"}),
        Panel("Loaded maps", "In all mappers' memory.", "decbytes", {"": "sum(radioscape_loaded_map_bytes)"}),
    ],
    [
        Panel(
            "Scans",
            "Real or simulated. A rise in unknown suggests a stale map.",
            "cps",
            {"{{source}} {{outcome}}": build_rate_query("located_scans_total", "source, outcome")},
        ),
        Panel(
            "Emitter fixes",
            "Real or simulated, by method.",
            "cps",
            {"{{method}}": build_rate_query("emitter_fixes_total", "method")},
        ),
        Panel("People over time", "At all sites, real or simulated.", "none", {"people": "sum(radioscape_people)"}),
        Panel(
            "Frames",
            "Tracked should keep up with ingested.",
            "cps",
            {"{{stage}}": build_rate_query("frames_total", "stage")},
        ),
        Panel(
            "Tracking lag",
            "95th percentile of live frames' wait.",
            "s",
            {"lag": build_p95_query("tracking_lag_seconds")},
        ),
        Panel(
            "Map builds",
            "Running now, and finished since the mappers started.",
            "none",
            {"running": "sum(radioscape_running_builds)", "{{state}}": "sum by (state) (radioscape_builds_total)"},
        ),
    ],
)
