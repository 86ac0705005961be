"""`radioscape receiver`: the agent that executes the scheduler's orders."""

import threading
from contextlib import closing
from typing import BinaryIO

import click

from radioscape_cli.messages import print_message, stop_on_signal
from radioscape_cli.options import HERTZ, create_client, duration_option, server_option
from radioscape_cli.spectrum.radio_options import antenna_option, gain_option, stream_arguments_option


@click.command("receiver")
@click.argument("name")
@click.option(
    "--wake", "wake_command", metavar="COMMAND", help="Wakes and tunes the receiver; runs for each new signal."
)
@click.option("--sleep", "sleep_command", metavar="COMMAND", help="Puts the receiver on standby.")
@duration_option("--timeout", "30s", "0.1s", "24h", "The timeout of each command.")
@click.option("--radio", "address", metavar="soapy:KEY=VALUE", help="Control this SoapySDR device instead of commands.")
@click.option("--rate", "sample_rate_hz", type=HERTZ, help="The radio's sample rate.")
@gain_option
@antenna_option
@stream_arguments_option
@click.option(
    "-o",
    "--output",
    type=click.File("ab", lazy=False),
    help="A file to which raw samples are appended while the radio is awake, or -.",
)
@duration_option("--patience", "15s", "5s", "24h", "Wake the receiver if the scheduler is unreachable for this long.")
@server_option
def receiver_command(
    name: str,
    wake_command: str | None,
    sleep_command: str | None,
    timeout_s: float,
    address: str | None,
    sample_rate_hz: float | None,
    gain_db: float | dict[str, float] | None,
    antenna: str | None,
    stream_arguments: dict[str, str],
    output: BinaryIO | None,
    patience_s: float,
    server: str | None,
) -> None:
    """Execute the scheduler's orders for the receiver NAME, until Ctrl-C.

    Commands run without a shell. An argument that is exactly {receiver}, {signal}, {low_hz}, {high_hz}, {center_hz} or
    {width_hz} is substituted. The same values are in the environment as RADIOSCAPE_SIGNAL and so on. They are empty if
    there is no signal.
    """
    from radioscape.agent.actuators import CommandActuator
    from radioscape.agent.agent import Agent

    has_radio_options = stream_arguments or any(
        value is not None for value in (sample_rate_hz, gain_db, antenna, output)
    )
    if wake_command is not None and sleep_command is not None and address is None and not has_radio_options:
        agent = Agent(
            create_client(server),
            name,
            CommandActuator(wake_command, sleep_command, timeout_s),
            patience_s,
            print_message,
        )
    elif address is not None and wake_command is None and sleep_command is None:
        from radioscape.agent.actuators import DeviceActuator
        from radioscape.spectrum.radios.radio import RadioSettings

        device = DeviceActuator(RadioSettings(address, sample_rate_hz, gain_db, antenna, stream_arguments), output)
        click.get_current_context().with_resource(closing(device))
        agent = Agent(create_client(server), name, device, patience_s, print_message, device.get_error_message)
    else:
        raise click.UsageError("give either both --wake and --sleep, or --radio and its options")
    stop_event = threading.Event()
    with stop_on_signal(stop_event):
        agent.run(stop_event)
