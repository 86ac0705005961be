"""Starting the private Redis on a damaged log."""

import os
import random
import shutil
import warnings
from contextlib import contextmanager

import pytest

from radioscape.errors import InputError
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis, update_idempotently
from radioscape_services.server.log_repair import repair_log
from radioscape_services.server.private_redis import get_log_directory, start_private_redis
from tools.testing.processes import wait_until

SITES = ["first", "second", "third"]
VALUE = b"\nfile looks like a manifest line\r\n" + bytes(range(256))
MANIFEST = "appendonly.aof.manifest"


@contextmanager
def open_store(data_directory):
    """Yield a store and the warnings from its start."""
    with (
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
        start_private_redis(data_directory) as url,
        connect_redis(Settings(redis_url=url, redis_log_dir=get_log_directory(data_directory))) as store,
    ):
        yield store, " ".join(str(warning.message) for warning in caught_warnings)


def add_site(store, name):
    key = f"{{radioscape:maps}}:site:{name}"
    update_idempotently(store, key, "", lambda _, transaction: transaction.set(key, VALUE).rpush("sites", name) and b"")


def get_sites(store):
    names = [name.decode() for name in store.lrange("sites", 0, -1)]
    assert {store.get(f"{{radioscape:maps}}:site:{name}") for name in names} <= {VALUE}
    return names


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("appendonly*")}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Return a data directory (one site in the snapshot, two in the increment) and the increment size after each."""
    directory = tmp_path_factory.mktemp("template")
    with open_store(directory) as (store, _):
        add_site(store, SITES[0])
        store.bgrewriteaof()
        wait_until(lambda: not list(get_log_directory(directory).glob("*.1.*")))
        sizes = []
        for name in SITES[1:]:
            add_site(store, name)
            sizes.append(next(get_log_directory(directory).glob("*.incr.aof")).stat().st_size)
    return directory, sizes


@pytest.fixture
def log_directory(template, tmp_path):
    shutil.copytree(template[0], tmp_path, dirs_exist_ok=True)
    return get_log_directory(tmp_path)


@pytest.fixture
def increment(log_directory):
    return next(log_directory.glob("*.incr.aof"))


def check_repair(log_directory, expected_sites):
    """Return the report, after checking the data, the copy, and that the next start is clean."""
    data_directory = log_directory.parents[1]
    damaged_files = read_files(log_directory)
    with open_store(data_directory) as (store, report):
        assert get_sites(store) == expected_sites
        add_site(store, "new")
    (copy_directory,) = log_directory.parent.glob("damaged-*")
    assert str(copy_directory) in report
    assert read_files(copy_directory) == damaged_files
    with open_store(data_directory) as (store, second_report):
        assert (get_sites(store), second_report) == ([*expected_sites, "new"], "")
    return report


def test_trailing_zeros_are_removed_without_loss(log_directory, increment):
    os.truncate(increment, increment.stat().st_size + 4096)
    report = check_repair(log_directory, SITES)
    assert "4,096 bytes" in report
    assert "intact up to the last stored change, to site third" in report


@pytest.mark.parametrize("retained_bytes", [0, 500], ids=["between-commands", "inside-transaction"])
def test_truncation_reports_lost_change(log_directory, increment, template, retained_bytes):
    size_before, size_after = template[1]
    os.truncate(increment, min(size_before + retained_bytes, size_after - 1))
    report = check_repair(log_directory, SITES[:2])
    assert f"lost: at least {size_after - size_before:,} bytes, up to the last stored change, to site third" in report


def test_corruption_reports_sites_of_discarded_changes(log_directory, increment):
    increment.write_bytes(bytes(10) + increment.read_bytes()[10:])
    assert "changes to site second, third" in check_repair(log_directory, SITES[:1])


@pytest.mark.parametrize("retained_lines", [None, 0, 1])
def test_missing_or_truncated_manifest_is_rebuilt(log_directory, retained_lines):
    manifest = log_directory / MANIFEST
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:retained_lines]))
    if retained_lines is None:
        manifest.unlink()
    assert "manifest" in check_repair(log_directory, SITES)


def test_missing_increment_is_reported(log_directory, increment):
    increment.unlink()
    assert f"{increment.name} was missing" in check_repair(log_directory, SITES[:1])


def test_missing_log_directory_is_reported(log_directory, tmp_path):
    shutil.rmtree(log_directory)
    with open_store(tmp_path) as (store, report):
        assert get_sites(store) == []
    assert "acknowledged data was lost" in report


@pytest.mark.parametrize("damage", ["truncated", "missing", "missing with manifest"])
def test_damaged_snapshot_is_rejected_and_left_unchanged(log_directory, tmp_path, damage):
    (snapshot,) = log_directory.glob("*.base.rdb")
    os.truncate(snapshot, snapshot.stat().st_size - 20)
    if "missing" in damage:
        snapshot.unlink()
    if "manifest" in damage:
        (log_directory / MANIFEST).unlink()
    damaged_files = read_files(log_directory)
    with pytest.raises(InputError, match=r"cannot be repaired.*radioscape restore"), start_private_redis(tmp_path):
        pass
    assert read_files(log_directory) == damaged_files


def test_any_damaged_tail_is_reported_and_truncated_to_complete_transactions(template, tmp_path):
    source_directory, sizes = template
    rng = random.Random(0)
    for index in range(25):
        log_directory = get_log_directory(shutil.copytree(source_directory, tmp_path / str(index)))
        (increment,) = log_directory.glob("*.incr.aof")
        content = increment.read_bytes()
        offset = rng.randrange(len(content))
        increment.write_bytes(content[:offset] + bytes(rng.choice([0, len(content) - offset, 4096])))
        report = repair_log(log_directory, shutil.which("redis-server") or shutil.which("valkey-server"))
        assert "acknowledged data was lost" in report
        repaired_content = increment.read_bytes()
        assert content.startswith(repaired_content)
        assert (
            repaired_content.count(b"MULTI") == repaired_content.count(b"EXEC") == sum(size <= offset for size in sizes)
        )


def test_zeros_after_complete_snapshot_lose_no_data(log_directory):
    (snapshot,) = log_directory.glob("*.base.rdb")
    os.truncate(snapshot, snapshot.stat().st_size + 4096)
    assert "(all zeros); everything is intact" in check_repair(log_directory, SITES)
