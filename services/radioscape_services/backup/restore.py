"""Restoration of a backup: stage it under temporary keys, then swap them in with one transaction per slot group."""

import secrets
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
import redis
from google.protobuf.message import DecodeError
from redis.exceptions import ClusterCrossSlotError

from radioscape.errors import InputError, UnavailableError
from radioscape_services.backup.archive import (
    HASH_TAGS,
    MAX_KEYS_PER_COMMAND,
    MODEL_KEYS,
    BackupReader,
    BackupScope,
    KeyRecord,
    SiteSchema,
    get_hash_tag,
    paginate_keys,
)
from radioscape_services.runtime.store import (
    FORMAT_VERSION,
    Redis,
    check_format,
    get_redis_time_ms,
    upgrade_format_version,
)
from radioscape_services.scheduler.store import FLEET, LEASE_RESOURCE
from radioscape_services.storage.sites import list_unfinished_builds

_STAGING_TTL_MS = 3_600_000  # staged keys expire if this process is killed
_MAX_BATCH_BYTES = 2**20
_MAX_SCRIPT_VALUE_BYTES = 2**16
_WRITE_COMMANDS = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET"}
_Write = tuple[str, str, list[bytes]]  # command, key and values
# One script call writes a page of keys, since separate commands are slow to send and parse.
# ARGV is the expiry, the concatenated values, and a JSON list of each key's command and value sizes.
_WRITE_SCRIPT = """
local offset = 0
for i, write in ipairs(cjson.decode(ARGV[3])) do
  local values = {}
  for j, size in ipairs(write[2]) do
    values[j] = string.sub(ARGV[2], offset + 1, offset + size)
    offset = offset + size
  end
  redis.call(write[1], KEYS[i], unpack(values))
  redis.call('PEXPIREAT', KEYS[i], ARGV[1])
end
"""
# ARGV has each key's expiry, or 0.
_RENAME_SCRIPT = """
for i, expiry_ms in ipairs(ARGV) do
  local name = KEYS[2 * i]
  redis.call('RENAME', KEYS[2 * i - 1], name)
  if expiry_ms == '0' then redis.call('PERSIST', name) else redis.call('PEXPIREAT', name, expiry_ms) end
end
"""


def restore_backup(scope: BackupScope, backup: BackupReader, may_replace: bool) -> None:
    """Load `backup` into Redis. Unless `may_replace`, raise `InputError` if Redis already contains user data."""
    store = scope.store
    staging_prefix = f"radioscape:restoring:{secrets.token_hex(4)}:"
    expiries_ms = backup.expiries_ms
    if not all(scope.includes_key(name) and name not in scope.index_keys for name in expiries_ms):
        raise InputError(f"{backup.name}: the backup contains keys that are not Radioscape's data")
    scope.check_slots()
    if not may_replace:
        _list_replaced_keys(scope, may_replace, HASH_TAGS)  # fails before anything is staged
    check_format(store)
    staged_keys = [staging_prefix + name for name in expiries_ms]
    watched_keys = (*scope.index_keys, MODEL_KEYS[0], FLEET)
    tag_groups = _group_hash_tags(store)
    commit_keys = {tags: f"{staging_prefix}{tags[0]}:done" for tags in tag_groups}

    def swap_keys(tags: tuple[str, ...], transaction: Redis) -> None:
        if store.exists(commit_keys[tags]):  # an earlier attempt committed, but its response was lost
            return
        names = [name for name in expiries_ms if name.startswith(tags)]
        _check_staged_keys(store, backup, staging_prefix, tags)
        replaced_keys = _list_replaced_keys(scope, may_replace, tags)
        transaction.multi()
        transaction.set(commit_keys[tags], "", px=_STAGING_TTL_MS)
        for page in paginate_keys(replaced_keys):
            transaction.unlink(*page)
        for page in paginate_keys(names):
            rename_keys = [key for name in page for key in (staging_prefix + name, name)]
            transaction.eval(_RENAME_SCRIPT, len(rename_keys), *rename_keys, *(expiries_ms[name] for name in page))
        if scope.sites.prefix.startswith(tags):
            _resume_maps(scope, transaction, sites)
        if scope.networks.prefix.startswith(tags):
            _resume_tracking(scope, transaction, networks)
        if FLEET.startswith(tags):
            _resume_schedule(scope, transaction, FLEET in expiries_ms)

    swapped_count = 0
    try:
        _stage_backup(store, backup, staging_prefix)
        _check_staged_keys(store, backup, staging_prefix, HASH_TAGS)
        sites, networks = (_read_staged_sites(schema, staging_prefix, backup) for schema in scope.site_schemas)
        if backup.store_version == FORMAT_VERSION:
            upgrade_format_version(store)
        for tags in tag_groups:
            store.transaction(partial(swap_keys, tags), *(key for key in watched_keys if key.startswith(tags)))
            swapped_count += 1
    except BaseException as error:
        with suppress(redis.RedisError):
            for page in paginate_keys(staged_keys):
                store.unlink(*page)
        if swapped_count and isinstance(error, Exception):
            hint = "run it again with --replace"
            raise UnavailableError(f"{backup.name} was only partly restored ({error}); {hint}") from None
        if isinstance(error, redis.OutOfMemoryError):
            hint = "raise maxmemory, or restore into an empty Redis"
            raise UnavailableError(f"Redis has too little memory to stage {backup.name}; {hint}") from None
        raise
    for key in commit_keys.values():
        store.unlink(key)


def _group_hash_tags(store: Redis) -> list[tuple[str, ...]]:
    """Return the hash tags that can share a transaction: all of them, unless Redis is in cluster mode."""
    try:
        store.exists(*HASH_TAGS)
    except ClusterCrossSlotError:
        return [(tag,) for tag in HASH_TAGS]
    return [HASH_TAGS]


def _check_staged_keys(store: Redis, backup: BackupReader, staging_prefix: str, tags: tuple[str, ...]) -> None:
    staged_keys = [staging_prefix + name for name in backup.key_types if name.startswith(tags)]
    if sum(store.exists(*page) for page in paginate_keys(staged_keys)) != len(staged_keys):
        raise UnavailableError("Redis lost data while it was being restored; try again")


def _list_replaced_keys(scope: BackupScope, may_replace: bool, tags: tuple[str, ...]) -> list[str]:
    keys = [key for key in scope.scan_keys() if key.startswith(tags)]
    if not may_replace and any(":request:" not in key for key in keys):
        raise InputError("this Redis already holds data; --replace discards it")
    return keys


def _stage_backup(store: Redis, backup: BackupReader, staging_prefix: str) -> None:
    page: list[_Write] = []
    size_bytes = 0
    expiry_ms = get_redis_time_ms(store) + _STAGING_TTL_MS
    for key in backup:
        command = _WRITE_COMMANDS[key.kind]
        name = staging_prefix + key.name
        for items in _split_items(key):
            values = backup.decode_items(items)
            is_large = len(values[-1]) > _MAX_SCRIPT_VALUE_BYTES
            is_other_slot = bool(page) and get_hash_tag(page[-1][1]) != get_hash_tag(name)
            if is_large or is_other_slot or size_bytes > _MAX_BATCH_BYTES or len(page) == MAX_KEYS_PER_COMMAND:
                _write_page(store, page, expiry_ms)
                page = []
                size_bytes = 0
            if is_large:  # a script would copy the value several times, as redis-py does unless it is a memoryview
                transaction = store.pipeline().execute_command(command, name, *(memoryview(value) for value in values))
                transaction.pexpireat(name, expiry_ms).execute()
            else:
                page.append((command, name, values))
                size_bytes += sum(map(len, values))
    _write_page(store, page, expiry_ms)


def _write_page(store: Redis, page: list[_Write], expiry_ms: int) -> None:
    layout = orjson.dumps([(command, [*map(len, values)]) for command, _, values in page])
    concatenated_values = b"".join([value for _, _, values in page for value in values])
    store.eval(_WRITE_SCRIPT, len(page), *(name for _, name, _ in page), expiry_ms, concatenated_values, layout)


def _split_items(key: KeyRecord) -> list[list[str]]:
    """Split the items of `key` into batches. If any is a separate ZIP member, each batch has one value."""
    batch_size = (2 if key.kind == "hash" else 1) if "@" in "".join(key.items) else 2 * MAX_KEYS_PER_COMMAND
    return [key.items[start : start + batch_size] for start in range(0, len(key.items), batch_size)]


def _read_staged_sites(schema: SiteSchema, staging_prefix: str, backup: BackupReader) -> list[Any]:
    """Return the staged site records, after checking that all their files exist, since the swap is irreversible."""
    records = schema.records
    record_prefix = f"{records.prefix}site:"
    sites = []
    for key in backup.key_types:
        if key.startswith(record_prefix) and ":" not in key.removeprefix(record_prefix):
            if backup.key_types[key] != "string":
                raise backup.build_corruption_error()
            try:
                site = records.message_type.FromString(records.store.get(staging_prefix + key) or b"")
                sites.append(site)
                is_complete = records.format_key(site.name) == key and all(
                    file_key in backup.key_types for file_key in schema.list_file_keys(site)
                )
            except (DecodeError, InputError):
                is_complete = False
            if not is_complete:
                raise backup.build_corruption_error()
    return sites


def _resume_maps(scope: BackupScope, transaction: Redis, sites: list[Any]) -> None:
    """Rebuild the index, leases and build queue. New leases stop previous owners from using their in-memory state."""
    scope.sites.leases.clear(transaction)
    for site in sites:
        transaction.hset(scope.sites.index_key, site.name, scope.sites.get_size_bytes(site))
        if site.sensors:
            scope.sites.leases.add(transaction, site.name)
        for build in list_unfinished_builds(site)[:1]:  # each build queues the next when it ends
            scope.sites.builds.put_in_transaction(transaction, build.SerializeToString())


def _resume_tracking(scope: BackupScope, transaction: Redis, networks: list[Any]) -> None:
    scope.networks.leases.clear(transaction)
    for network in networks:
        transaction.hset(scope.networks.index_key, network.name, scope.networks.get_size_bytes(network))
        scope.networks.leases.add(transaction, network.name)
        scope.networks.log_setup(transaction, network)


def _resume_schedule(scope: BackupScope, transaction: Redis, has_fleet: bool) -> None:
    scope.schedules.leases.clear(transaction)
    if has_fleet:
        scope.schedules.leases.add(transaction, LEASE_RESOURCE)
