"""Streaming of a live sensor to a platform, with plan synchronization and feedback of sightings."""

import threading
from collections.abc import Callable
from contextlib import suppress

from radioscape.client import Client, ServerError
from radioscape.errors import InputError, UnavailableError
from radioscape.perception.sensor import Sensor
from radioscape.rpc.plans import decode_plan, encode_plan_report

_REPORT_INTERVAL_S = 0.5


def stream_sensor(
    sensor: Sensor,
    name: str,
    ingest: Client,
    classifier: Client | None = None,
    *,
    raw: bool = False,
    progress: Callable[[int], None] | None = None,
) -> int:
    """Stream a live sensor until `sensor.stop` is set.

    Clients created with `patience_s=math.inf` retry through an outage of any duration.

    Parameters
    ----------
    sensor
        The sensor. Its plan replaces the stored plan; if it has none, it uses the stored plan.
    name
        The sensor name under which the results are published.
    ingest
        The client that receives the samples and the plan.
    classifier
        The client that provides sightings, if the classifier has a separate address. The default is `ingest`.
    raw, progress
        As for `Client.stream`.

    Returns
    -------
    int
        The number of samples stored.
    """
    _synchronize_plan(sensor, name, ingest, replace=sensor.plan_runner.plan is not None)
    threading.Thread(target=_poll_plans, args=(sensor, name, ingest), daemon=True).start()
    threading.Thread(target=_forward_sightings, args=(sensor, name, classifier or ingest), daemon=True).start()
    try:
        return ingest.stream(sensor.recording(), name, live=True, raw=raw, progress=progress)
    finally:
        sensor.stop.set()


def _synchronize_plan(sensor: Sensor, name: str, client: Client, replace: bool = False) -> None:
    plan_runner = sensor.plan_runner
    report = encode_plan_report(name, plan_runner.tuner, plan_runner.plan, plan_runner.rejected_plan, replace)
    requested_plan = decode_plan(client.plans.report(report))
    if plan_runner.rejected_plan and (report.HasField("refusal") or requested_plan == plan_runner.rejected_plan[0]):
        if not report.HasField("refusal"):
            return  # the plan was rejected after the report was built, so the next report includes the rejection
        plan_runner.rejected_plan = None
    if requested_plan != plan_runner.plan:
        try:
            sensor.follow(requested_plan)
        except InputError as error:
            if plan_runner.plan is None:
                raise
            plan_runner.rejected_plan = requested_plan, str(error)


def _poll_plans(sensor: Sensor, name: str, client: Client) -> None:
    last_error = ""
    while not sensor.stop.wait(_REPORT_INTERVAL_S):
        try:
            _synchronize_plan(sensor, name, client)
        except (ServerError, UnavailableError, ValueError) as error:  # gRPC's ValueError is for a closed channel
            if str(error) != last_error and not sensor.stop.is_set():
                sensor.notify(f"cannot synchronize the hop plan: {error}")
            last_error = str(error)


def _forward_sightings(sensor: Sensor, name: str, client: Client) -> None:
    """Pass sightings to `sensor` in every plan mode, since the plan may become adaptive."""
    while not sensor.stop.is_set():
        try:
            with suppress(UnavailableError, ValueError):
                for response in client.watch([name], check_names=False):
                    if sensor.stop.is_set():
                        return
                    for sightings in response.sightings:
                        if sightings.bursts:
                            bands_hz = [(burst.low_hz, burst.high_hz) for burst in sightings.bursts]
                            sensor.saw(sightings.bursts[-1].start_s, bands_hz)
        except ServerError as error:
            sensor.notify(
                f"an adaptive plan will not learn from sightings, because the classifier call failed: {error}"
            )
            return
        sensor.stop.wait(_REPORT_INTERVAL_S)
