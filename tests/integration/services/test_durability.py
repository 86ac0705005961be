"""No write is acknowledged unless it is stored: on a full disk, and after the data directory is removed."""

import errno
import os
import resource
import shutil
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
import redis
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from radioscape.client import Client
from radioscape.errors import UnavailableError
from radioscape.radiomap.simulator import simulate_site
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import StorageError, connect_redis, update_idempotently
from radioscape_services.server.private_redis import get_log_directory, start_private_redis
from tools.testing.processes import RADIOSCAPE, Platform, RedisServer, UpProcess, build_environment, wait_until
from tools.testing.streams import build_busy_recording

SURVEY = simulate_site(np.random.default_rng(0), transmitter_count=6).simulate_survey(
    200, np.random.default_rng(1), scans_per_position=2
)
UNSHARE = ["unshare", "--map-current-user", "--keep-caps", "--mount"]


def write_value(store, value="value", request_id=""):
    update_idempotently(store, "key", request_id, lambda _, transaction: transaction.append("key", value) and b"")


def get_health_error(client):
    (replica,) = client.status().replicas
    return replica.problem


def is_serving(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING


def get_site_names(client):
    return [site.name for site in client.maps.sites()]


def test_write_that_fails_in_log_is_rejected_and_its_retry_is_applied_once(tmp_path):
    server = RedisServer(tmp_path / "redis")
    server.command = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", *server.command]
    try:
        with connect_redis(Settings(redis_url=server.start().url)) as store:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (10_000, limits[1]))
            for _ in range(2):
                with pytest.raises(redis.ResponseError, match="MISCONF"):
                    write_value(store, bytes(20_000), "request")
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
            wait_until(lambda: store.info("persistence")["aof_last_write_status"] == "ok")
            write_value(store, bytes(20_000), "request")
            server.kill()
            assert server.start().client.strlen("key") == 20_000
    finally:
        server.kill()


def test_full_disk_rejects_writes_until_space_is_freed(tmp_path):
    mount_point = tmp_path / "data"
    mount_point.mkdir()
    mount_command = [*UNSHARE, "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"', str(mount_point)]
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs in a private namespace")
    up = UpProcess(tmp_path)
    up.command = [*mount_command, *up.command]
    with up, Client(up.wait_until_ready().address, patience_s=0) as client:
        filler_path = Path(f"/proc/{up.process.pid}/root{mount_point}/filler")
        client.maps.add_survey("before", SURVEY)
        for name, write in (
            ("stream", lambda: client.stream(build_busy_recording(), "roof")),
            ("survey", lambda: client.maps.add_survey("rejected", SURVEY)),
        ):
            with pytest.raises(OSError, match="No space left"):
                filler_path.write_bytes(bytes(2**24))
            with pytest.raises(UnavailableError, match="disk, which may be full"):
                write()
            assert "No space left on device" in wait_until(lambda: get_health_error(client))
            assert not is_serving(up.address)
            assert "before" in get_site_names(client)
            if name == "survey":
                env = build_environment(redis_url=up.printed_fields["Redis"])
                subprocess.run([RADIOSCAPE, "backup", tmp_path / "backup"], env=env, check=True)
            filler_path.unlink()
            wait_until(lambda: not get_health_error(client))
            client.maps.add_survey(f"after-{name}", SURVEY)
        shutil.copytree(filler_path.parent, tmp_path / "copy")
    with start_private_redis(tmp_path / "copy") as url, redis.Redis.from_url(url, protocol=2) as store:
        assert {b"before", b"after-stream", b"after-survey"} <= set(store.hkeys("{radioscape:maps}:sites"))


def test_removed_data_directory_rejects_writes_and_allows_backup(tmp_path):
    with UpProcess(tmp_path) as up, Client(up.wait_until_ready().address, patience_s=0) as client:
        client.maps.add_survey("before", SURVEY)
        shutil.rmtree(up.data_directory)
        for write in (
            lambda: client.maps.add_survey("rejected", SURVEY),
            lambda: client.stream(build_busy_recording(), "roof"),
        ):
            with pytest.raises(UnavailableError, match="was removed"):
                write()
        assert str(up.data_directory) in wait_until(lambda: get_health_error(client))
        assert not is_serving(up.address)
        assert get_site_names(client) == ["before"]
        env = build_environment(redis_url=up.printed_fields["Redis"])
        subprocess.run([RADIOSCAPE, "backup", tmp_path / "backup"], env=env, check=True)
    subprocess.run(
        [RADIOSCAPE, "restore", tmp_path / "backup", "--data-dir", up.data_directory],
        env=build_environment(),
        check=True,
    )
    with start_private_redis(up.data_directory) as url, redis.Redis.from_url(url, protocol=2) as store:
        assert store.hkeys("{radioscape:maps}:sites") == [b"before"]


@pytest.fixture
def store(tmp_path):
    with (
        start_private_redis(tmp_path) as url,
        connect_redis(Settings(redis_url=url, redis_log_dir=get_log_directory(tmp_path))) as store,
    ):
        write_value(store)
        yield store


@pytest.mark.parametrize("pattern", ["*.manifest", "*.base.rdb", "*.incr.aof"])
def test_removed_log_file_rejects_change(store, tmp_path, pattern):
    next(get_log_directory(tmp_path).glob(pattern)).unlink()
    with pytest.raises(StorageError, match="was removed"):
        write_value(store)
    assert store.get("key") == b"value"


def test_log_directory_replaced_by_copy_rejects_change(store, tmp_path):
    shutil.copytree(get_log_directory(tmp_path).rename(tmp_path / "moved"), get_log_directory(tmp_path))
    with pytest.raises(StorageError, match="directory was replaced"):
        write_value(store)


def test_log_with_custom_file_name_is_accepted(tmp_path):
    with Platform(tmp_path, "--appendfilename", "custom.aof") as platform:
        settings = Settings(redis_url=platform.redis.url, redis_log_dir=platform.redis.directory / "appendonlydir")
        with connect_redis(settings) as store:
            write_value(store)
            assert store.get("key") == b"value"


def test_failed_fsync_rejects_change(store, monkeypatch):
    def fail_fsync(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(StorageError, match=r"cannot flush.*Input/output error"):
        write_value(store)


def test_log_rewrites_reject_no_change(store, tmp_path):
    for sequence_number in range(1, 4):
        store.bgrewriteaof()
        while list(get_log_directory(tmp_path).glob(f"*.{sequence_number}.*")):
            write_value(store)
    assert store.info("persistence")["aof_rewrites"] == 3
