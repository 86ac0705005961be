"""`radioscape stream`: send a recording, a radio or a sensor network's links to a platform."""

import math
import platform
from datetime import datetime

import click

from radioscape.spectrum.radios.address import is_radio_address
from radioscape_cli.messages import print_message, show_progress
from radioscape_cli.options import (
    baud_option,
    derive_name_from_path,
    reading_options,
    recording_options,
    reject_options,
    server_option,
    table_options,
)
from radioscape_cli.pipes import make_interruptible
from radioscape_cli.spectrum.radio_options import (
    RADIO_ONLY_MESSAGE,
    RADIO_PARAMETER_NAMES,
    PlanOptions,
    RadioOptions,
    plan_options,
    radio_options,
)

_RECORDING_PARAMETER_NAMES = (
    "sensor",
    "raw",
    "start_time",
    "datatype",
    "sample_rate_hz",
    "center_hz",
    "swap_iq",
    "variable",
)
_LINK_PARAMETER_NAMES = ("site", "baud")
_NON_RADIO_PARAMETER_NAMES = ("nodes", *_LINK_PARAMETER_NAMES, "pace", "start_time", "datatype", "variable")


@click.command("stream")
@click.argument("source")
@click.option("--nodes", metavar="NODES", help="A table of node,x_m,y_m. With it, SOURCE contains link measurements.")
@click.option("--site", help="The site of the links.  [default: the stem of the nodes file]")
@baud_option
@table_options
@click.option("--sensor", help="The sensor's name.  [default: the file's stem; for a radio, the host name]")
@click.option(
    "--pace", type=click.Choice(["real", "max"]), help="Real time or unpaced.  [default: real; max for links]"
)
@click.option(
    "--live", is_flag=True, help="Under overload, drop the oldest data instead of blocking. For a radio's pipe."
)
@click.option("--raw", is_flag=True, help="Send IQ samples, and let the server compute the spectrograms.")
@click.option(
    "--start-time",
    type=datetime.fromisoformat,
    metavar="TIME",
    help="The time of the first sample, such as 2027-01-04T09:30Z.  [default: the recording's timestamp, or now]",
)
@recording_options
@reading_options
@plan_options
@radio_options
@server_option
@click.option("--classifier", metavar="HOST:PORT", help="The source of a radio's sightings.  [default: --server]")
def stream_command(
    source: str,
    nodes: str | None,
    site: str | None,
    baud: int,
    sensor: str | None,
    pace: str | None,
    live: bool,
    raw: bool,
    start_time: datetime | None,
    datatype: str | None,
    sample_rate_hz: float | None,
    center_hz: float | None,
    swap_iq: bool,
    variable: str | None,
    hopping: PlanOptions,
    radio: RadioOptions,
    server: str | None,
    classifier: str | None,
) -> None:
    """Stream a recording, a live radio or a sensor network's links to a running platform.

    SOURCE is a file, or - for standard input. Links may also come from a serial device, or from
    mqtt://HOST[:PORT]/TOPIC or mqtts://; those run until Ctrl-C. So does a radio, such as soapy:driver=hackrf,
    which follows the sensor's stored plan unless --center or --band replaces it.
    """
    if is_radio_address(source):
        from radioscape_cli.stream_sources import stream_radio

        reject_options(_NON_RADIO_PARAMETER_NAMES, "cannot be used with a live radio")
        radio_sensor = radio.open_sensor(source, sample_rate_hz, hopping.build_plan(center_hz), swap_iq)
        stream_radio(
            radio_sensor, sensor or derive_name_from_path(platform.node().partition(".")[0]), raw, server, classifier
        )
        return
    reject_options((*RADIO_PARAMETER_NAMES, "classifier"), RADIO_ONLY_MESSAGE)
    if nodes is not None:
        from radioscape_cli.stream_sources import stream_links

        reject_options(_RECORDING_PARAMETER_NAMES, "is for recordings, and cannot be used with --nodes")
        stream_links(source, site or derive_name_from_path(nodes), nodes, pace == "real", live, baud, server)
        return
    reject_options(_LINK_PARAMETER_NAMES, "is for links, which also need --nodes")
    if source.lower().startswith(("mqtt://", "mqtts://")):
        raise click.UsageError("links from MQTT need --nodes")

    from radioscape.client import Client
    from radioscape.spectrum.recording import open_recording

    recording = open_recording(
        source,
        datatype=datatype,
        sample_rate_hz=sample_rate_hz,
        center_hz=center_hz,
        swap_iq=swap_iq,
        variable=variable,
    )
    for warning in recording.notices:
        print_message(f"{recording.name}: {warning}")
    sensor = sensor or derive_name_from_path(recording.name)
    is_paced = pace != "max" and not (live and recording.sample_count is None)  # a radio already runs in real time
    progress_bar = show_progress(recording.sample_count, recording.sample_rate_hz)
    # A pipe cannot be read again, so its client retries indefinitely, as a radio's does.
    client = Client(server, patience_s=math.inf) if live or recording.sample_count is None else Client(server)
    with client, progress_bar as progress, make_interruptible(recording) as interruptible_recording:
        stored_sample_count = client.stream(
            interruptible_recording,
            sensor,
            paced=is_paced,
            live=live,
            raw=raw,
            start_time=start_time,
            progress=progress,
        )
    print_message(f"stored {stored_sample_count / recording.sample_rate_hz:g} s from the sensor {sensor}")
