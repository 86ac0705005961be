"""Actuators that execute the scheduler's orders, by running the user's commands or by driving a SoapySDR device."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from radioscape.errors import InputError, UnavailableError
from radioscape.perception.tuner import SETTLE_S
from radioscape.spectrum.radios.radio import Radio, RadioSettings
from radioscape.spectrum.radios.timeline import Timeline
from radioscape.v1.scheduler_pb2 import Order

PLACEHOLDER_NAMES = ("receiver", "signal", "low_hz", "high_hz", "center_hz", "width_hz")


class CommandActuator:
    """Execute orders by running commands. No shell is used, so a signal's name cannot inject code.

    `wake_command` runs for every order to be awake, including a change of signal. Each command must exit within
    `timeout_s`.
    """

    def __init__(self, wake_command: str, sleep_command: str, timeout_s: float = 30.0) -> None:
        self._wake_arguments = _parse_command(wake_command)
        self._sleep_arguments = _parse_command(sleep_command)
        self._timeout_s = timeout_s

    def __call__(self, order: Order) -> None:
        values = _format_placeholder_values(order)
        placeholders = {f"{{{name}}}": value for name, value in values.items()}
        template = self._wake_arguments if order.awake else self._sleep_arguments
        arguments = [placeholders.get(argument, argument) for argument in template]
        environment = {name: value for name, value in os.environ.items() if name != "RADIOSCAPE_TOKEN"}
        environment |= {f"RADIOSCAPE_{name.upper()}": value for name, value in values.items()}
        try:
            exit_status = subprocess.call(
                arguments, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, env=environment, timeout=self._timeout_s
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{arguments[0]} took over {self._timeout_s:g} s") from None
        if exit_status:
            raise ChildProcessError(f"{arguments[0]} exited with status {exit_status}")


def _format_placeholder_values(order: Order) -> dict[str, str]:
    """Return the text for each placeholder of `order`. An unknown value is an empty string."""
    signal = order.signal
    frequencies_hz = signal.low_hz, signal.high_hz, (signal.low_hz + signal.high_hz) / 2, signal.high_hz - signal.low_hz
    formatted_frequencies = [
        f"{frequency_hz:.0f}" if signal.HasField("low_hz") else "" for frequency_hz in frequencies_hz
    ]
    return dict(zip(PLACEHOLDER_NAMES, [order.receiver, signal.name, *formatted_frequencies], strict=True))


def _parse_command(command: str) -> list[str]:
    """Split `command` into arguments. Raise InputError if its program or a placeholder is invalid."""
    try:
        arguments = shlex.split(command)
    except ValueError as error:
        raise InputError(f"the command {command!r}: {str(error).lower()}") from None
    if not arguments or not shutil.which(arguments[0]):
        raise InputError(f"the command {command!r} does not begin with an executable program")
    for argument in arguments:
        if argument.startswith("{") and argument.endswith("}") and argument[1:-1].isidentifier():
            if argument[1:-1] not in PLACEHOLDER_NAMES:
                raise InputError(f"there is no {argument} placeholder; choose from {', '.join(PLACEHOLDER_NAMES)}")
        elif embedded_name := next((name for name in PLACEHOLDER_NAMES if f"{{{name}}}" in argument), None):
            raise InputError(
                f"{{{embedded_name}}} must be a whole argument, not part of {argument!r};"
                f" or read RADIOSCAPE_{embedded_name.upper()}"
            )
    return arguments


class DeviceActuator:
    """Execute orders on a SoapySDR device.

    While awake, the device is open, tuned to the signal's center frequency, and streaming to `output` if that is set.
    SoapySDR has no standby call, so a sleep order closes the device.
    """

    def __init__(self, settings: RadioSettings, output: BinaryIO | None = None) -> None:
        with suppress(UnavailableError):  # the device may be connected later
            Radio(settings).close()  # reports an invalid setting or a missing binding once, not for every order
        self._settings = settings
        self._output = output
        self._radio: Radio | None = None
        self._timeline: Timeline
        self._center_hz: float | None = None
        self._reader: threading.Thread | None = None
        self._stop_event = threading.Event()
        self._error_message = ""

    def __call__(self, order: Order) -> None:
        """Execute `order`. An open device is retuned without reopening, which takes seconds for a USRP."""
        self._stop_reader()
        if not order.awake or self._error_message:
            self.close()
        if not order.awake:
            return
        try:
            if self._radio is None:
                self._radio = Radio(self._settings)
                self._timeline = self._radio.create_timeline()
            center_hz = (order.signal.low_hz + order.signal.high_hz) / 2
            if order.signal.HasField("low_hz") and center_hz != self._center_hz:
                self._radio.tune(center_hz)
                self._center_hz = center_hz
                self._timeline.mark_retune(time.monotonic() + SETTLE_S + self._timeline.transport_delay_s)
            while not self._forward_samples(self._radio):
                pass  # the order is complete once samples at the new frequency arrive
        except BaseException:
            self.close()
            raise
        self._reader = threading.Thread(target=self._run_reader, args=[self._radio], daemon=True)
        self._reader.start()

    def get_error_message(self) -> str:
        """Return the error that stopped the stream since the last order, or an empty string."""
        return self._error_message

    def close(self) -> None:
        """Stop streaming and close the device."""
        self._stop_reader()
        if self._radio:
            self._radio.close()
        self._radio = self._center_hz = None
        self._error_message = ""

    def _stop_reader(self) -> None:
        if self._reader:
            self._stop_event.set()
            self._reader.join()
        self._reader = None
        self._stop_event.clear()

    def _run_reader(self, radio: Radio) -> None:
        try:
            while not self._stop_event.is_set():
                self._forward_samples(radio)
        except OSError as error:
            radio.close()
            self._radio = None
            self._error_message = str(error)

    def _forward_samples(self, radio: Radio) -> int:
        """Read once, write the samples that follow the last retune, and return their count."""
        iq_samples, hardware_ns, follows_loss = radio.read()
        start = self._timeline.append_samples(len(iq_samples), hardware_ns, follows_loss, time.monotonic())
        iq_samples = iq_samples[max(self._timeline.skip_stale_samples(start) - start, 0) :]
        if self._output:
            self._output.write(iq_samples.tobytes())
        return len(iq_samples)
