"""The dashboard of channel occupancy and classification throughput."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.queries import build_p95_query, build_rate_query, build_simulation_panel

_OBSERVED_TIME_RATE = build_rate_query("observed_seconds_total", "source, data")
_CHANNEL_LABELS = "technology, channel, source, data"
_BUSY_TIME_RATE = build_rate_query('in_view_seconds_total{part="busy"}', _CHANNEL_LABELS)
_IN_BAND_TIME_RATE = build_rate_query('in_view_seconds_total{part="all"}', _CHANNEL_LABELS)
_UNKNOWN_CHANNEL_TIME_RATE = build_rate_query('busy_seconds_total{channel="unknown"}', _CHANNEL_LABELS)
_OCCUPANCY = (
    f"{_BUSY_TIME_RATE} / {_IN_BAND_TIME_RATE}"
    f" or {_UNKNOWN_CHANNEL_TIME_RATE} / on (source, data) group_left () {_OBSERVED_TIME_RATE}"
)

DASHBOARD = Dashboard(
    "occupancy",
    [
        build_simulation_panel("Radio data", "radio"),
        Panel(
            "Live radios",
            "Heard in the last 30 s.",
            "none",
            {"{{data}}": 'max by (data) (radioscape_sensors{kind="radio", source="live", state="sending"})'},
        ),
    ],
    [
        Panel(
            "Channel occupancy",
            "Busy time as a share of the time that the channel was in view, over all sensors.",
            "percentunit",
            {"{{technology}} {{channel}} ({{data}}, {{source}})": _OCCUPANCY},
        ),
        Panel(
            "Busiest channel",
            "The highest occupancy of each technology.",
            "percentunit",
            {"{{technology}} ({{data}}, {{source}})": f"max by (technology, source, data) ({_OCCUPANCY})"},
        ),
        Panel(
            "Air time watched",
            "Seconds classified each second: 1 for each radio that misses nothing.",
            "none",
            {"{{data}}, {{source}}": _OBSERVED_TIME_RATE},
        ),
        Panel(
            "Bursts",
            "Found in all streams, real or simulated.",
            "cps",
            {"{{technology}}": build_rate_query("sightings_total", "technology")},
        ),
        Panel(
            "Samples",
            "Classified should keep up with ingested.",
            "cps",
            {"{{stage}}": build_rate_query("samples_total", "stage")},
        ),
        Panel(
            "Sighting latency",
            "95th percentile, from the air by the sensor's clock.",
            "s",
            {"latency": build_p95_query("sighting_latency_seconds")},
        ),
    ],
)
