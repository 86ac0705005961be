"""Redis as managed services configure it: cluster mode, restricted commands and eviction."""

import io
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from radioscape_services.backup.archive import HASH_TAGS, BackupReader, BackupScope, get_hash_tag
from radioscape_services.backup.restore import restore_backup
from radioscape_services.backup.snapshot import save_backup
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis
from tools.testing.processes import RADIOSCAPE, Platform, build_environment, find_free_port, wait_until

RELEASED_BACKUP = Path(__file__).parents[2] / "compatibility" / "format-1" / "backup.zip"
CLUSTER_SLOT_COUNT = 16384


def read_backup(scope):
    file = io.BytesIO()
    save_backup(scope, file)
    reader = BackupReader(file)
    return reader, {key.name: sorted(key.items) for key in reader}


def test_backup_and_restore_work_in_cluster_mode(tmp_path):
    with Platform(tmp_path, "--cluster-enabled", "yes", "--cluster-port", find_free_port()) as platform:
        store = platform.redis.client
        store.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, CLUSTER_SLOT_COUNT - 1)
        wait_until(lambda: "Cluster state changed: ok" in platform.redis.log_path.read_text())
        command = [RADIOSCAPE, "restore", RELEASED_BACKUP]
        subprocess.run(command, env=build_environment(redis_url=platform.redis.url), check=True)
        settings = Settings(redis_url=platform.redis.url)
        scope = BackupScope(connect_redis(settings), settings)
        store.set("{radioscape:models}", "{}")
        store.set("{radioscape:spectrum}:plan:roof", "plan")
        reader, expected = read_backup(scope)
        assert set(map(get_hash_tag, expected)) == set(HASH_TAGS)

        scope.sites.update("newer", "", lambda *_: b"", may_create=True)
        store.set("{radioscape:spectrum}:plan:newer", "plan")
        restore_backup(scope, reader, may_replace=True)
        assert read_backup(scope)[1] == expected
        assert not store.keys("*restoring*")
        assert platform.client(platform.serve("mapper")).maps.build("office", "knn").scan_count == 48


def test_cluster_with_data_on_another_node_is_rejected_before_any_change(tmp_path):
    """Only the spectrum data is remote. A backup finds its keys with SCAN, which covers one node and cannot fail."""
    bus_ports = find_free_port(), find_free_port()
    with ExitStack() as stack:
        platforms = []
        for bus_port in bus_ports:
            directory = tmp_path / str(bus_port)
            directory.mkdir()
            options = "--cluster-enabled", "yes", "--cluster-port", bus_port
            platforms.append(stack.enter_context(Platform(directory, *options)))
        local, remote = (platform.redis for platform in platforms)
        slot = local.client.execute_command("CLUSTER", "KEYSLOT", HASH_TAGS[-1])
        local.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, slot - 1, slot + 1, CLUSTER_SLOT_COUNT - 1)
        remote.client.execute_command("CLUSTER", "ADDSLOTS", slot)
        local.client.execute_command("CLUSTER", "MEET", "127.0.0.1", remote.port, bus_ports[1])
        wait_until(lambda: "Cluster state changed: ok" in local.log_path.read_text())
        local.client.set("{radioscape:models}", "{}")

        expected = f"slot {slot} is on the cluster node 127.0.0.1:{remote.port}, but"
        for arguments in (["backup", tmp_path / "backup.zip"], ["restore", RELEASED_BACKUP, "--replace"]):
            command = [RADIOSCAPE, *arguments]
            result = subprocess.run(command, env=build_environment(redis_url=local.url), capture_output=True, text=True)
            assert result.returncode == 1
            assert expected in result.stderr
        assert local.client.keys() == [b"{radioscape:models}"]
        assert not (tmp_path / "backup.zip").exists()
        service = platforms[0].launch("ingest")
        assert expected in wait_until(lambda: service.read_events("not serving"))[0]["cause"]


@pytest.mark.parametrize("store_version", [1, 2])
def test_backup_has_format_of_its_store(platform, store_version):
    platform.redis.client.set("radioscape:format", store_version)
    settings = Settings(redis_url=platform.redis.url)
    assert read_backup(BackupScope(connect_redis(settings), settings))[0].store_version == store_version


@pytest.mark.parametrize("denied_commands", [["-memory"], ["-memory", "-info", "-config"]])
def test_service_is_ready_without_memory_usage(platform, denied_commands):
    platform.redis.client.execute_command("ACL", "SETUSER", "default", *denied_commands)
    assert [replica.problem for replica in platform.client(platform.serve("ingest")).status().replicas] == [""]


def test_result_stream_retains_newest_entries_within_max_bytes(platform):
    store = platform.redis.client
    store.execute_command("ACL", "SETUSER", "default", "-memory")
    result_stream = ResultStream(store, "{test}:", "results", 10_000, 1_000_000)
    rng = np.random.default_rng(0)
    payloads = []
    for round_index in range(30):
        payloads += [rng.bytes(int(10 ** rng.uniform(1, 4.5))) for _ in range(2500 if round_index == 9 else 100)]
        pipeline = store.pipeline()
        for payload in payloads[-2500 if round_index == 9 else -100 :]:
            pipeline.execute_command(*result_stream.build_append_command(payload))
        pipeline.execute()
        result_stream.trim()
        retained_payloads = [fields[b"payload"] for _, fields in store.xrange(result_stream.key)]
        assert retained_payloads == payloads[-len(retained_payloads) :]
        assert (
            min(sum(map(len, payloads)), 0.9 * result_stream.max_bytes)
            <= sum(map(len, retained_payloads))
            <= result_stream.max_bytes
        )


def test_evicting_policy_is_reported(platform):
    store = platform.redis.client
    store.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    service = platform.launch("ingest")
    assert "maxmemory-policy is allkeys-lru" in wait_until(lambda: service.read_events("not serving"))[0]["cause"]
    store.config_set("maxmemory-policy", "volatile-lru")
    assert service.wait_until_ready().read_events("Redis may evict keys")[-1]["maxmemory_policy"] == "volatile-lru"
