"""The dashboard of the scheduler's energy saving and missed signal time."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.queries import SIMULATION_VALUE_MAPPINGS, build_p95_query, build_rate_query

_build_energy_query = 'max(radioscape_energy_joules_total{{plan="{}"}})'.format
_MISSED_TIME_RATE = "max(rate(radioscape_signal_missed_seconds_total[$__rate_interval]))"
_SIGNAL_TIME_RATE = "max(rate(radioscape_signal_seconds_total[$__rate_interval]))"

DASHBOARD = Dashboard(
    "energy",
    [
        Panel(
            "Sightings",
            "Whether the ledger rests on any simulated sightings.",
            "none",
            {"": "max(radioscape_energy_simulated)"},
            SIMULATION_VALUE_MAPPINGS,
        ),
        Panel(
            "Saving",
            "Against all receivers awake, net of the perception radio, since the ledger began.",
            "percentunit",
            {"": "max(radioscape_energy_saving_ratio)"},
        ),
        Panel(
            "Energy saved",
            "From the fleet file's powers, not a meter.",
            "watth",
            {"": f"({_build_energy_query('always_on')} - {_build_energy_query('scheduled')}) / 3600"},
        ),
        Panel(
            "Schedule age",
            "Since a leader last wrote. Over 3 s is stale.",
            "s",
            {"": "max(radioscape_schedule_age_seconds)"},
        ),
    ],
    [
        Panel(
            "Power",
            "From the fleet file's powers, not a meter.",
            "watt",
            {"{{plan}}": "max by (plan) (radioscape_power_watts)"},
        ),
        Panel(
            "Receivers", "How many are in each state.", "none", {"{{state}}": "max by (state) (radioscape_receivers)"}
        ),
        Panel(
            "Signal time missed",
            "The share with no receiver ready.",
            "percentunit",
            {"missed": f"{_MISSED_TIME_RATE} / {_SIGNAL_TIME_RATE}"},
        ),
        Panel("Orders", "Given to receivers.", "cps", {"{{action}}": build_rate_query("orders_total", "action")}),
        Panel(
            "Order latency",
            "95th percentile, from a stored sighting to its order.",
            "s",
            {"latency": build_p95_query("order_latency_seconds")},
        ),
        Panel(
            "Receiver failures",
            "Times that one was taken out of use.",
            "cps",
            {"{{cause}}": build_rate_query("receiver_failures_total", "cause")},
        ),
    ],
)
