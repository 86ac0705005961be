"""The scheduling policy, which converts sightings to receiver orders. It reads no clock and performs no I/O."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from radioscape.errors import InputError
from radioscape.scheduling.fleet import Fleet
from radioscape.scheduling.matching import Matcher
from radioscape.scheduling.orders import Ledger, Order, Signal
from radioscape.scheduling.presence import (
    HOLD_TO_WAKE_RATIO,
    MIN_HOLD_S,
    PresenceTracker,
    deserialize_signal,
    serialize_signal,
)

__all__ = ["Ledger", "Order", "Policy", "Signal", "compute_min_hold_s"]
FORMAT_VERSION = 1


class Override(NamedTuple):
    is_awake: bool
    signal: Signal | None
    until_s: float


class Dispatcher:
    """Converts the set of present signals to orders, and accounts for their energy and coverage."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.matcher = Matcher(fleet)
        self.ledger = Ledger()
        self.orders: dict[str, Order] = {}
        self.failed_receivers: set[str] = set()
        self.overrides: dict[str, Override] = {}
        self.time_s = -math.inf
        # Power, always-on power, signal count and unassigned signal count, in effect since `time_s`.
        self.ledger_rates = (0.0, 0.0, 0, 0)
        self._last_inputs: object = None

    def update_orders(
        self, now_s: float, present_signals: Sequence[Signal], is_perception_idle: bool = False
    ) -> list[Order]:
        """Return the orders that changed. If `is_perception_idle`, receivers without a signal are awake too."""
        self._update_ledger(now_s)
        self.overrides = {name: override for name, override in self.overrides.items() if now_s < override.until_s}
        inputs = (list(present_signals), is_perception_idle, set(self.failed_receivers), dict(self.overrides))
        if inputs == self._last_inputs:
            return []
        self._last_inputs = inputs
        receivers = self.matcher.receivers
        requested_signals = [signal for signal in present_signals if self.matcher.get_priority(signal.name) >= 0]
        pinned_names = {
            override.signal.name
            for name, override in self.overrides.items()
            if override.signal and name not in self.failed_receivers
        }
        usable_mask = sum(
            1 << index
            for index, receiver in enumerate(receivers)
            if receiver.name not in self.failed_receivers and receiver.name not in self.overrides
        )
        previous_orders = [self.orders.get(receiver.name) for receiver in receivers]
        previous_assignment = {
            index: order.signal for index, order in enumerate(previous_orders) if order and order.signal
        }
        unpinned_signals = [signal for signal in requested_signals if signal.name not in pinned_names]
        assignment = self.matcher.match(unpinned_signals, previous_assignment, usable_mask)
        changed_orders = []
        power_w = self.fleet.perception_w
        for index, (receiver, previous_order) in enumerate(zip(receivers, previous_orders, strict=True)):
            order = Order(
                now_s,
                receiver.name,
                *self._get_receiver_state(receiver.name, assignment.get(index), is_perception_idle),
            )
            # A failed receiver's power is unknown, so it is counted as active.
            power_w += receiver.active_w if order.is_awake or order.reason == "failed" else receiver.standby_w
            if previous_order is None or _get_order_key(order) != _get_order_key(previous_order):
                changed_orders.append(order)
                self.orders[receiver.name] = order
                self.ledger.missed_s += (
                    receiver.wake_s if index in assignment and previous_order and not previous_order.is_awake else 0
                )
        self.ledger_rates = (
            power_w,
            self.fleet.always_on_w,
            len(requested_signals),
            len(unpinned_signals) - len(assignment),
        )
        return changed_orders

    def _get_receiver_state(
        self, receiver: str, signal: Signal | None, is_perception_idle: bool
    ) -> tuple[bool, Signal | None, str]:
        if receiver in self.failed_receivers:
            return False, None, "failed"
        if override := self.overrides.get(receiver):
            return override.is_awake, override.signal, "override"
        if signal:
            return True, signal, "signal"
        return is_perception_idle, None, "perception silent" if is_perception_idle else "idle"

    def _update_ledger(self, now_s: float) -> None:
        ledger = self.ledger
        elapsed_s = max(now_s - self.time_s, 0) if self.orders else 0
        power_w, always_on_w, signal_count, unassigned_count = self.ledger_rates
        ledger.joules += power_w * elapsed_s
        ledger.always_on_joules += always_on_w * elapsed_s
        ledger.signal_s += signal_count * elapsed_s
        ledger.missed_s += unassigned_count * elapsed_s
        self.time_s = max(now_s, self.time_s)


def _get_order_key(order: Order) -> tuple[bool, str | None, str]:
    return order.is_awake, order.signal.name if order.signal else None, order.reason


def compute_min_hold_s(fleet: Fleet) -> float:
    """Return the minimum hold time. It grows with the wake time, which is the coverage lost by a premature standby."""
    return max(MIN_HOLD_S, HOLD_TO_WAKE_RATIO * max(receiver.wake_s for receiver in fleet.receivers))


class Policy:
    """Decides which receivers are awake, from the perception radio's observations and sightings.

    Report observations with `watched` and sightings with `saw`, and call `decide` for the orders that change. All times
    are in seconds on one clock of the caller's choice. The scheme of a sensing radio that wakes other receivers is from
    "Design and Implementation of Opportunity Signal Perception Unit Based on Time-Frequency Representation and
    Convolutional Neural Network".

    Parameters
    ----------
    fleet
        The receivers, their power consumption and the signal priorities.
    state
        A result of `state` to resume from. It may come from another fleet; receivers are matched by name.
    """

    def __init__(self, fleet: Fleet, state: dict[str, Any] | None = None) -> None:
        if state and state["format"] > FORMAT_VERSION:
            raise InputError(f"schedule state format {state['format']} needs a newer Radioscape")
        self.fleet = fleet
        self._dispatcher = Dispatcher(fleet)
        self._receiver_indices = {
            receiver.name: index for index, receiver in enumerate(self._dispatcher.matcher.receivers)
        }
        self._presence = PresenceTracker(compute_min_hold_s(fleet), state["presence"] if state else None)
        self._last_observation_s = -math.inf
        if state:
            self._restore_state(state)

    @property
    def orders(self) -> dict[str, Order]:
        """The current order of each receiver, by name."""
        return self._dispatcher.orders

    @property
    def ledger(self) -> Ledger:
        """The energy and coverage totals up to the last call of `decide`."""
        return self._dispatcher.ledger

    def watched(self, start_s: float, end_s: float, low_hz: float = -math.inf, high_hz: float = math.inf) -> None:
        """Record that the perception radio observed a band. Call it before `saw` for the sightings of that interval.

        Parameters
        ----------
        start_s, end_s
            The observation interval.
        low_hz, high_hz
            The observed band. The default is all frequencies.
        """
        self._last_observation_s = max(self._last_observation_s, end_s)
        self._presence.record_observation(start_s, end_s, low_hz, high_hz)

    def saw(self, time_s: float, signal: Signal) -> None:
        """Record a sighting.

        Parameters
        ----------
        time_s
            The time of the sighting.
        signal
            The signal. Its name identifies it, and it keeps the frequencies of its first sighting.
        """
        self._last_observation_s = max(self._last_observation_s, time_s)
        self._presence.record_sighting(time_s, signal)

    def get_present_signals(self, now_s: float) -> list[Signal]:
        return self._presence.get_present_signals(now_s)

    def set_failed(self, receiver: str, has_failed: bool) -> None:
        self._check_receiver(receiver)
        if has_failed:
            self._dispatcher.failed_receivers.add(receiver)
        else:
            self._dispatcher.failed_receivers.discard(receiver)

    def override(
        self, receiver: str, is_awake: bool | None, signal: Signal | None = None, until_s: float = math.inf
    ) -> None:
        """Force a receiver's state, from the next call of `decide`.

        Parameters
        ----------
        receiver
            The receiver's name.
        is_awake
            The state to force, or None to remove the override.
        signal
            The signal to assign to an awake receiver.
        until_s
            The time at which the override expires.

        Raises
        ------
        InputError
            If `receiver` is unknown, or cannot receive `signal`.
        """
        self._check_receiver(receiver)
        if signal and not is_awake:
            raise InputError("only a receiver that is awake can follow a signal")
        if signal and not self._dispatcher.matcher.get_eligible_mask(signal) >> self._receiver_indices[receiver] & 1:
            raise InputError(f"receiver {receiver!r} cannot tune to {(signal.low_hz + signal.high_hz) / 2e6:g} MHz")
        if is_awake is None:
            self._dispatcher.overrides.pop(receiver, None)
        else:
            self._dispatcher.overrides[receiver] = Override(is_awake, signal, until_s)

    def skip_to(self, now_s: float) -> None:
        """Exclude the time since the last `decide` from the ledger, because its orders were not in effect."""
        self._dispatcher.time_s = max(self._dispatcher.time_s, now_s)

    def decide(self, now_s: float) -> list[Order]:
        """Advance the ledger to `now_s` and update the assignment of receivers.

        Parameters
        ----------
        now_s
            The current time.

        Returns
        -------
        list of Order
            The orders that differ from the previous ones.
        """
        is_perception_idle = now_s - self._last_observation_s > self.fleet.silence_s
        return self._dispatcher.update_orders(now_s, self.get_present_signals(now_s), is_perception_idle)

    def state(self) -> dict[str, Any]:
        """Return the complete state as a JSON-serializable dictionary, for the constructor's `state`."""
        dispatcher = self._dispatcher
        return {
            "format": FORMAT_VERSION,
            "presence": self._presence.export_state(),
            "times_s": [_encode_time(self._last_observation_s), _encode_time(dispatcher.time_s)],
            "ledger": dispatcher.ledger.to_dict(),
            "rates": list(dispatcher.ledger_rates),
            "failed": sorted(dispatcher.failed_receivers),
            "orders": [
                [*order[:3], order.signal and serialize_signal(order.signal), order.reason]
                for order in dispatcher.orders.values()
            ],
            "overrides": {
                name: [
                    override.is_awake,
                    override.signal and serialize_signal(override.signal),
                    _encode_time(override.until_s),
                ]
                for name, override in dispatcher.overrides.items()
            },
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        dispatcher = self._dispatcher
        self._last_observation_s, dispatcher.time_s = (
            -math.inf if time_s is None else time_s for time_s in state["times_s"]
        )
        dispatcher.ledger = Ledger.from_dict(state["ledger"])
        dispatcher.ledger_rates = tuple(state["rates"])
        dispatcher.failed_receivers = {*state["failed"]} & {*self._receiver_indices}
        dispatcher.orders = {
            name: Order(time_s, name, is_awake, deserialize_signal(signal) if signal else None, reason)
            for time_s, name, is_awake, signal, reason in state["orders"]
            if name in self._receiver_indices
        }
        dispatcher.overrides = {
            name: Override(
                is_awake, deserialize_signal(signal) if signal else None, math.inf if until_s is None else until_s
            )
            for name, (is_awake, signal, until_s) in state["overrides"].items()
            if name in self._receiver_indices
        }

    def _check_receiver(self, receiver: str) -> None:
        if receiver not in self._receiver_indices:
            raise InputError(f"the fleet has no receiver {receiver[:70]!r}")


def _encode_time(time_s: float) -> float | None:
    return time_s if math.isfinite(time_s) else None
