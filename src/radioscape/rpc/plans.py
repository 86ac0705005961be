"""Conversion between hop plans or tuners and protobuf messages."""

from radioscape.errors import InputError
from radioscape.perception.tuner import Tuner
from radioscape.scheduling.hopping import Plan
from radioscape.v1 import plans_pb2 as api
from radioscape.v1.classifier_pb2 import Band

_MODE_NUMBERS = {"fixed": api.PLAN_MODE_FIXED, "sweep": api.PLAN_MODE_SWEEP, "adaptive": api.PLAN_MODE_ADAPTIVE}
_MODE_NAMES = {number: name for name, number in _MODE_NUMBERS.items()}
MAX_TUNING_RANGES = 64


def encode_plan(plan: Plan) -> api.HopPlan:
    band = Band(low_hz=plan.low_hz, high_hz=plan.high_hz)
    return api.HopPlan(band=band, mode=_MODE_NUMBERS[plan.mode], dwell_s=plan.dwell_s, revisit_s=plan.revisit_s)


def decode_plan(message: api.HopPlan) -> Plan:
    if message.mode not in _MODE_NAMES:
        raise InputError(f"a plan's mode must be fixed, sweep or adaptive, got {message.mode}")
    dwell_s = message.dwell_s if message.HasField("dwell_s") else None
    revisit_s = message.revisit_s if message.HasField("revisit_s") else None
    return Plan(message.band.low_hz, message.band.high_hz, _MODE_NAMES[message.mode], dwell_s, revisit_s)


def encode_tuner(tuner: Tuner) -> api.RadioTuner:
    ranges = [Band(low_hz=low_hz, high_hz=high_hz) for low_hz, high_hz in tuner.tuning_hz]
    return api.RadioTuner(ranges=ranges, usable_hz=tuner.usable_hz, settle_s=tuner.settle_s)


def decode_tuner(message: api.RadioTuner) -> Tuner:
    if len(message.ranges) > MAX_TUNING_RANGES:
        raise InputError(f"a tuner must have at most {MAX_TUNING_RANGES} ranges, got {len(message.ranges)}")
    return Tuner(tuple((band.low_hz, band.high_hz) for band in message.ranges), message.usable_hz, message.settle_s)


def encode_plan_report(
    sensor: str, tuner: Tuner, running_plan: Plan | None, rejection: tuple[Plan, str] | None, replace: bool
) -> api.ReportPlanRequest:
    return api.ReportPlanRequest(
        sensor=sensor,
        tuner=encode_tuner(tuner),
        running=encode_plan(running_plan) if running_plan else None,
        replace=replace,
        refusal=api.PlanRefusal(plan=encode_plan(rejection[0]), cause=rejection[1]) if rejection else None,
    )
