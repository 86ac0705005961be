"""`radioscape watch`: print a platform's sightings."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from radioscape._core.channels import format_channel, get_band
from radioscape_cli.messages import escape_unprintable, print_message
from radioscape_cli.options import (
    FiniteFloatRange,
    band_option,
    create_client,
    json_option,
    resume_option,
    server_option,
    split_names,
)

if TYPE_CHECKING:
    from radioscape.v1.spectrum_pb2 import Sightings

_GAP_REASONS = {
    "GAP_LOST": "never arrived",
    "GAP_SHED": "shed under overload",
    "GAP_SET_ASIDE": "could not be classified",
}


@click.command("watch")
@click.option("--sensor", "sensors", multiple=True, help="Only this sensor; may be repeated.")
@click.option("--classes", default="", metavar="A,B", help="Only these classes, such as wifi,zigbee.")
@click.option("--min-probability", type=FiniteFloatRange(0, 1), default=0.0, help="The minimum probability of a burst.")
@band_option("Only bursts that overlap this band.")
@resume_option
@json_option("Print each WatchResponse as a line of JSON.")
@server_option
def watch_command(
    sensors: tuple[str, ...],
    classes: str,
    min_probability: float,
    band_hz: tuple[float, float] | None,
    resume_token: str,
    as_json: bool,
    server: str | None,
) -> None:
    """Print a running platform's sightings in real time, until Ctrl-C."""
    from radioscape.spectrum.results import resolve_class_names
    from radioscape_cli.output import format_json_line

    client = create_client(server)
    with suppress(KeyboardInterrupt):
        available_classes = {name for model in client.list_models().models for name in model.classes}
        selected_classes = resolve_class_names(split_names(classes), sorted(available_classes))
        for response in client.watch(
            sensors, selected_classes, min_probability=min_probability, band_hz=band_hz, resume_token=resume_token
        ):
            if response.missed:
                print_message("some sightings before these are no longer kept")
            if as_json:
                click.echo(format_json_line(response))
            elif response.sightings:
                click.echo(
                    "\n".join(
                        escape_unprintable(line)
                        for sightings in response.sightings
                        for line in _format_sightings(sightings)
                    )
                )


def _format_sightings(sightings: "Sightings") -> Iterator[str]:
    from radioscape.v1.spectrum_pb2 import Gap

    source = sightings.source
    rate_hz = source.sample_rate_hz
    origin_s = sightings.start_time.ToNanoseconds() / 1e9 - sightings.start_sample / rate_hz

    def format_prefix(start_s: float) -> str:
        timestamp = datetime.fromtimestamp(origin_s + start_s, UTC).astimezone()
        return f"{timestamp:%H:%M:%S.%f}  {source.sensor}{' (simulated)' * source.simulated}"

    if sightings.gap:
        length_ms = 1e3 * (sightings.end_sample - sightings.start_sample) / rate_hz
        reason = _GAP_REASONS.get(Gap.Name(sightings.gap), "no model covers the band")
        yield f"{format_prefix(sightings.start_sample / rate_hz)}  gap of {length_ms:.1f} ms: {reason}"
    for burst in sightings.bursts:
        band = get_band((burst.low_hz + burst.high_hz) / 2)
        channel = f"ch {format_channel(burst.technology, burst.channel, band)}" if burst.HasField("channel") else ""
        center_mhz = f"{(burst.low_hz + burst.high_hz) / 2e6:{'' if burst.HasField('tuned_hz') else '+'}.1f}"
        snr = f"{burst.snr_db:3.0f} dB" if burst.HasField("snr_db") else ""
        yield (
            f"{format_prefix(burst.start_s)}  {burst.technology:10}{channel:15}{center_mhz:>7} MHz"
            f"{1e6 * burst.duration_s:7.0f} µs  {snr:6}  {burst.probability:4.0%}{'  continued' * burst.continued}"
        )
