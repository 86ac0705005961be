"""The receiver scheduling calls, `client.schedule`, and the hop plan calls, `client.plans`."""

import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from radioscape.client.invoker import RpcInvoker
from radioscape.errors import InputError
from radioscape.v1 import plans_pb2
from radioscape.v1 import scheduler_pb2 as api
from radioscape.v1.plans_pb2_grpc import PlanServiceStub
from radioscape.v1.scheduler_pb2_grpc import SchedulerServiceStub

if TYPE_CHECKING:
    from radioscape.scheduling.hopping import Plan


class ScheduleClient:
    """The calls for the platform's single receiver fleet and its orders."""

    def __init__(self, invoker: RpcInvoker) -> None:
        self._invoker = invoker
        self._scheduler = SchedulerServiceStub(invoker.channel)

    def set_fleet(self, toml: str, file_name: str = "", reset_ledger: bool = False) -> api.Fleet:
        """Replace the fleet.

        Parameters
        ----------
        toml
            The text of a fleet file.
        file_name
            The file name to use in error messages.
        reset_ledger
            Reset the energy totals to zero.

        Returns
        -------
        Fleet
            The stored fleet.
        """
        request = api.SetFleetRequest(
            toml=toml, file_name=file_name, request_id=uuid.uuid4().hex, reset_ledger=reset_ledger
        )
        return self._invoker.call_unary(self._scheduler.SetFleet, request).fleet

    def fleet(self) -> api.Fleet:
        """Return the stored fleet.

        Returns
        -------
        Fleet
            The receivers, and the text of the fleet file.
        """
        return self._invoker.call_unary(self._scheduler.GetFleet, api.GetFleetRequest()).fleet

    def status(self) -> api.Schedule:
        """Return each receiver's order and health, and the energy ledger.

        Returns
        -------
        Schedule
        """
        return self._invoker.call_unary(self._scheduler.GetSchedule, api.GetScheduleRequest()).schedule

    def watch(
        self, receivers: Sequence[str] = (), *, resume_token: str = ""
    ) -> Iterator[api.SchedulerServiceWatchResponse]:
        """Stream the current orders, then each new order, until the client is closed. Resume after any outage.

        Parameters
        ----------
        receivers
            The receiver names to include. The default is all.
        resume_token
            A response's token, to resume after it, or "0" for the oldest retained order.

        Returns
        -------
        Iterator[SchedulerServiceWatchResponse]
        """
        request = api.SchedulerServiceWatchRequest(receivers=receivers, resume_token=resume_token)
        return self._invoker.watch(self._scheduler.Watch, request)

    def acknowledge(self, receiver: str, order_id: int, problem: str = "") -> float:
        """Report the result of executing an order.

        Parameters
        ----------
        receiver
            The receiver name.
        order_id
            The ID of the order.
        problem
            The error message if the order failed, otherwise empty.

        Returns
        -------
        float
            The interval within which to call again, in seconds.
        """
        request = api.AcknowledgeRequest(receiver=receiver, order_id=order_id, problem=problem)
        return self._invoker.call_unary(self._scheduler.Acknowledge, request).interval_s

    def override(
        self, receiver: str, awake: bool | None, signal: str | api.Signal | None = None, duration_s: float | None = None
    ) -> None:
        """Force a receiver awake or into standby, or return it to the policy.

        Parameters
        ----------
        receiver
            The receiver name.
        awake
            True for awake, False for standby, or None to remove the override.
        signal
            The signal to tune to, as a name such as "wifi-6" or a `Signal` message.
        duration_s
            The duration of the override in seconds. The default is indefinite.
        """
        if awake is None and (signal is not None or duration_s is not None):
            raise InputError("signal and duration_s require an override to awake or standby, got awake=None")
        if duration_s == 0:
            raise InputError("duration_s of an override must be greater than 0")
        signal = api.Signal(name=signal) if isinstance(signal, str) else signal
        request = api.SetOverrideRequest(
            receiver=receiver,
            override=None if awake is None else api.Override(awake=awake, signal=signal),
            duration_s=duration_s or 0,
            request_id=uuid.uuid4().hex,
        )
        self._invoker.call_unary(self._scheduler.SetOverride, request)


class PlansClient:
    """The calls for the hop plans of live sensors."""

    def __init__(self, invoker: RpcInvoker) -> None:
        self._invoker = invoker
        self._plans = PlanServiceStub(invoker.channel)

    def get(self, sensor: str) -> plans_pb2.GetPlanResponse:
        """Return a sensor's stored plan, running plan and tuner.

        Parameters
        ----------
        sensor
            The sensor name.

        Returns
        -------
        GetPlanResponse
            `radioscape.rpc.plans.decode_plan` converts its plans to `Plan`.
        """
        return self._invoker.call_unary(self._plans.GetPlan, plans_pb2.GetPlanRequest(sensor=sensor))

    def set(self, sensor: str, plan: "Plan") -> None:
        """Store a sensor's plan. A running sensor applies it within a second.

        Parameters
        ----------
        sensor
            The sensor name.
        plan
            The band and hopping mode.

        Raises
        ------
        InputError
            If the sensor's tuner cannot execute `plan`.
        """
        from radioscape.rpc.plans import encode_plan

        request = plans_pb2.SetPlanRequest(sensor=sensor, plan=encode_plan(plan), request_id=uuid.uuid4().hex)
        self._invoker.call_unary(self._plans.SetPlan, request)

    def report(self, request: plans_pb2.ReportPlanRequest) -> plans_pb2.HopPlan:
        """Report a sensor's tuner and running plan. The sensor process calls this periodically.

        Parameters
        ----------
        request
            The report, from `radioscape.rpc.plans.encode_plan_report`.

        Returns
        -------
        HopPlan
            The stored plan, which the sensor should apply.
        """
        return self._invoker.call_unary(self._plans.ReportPlan, request).plan
