"""The dashboard of replica health, backlogs and throughput."""

from tools.dashboards.grafana import Dashboard, Panel
from tools.dashboards.queries import build_p95_query, build_rate_query

DASHBOARD = Dashboard(
    "platform health",
    [
        Panel(
            "Serving replicas",
            "Those that pass their health check.",
            "none",
            {"{{service}}": "sum by (service) (radioscape_serving)"},
        ),
        Panel(
            "Silent live sensors",
            "Heard in the last day, but not in the last 30 s.",
            "none",
            {"{{data}} {{kind}}s": 'max by (kind, data) (radioscape_sensors{source="live", state="silent"})'},
        ),
    ],
    [
        Panel(
            "Unread work",
            "Messages that no worker has taken; for links, frames.",
            "short",
            {"{{queue}}": "max by (queue) (radioscape_backlog_messages)"},
        ),
        Panel(
            "Oldest unfinished work",
            "A steady rise means too few workers.",
            "s",
            {"{{queue}}": "max by (queue) (radioscape_backlog_age_seconds)"},
        ),
        Panel(
            "Shed",
            "Live data dropped under overload.",
            "cps",
            {
                "{{queue}}": build_rate_query("shed_total", "queue"),
                "links": build_rate_query('frames_total{stage="shed"}'),
            },
        ),
        Panel(
            "Dead letters",
            "Messages set aside after four failures.",
            "cps",
            {"{{queue}}": build_rate_query("dead_letters_total", "queue")},
        ),
        Panel(
            "Calls",
            "Finished gRPC calls, by status.",
            "reqps",
            {"{{api}} {{code}}": build_rate_query("calls_total", "api, code")},
        ),
        Panel(
            "Open calls", "Streams and watches stay open.", "short", {"{{api}}": "sum by (api) (radioscape_open_calls)"}
        ),
        Panel("Time per message", "95th percentile.", "s", {"{{queue}}": build_p95_query("work_seconds", "queue")}),
        Panel(
            "Backlog size",
            "Unfinished work held in Redis.",
            "decbytes",
            {"{{queue}}": "max by (queue) (radioscape_backlog_bytes)"},
        ),
        Panel(
            "GPU throughput",
            "Spectrograms per batch is the ratio of the first two. All are 0 without a GPU.",
            "cps",
            {
                "spectrograms": build_rate_query("gpu_batch_windows_sum"),
                "batches": build_rate_query("gpu_batch_windows_count"),
                "out-of-memory batches": build_rate_query("gpu_out_of_memory_total"),
                "spectrograms on CPU: {{reason}}": build_rate_query("gpu_fallback_windows_total", "reason"),
            },
        ),
        Panel(
            "GPU memory",
            "Summed over classifiers. Reserved memory includes allocated memory.",
            "decbytes",
            {state: f"sum(radioscape_gpu_{state}_bytes)" for state in ("allocated", "reserved", "capacity")},
        ),
    ],
)
