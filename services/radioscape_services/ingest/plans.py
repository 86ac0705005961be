"""`PlanService`, which stores each sensor's requested hop plan and its latest report."""

import time

import grpc
import numpy as np

from radioscape.rpc.common import check_name
from radioscape.rpc.plans import decode_plan, decode_tuner, encode_plan, encode_tuner
from radioscape.v1 import plans_pb2 as api
from radioscape.v1.plans_pb2_grpc import add_PlanServiceServicer_to_server
from radioscape_services.runtime.interceptors import Code, Role, StatusError
from radioscape_services.runtime.store import Redis, update_idempotently
from radioscape_services.server.replica import Replica
from radioscape_services.storage.spectrum import PREFIX, SpectrumStore

_PLAN_TTL_S = 366 * 86_400  # measured from the sensor's last report
_MAX_REASON_LENGTH = 500


def register_plan_service(replica: Replica) -> None:
    roles = {"GetPlan": Role.READ, "SetPlan": Role.WRITE, "ReportPlan": Role.WRITE}
    replica.add_api(PlanService(replica.spectrum), add_PlanServiceServicer_to_server, roles)


class PlanService:
    def __init__(self, spectrum: SpectrumStore) -> None:
        self._spectrum = spectrum
        self._store = spectrum.store

    def GetPlan(self, request: api.GetPlanRequest, context: grpc.ServicerContext) -> api.GetPlanResponse:
        state = _decode_state(request.sensor, self._store.get(_format_plan_key(request.sensor)))
        return api.GetPlanResponse(state=state, silent_s=max(time.time() - state.report_time.ToNanoseconds() / 1e9, 0))

    def SetPlan(self, request: api.SetPlanRequest, context: grpc.ServicerContext) -> api.SetPlanResponse:
        key = _format_plan_key(request.sensor)
        plan = decode_plan(request.plan)

        def store_plan(stored_value: bytes | None, transaction: Redis) -> bytes:
            state = _decode_state(request.sensor, stored_value)
            decode_tuner(state.tuner).create_hopper(plan, np.random.default_rng(0))  # validates the plan
            state.plan.CopyFrom(encode_plan(plan))
            state.ClearField("refusal")
            transaction.set(key, state.SerializeToString(), ex=_PLAN_TTL_S)
            return b""

        update_idempotently(self._store, key, request.request_id, store_plan)
        return api.SetPlanResponse()

    def ReportPlan(self, request: api.ReportPlanRequest, context: grpc.ServicerContext) -> api.ReportPlanResponse:
        key = _format_plan_key(request.sensor)
        tuner = encode_tuner(decode_tuner(request.tuner))
        running_plan = encode_plan(decode_plan(request.running)) if request.HasField("running") else None

        def store_report(stored_value: bytes | None, transaction: Redis) -> bytes:
            if running_plan and (stored_value is None or request.replace):
                self._spectrum.register_sensor(request.sensor)
                state = api.SensorPlan(plan=running_plan)
            else:
                state = _decode_state(request.sensor, stored_value)
            rejection = state.refusal if state.HasField("refusal") else None
            if running_plan and request.HasField("refusal") and request.refusal.plan == state.plan:
                rejection = api.PlanRefusal(plan=state.plan, cause=request.refusal.cause[:_MAX_REASON_LENGTH])
                state.plan.CopyFrom(running_plan)
            state = api.SensorPlan(plan=state.plan, running=running_plan, tuner=tuner, refusal=rejection)
            state.report_time.FromNanoseconds(time.time_ns())
            transaction.set(key, state.SerializeToString(), ex=_PLAN_TTL_S)
            return state.plan.SerializeToString()

        plan = update_idempotently(self._store, key, "", store_report, skip_fsync=True)
        return api.ReportPlanResponse(plan=api.HopPlan.FromString(plan))


def _format_plan_key(sensor: str) -> str:
    return f"{PREFIX}plan:{check_name('sensor', sensor)}"


def _decode_state(sensor: str, stored_value: bytes | None) -> api.SensorPlan:
    if stored_value is None:
        raise StatusError(Code.NOT_FOUND, f"the sensor {sensor} has no plan; stream its radio with --center or --band")
    return api.SensorPlan.FromString(stored_value)
