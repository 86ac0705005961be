"""The backup file format, and the set of Redis keys that it covers.

A backup is a ZIP of raw values, so that any version of Redis or Valkey can restore it. keys/N.json lists key records,
values/SHA256 stores each large value, and manifest.json is written last. A key with many items may have several
records, whose items are concatenated. Queues, result streams, frame logs and leases are not user data, and are omitted.
"""

import binascii
import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby
from typing import IO, Annotated, Any, Literal, NamedTuple, Self

import orjson
from pydantic import BaseModel, FailFast, Field, TypeAdapter, model_validator

from radioscape.errors import InputError
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import FORMAT_VERSION, Redis
from radioscape_services.scheduler import store as schedule
from radioscape_services.storage import spectrum
from radioscape_services.storage.networks import TRACKERS, NetworkStore
from radioscape_services.storage.records import FileKind, RecordStore
from radioscape_services.storage.sites import MAPS, SURVEY_KEYS, SiteStore

ARCHIVE_VERSION = 1
MAX_BACKUP_BYTES = 64 * 2**30
MAX_VALUE_BYTES = 512 * 2**20  # Redis's limit on a string
MAX_PART_BYTES = 32 * 2**20
MAX_KEYS_PER_COMMAND = 500
MODEL_KEYS = "{radioscape:models}", "{radioscape:models}:files"  # duplicated, since the registry is slow to import
SCHEDULE_KEYS = (
    *(schedule.FLEET, schedule.NAMES, schedule.OVERRIDES, schedule.CHANGES),
    *(schedule.STATE, schedule.SUMMARY, schedule.ORDERS, schedule.REPORTS),
)
SENSOR_PREFIXES = f"{spectrum.PREFIX}plan:", f"{spectrum.PREFIX}occupancy:"
HASH_TAGS = tuple(f"{{radioscape:{name}}}" for name in ("models", "maps", "tracks", "schedule", "spectrum"))
_MANIFEST_NAME = "manifest.json"
_VALUE_PREFIX = "values/"
_MAX_INLINE_BYTES = 4096
_MAX_ENTRY_ITEMS = 1024
_PART_FLUSH_BYTES = 2**18  # small parts parse faster
_READ_BLOCK_BYTES = 2**20
_CORRUPTION_ERRORS = zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, OSError, MemoryError

RedisType = Literal["string", "list", "set", "hash"]


class KeyRecord(BaseModel):
    name: str
    kind: RedisType
    expiry_ms: Annotated[int, Field(gt=0, lt=2**62)] | None = None  # Unix time
    items: Annotated[list[str], FailFast()]  # Base64, or @ and a member name; a hash alternates fields and values


class _ValidatedKeyRecord(KeyRecord):
    @model_validator(mode="after")
    def _validate_item_count(self) -> Self:
        item_count = len(self.items)
        if not item_count or (self.kind == "string" and item_count > 1) or (self.kind == "hash" and item_count % 2):
            raise ValueError(f"a key of kind {self.kind} cannot have {item_count} items")
        return self


class _ManifestVersions(BaseModel):
    """The manifest fields that every future format retains."""

    archive_version: int
    store_version: int


class _Manifest(_ManifestVersions):
    created: Annotated[str, Field(max_length=64)]
    part_count: Annotated[int, Field(gt=0)]


_PART_ADAPTER: TypeAdapter[list[_ValidatedKeyRecord]] = TypeAdapter(Annotated[list[_ValidatedKeyRecord], FailFast()])


class BackupWriter:
    """A writer of a backup to a ZIP file, which need not be seekable. The backup is invalid until `finish`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._zip = archive
        self._value_member_names: set[str] = set()
        self._part_count = 0
        self._entries: list[str] = []
        self._entry_bytes = 0

    def encode_item(self, value: bytes) -> str:
        if len(value) <= _MAX_INLINE_BYTES:
            return binascii.b2a_base64(value, newline=False).decode()
        name = _VALUE_PREFIX + hashlib.sha256(value).hexdigest()
        if name not in self._value_member_names:
            self._value_member_names.add(name)
            self._zip.writestr(name, value)
        return "@" + name

    def add_keys(self, keys: Iterable[KeyRecord]) -> None:
        for key in keys:
            for start in range(0, len(key.items), _MAX_ENTRY_ITEMS):
                items = key.items[start : start + _MAX_ENTRY_ITEMS]
                record = {"name": key.name, "kind": key.kind, "expiry_ms": key.expiry_ms, "items": items}
                entry = orjson.dumps(record).decode()
                self._entries.append(entry)
                self._entry_bytes += len(entry)
                if self._entry_bytes > _PART_FLUSH_BYTES:
                    self._flush_part()

    def finish(self, store_version: int = FORMAT_VERSION) -> None:
        self._flush_part()
        manifest = {
            "archive_version": ARCHIVE_VERSION,
            "store_version": store_version,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "part_count": self._part_count,
        }
        self._zip.writestr(_MANIFEST_NAME, orjson.dumps(manifest))

    def _flush_part(self) -> None:
        self._zip.writestr(f"keys/{self._part_count}.json", f"[{','.join(self._entries)}]", zipfile.ZIP_DEFLATED, 3)
        self._part_count += 1
        self._entries = []
        self._entry_bytes = 0


class BackupReader:
    """A reader that validates the entire backup on construction. `name` identifies it in error messages."""

    def __init__(self, file: IO[bytes], name: str = "the backup") -> None:
        self.name = name
        self.key_types: dict[str, RedisType] = {}
        self.expiries_ms: dict[str, int] = {}  # Unix time, or 0 for no expiry
        with self._translate_errors():
            self._zip = zipfile.ZipFile(file)
            self._manifest = self._read_manifest()
            self._validate_contents()
        self.created = self._manifest.created
        self.store_version = self._manifest.store_version

    def __iter__(self) -> Iterator[KeyRecord]:
        for part_index in range(self._manifest.part_count):
            with self._translate_errors():
                keys = _PART_ADAPTER.validate_json(self._read_member(f"keys/{part_index}.json", MAX_PART_BYTES))
            yield from keys

    def decode_items(self, items: list[str]) -> list[bytes]:
        return [
            self._read_value(item) if item[:1] == "@" else binascii.a2b_base64(item, strict_mode=True) for item in items
        ]

    def build_corruption_error(self) -> InputError:
        return InputError(f"{self.name}: not a Radioscape backup, or truncated or damaged")

    def _read_value(self, item: str) -> bytes:
        with self._translate_errors():
            return self._read_member(item[1:], MAX_VALUE_BYTES)

    def _read_manifest(self) -> _Manifest:
        text = self._read_member(_MANIFEST_NAME, _READ_BLOCK_BYTES)
        versions = _ManifestVersions.model_validate_json(text)
        for version, max_version in (
            (versions.archive_version, ARCHIVE_VERSION),
            (versions.store_version, FORMAT_VERSION),
        ):
            if version > max_version:
                raise InputError(f"{self.name}: backup format {version} needs a newer Radioscape")
        return _Manifest.model_validate_json(text)

    def _validate_contents(self) -> None:
        """Check sizes, counting every use of a value, so that a ZIP bomb is rejected early. Then verify checksums."""
        parts = (self._get_member(f"keys/{index}.json", MAX_PART_BYTES) for index in range(self._manifest.part_count))
        total_bytes = self._check_total_size(sum(part.file_size for part in parts))
        value_members: set[zipfile.ZipInfo] = set()
        for key in self:
            if key.name in self.key_types and (self.key_types[key.name] != key.kind or key.kind == "string"):
                raise self.build_corruption_error()
            self.key_types[key.name] = key.kind
            self.expiries_ms[key.name] = key.expiry_ms or 0
            for item in key.items:
                if item.startswith("@"):
                    member = self._get_member(item[1:], MAX_VALUE_BYTES)
                    value_members.add(member)
                    total_bytes = self._check_total_size(total_bytes + member.file_size)
                else:
                    binascii.a2b_base64(item, strict_mode=True)
        for member in value_members:
            with self._zip.open(member) as content:
                while content.read(_READ_BLOCK_BYTES):  # zipfile compares the checksum at the end
                    pass

    def _check_total_size(self, total_bytes: int) -> int:
        if total_bytes > MAX_BACKUP_BYTES:
            raise InputError(f"{self.name}: the uncompressed size must be at most {MAX_BACKUP_BYTES >> 30} GiB")
        return total_bytes

    def _get_member(self, name: str, max_bytes: int) -> zipfile.ZipInfo:
        member = self._zip.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # other codecs have no output bound
            raise self.build_corruption_error()
        if member.file_size > max_bytes:
            raise InputError(f"{self.name}: {name[:20]} must be at most {max_bytes >> 20} MiB uncompressed")
        return member

    def _read_member(self, name: str, max_bytes: int) -> bytes:
        """Read at most the declared size, since zipfile may otherwise decompress gigabytes of a falsified member."""
        member = self._get_member(name, max_bytes)
        with self._zip.open(member) as content:
            return content.read(member.file_size + 1)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _CORRUPTION_ERRORS as error:
            raise self.build_corruption_error() from error


class SiteSchema(NamedTuple):
    """The Redis keys of one kind of site: its record, suffixed keys and versioned files."""

    records: RecordStore[Any]
    file_kind: FileKind[Any, Any]
    key_suffixes: tuple[str, ...]

    def list_keys(self, site: Any) -> list[str]:
        suffixed_keys = (self.records.format_key(site.name, suffix) for suffix in self.key_suffixes)
        return [self.records.format_key(site.name), *suffixed_keys, *self.list_file_keys(site)]

    def list_file_keys(self, site: Any) -> list[str]:
        versions = self.file_kind.get_versions(site)
        return [self.records.format_key(site.name, self.file_kind.noun, version.sha256) for version in versions]


class BackupScope:
    """The stores and keys that a backup saves and a restore replaces."""

    def __init__(self, store: Redis, settings: Settings) -> None:
        self.store = store
        self.schedules = schedule.ScheduleStore(store, settings)
        self.sites = SiteStore(store, settings)
        self.networks = NetworkStore(store, settings)
        self.site_schemas = SiteSchema(self.sites, MAPS, SURVEY_KEYS), SiteSchema(self.networks, TRACKERS, ())
        self.index_keys = self.sites.index_key, self.networks.index_key
        self._prefixes = *SENSOR_PREFIXES, f"{self.sites.prefix}site:", f"{self.networks.prefix}site:"

    def includes_key(self, key: str) -> bool:
        """Return whether a restore replaces `key`."""
        return key in (*MODEL_KEYS, *SCHEDULE_KEYS, *self.index_keys) or key.startswith(self._prefixes)

    def check_slots(self) -> None:
        """Raise `redis.RedisError` if another cluster node serves any of the data, which `scan_keys` would omit."""
        for tag in HASH_TAGS:
            self.store.exists(tag)

    def scan_keys(self) -> set[str]:
        keys = (key.decode(errors="replace") for key in self.store.scan_iter("{radioscape:*", 2 * MAX_KEYS_PER_COMMAND))
        return set(filter(self.includes_key, keys))


def get_hash_tag(key: str) -> str:
    """Return the hash tag of `key`, which determines its slot in cluster mode."""
    return key[key.index("{") : key.index("}") + 1]


def paginate_keys(keys: list[str]) -> Iterator[list[str]]:
    """Split `keys` into lists for one command each: at most `MAX_KEYS_PER_COMMAND` keys of one hash slot."""
    for _, group in groupby(sorted(keys), get_hash_tag):
        slot_keys = list(group)
        yield from (
            slot_keys[start : start + MAX_KEYS_PER_COMMAND] for start in range(0, len(slot_keys), MAX_KEYS_PER_COMMAND)
        )
