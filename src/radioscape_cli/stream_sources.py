"""The sensor-network and live-radio sources of `radioscape stream`, which need heavy imports."""

import math
import threading
from contextlib import ExitStack, nullcontext
from itertools import chain, islice

from radioscape.client import Client
from radioscape.client.sensing import stream_sensor
from radioscape.perception.sensor import Sensor
from radioscape.tracking.live import is_live, open_source
from radioscape.tracking.reading import Tally, read_nodes
from radioscape_cli.messages import format_count, print_message, show_progress, stop_on_signal
from radioscape_cli.options import get_table_options
from radioscape_cli.spectrum.radio_options import describe_sample_loss


def stream_links(
    source: str, site: str, nodes_path: str, paced: bool, live: bool, baud: int, server: str | None
) -> None:
    """Send the link frames in `source` to `site`, until the source ends or a signal arrives."""
    nodes = read_nodes(nodes_path, **get_table_options())
    skip_counters = Tally()
    stop_event = threading.Event()
    frames = open_source(
        source, nodes, paced=paced, piped=live, baud=baud, tally=skip_counters, stop=stop_event, **get_table_options()
    )
    is_unbounded = is_live(source) or (live and source == "-")
    # Read the first frame now, so that an invalid file is reported before any request is sent.
    first_frames = [] if is_unbounded else list(islice(frames, 1))
    client = Client(server, patience_s=math.inf) if live or is_unbounded else Client(server)
    with client, stop_on_signal(stop_event) if is_unbounded or paced else nullcontext():
        try:
            frame_count = client.tracking.send_links(site, nodes, chain(first_frames, frames), live or is_unbounded)
        finally:
            stop_event.set()
    skipped_text = f"; skipped {str(skip_counters) or 'nothing'}" if is_unbounded else ""
    print_message(f"sent {format_count(frame_count, 'frame')} to the site {site}{skipped_text}")


def stream_radio(sensor: Sensor, name: str, raw: bool, server: str | None, classifier_server: str | None) -> None:
    """Stream `sensor` to the platform under `name`, until a signal arrives."""
    with ExitStack() as stack:
        ingest = stack.enter_context(Client(server, patience_s=math.inf))
        classifier = stack.enter_context(Client(classifier_server, patience_s=math.inf)) if classifier_server else None
        progress = stack.enter_context(show_progress(None, sensor.sample_rate_hz))
        stack.enter_context(stop_on_signal(sensor.stop))
        stored_sample_count = stream_sensor(sensor, name, ingest, classifier, raw=raw, progress=progress)
    summary = f"stored {stored_sample_count / sensor.sample_rate_hz:g} s from the sensor {name}"
    print_message("; ".join([summary, *describe_sample_loss(sensor)]))
