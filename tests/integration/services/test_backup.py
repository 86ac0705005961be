"""`backup` and `restore`, on real Redis."""

import base64
import io
import json
import subprocess
import zipfile

import numpy as np
import pytest
import redis

from radioscape.errors import InputError, UnavailableError
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.simulator import simulate_site
from radioscape.v1.radiomap_pb2 import BUILD_STATE_QUEUED, Site
from radioscape_cli.backup import open_backup_scope
from radioscape_services.backup.archive import MAX_VALUE_BYTES, BackupReader, BackupScope, BackupWriter
from radioscape_services.backup.restore import restore_backup
from radioscape_services.backup.snapshot import save_backup
from radioscape_services.classifier.registry import CATALOG_KEY, FILES_KEY, MAX_TOTAL_BYTES
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import FORMAT_VERSION, connect_redis
from radioscape_services.server.private_redis import start_private_redis
from radioscape_services.storage.networks import TRACKERS
from radioscape_services.storage.sites import MAPS
from tools.testing.processes import RADIOSCAPE, Platform, build_environment, wait_until

RNG = np.random.default_rng(0)
SITE_KEY = "{radioscape:maps}:site:office"
OCCUPANCY_KEY = "{radioscape:spectrum}:occupancy:roof:1"
FLEET_TEMPLATE = '[perception]\npower_w = 1\n[[receiver]]\nname = "{}"\nactive_w = 9\nstandby_w = 1\nwake_s = 1\n'


def connect_scope(url):
    settings = Settings(redis_url=url)
    return BackupScope(connect_redis(settings), settings)


def run_command(*arguments, stdin=None, **settings):
    command = [RADIOSCAPE, *map(str, arguments)]
    return subprocess.run(command, input=stdin, env=build_environment(**settings), capture_output=True, timeout=60)


def populate_store(scope):
    def add_map(site, transaction):
        site.maps.add(sha256="ab", size_bytes=5000)
        transaction.hset(f"{SITE_KEY}:map:ab", mapping={"content": RNG.bytes(5000), "layout": b""})
        transaction.rpush(f"{SITE_KEY}:survey", b"\xff", RNG.bytes(9000), b"\xff").sadd(
            f"{SITE_KEY}:transmitters", "a", "b"
        )
        return b""

    scope.sites.update("office", "", add_map, may_create=True)
    transaction = scope.store.pipeline().set(CATALOG_KEY, "{}").set("{radioscape:spectrum}:plan:roof", "p")
    transaction.hset(FILES_KEY, "m@1", RNG.bytes(2**21)).set("{radioscape:schedule}:summary", "ledger")
    transaction.hset(OCCUPANCY_KEY, "observed", 5).expire(OCCUPANCY_KEY, 9000).execute()
    return scope


def dump_keys(scope):
    store = scope.store
    readers = {b"string": store.get, b"hash": store.hgetall, b"set": store.smembers}
    return {
        key: (readers.get(store.type(key), lambda key: store.lrange(key, 0, -1))(key), store.pexpiretime(key))
        for key in scope.scan_keys()
    }


def create_backup(scope):
    file = io.BytesIO()
    save_backup(scope, file)
    return file.getvalue()


def test_backup_round_trips_through_pipes_and_data_directories(platform, tmp_path):
    scope = populate_store(connect_scope(platform.redis.url))
    data_directory = tmp_path / "data"
    expected = dump_keys(scope)
    backup = run_command("backup", "-", redis_url=platform.redis.url).stdout
    assert {CATALOG_KEY, FILES_KEY} <= expected.keys()
    assert run_command("backup", tmp_path / "none", "--data-dir", data_directory).returncode == 2
    assert run_command("restore", "-", "--data-dir", data_directory, stdin=backup).returncode == 0
    with start_private_redis(data_directory) as url:
        assert dump_keys(connect_scope(url)) == expected
        assert run_command("backup", tmp_path / "file", "--data-dir", data_directory).returncode == 0

    assert (tmp_path / "file").stat().st_mode & 0o077 == 0
    scope.store.set("another program's", 1)
    scope.sites.update("newer", "", lambda *_: b"", may_create=True)
    rejected_result = run_command("restore", tmp_path / "file", redis_url=platform.redis.url)
    assert (rejected_result.returncode, b"--replace" in rejected_result.stderr) == (2, True)
    assert run_command("restore", tmp_path / "file", "--replace", redis_url=platform.redis.url).returncode == 0
    assert dump_keys(scope) == expected
    assert scope.store.get("another program's")
    assert not scope.store.keys("*restoring*")


def test_truncated_damaged_or_newer_file_is_rejected(platform):
    backup = create_backup(populate_store(connect_scope(platform.redis.url)))
    for invalid_backup in (b"", backup[:-1], backup[:50_000], backup[:50_000] + b"damage" + backup[50_006:]):
        with pytest.raises(InputError, match="truncated or damaged"):
            BackupReader(io.BytesIO(invalid_backup))
    for versions in (
        {"archive_version": 2, "store_version": 1},
        {"archive_version": 1, "store_version": FORMAT_VERSION + 1},
    ):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("manifest.json", json.dumps(versions))
        with pytest.raises(InputError, match=r"^new\.zip: backup format [23] needs a newer"):
            BackupReader(file, "new.zip")


def test_inconsistent_backup_restores_nothing(platform):
    scope = populate_store(connect_scope(platform.redis.url))
    expected = dump_keys(scope)
    plan_key = "{radioscape:spectrum}:plan:a"

    def build_key_record(name, kind, *values, **extra_fields):
        return {
            "name": name,
            "kind": kind,
            "items": [base64.b64encode(value).decode() for value in values],
            **extra_fields,
        }

    for keys in (
        [build_key_record(plan_key, "string", b"", expiry_ms=2**64)],
        [build_key_record(plan_key, "string", b"", b"")],
        [build_key_record(plan_key, "hash", b"field")],
        [build_key_record(plan_key, "list")],
        [build_key_record(plan_key, "list", b""), build_key_record(plan_key, "set", b"")],
        [build_key_record(scope.index_keys[0], "string", b"")],
        [build_key_record(SITE_KEY, "list", b"")],
        [build_key_record(SITE_KEY, "string", b"\xff")],
        [build_key_record(SITE_KEY, "string", Site(name="other").SerializeToString())],
        [build_key_record(SITE_KEY, "string", Site(name="office", maps=[{"sha256": "lost"}]).SerializeToString())],
    ):
        manifest = {"archive_version": 1, "store_version": 1, "created": "", "part_count": 1}
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            archive.writestr("keys/0.json", json.dumps(keys))
        with pytest.raises(InputError, match=r"^odd\.zip: .*(damaged|not Radioscape's)"):
            restore_backup(scope, BackupReader(file, "odd.zip"), may_replace=True)
        assert dump_keys(scope) == expected
        assert not scope.store.keys("*restoring*")


def test_long_list_round_trips_across_several_parts(platform):
    scope = populate_store(connect_scope(platform.redis.url))
    scope.store.rpush(f"{SITE_KEY}:survey", *(b"%4d" % index * 1000 for index in range(2500)))
    scope.store.rpush(f"{SITE_KEY}:survey", b"", RNG.bytes(2**17), bytes(range(256)))  # order must be preserved
    expected = dump_keys(scope)
    file = io.BytesIO(create_backup(scope))
    assert "keys/2.json" in zipfile.ZipFile(file).namelist()
    restore_backup(scope, BackupReader(file), may_replace=True)
    assert dump_keys(scope) == expected


def test_upload_limits_do_not_exceed_backup_value_limit():
    assert max(MAX_TOTAL_BYTES, MAPS.max_bytes, TRACKERS.max_bytes) <= MAX_VALUE_BYTES


def test_swap_has_long_timeout_and_tolerates_lost_response(platform, monkeypatch):
    scope = populate_store(connect_scope(platform.redis.url))
    execute = redis.client.Pipeline.execute
    lost_responses = []
    expected = dump_keys(scope)
    backup = BackupReader(io.BytesIO(create_backup(scope)))
    scope.store.flushdb()

    def lose_first_response(transaction):
        is_swap = transaction.watching
        response = execute(transaction)
        if is_swap and not lost_responses:
            lost_responses.append(response)
            raise redis.WatchError  # as redis-py does when the connection breaks
        return response

    monkeypatch.setattr(redis.client.Pipeline, "execute", lose_first_response)
    monkeypatch.setenv("RADIOSCAPE_REDIS_URL", platform.redis.url)
    with open_backup_scope(None, must_exist=False) as cli_scope:
        restore_backup(cli_scope, backup, may_replace=False)
        assert cli_scope.store.connection_pool.get_connection().socket_timeout >= 60
    assert lost_responses
    assert dump_keys(scope) == expected
    assert not scope.store.keys("*restoring*")


def test_out_of_memory_restore_preserves_existing_data(platform):
    scope = populate_store(connect_scope(platform.redis.url))
    expected = dump_keys(scope)
    backup = BackupReader(io.BytesIO(create_backup(scope)))
    scope.store.config_set("maxmemory", 2**20)
    with pytest.raises(UnavailableError, match=r"too little memory .* restore into an empty Redis"):
        restore_backup(scope, backup, may_replace=True)
    scope.store.config_set("maxmemory", 0)
    assert dump_keys(scope) == expected


def test_concurrently_changed_site_is_reread_and_build_is_requeued(platform, monkeypatch):
    scope = populate_store(connect_scope(platform.redis.url))
    encode_item = BackupWriter.encode_item

    def change_site_concurrently(writer, value):
        if value == b"\xff" and not (site := scope.sites.read("office")).builds:
            site.builds.add(id="1", site="office", state=BUILD_STATE_QUEUED)
            scope.store.set(SITE_KEY, site.SerializeToString())
        return encode_item(writer, value)

    monkeypatch.setattr(BackupWriter, "encode_item", change_site_concurrently)
    restore_backup(scope, BackupReader(io.BytesIO(create_backup(scope))), may_replace=True)
    assert Site.FromString(scope.store.get(SITE_KEY)).builds
    assert scope.sites.builds.get_status().unread == 1


def test_running_services_serve_restored_data(tmp_path):
    with Platform(tmp_path) as platform:
        service = platform.launch("ingest", "tracker", "scheduler")
        scope = connect_scope(platform.redis.url)
        site = simulate_site(RNG)
        empty_frames = site.record(*site.empty(), RNG)
        tracking = platform.client(service.wait_until_ready()).tracking

        def configure_platform(name):
            (tmp_path / "fleet.toml").write_text(FLEET_TEMPLATE.format(name))
            assert run_command("schedule", "fleet", tmp_path / "fleet.toml", server=service.address).returncode == 0
            wait_until(lambda: [order.receiver for order in scope.schedules.get_current_orders([])] == [name])
            tracking.set_zones("hall", {name: [(0, 0), (2, 0), (2, 3)]})

        tracking.upload("hall", calibrate(site.nodes, empty_frames))
        configure_platform("first")
        backup = create_backup(scope)
        configure_platform("second")
        tracking.send_links("hall", site.nodes, [empty_frames[:20]], live=False)
        restore_backup(scope, BackupReader(io.BytesIO(backup)), may_replace=True)

        restored_s = scope.schedules.get_time_s()
        wait_until(lambda: scope.schedules.get_time_s() - scope.schedules.get_age_s() > restored_s + 1)
        assert [order.receiver for order in scope.schedules.get_current_orders([])] == ["first"]
        assert [zone.name for zone in scope.networks.read("hall").zones] == ["first"]
        tracking.send_links("hall", site.nodes, [empty_frames[:5]], live=False)
        wait_until(
            lambda: (
                [moment.time_s for moment in tracking.sites("hall")[0].activity.latest.moments]
                == [empty_frames.time_s[4]]
            ),
            30,
        )
