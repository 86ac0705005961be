"""A site's surveys in Redis: one for each stored map, and a log of pending ones that no map includes yet.

The site's survey is that of its active map, with the pending entries applied in order. A successful build moves the
entries that it read into its map's survey. An entry that belongs to a build is visible only to that build.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap, takewhile

from radioscape.errors import InputError, UnavailableError
from radioscape.radiomap.survey import Survey
from radioscape.rpc.radiomap import decode_survey_file
from radioscape.v1 import radiomap_pb2 as messages
from radioscape_services.runtime.interceptors import Code, StatusError, build_precondition_error
from radioscape_services.runtime.store import Redis, update_idempotently, upgrade_format_version
from radioscape_services.storage.sites import (
    LEGACY_SURVEY_KEY,
    MAPS,
    SURVEY_FILES_KEY,
    SURVEY_INDEX_KEYS,
    SURVEY_PENDING_KEY,
    SURVEY_VERSIONS_KEY,
    SiteStore,
    format_site_key,
    list_unfinished_builds,
)
from radioscape_services.storage.survey_files import (
    PendingSurvey,
    SurveyManifest,
    apply_pending,
    count_merged_parts,
    extract_legacy_survey,
    reduce_to_map_survey,
)

_MAX_LISTED_BUILDS = 20
_MAX_UNFINISHED_BUILDS = 4
_MAX_METHOD_LENGTH = 64
_MAX_UPDATE_ATTEMPTS = 20  # after these the caller retries, with a delay
_COORDINATE_NAMES = {
    messages.COORDINATES_METRES: "metres",
    messages.COORDINATES_DEGREES: "latitude and longitude",
    messages.COORDINATES_ROOMS: "rooms with no coordinates",
}


class SiteChangedError(UnavailableError):
    """A concurrent change made earlier reads of a site outdated, so the operation must start again."""

    def __init__(self, site_name: str) -> None:
        super().__init__(f"the site {site_name} changed during the call; try again")


@dataclass(frozen=True)
class BuildInput:
    manifest: SurveyManifest
    entry_ids: tuple[str, ...]  # of the pending entries that a success consumes


class SiteSurveys:
    """One site's surveys, loaded for one transaction. Nothing is stored until `save`."""

    def __init__(
        self, store: Redis, site: messages.Site, versions: dict[str, SurveyManifest], pending: list[PendingSurvey]
    ) -> None:
        self._store = store
        self._site = site
        self.versions = versions  # by the map's SHA-256
        self.pending = pending
        self.new_files: dict[str, bytes] = {}  # by SHA-256

    @classmethod
    def load(cls, store: Redis, site: messages.Site) -> "SiteSurveys":
        """Load the surveys of `site`, before it is edited. Raise `SiteChangedError` if `site` is outdated."""
        pipeline = (
            store.pipeline().get(format_site_key(site.name)).hgetall(format_site_key(site.name, SURVEY_VERSIONS_KEY))
        )
        record, versions, pending = pipeline.lrange(format_site_key(site.name, SURVEY_PENDING_KEY), 0, -1).execute()
        if site.survey_storage_bytes and record != site.SerializeToString():
            raise SiteChangedError(site.name)
        manifests = {sha256.decode(): SurveyManifest.from_json(data) for sha256, data in versions.items()}
        return cls(store, site, manifests, [PendingSurvey.from_json(data) for data in pending])

    @property
    def active_survey(self) -> SurveyManifest:
        return next((self.versions[version.sha256] for version in self._site.maps if version.active), SurveyManifest())

    @property
    def acknowledged(self) -> list[PendingSurvey]:
        """The pending entries that depend on no build."""
        return [entry for entry in self.pending if not entry.build_id]

    def describe(self, entries: Sequence[PendingSurvey]) -> messages.StoredSurvey:
        """Return the totals of the active map's survey with `entries` applied."""
        base = self.active_survey
        totals = apply_pending(base, entries).to_message()
        totals.replaces_map_survey = bool(base.files) and any(entry.replaces for entry in entries)
        totals.pending_scan_count = totals.scan_count - (0 if totals.replaces_map_survey else base.scan_count)
        return totals

    def add(self, entry: PendingSurvey, content: bytes) -> None:
        if entry.replaces and not entry.build_id and not list_unfinished_builds(self._site):
            # Additions to a map's survey are retained, in case the replacement turns out to be unusable.
            self.pending = [*takewhile(lambda earlier: not earlier.replaces, self.pending)] if self._site.maps else []
        self.pending.append(entry)
        self.new_files[entry.manifest.digests[0]] = content

    def select_build_input(self, build_id: str) -> BuildInput:
        """Return what the site's oldest unfinished build reads. Entries from a later build's on are left out."""
        entries = []
        for entry in self.pending:
            if entry.build_id in ("", build_id):
                entries.append(entry)
            if entry.build_id:
                break
        return BuildInput(apply_pending(self.active_survey, entries), tuple(entry.id for entry in entries))

    def is_current(self, build_input: BuildInput) -> bool:
        """Return whether the entries of `build_input` still give the same survey, which an activation can prevent."""
        entries = self.pending[: len(build_input.entry_ids)]
        is_prefix = tuple(entry.id for entry in entries) == build_input.entry_ids
        return is_prefix and apply_pending(self.active_survey, entries) == build_input.manifest

    def commit_build(self, build_input: BuildInput, map_sha256: str) -> None:
        self.versions[map_sha256] = build_input.manifest
        del self.pending[: len(build_input.entry_ids)]

    def abort_build(self, build_id: str, unusable_input: BuildInput | None) -> int:
        """Remove the survey of `build_id`, or an unusable replacement. Return the removed scan count."""
        removed_entries = [entry for entry in self.pending if entry.build_id == build_id]
        if unusable_input and not removed_entries and self._site.maps and self.acknowledged:
            last = self.acknowledged[-1]
            removed_entries = [last] if last.replaces and unusable_input.entry_ids[-1:] == (last.id,) else []
        self.pending = [entry for entry in self.pending if entry not in removed_entries]
        return sum(entry.manifest.scan_count for entry in removed_entries)

    def register_upload(self, map_sha256: str, content: bytes, survey: Survey) -> None:
        """Record an uploaded map's survey. If it equals the site's survey, the map includes the pending scans."""
        current = apply_pending(self.active_survey, self.acknowledged)
        is_included = False
        if self.acknowledged and current.scan_count >= len(survey):
            file_surveys = (decode_survey_file(data) for data in read_files(self._store, self._site.name, current))
            with suppress(InputError):  # a file with invalid readings is in no map
                is_included = count_merged_parts([*starmap(reduce_to_map_survey, file_surveys)], survey) == len(
                    current.files
                )
        if is_included:
            self.versions[map_sha256] = current
            self.discard_pending()
        if map_sha256 not in self.versions:
            self.add_version(map_sha256, content, survey)

    def add_version(self, map_sha256: str, content: bytes, survey: Survey) -> None:
        manifest = SurveyManifest.from_file(content, survey)
        self.versions[map_sha256] = manifest
        self.new_files[manifest.digests[0]] = content

    def discard_pending(self) -> None:
        self.pending = [entry for entry in self.pending if entry.build_id]

    def check_pending_applies(self, has_previous_map: bool) -> None:
        """Raise unless the pending scans can be added to the survey of the newly activated map."""
        entries = self.acknowledged
        if any(entry.replaces for entry in entries[0 if has_previous_map else 1 :]):  # a first survey replaces nothing
            reason = "replace its survey"
        elif len(self.active_survey.coordinates.union(*(entry.manifest.coordinates for entry in entries))) > 1:
            reason = "have another kind of coordinates than that map"
        else:
            self.pending = [entry if entry.build_id else entry.as_addition() for entry in self.pending]
            return
        scan_count = sum(entry.manifest.scan_count for entry in entries)
        raise build_precondition_error(
            f"the site {self._site.name} has {scan_count:,} pending scans, which are in no map and {reason};"
            " build them first, or delete them with --discard-pending (discard_pending in the API)"
        )

    def save(self, transaction: Redis) -> None:
        """Store the manifests, delete unreferenced files, and update the site's totals and index sets."""
        site = self._site
        versions = {version.sha256: self.versions[version.sha256] for version in site.maps}
        manifests = [*versions.values(), *(entry.manifest for entry in self.pending)]
        sizes_bytes = dict(file for manifest in manifests for file in manifest.files)
        files_key = format_site_key(site.name, SURVEY_FILES_KEY)
        stored_digests = {digest.decode() for digest in self._store.hkeys(files_key)}
        if unreferenced_digests := stored_digests - sizes_bytes.keys():
            transaction.hdel(files_key, *unreferenced_digests)
        for digest in (self.new_files.keys() & sizes_bytes.keys()) - stored_digests:
            transaction.hset(files_key, digest, self.new_files[digest])

        versions_key = format_site_key(site.name, SURVEY_VERSIONS_KEY)
        pending_key = format_site_key(site.name, SURVEY_PENDING_KEY)
        index_keys = [format_site_key(site.name, suffix) for suffix in SURVEY_INDEX_KEYS]
        transaction.unlink(versions_key, pending_key, *index_keys)
        for sha256, manifest in versions.items():
            transaction.hset(versions_key, sha256, manifest.to_json())
        if self.pending:
            transaction.rpush(pending_key, *(entry.to_json() for entry in self.pending))
        current = apply_pending(self.active_survey, self.acknowledged)
        for key, members in zip(index_keys, (current.transmitters, current.zones, current.digests), strict=True):
            if members:
                transaction.sadd(key, *members)
        site.survey_storage_bytes = sum(sizes_bytes.values())
        site.ClearField("survey")
        if current.files:
            site.survey.CopyFrom(self.describe(self.acknowledged))


def append_pending(store: Redis, site: messages.Site, transaction: Redis, entry: PendingSurvey, content: bytes) -> None:
    """Append `entry`, an addition with no build, like `SiteSurveys.add` and `save` but independent of the log size."""
    manifest = entry.manifest
    (digest,) = manifest.digests
    totals = site.survey

    def add_members(suffix: str, members: list[str]) -> int:
        if not members:
            return 0
        key = format_site_key(site.name, suffix)
        transaction.sadd(key, *members)
        return len(members) - int(sum(store.smismember(key, members)))

    transmitters_key, zones_key, digests_key = SURVEY_INDEX_KEYS
    totals.transmitter_count += add_members(transmitters_key, list(manifest.transmitters))
    totals.zone_count += add_members(zones_key, list(manifest.zones))
    add_members(digests_key, [digest])
    (totals.coordinates,) = manifest.coordinates
    totals.scan_count += manifest.scan_count
    totals.pending_scan_count += manifest.scan_count
    totals.reading_count += manifest.reading_count
    totals.part_count += 1
    totals.size_bytes += len(content)
    files_key = format_site_key(site.name, SURVEY_FILES_KEY)
    if not store.hexists(files_key, digest):
        site.survey_storage_bytes += len(content)
        transaction.hset(files_key, digest, content)
    transaction.rpush(format_site_key(site.name, SURVEY_PENDING_KEY), entry.to_json())


def contains_file(store: Redis, site_name: str, digests: Sequence[str]) -> bool:
    """Return whether the site's survey includes a file with any of these SHA-256 `digests`."""
    return any(store.smismember(format_site_key(site_name, SURVEY_INDEX_KEYS[-1]), digests))


def read_files(store: Redis, site_name: str, manifest: SurveyManifest) -> list[bytes]:
    """Return the contents of the files in `manifest`. Raise `UnavailableError` if one was concurrently deleted."""
    files: list[bytes] = (
        store.hmget(format_site_key(site_name, SURVEY_FILES_KEY), manifest.digests) if manifest.files else []
    )
    if not all(files):
        raise UnavailableError(f"a survey file of the site {site_name} has just been deleted")
    return files


def check_coordinates(
    site_name: str, existing: messages.Coordinates.ValueType, added: messages.Coordinates.ValueType
) -> None:
    if existing and existing != added:
        raise build_precondition_error(
            f"the survey of {site_name} is in {_COORDINATE_NAMES[existing]}, and this one in"
            f" {_COORDINATE_NAMES[added]}; replace it, or use another site"
        )


def queue_build(sites: SiteStore, site: messages.Site, transaction: Redis, method: str) -> messages.Build:
    """Add a build to `site`. Only a site's oldest unfinished build is in the work queue, so they run in order."""
    if len(method) > _MAX_METHOD_LENGTH or not method.isprintable():
        raise InputError(f"a method's name holds at most {_MAX_METHOD_LENGTH} printable characters")
    unfinished_builds = list_unfinished_builds(site)
    if len(unfinished_builds) >= _MAX_UNFINISHED_BUILDS:
        raise StatusError(
            Code.RESOURCE_EXHAUSTED, f"{site.name} already has {len(unfinished_builds)} unfinished builds"
        )
    if len(site.builds) >= _MAX_LISTED_BUILDS:
        site.builds.remove(next(build for build in site.builds if build not in unfinished_builds))
    build = site.builds.add(
        id=uuid.uuid4().hex, site=site.name, method=method, state=messages.BUILD_STATE_QUEUED, stage="queued"
    )
    if not unfinished_builds:
        sites.builds.put_in_transaction(transaction, build.SerializeToString())
    return build


def update_site(
    sites: SiteStore,
    name: str,
    request_id: str,
    edit: Callable[[messages.Site, Redis], bytes],
    may_create: bool = False,
) -> bytes:
    """Run `SiteStore.update` for an `edit` that uses the site's surveys. A site of format 1 is migrated first."""

    def apply_edit(site: messages.Site, transaction: Redis) -> bytes:
        if _needs_migration(sites.store, name, site):
            raise SiteChangedError(name)
        site.survey_storage_bytes += 0  # sets the field, which marks a new site as format 2
        return edit(site, transaction)

    upgrade_format_version(sites.store)
    for _ in range(_MAX_UPDATE_ATTEMPTS):
        with suppress(SiteChangedError):
            migrate_site(sites, name)
            return sites.update(name, request_id, apply_edit, may_create)
    raise SiteChangedError(name)


def migrate_site(sites: SiteStore, name: str) -> None:
    """Convert a site of format 1, which had one unversioned list of survey files. No quota applies."""
    key = format_site_key(name)

    def apply_migration(record: bytes | None, transaction: Redis) -> bytes:
        if record and _needs_migration(sites.store, name, site := messages.Site.FromString(record)):
            _load_legacy_surveys(sites.store, site).save(transaction)
            transaction.unlink(format_site_key(name, LEGACY_SURVEY_KEY))
            transaction.set(key, site.SerializeToString()).hset(sites.index_key, name, sites.get_size_bytes(site))
        return b""

    if _needs_migration(sites.store, name, messages.Site.FromString(sites.store.get(key) or b"")):
        upgrade_format_version(sites.store)
        update_idempotently(sites.store, key, "", apply_migration)


def _needs_migration(store: Redis, name: str, site: messages.Site) -> bool:
    """Return whether the site has format 1 keys, which an older replica can still write during a rolling upgrade."""
    pipeline = (
        store.pipeline()
        .exists(format_site_key(name, LEGACY_SURVEY_KEY))
        .hkeys(format_site_key(name, SURVEY_VERSIONS_KEY))
    )
    has_legacy_files, migrated_maps = pipeline.execute()
    return bool(has_legacy_files) or any(version.sha256.encode() not in migrated_maps for version in site.maps)


def _load_legacy_surveys(store: Redis, site: messages.Site) -> SiteSurveys:
    """Assign the format 1 files that a stored map was built from to that map's survey, and make the others pending."""
    surveys = SiteSurveys.load(store, site)
    files = store.lrange(format_site_key(site.name, LEGACY_SURVEY_KEY), 0, -1)
    file_surveys = [decode_survey_file(content)[0] for content in files]
    manifests = [
        SurveyManifest.from_file(content, file_survey) for content, file_survey in zip(files, file_surveys, strict=True)
    ]
    surveys.new_files = {manifest.digests[0]: content for manifest, content in zip(manifests, files, strict=True)}
    built_count = 0
    for version in [version for version in site.maps if version.sha256 not in surveys.versions]:
        if (map_content := store.hget(format_site_key(site.name, MAPS.noun, version.sha256), "content")) is None:
            raise UnavailableError(f"version {version.version} of {site.name} has just been deleted")
        content, survey = extract_legacy_survey(map_content)
        if file_count := count_merged_parts(file_surveys, survey):
            surveys.versions[version.sha256] = SurveyManifest.concatenate(manifests[:file_count])
            built_count = max(built_count, file_count)
        else:
            surveys.add_version(version.sha256, content, survey)
    unbuilt = manifests[built_count:]
    # Format 1 would have built these files without the active map's survey, so they still replace it.
    replaces = not built_count or any(file.coordinates != surveys.active_survey.coordinates for file in unbuilt)
    replaces = replaces and not site.HasField("survey_storage_bytes")
    surveys.pending += [PendingSurvey(file, replaces and not index) for index, file in enumerate(unbuilt)]
    return surveys
