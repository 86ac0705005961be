"""Endpoints of the System page: the status of services, sensors and backlogs, and the stored models."""

from typing import Any

from flask import Blueprint

from radioscape_services.console.platform import get_client, get_client_cache, get_request_token, message_to_dict

blueprint = Blueprint("system", __name__)


@blueprint.get("/status")
def get_status() -> dict[str, Any]:
    status = message_to_dict(get_client().status())
    get_client_cache().record_accepted_token(get_request_token())
    return status


@blueprint.get("/models")
def list_models() -> dict[str, Any]:
    return message_to_dict(get_client().list_models())
