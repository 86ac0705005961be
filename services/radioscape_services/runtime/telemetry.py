"""Structured logging and the metrics common to all services. No metric label takes its value from a client."""

import logging
import sys

import structlog
from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics, start_http_server

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()

disable_created_metrics()  # type: ignore[no-untyped-call]


SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

CALLS = Counter("radioscape_calls", "Finished gRPC calls.", ["api", "method", "code"])
OPEN_CALLS = Gauge("radioscape_open_calls", "gRPC calls in progress.", ["api", "method"])
CALL_SECONDS = Histogram(
    "radioscape_call_seconds", "Duration of gRPC calls.", ["api", "method"], buckets=SECONDS_BUCKETS
)
SAMPLES = Counter("radioscape_samples", "Samples ingested, classified, lost, or sent to Classify.", ["stage"])
WORK_SECONDS = Histogram(
    "radioscape_work_seconds", "Processing time of queued messages.", ["queue"], buckets=SECONDS_BUCKETS
)
SHED = Counter("radioscape_shed", "Messages of live streams shed under overload.", ["queue"])
DEAD_LETTERS = Counter("radioscape_dead_letters", "Messages dead-lettered after repeated failures.", ["queue"])
RECLAIMED = Counter("radioscape_reclaimed", "Messages reclaimed after a failure.", ["queue"])
BACKLOG = Gauge("radioscape_backlog_messages", "Messages not yet delivered to a worker.", ["queue"])
BACKLOG_BYTES = Gauge("radioscape_backlog_bytes", "The size of unfinished messages.", ["queue"])
BACKLOG_AGE = Gauge("radioscape_backlog_age_seconds", "The age of the oldest unfinished message.", ["queue"])
SERVING = Gauge("radioscape_serving", "1 while this replica is healthy.", ["service", "version"])
REDIS_UP = Gauge("radioscape_redis_up", "1 while this replica can use Redis.", ["service"])


def configure_logs(level: str) -> None:
    """Log to standard error at `level` and above, as JSON lines, or as plain text on a terminal."""
    console_renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            console_renderer if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def serve_metrics(host: str, port: int) -> int:
    """Serve /metrics from a background thread, and return the bound port."""
    try:
        return start_http_server(port, host)[0].server_port
    except OSError as error:
        raise OSError(f"cannot serve metrics on port {port}: {error.strerror}") from None


def get_origin_labels(is_live: bool, is_simulated: bool) -> tuple[str, str]:
    """Return the values of the metric labels `source` and `data`."""
    return "live" if is_live else "recorded", "simulated" if is_simulated else "real"
