"""Transactional site records in Redis, and each site's versioned files (maps or trackers) with its active version."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message

from radioscape.errors import UnavailableError
from radioscape.rpc.common import check_name
from radioscape.v1.radiomap_pb2 import MapVersion, Site
from radioscape.v1.tracking_pb2 import TrackedSite, TrackerVersion
from radioscape_services.runtime.interceptors import Code, StatusError, build_precondition_error
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import Redis, update_idempotently

Record = TypeVar("Record", Site, TrackedSite)
_Version = TypeVar("_Version", MapVersion, TrackerVersion)

_MAX_HISTORY_LENGTH = 20


def format_record_key(prefix: str, name: str, *suffixes: str) -> str:
    """Return the key of the site `name` with `suffixes` appended. With none, it is the key of the site's record."""
    return ":".join((f"{prefix}site", check_name("site", name), *suffixes))


def build_missing_site_error(name: str) -> StatusError:
    return StatusError(Code.NOT_FOUND, f"the server has no site {name}")


class RecordStore(ABC, Generic[Record]):
    prefix: str  # a hash tag
    message_type: type[Record]
    key_suffixes: tuple[str, ...]  # of the other keys that are deleted with a site
    content_description: str  # names the stored content in the quota error

    def __init__(self, store: Redis, settings: Settings) -> None:
        self.store = store
        self._settings = settings
        self.index_key = self.prefix + "sites"  # a hash of each site's size in bytes

    @abstractmethod
    def get_size_bytes(self, site: Record) -> int: ...

    def format_key(self, name: str, *suffixes: str) -> str:
        return format_record_key(self.prefix, name, *suffixes)

    def list_names(self) -> list[str]:
        return sorted(name.decode() for name in self.store.hkeys(self.index_key))

    def read(self, name: str) -> Record:
        return self._parse(name, self.store.get(self.format_key(name)))

    def update(
        self, name: str, request_id: str, edit: Callable[[Record, Redis], bytes], may_create: bool = False
    ) -> bytes:
        """Run `update_idempotently` with a record that `edit` mutates. Clearing the record deletes the site."""
        key = self.format_key(name)

        def apply_edit(stored_record: bytes | None, transaction: Redis) -> bytes:
            site = (
                self.message_type(name=name)
                if stored_record is None and may_create
                else self._parse(name, stored_record)
            )
            previous_size_bytes = self.get_size_bytes(site)
            result = edit(site, transaction)
            if not site.name:
                transaction.unlink(key, *(self.format_key(name, suffix) for suffix in self.key_suffixes))
                transaction.hdel(self.index_key, name)
                return result
            if stored_record is None or self.get_size_bytes(site) > previous_size_bytes:
                self._check_quota(site)
            transaction.set(key, site.SerializeToString()).hset(self.index_key, name, self.get_size_bytes(site))
            return result

        return update_idempotently(self.store, key, request_id, apply_edit)

    def _check_quota(self, site: Record) -> None:
        """Raise if `site` exceeds a quota. Sites share no lock, so concurrent updates may jointly exceed it."""
        sizes = self.store.hgetall(self.index_key)
        is_new = sizes.pop(site.name.encode(), None) is None
        if is_new and len(sizes) >= self._settings.max_sites:
            message = f"there are already {len(sizes)} sites; delete one, or raise RADIOSCAPE_MAX_SITES"
            raise StatusError(Code.RESOURCE_EXHAUSTED, message)
        max_mb = self._settings.sites_mb
        if sum(map(int, sizes.values())) + self.get_size_bytes(site) > max_mb * 1e6:
            message = (
                f"{self.content_description} would take over {max_mb:g} MB; delete a site, or raise RADIOSCAPE_SITES_MB"
            )
            raise StatusError(Code.RESOURCE_EXHAUSTED, message)

    def _parse(self, name: str, stored_record: bytes | None) -> Record:
        if stored_record is None:
            raise build_missing_site_error(name)
        return self.message_type.FromString(stored_record)


class VersionedFile(Protocol):
    @property
    def content(self) -> bytes: ...
    @property
    def metadata(self) -> MapVersion | TrackerVersion: ...
    @property
    def layout(self) -> Message: ...  # metadata that is too large for the site's record


@dataclass(frozen=True)
class FileKind(Generic[Record, _Version]):
    noun: str
    verb: str  # the action that creates such a file, for error messages
    max_bytes: int
    message_type: type[_Version]
    get_versions: Callable[[Record], RepeatedCompositeFieldContainer[_Version]]

    def find_version(self, site: Record, version: int = 0) -> _Version:
        """Return the metadata of `version`, or of the active version if it is 0."""
        for candidate in self.get_versions(site):
            if candidate.version == version or (candidate.active and not version):
                return candidate
        if version:
            raise StatusError(Code.NOT_FOUND, f"the site {site.name} has no {self.noun} of version {version}")
        raise build_precondition_error(f"the site {site.name} has no {self.noun} yet; {self.verb} or upload one")


class VersionStore(Generic[Record, _Version]):
    def __init__(self, sites: RecordStore[Record], kind: FileKind[Record, _Version], max_versions: int) -> None:
        self._sites: RecordStore[Record] = sites
        self._kind: FileKind[Record, _Version] = kind
        self._max_versions = max_versions

    def read_content(self, metadata: _Version) -> bytes:
        return self._read_field(metadata, "content")

    def read_layout(self, metadata: _Version) -> bytes:
        return self._read_field(metadata, "layout")

    def add(self, site: Record, transaction: Redis, file: VersionedFile) -> _Version:
        """Store and activate `file` within an update of `site`. Evict the least recently active excess versions."""
        max_bytes = self._kind.max_bytes
        if len(file.content) > max_bytes:
            raise StatusError(Code.RESOURCE_EXHAUSTED, f"a {self._kind.noun} may hold at most {max_bytes >> 20} MB")
        versions = self._kind.get_versions(site)
        metadata = next((candidate for candidate in versions if candidate.sha256 == file.metadata.sha256), None)
        if metadata is None:
            metadata = versions.add(site=site.name, version=versions[-1].version + 1 if versions else 1)
            metadata.MergeFromString(file.metadata.SerializeToString())
            metadata.create_time.GetCurrentTime()
            transaction.hset(
                self._format_key(metadata), mapping={"content": file.content, "layout": file.layout.SerializeToString()}
            )
        self._push_history(site, metadata.version)
        while len(versions) > self._max_versions:
            last_used = {version: index for index, version in enumerate(site.history)}
            inactive_versions = (candidate for candidate in versions[:-1] if not candidate.active)
            evicted_version = min(inactive_versions, key=lambda candidate: last_used.get(candidate.version, -1))
            transaction.unlink(self._format_key(evicted_version))
            self._set_history(site, [version for version in site.history if version != evicted_version.version])
            versions.remove(evicted_version)
        return metadata

    def upload(self, name: str, file: VersionedFile, request_id: str) -> _Version:
        return self.update(
            name, request_id, lambda site, transaction: self.add(site, transaction, file), may_create=True
        )

    def activate(self, name: str, version: int, request_id: str) -> _Version:
        return self.update(name, request_id, lambda site, _: self.select_version(site, version))

    def roll_back(self, name: str, request_id: str) -> _Version:
        return self.update(name, request_id, lambda site, _: self.select_previous(site))

    def select_version(self, site: Record, version: int) -> None:
        """Make `version` the active one, as part of a change to `site`."""
        self._push_history(site, self._kind.find_version(site, version).version)

    def select_previous(self, site: Record) -> None:
        """Make the previously active version the active one, as part of a change to `site`."""
        if len(site.history) < 2:
            raise build_precondition_error(f"the site {site.name} has no earlier {self._kind.noun} to go back to")
        self._set_history(site, site.history[:-1])

    def update(
        self, name: str, request_id: str, edit: Callable[[Record, Redis], object], may_create: bool = False
    ) -> _Version:
        """Run `RecordStore.update`, and return the metadata of the version that is active afterwards."""

        def apply_edit(site: Record, transaction: Redis) -> bytes:
            edit(site, transaction)
            return self._kind.find_version(site).SerializeToString()

        return self._kind.message_type.FromString(self._sites.update(name, request_id, apply_edit, may_create))

    def delete_site(self, name: str, request_id: str) -> None:
        def clear_site(site: Record, transaction: Redis) -> bytes:
            for metadata in self._kind.get_versions(site):
                transaction.unlink(self._format_key(metadata))
            site.Clear()
            return b""

        self._sites.update(name, request_id, clear_site)

    def _read_field(self, metadata: _Version, field: str) -> bytes:
        if (data := self._sites.store.hget(self._format_key(metadata), field)) is None:
            raise UnavailableError(f"version {metadata.version} of {metadata.site} has just been deleted")
        return bytes(data)

    def _format_key(self, metadata: _Version) -> str:
        return self._sites.format_key(metadata.site, self._kind.noun, metadata.sha256)

    def _push_history(self, site: Record, version: int) -> None:
        self._set_history(site, [*site.history[-_MAX_HISTORY_LENGTH:], version])

    def _set_history(self, site: Record, history: list[int]) -> None:
        site.history[:] = [
            version for index, version in enumerate(history) if not index or version != history[index - 1]
        ]
        for candidate in self._kind.get_versions(site):
            candidate.active = [candidate.version] == history[-1:]
