"""The gRPC `SchedulerService`: fleet configuration, orders, acknowledgements and overrides."""

from collections.abc import Iterator
from functools import partial

import grpc
from prometheus_client import REGISTRY

from radioscape.errors import InputError
from radioscape.rpc.scheduling import (
    apply_override,
    decode_receiver,
    decode_signal,
    encode_fleet,
    encode_signal,
    encode_time_s,
)
from radioscape.scheduling.fleet import Fleet, parse_fleet
from radioscape.scheduling.policy import Policy
from radioscape.v1 import scheduler_pb2 as api
from radioscape.v1.scheduler_pb2_grpc import add_SchedulerServiceServicer_to_server
from radioscape_services.runtime.interceptors import Role
from radioscape_services.runtime.result_streams import generate_watch_responses
from radioscape_services.scheduler.leader import Leader, SchedulerWorker, reset_ledger
from radioscape_services.scheduler.metrics import ScheduleCollector
from radioscape_services.scheduler.store import STALE_S, ScheduleStore
from radioscape_services.server.replica import Replica

_Context = grpc.ServicerContext
MAX_SERVER_RECEIVERS = 4096  # so that the schedule fits in a message
_MAX_ERROR_MESSAGE_LENGTH = 200
_MAX_OVERRIDE_S = 366 * 86_400
_REPORTS_PER_TIMEOUT = 4
_ROLES = dict.fromkeys(("GetFleet", "GetSchedule", "Watch"), Role.READ)
_ROLES |= dict.fromkeys(("Acknowledge", "SetOverride"), Role.WRITE)


def add_to(replica: Replica) -> None:
    schedules = ScheduleStore(replica.store, replica.settings)
    lease_manager = replica.create_lease_manager(schedules.leases)
    create_leader = partial(Leader, schedules, lease_manager, timeout_s=replica.settings.receiver_timeout_s)
    worker = SchedulerWorker(replica.spectrum.sightings, lease_manager, create_leader, replica.stop_event)
    replica.add_task(worker.run)
    replica.checks.append(worker.get_error_message)
    replica.add_api(SchedulerService(replica, schedules), add_SchedulerServiceServicer_to_server, _ROLES)
    REGISTRY.register(ScheduleCollector(schedules))


class SchedulerService:
    def __init__(self, replica: Replica, schedules: ScheduleStore) -> None:
        self._schedules = schedules
        self._stop_event = replica.stop_event
        self._report_interval_s = replica.settings.receiver_timeout_s / _REPORTS_PER_TIMEOUT

    def SetFleet(self, request: api.SetFleetRequest, context: _Context) -> api.SetFleetResponse:
        name = request.file_name[:200] or "the fleet"
        fleet = encode_fleet(parse_fleet(request.toml, name), request.toml)
        if len(fleet.receivers) > MAX_SERVER_RECEIVERS:
            raise InputError(f"{name}: a fleet on a server has at most {MAX_SERVER_RECEIVERS:,} receivers")
        self._schedules.set_fleet(fleet, request.request_id)
        if request.reset_ledger:
            reset_ledger(self._schedules, request.request_id)
        return api.SetFleetResponse(fleet=fleet)

    def GetFleet(self, request: api.GetFleetRequest, context: _Context) -> api.GetFleetResponse:
        return api.GetFleetResponse(fleet=self._schedules.get_fleet())

    def GetSchedule(self, request: api.GetScheduleRequest, context: _Context) -> api.GetScheduleResponse:
        return api.GetScheduleResponse(schedule=self._schedules.get_schedule())

    def Watch(
        self, request: api.SchedulerServiceWatchRequest, context: _Context
    ) -> Iterator[api.SchedulerServiceWatchResponse]:
        requested_receivers = set(request.receivers)
        needs_snapshot = not request.resume_token
        self._schedules.check_receivers(list(requested_receivers))
        snapshot_order_id = 0

        def filter_entry(fields: dict[bytes, bytes]) -> api.Order | None:
            order = api.Order.FromString(fields[b"payload"])
            # The snapshot of current orders may have been ahead of the stream.
            return (
                order
                if order.id > snapshot_order_id and (not requested_receivers or order.receiver in requested_receivers)
                else None
            )

        pages = self._schedules.order_stream.tail(request.resume_token)
        for orders, token, has_missed in generate_watch_responses(pages, filter_entry, self._stop_event, context):
            if needs_snapshot or has_missed:
                orders = self._schedules.get_current_orders(list(requested_receivers))
                needs_snapshot = False
                snapshot_order_id = max((order.id for order in orders), default=0)
            age_s = self._schedules.get_age_s()
            yield api.SchedulerServiceWatchResponse(
                orders=orders, resume_token=token, missed=has_missed, stale=age_s is None or age_s > STALE_S
            )

    def Acknowledge(self, request: api.AcknowledgeRequest, context: _Context) -> api.AcknowledgeResponse:
        self._schedules.store_report(request.receiver, request.order_id, request.problem[:_MAX_ERROR_MESSAGE_LENGTH])
        return api.AcknowledgeResponse(interval_s=self._report_interval_s)

    def SetOverride(self, request: api.SetOverrideRequest, context: _Context) -> api.SetOverrideResponse:
        self._schedules.check_receivers([request.receiver])
        override = self._build_override(request) if request.HasField("override") else None
        self._schedules.set_override(request.receiver, override, request.request_id)
        return api.SetOverrideResponse()

    def _build_override(self, request: api.SetOverrideRequest) -> api.Override:
        if not 0 <= request.duration_s <= _MAX_OVERRIDE_S:
            raise InputError(
                f"an override's duration must be positive and at most a year, not {request.duration_s:g} s"
            )
        signal = decode_signal(request.override.signal) if request.override.HasField("signal") else None
        end_time = encode_time_s(self._schedules.get_time_s() + request.duration_s) if request.duration_s else None
        override = api.Override(awake=request.override.awake, signal=encode_signal(signal), end_time=end_time)
        for receiver in self._schedules.get_fleet().receivers:
            if receiver.name == request.receiver:  # raises InputError if the receiver cannot tune to the signal
                apply_override(Policy(Fleet(0, (decode_receiver(receiver),))), receiver.name, override)
        return override
