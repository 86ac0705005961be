"""Conversion between scheduling types and protobuf messages, and the names of the signals that receivers tune to."""

import math
import re
from functools import cache
from typing import TYPE_CHECKING

from google.protobuf.timestamp_pb2 import Timestamp

from radioscape._core.channels import WIDTH_HZ, format_channel_id, get_band, get_channel_plan
from radioscape.errors import InputError
from radioscape.rpc.common import check_name, encode_timestamp
from radioscape.scheduling.fleet import Fleet, Receiver
from radioscape.scheduling.orders import Order, Signal
from radioscape.v1 import scheduler_pb2 as api
from radioscape.v1.spectrum_pb2 import Burst

if TYPE_CHECKING:
    from radioscape.scheduling.policy import Policy

# A name that matches must be a known channel, or a typo would leave a receiver untuned. Others may be custom classes.
_CHANNEL_NAME_PATTERN = re.compile(r"(wi-?fi|zigbee|bluetooth)([-_]?6g)?[-_]?\d*", re.IGNORECASE)


def get_burst_signal(burst: Burst) -> Signal | None:
    """Return the signal of `burst`, or None if no receiver can decode it: class `other`, or an unknown channel."""
    if burst.technology == "other":
        return None
    if burst.technology == "bluetooth":
        return get_named_signals()["bluetooth"]
    if not get_channel_plan(burst.technology):  # a class of a custom model
        return Signal(burst.technology)
    if not burst.HasField("channel"):
        return None
    return get_named_signals().get(_format_signal_name(burst.technology, burst.channel, burst.high_hz))


@cache
def get_named_signals() -> dict[str, Signal]:
    """Return all channel signals by name, with nominal band edges, since measured edges vary between bursts."""
    signals = [
        Signal(_format_signal_name(technology, channel, center_hz), center_hz - width_hz / 2, center_hz + width_hz / 2)
        for technology, width_hz in WIDTH_HZ.items()
        if technology != "bluetooth"
        for center_hz, channel in get_channel_plan(technology).items()
    ]
    # A Bluetooth link hops over all channels, so one receiver covers the entire band.
    hop_centers_hz = get_channel_plan("bluetooth")
    half_width_hz = WIDTH_HZ["bluetooth"] / 2
    signals.append(Signal("bluetooth", min(hop_centers_hz) - half_width_hz, max(hop_centers_hz) + half_width_hz))
    return {signal.name: signal for signal in signals}


def _format_signal_name(technology: str, channel: int, frequency_hz: float) -> str:
    return f"{technology}-{format_channel_id(channel, get_band(frequency_hz))}"


def encode_time_s(time_s: float) -> Timestamp:
    return encode_timestamp(round(time_s * 1e6) * 1000)


def decode_time_s(timestamp: Timestamp) -> float:
    return timestamp.seconds + timestamp.nanos / 1e9


def encode_fleet(fleet: Fleet, toml: str) -> api.Fleet:
    receivers = [
        api.Receiver(
            name=receiver.name,
            active_w=receiver.active_w,
            standby_w=receiver.standby_w,
            wake_s=receiver.wake_s,
            bands=[api.TuningRange(low_hz=low_hz, high_hz=high_hz) for low_hz, high_hz in receiver.bands_hz],
        )
        for receiver in fleet.receivers
    ]
    return api.Fleet(toml=toml, perception_w=fleet.perception_w, receivers=receivers)


def decode_receiver(message: api.Receiver) -> Receiver:
    bands_hz = tuple((band.low_hz, band.high_hz) for band in message.bands)
    return Receiver(message.name, message.active_w, message.standby_w, message.wake_s, bands_hz)


def encode_signal(signal: Signal | None) -> api.Signal | None:
    if signal is None:
        return None
    if math.isnan(signal.low_hz):
        return api.Signal(name=signal.name)
    return api.Signal(name=signal.name, low_hz=signal.low_hz, high_hz=signal.high_hz)


def decode_signal(message: api.Signal) -> Signal:
    """Validate and decode `message`. Its name is passed to agents' commands, so it must not resemble an option."""
    if not check_name("a signal's name", message.name)[0].isalnum():
        raise InputError(f"a signal's name must begin with a letter or a digit, got {message.name!r}")
    if not (message.HasField("low_hz") or message.HasField("high_hz")):
        if message.name not in get_named_signals() and _CHANNEL_NAME_PATTERN.fullmatch(message.name):
            raise InputError(f"unknown signal {message.name!r}; expected a name such as wifi-6, zigbee-15 or bluetooth")
        return get_named_signals().get(message.name) or Signal(message.name)
    if not 0 < message.low_hz < message.high_hz < 1e13:
        raise InputError(
            f"the signal {message.name} must have 0 < low_hz < high_hz < 1e13, got {message.low_hz:g} and"
            f" {message.high_hz:g}"
        )
    return Signal(message.name, message.low_hz, message.high_hz)


def encode_order(order: Order, order_id: int, time_s: float, simulated: bool) -> api.Order:
    return api.Order(
        id=order_id,
        time=encode_time_s(time_s),
        receiver=order.receiver,
        awake=order.is_awake,
        signal=encode_signal(order.signal),
        reason=order.reason,
        simulated=simulated,
    )


def apply_override(policy: "Policy", receiver: str, override: api.Override | None) -> None:
    if override is None:
        return policy.override(receiver, None)
    signal = decode_signal(override.signal) if override.HasField("signal") else None
    until_s = decode_time_s(override.end_time) if override.HasField("end_time") else math.inf
    return policy.override(receiver, override.awake, signal, until_s)
