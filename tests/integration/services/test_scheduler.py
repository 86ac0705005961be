"""Tests of the scheduler and its agents, with a real Redis and real processes."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from signal import SIGCONT, SIGSTOP

import pytest

from radioscape.errors import InputError
from radioscape.v1 import scheduler_pb2 as api
from radioscape_services.scheduler.store import STATE
from tools.testing.processes import RADIOSCAPE, Process, build_environment, wait_until
from tools.testing.streams import (
    build_fleet_toml,
    build_repeated_recording,
    build_sightings,
    publish_sightings,
    run_agent,
    run_in_background,
    run_live_sensor,
)

SHORT_TIMEOUTS = {"receiver_timeout_s": 1, "reclaim_s": 1}


def get_receiver_statuses(client):
    return {status.name: status for status in client.schedule.status().receivers}


def get_assigned_receiver(client, signal="wifi-6"):
    """Return the name of the receiver that has acknowledged an order for `signal`, or None."""
    statuses = get_receiver_statuses(client).values()
    return next(
        (status.name for status in statuses if status.order.signal.name == signal and status.acknowledged), None
    )


def wait_for_health(client, name, health):
    wait_until(lambda: get_receiver_statuses(client)[name].health == health, 20)


def test_live_stream_triggers_agent_wake_command(platform, tmp_path):
    service = platform.serve("ingest", "classifier", "scheduler")
    client = platform.client(service)
    env = build_environment(server=service.address)
    log_path = tmp_path / "done"

    def run_command(*arguments):
        return subprocess.run([RADIOSCAPE, *arguments], env=env, capture_output=True, text=True, timeout=60)

    (tmp_path / "fleet.toml").write_text(build_fleet_toml("a", extra="[priority]\n'wifi-*' = 1"))
    assert run_command("schedule", "fleet", tmp_path / "fleet.toml").returncode == 0
    log_command = "import os, sys; print(*sys.argv[2:], os.environ['RADIOSCAPE_WIDTH_HZ'], file=open(sys.argv[1], 'a'))"
    log_command = shlex.join([sys.executable, "-S", "-c", log_command, str(log_path)])
    commands = ["--wake", log_command + " wake {signal} {center_hz} $HOME", "--sleep", log_command + " sleep"]
    process = Process([RADIOSCAPE, "receiver", "a", *commands], tmp_path / "agent.log", env).launch()
    platform.callback(process.kill)

    def stream_recording(stop_event):
        while not stop_event.is_set():
            client.stream(replace(build_repeated_recording(2), simulated=True), "roof", live=True, paced=True)

    with run_in_background(stream_recording):
        wait_until(lambda: log_path.exists() and "wake wifi-6 2437000000 $HOME 17000000" in log_path.read_text(), 60)
    assert run_command("schedule", "override", "a", "standby").returncode == 0
    wait_until(
        lambda: log_path.read_text().endswith("sleep \n") and get_receiver_statuses(client)["a"].acknowledged, 20
    )
    schedule_csv = run_command("schedule", "show").stdout
    assert "a,standby,,override,acknowledged" in schedule_csv
    assert schedule_csv.endswith(",yes\n")
    assert json.loads(run_command("schedule", "show", "--json").stdout)["ledger"]["simulated"]
    rejected_result = run_command("receiver", "b", *commands)
    assert (rejected_result.returncode, rejected_result.stderr) == (2, "radioscape: the fleet has no receiver 'b'\n")
    process.process.terminate()
    assert process.process.wait(20) == 0
    assert log_path.read_text().splitlines()[-1].startswith("wake")


def test_signal_is_reassigned_after_each_receiver_fault(platform):
    service = platform.serve("scheduler", **SHORT_TIMEOUTS)
    client = platform.client(service)
    failing_receivers = set()
    client.schedule.set_fleet(build_fleet_toml("a", "b"))

    def execute_order(order):
        if order.awake and order.receiver in failing_receivers:
            raise OSError("unplugged")

    with run_live_sensor(platform.redis.client, [6]), run_agent(client, "b", execute_order):
        wait_for_health(client, "a", api.RECEIVER_HEALTH_SILENT)
        wait_until(lambda: get_assigned_receiver(client) == "b", 20)
        with run_agent(client, "a", execute_order):
            wait_for_health(client, "a", api.RECEIVER_HEALTH_OK)
            assert get_assigned_receiver(client) == "b"
            failing_receivers.add("a")
            client.schedule.override("b", False)
            wait_for_health(client, "a", api.RECEIVER_HEALTH_FAILED)
            assert get_receiver_statuses(client)["a"].problem == "unplugged"
            client.schedule.override("b", None)
            wait_until(lambda: get_assigned_receiver(client) == "b", 20)
            wait_for_health(client, "a", api.RECEIVER_HEALTH_OK)
            last_id = get_receiver_statuses(client)["a"].order.id
            client.schedule.override("a", False)
            wait_until(lambda: get_receiver_statuses(client)["a"].order.id > last_id, 20)

        def is_unacknowledged():
            client.schedule.acknowledge("a", 1)
            return get_receiver_statuses(client)["a"].health == api.RECEIVER_HEALTH_UNACKNOWLEDGED

        client.schedule.override("a", True)
        wait_until(is_unacknowledged, 20)
    assert service.read_events("receiver failed")[1]["cause"] == "unplugged"
    assert service.read_metric("radioscape_receiver_failures_total", cause="silent") == 1


def test_reset_zeroes_ledger_and_preserves_orders(platform):
    service = platform.serve("scheduler", **SHORT_TIMEOUTS)
    client = platform.client(service)
    client.schedule.set_fleet(build_fleet_toml("a"))
    client.schedule.override("a", True, "wifi-6")
    with run_agent(client, "a"):
        wait_until(lambda: get_assigned_receiver(client) == "a", 20)
        wait_until(
            lambda: (
                publish_sightings(platform.redis.client, build_sightings(0, 1))
                or client.schedule.status().ledger.simulated
            )
        )
        wait_until(lambda: client.schedule.status().perception_age_s > 0.5 and client.schedule.status().age_s < 0.2)
        before = client.schedule.status()
        subprocess.run([RADIOSCAPE, "schedule", "fleet", "--reset-ledger", "--server", service.address], check=True)
        wait_until(lambda: client.schedule.status().ledger.start_time != before.ledger.start_time, 20)
        after = client.schedule.status()
    elapsed_s = (after.ledger.end_time.ToDatetime() - after.ledger.start_time.ToDatetime()).total_seconds()
    assert after.ledger.start_time.ToDatetime() >= before.ledger.end_time.ToDatetime()
    assert after.ledger.always_on_joules == pytest.approx(34.7 * elapsed_s, abs=0.1)
    assert (after.ledger.simulated, after.receivers[0].order) == (False, before.receivers[0].order)


def test_suspended_leader_cannot_overwrite_ledger_reset(platform):
    first = platform.serve("scheduler", **SHORT_TIMEOUTS)
    platform.client(first).schedule.set_fleet(build_fleet_toml("a"))
    wait_until(lambda: platform.client(first).schedule.status().ledger.joules, 20)
    schedule = platform.client(platform.serve("scheduler", **SHORT_TIMEOUTS)).schedule
    before = schedule.status().ledger
    first.process.send_signal(SIGSTOP)
    try:
        schedule.set_fleet(build_fleet_toml("a"), reset_ledger=True)
    finally:
        first.process.send_signal(SIGCONT)
    wait_until(lambda: schedule.status().ledger.end_time.seconds > before.end_time.seconds + 2, 20)
    after = schedule.status().ledger
    elapsed_s = (after.end_time.ToDatetime() - after.start_time.ToDatetime()).total_seconds()
    assert after.start_time.ToDatetime() >= before.end_time.ToDatetime()
    assert after.always_on_joules == pytest.approx(34.7 * elapsed_s, abs=0.1)


def test_failover_and_restart_preserve_state_and_disconnected_agent_wakes(platform):
    first = platform.serve("scheduler", **SHORT_TIMEOUTS)
    platform.client(first).schedule.set_fleet(build_fleet_toml("a", "b"))
    second = platform.serve("scheduler", **SHORT_TIMEOUTS)
    executed_orders = []
    client = platform.client(second)
    with (
        run_live_sensor(platform.redis.client, [6]),
        run_agent(client, "a"),
        run_agent(client, "b", executed_orders.append, patience_s=4),
    ):
        wait_until(
            lambda: get_assigned_receiver(client) == "a" and executed_orders and not executed_orders[-1].awake, 20
        )
        before = client.schedule.status()
        orders = next(client.schedule.watch())
        first.kill()
        wait_until(lambda: client.schedule.status().ledger.joules > before.ledger.joules + 100, 20)
        after = client.schedule.status()
        assert after.leader not in ("", before.leader)
        assert [status.order for status in after.receivers] == [status.order for status in before.receivers]
        ledger = after.ledger
        elapsed_s = (ledger.end_time.ToDatetime() - ledger.start_time.ToDatetime()).total_seconds()
        assert ledger.always_on_joules == pytest.approx(2 * 34.7 * elapsed_s, abs=10)
        assert second.read_metric("radioscape_power_watts", plan="scheduled") == pytest.approx(34.7 + 16.2 + 0.7)
        assert second.read_metric("radioscape_receivers", state="standby") == 1
        assert second.read_metric("radioscape_energy_simulated") == 1
        second.kill()
        wait_until(lambda: executed_orders[-1].awake, 20)
        second.start()
        wait_until(lambda: not executed_orders[-1].awake, 20)
        assert executed_orders[-1] == before.receivers[1].order
        assert client.schedule.status().ledger.joules > ledger.joules
        client.schedule.override("b", True, "zigbee-15", duration_s=0.3)
        resumed_orders = (
            order for response in client.schedule.watch(resume_token=orders.resume_token) for order in response.orders
        )
        override_order = next(resumed_orders)
        release_order = next(resumed_orders)
        assert (override_order.receiver, override_order.signal.low_hz, override_order.reason, release_order.reason) == (
            "b",
            2424e6,
            "override",
            "idle",
        )


def test_long_leader_outage_is_excluded_from_ledger(platform):
    service = platform.serve("scheduler", **SHORT_TIMEOUTS)
    store = platform.redis.client
    schedule = platform.client(service).schedule
    schedule.set_fleet(build_fleet_toml("a"))
    wait_until(lambda: schedule.status().ledger.joules, 20)
    service.kill()
    state = json.loads(store.get(STATE))
    state["now_s"] -= 3600
    state["policy"]["times_s"][1] -= 3600
    store.set(STATE, json.dumps(state))
    before_j = state["policy"]["ledger"]["always_on_joules"]
    service.start()
    wait_until(lambda: schedule.status().ledger.always_on_joules > before_j, 20)
    assert schedule.status().ledger.always_on_joules < before_j + 34.7 * 60


def test_agents_wake_after_redis_data_loss_and_resume_with_new_fleet(platform):
    service = platform.serve("scheduler", **SHORT_TIMEOUTS)
    executed_orders = []
    client = platform.client(service)
    client.schedule.set_fleet(build_fleet_toml("a"))
    with run_agent(client, "a", executed_orders.append, patience_s=2):
        with run_live_sensor(platform.redis.client, []):
            wait_until(lambda: executed_orders and not executed_orders[-1].awake, 20)
        last_id = executed_orders[-1].id
        platform.redis.kill()
        shutil.rmtree(platform.redis.directory)
        platform.redis.directory.mkdir()
        platform.redis.start()
        wait_until(lambda: executed_orders[-1].reason == "the scheduler is lost", 20)
        with pytest.raises(InputError, match="no fleet yet"):
            client.schedule.status()
        client.schedule.set_fleet(build_fleet_toml("a"))
        with run_live_sensor(platform.redis.client, [6]):
            wait_until(lambda: get_assigned_receiver(client) == "a", 20)
        assert executed_orders[-1].id > last_id
    assert not service.read_events("scheduling failed")


def test_invalid_input_is_rejected_and_recordings_wake_no_receiver(platform):
    schedule = platform.client(platform.serve("scheduler", receiver_timeout_s=60)).schedule
    with pytest.raises(InputError, match="no fleet yet"):
        schedule.status()
    schedule.set_fleet(text := build_fleet_toml("a", "b", extra="bands_hz = [902e6, 928e6]"))
    for invalid_call, message in (
        (lambda: schedule.set_fleet(text.replace("wake_s", "wake"), "f.toml"), "f.toml.*did you mean wake_s"),
        (lambda: schedule.set_fleet(text.replace("16.2", "40")), "'a': standby_w"),
        (lambda: schedule.override("c", True), "no receiver 'c'"),
        (lambda: schedule.override("b", True, "wifi-6"), "cannot tune to 2437 MHz"),
        (lambda: schedule.override("a", False, "wifi-6"), "awake"),
        (lambda: schedule.override("a", True, "wifi6"), "unknown signal 'wifi6'"),
        (lambda: schedule.override("a", True, "--help"), "must begin"),
        (lambda: schedule.override("a", True, duration_s=float("nan")), "duration"),
        (lambda: next(schedule.watch(["c"])), "no receiver 'c'"),
    ):
        with pytest.raises(InputError, match=message):
            invalid_call()
    assert schedule.fleet().toml == text
    wait_until(lambda: schedule.status().receivers[0].order.id, 20)
    publish_sightings(platform.redis.client, build_sightings(0, 60, [6], live=False))
    time.sleep(0.2)
    responses = schedule.watch(["a"])
    assert [(order.awake, order.reason) for order in next(responses).orders] == [(True, "perception silent")]
    schedule.set_fleet(build_fleet_toml("b"))
    assert next(order for response in responses for order in response.orders).reason == "left the fleet"
    assert [order.receiver for order in next(schedule.watch()).orders] == ["b"]
