"""The agent's loop: execute and acknowledge a receiver's orders, and wake it if the scheduler is unreachable."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from radioscape.client import Client
from radioscape.errors import InputError, UnavailableError
from radioscape.v1.scheduler_pb2 import Order

_POLL_INTERVAL_S = 0.1
_RECONNECT_DELAY_S = 0.5
_RETRY_DELAY_S = 5.0  # before a failed order is executed again
_SHUTDOWN_TIMEOUT_S = 2.0  # for the final acknowledgment


class Agent:
    """Execute the scheduler's orders for one receiver.

    Orders are received and acknowledged on separate threads, so a slow receiver and an unreachable server do not
    block each other. A failed order is retried every few seconds.

    Parameters
    ----------
    client
        The connection to the platform.
    receiver
        The receiver's name in the fleet.
    carry_out
        Executes an order, and raises OSError or InputError on failure. It receives only the newest order.
    patience_s
        The time in seconds without a current response from the scheduler, after which the receiver is woken.
    log_message
        Receives a line for each executed order and each error.
    problem
        Returns the message of a failure that occurred between orders, or an empty string.
    """

    def __init__(
        self,
        client: Client,
        receiver: str,
        carry_out: Callable[[Order], None],
        patience_s: float = 15.0,
        log_message: Callable[[str], None] = lambda _: None,
        problem: Callable[[], str] = str,
    ) -> None:
        self._schedule = client.schedule
        self._receiver = receiver
        self._execute_order = carry_out
        self._scheduler_timeout_s = patience_s
        self._log_message = log_message
        self._get_error_message = problem
        self._latest_order: Order | None = None
        self._last_contact_s = time.monotonic()
        self._acknowledgment = 0, ""  # the order's ID and its error message
        self._order_event = threading.Event()
        self._acknowledgment_event = threading.Event()
        self._shutdown_event = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Execute orders until `stop` is set, then leave the receiver awake.

        An error is raised at the start if the receiver is not in the fleet, or if the token's role is insufficient.

        Parameters
        ----------
        stop
            The event that ends the loop.
        """
        with suppress(UnavailableError):  # the server may start after its agents
            self._schedule.acknowledge(self._receiver, 0)
        acknowledgment_thread = threading.Thread(target=self._send_acknowledgments, daemon=True)
        threading.Thread(target=self._watch_orders, daemon=True).start()
        acknowledgment_thread.start()
        attempted_order: Order | None = None
        retry_time_s = 0.0
        try:
            while not stop.is_set():
                has_timed_out = time.monotonic() - self._last_contact_s > self._scheduler_timeout_s
                order = self._make_fail_safe_order("the scheduler is lost") if has_timed_out else self._latest_order
                is_retry_due = bool(self._acknowledgment[1]) and time.monotonic() > retry_time_s
                if order is not None and (order != attempted_order or is_retry_due):
                    attempted_order = order
                    self._try_order(order)
                    retry_time_s = time.monotonic() + _RETRY_DELAY_S
                elif not self._acknowledgment[1] and (error_message := self._get_error_message()):
                    self._log_message(f"failed: {error_message}")
                    self._acknowledgment = self._acknowledgment[0], error_message
                    self._acknowledgment_event.set()
                self._order_event.wait(_POLL_INTERVAL_S)
                self._order_event.clear()
        finally:
            self._acknowledgment = 0, "its agent has stopped"
            self._shutdown_event.set()
            self._acknowledgment_event.set()
            if attempted_order is not None and not attempted_order.awake:
                self._try_order(self._make_fail_safe_order("the agent is stopping"))
            acknowledgment_thread.join(_SHUTDOWN_TIMEOUT_S)

    def _make_fail_safe_order(self, reason: str) -> Order:
        """Return an order to be awake, with the signal of the latest order if it has one."""
        latest_order = self._latest_order
        signal = latest_order.signal if latest_order is not None and latest_order.HasField("signal") else None
        return Order(receiver=self._receiver, awake=True, signal=signal, reason=reason)

    def _try_order(self, order: Order) -> None:
        error_message = ""
        try:
            self._execute_order(order)
        except (OSError, InputError) as error:
            error_message = str(error) or type(error).__name__
        self._log_message(f"{describe_order(order)}{f': failed: {error_message}' if error_message else ''}")
        if not self._shutdown_event.is_set():
            self._acknowledgment = order.id, error_message
            self._acknowledgment_event.set()

    def _watch_orders(self) -> None:
        while not self._shutdown_event.is_set():
            with suppress(OSError, ValueError):  # `_send_acknowledgments` logs connection errors
                for response in self._schedule.watch([self._receiver]):
                    if self._shutdown_event.is_set():
                        return
                    if response.orders:
                        self._latest_order = response.orders[-1]
                    if not response.stale:
                        self._last_contact_s = time.monotonic()
                    self._order_event.set()
            self._shutdown_event.wait(_RECONNECT_DELAY_S)

    def _send_acknowledgments(self) -> None:
        last_error_message = ""
        while True:
            self._acknowledgment_event.clear()
            is_final = self._shutdown_event.is_set()
            try:
                interval_s = self._schedule.acknowledge(self._receiver, *self._acknowledgment)
                last_error_message = ""
            except (OSError, ValueError) as error:
                if last_error_message != str(error) and not is_final:
                    self._log_message(str(error))
                interval_s = _RECONNECT_DELAY_S
                last_error_message = str(error)
            if is_final:
                return
            self._acknowledgment_event.wait(interval_s)


def describe_order(order: Order) -> str:
    """Return the action and the reason of `order`, for a log line."""
    action = f"follow {order.signal.name}" if order.HasField("signal") else "wake" if order.awake else "sleep"
    return f"{action} ({order.reason}{', simulated' * order.simulated})"
