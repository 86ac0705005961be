"""Endpoints of the Receivers page: the fleet's schedule, its order history, and manual overrides."""

from collections import deque
from typing import Any

from flask import Blueprint
from pydantic import BaseModel, FiniteFloat

from radioscape.v1.scheduler_pb2 import SchedulerServiceWatchResponse
from radioscape_services.console.platform import SubscriptionPool, get_client, message_to_dict, read_small_body

_MAX_ORDERS = 5000
_OrderHistory = deque[tuple[float, str, bool, str]]  # Unix time in seconds, receiver, awake flag, signal name

blueprint = Blueprint("receivers", __name__)


class _OverrideRequest(BaseModel):
    receiver: str
    awake: bool | None
    duration_s: FiniteFloat | None = None


def _append_orders(history: _OrderHistory, response: SchedulerServiceWatchResponse) -> None:
    history.extend(
        (order.time.ToMilliseconds() / 1e3, order.receiver, order.awake, order.signal.name) for order in response.orders
    )


_subscriptions = SubscriptionPool(
    lambda: _OrderHistory(maxlen=_MAX_ORDERS), lambda client, _: client.schedule.watch(resume_token="0"), _append_orders
)


@blueprint.get("/schedule")
def get_schedule() -> dict[str, Any]:
    status = message_to_dict(get_client().schedule.status())
    with _subscriptions.lock_state() as history:
        return status | {"history": sorted(history)}


@blueprint.post("/override")
def set_override() -> dict[str, Any]:
    override_request = _OverrideRequest.model_validate_json(read_small_body())
    get_client().schedule.override(
        override_request.receiver, override_request.awake, duration_s=override_request.duration_s
    )
    return {}
