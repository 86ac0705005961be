"""Backup of a running Redis in small reads, so that the services are not blocked."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, Any

import redis

from radioscape.errors import UnavailableError
from radioscape_services.backup.archive import (
    MODEL_KEYS,
    SCHEDULE_KEYS,
    SENSOR_PREFIXES,
    BackupScope,
    BackupWriter,
    KeyRecord,
    SiteSchema,
    paginate_keys,
)
from radioscape_services.runtime.store import Redis, check_format

_MAX_READ_ATTEMPTS = 50
_READ_SMALL_KEYS_SCRIPT = """
local records = {}
for _, key in ipairs(KEYS) do
  local key_type = redis.call('TYPE', key).ok
  if key_type ~= 'none' then
    local items = redis.call(({string = 'MGET', hash = 'HGETALL', set = 'SMEMBERS'})[key_type], key)
    table.insert(records, {key, key_type, redis.call('PEXPIRETIME', key), items})
  end
end
return records
"""


def save_backup(scope: BackupScope, file: IO[bytes]) -> None:
    """Write a backup to `file`. Each site, the models and the schedule are independent, consistent snapshots."""
    store = scope.store
    scope.check_slots()
    check_format(store)
    with zipfile.ZipFile(file, "w") as archive:
        writer = BackupWriter(archive)
        writer.add_keys(_read_consistently(store, MODEL_KEYS[0], partial(_read_large_keys, store, writer, MODEL_KEYS)))
        for schema in scope.site_schemas:
            for name in schema.records.list_names():
                writer.add_keys(
                    _read_consistently(
                        store, schema.records.format_key(name), partial(_read_site, schema, writer, name)
                    )
                )
        sensor_keys = sorted(key for key in scope.scan_keys() if key.startswith(SENSOR_PREFIXES))
        for names in (SCHEDULE_KEYS, *paginate_keys(sensor_keys)):
            writer.add_keys(_read_small_keys(store, writer, names))
        writer.finish(check_format(store))  # read last, since a migration may have started meanwhile


def _read_consistently(store: Redis, record_key: str, read_keys: Callable[[], list[KeyRecord]]) -> list[KeyRecord]:
    """Retry `read_keys` until `record_key` is unchanged throughout. The keys must change only with that record."""
    for _ in range(_MAX_READ_ATTEMPTS):
        with store.pipeline() as transaction:
            transaction.watch(record_key)
            keys = read_keys()
            transaction.multi()
            try:
                transaction.exists(record_key).execute()  # not PING, which fails while Redis's disk is full
            except redis.WatchError:
                continue
            return keys
    raise UnavailableError(
        f"{record_key} changed during all {_MAX_READ_ATTEMPTS} reads; try again when uploads have ended"
    )


def _read_site(schema: SiteSchema, writer: BackupWriter, name: str) -> list[KeyRecord]:
    records = schema.records
    if (serialized_site := records.store.get(records.format_key(name))) is None:
        return []
    return _read_large_keys(records.store, writer, schema.list_keys(records.message_type.FromString(serialized_site)))


def _read_small_keys(store: Redis, writer: BackupWriter, names: Sequence[str]) -> list[KeyRecord]:
    return [
        KeyRecord(
            name=name,
            kind=key_type.decode(),
            expiry_ms=expiry_ms if expiry_ms > 0 else None,
            items=[*map(writer.encode_item, items)],
        )
        for name, key_type, expiry_ms, items in store.eval(_READ_SMALL_KEYS_SCRIPT, len(names), *names)
    ]


def _read_large_keys(store: Redis, writer: BackupWriter, names: Sequence[str]) -> list[KeyRecord]:
    key_types: dict[str, Any] = {name: store.type(name).decode() for name in names}
    return [
        KeyRecord(
            name=name,
            kind=key_type,
            items=[writer.encode_item(value or b"") for value in _read_values(store, name, key_type)],
        )
        for name, key_type in key_types.items()
        if key_type != "none"
    ]


def _read_values(store: Redis, name: str, key_type: str) -> Iterator[bytes | None]:
    """Yield the values of the key `name`, one per command. None is a deleted value, which the WATCH detects."""
    if key_type == "hash":
        return chain.from_iterable((field, store.hget(name, field)) for field in store.hkeys(name))
    if key_type == "list":
        return (store.lindex(name, index) for index in range(store.llen(name)))
    return iter(store.smembers(name) if key_type == "set" else [store.get(name)])
