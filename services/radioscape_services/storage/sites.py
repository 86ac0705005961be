"""The Redis schema shared by ingest and the mappers: site records, and the queues of scans and builds."""

from collections.abc import Callable
from functools import partial

from radioscape.v1.radiomap_pb2 import BUILD_STATE_QUEUED, Build, MapVersion, Site
from radioscape_services.runtime.leases import LeaseTable
from radioscape_services.runtime.queues import WorkQueue
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import Redis
from radioscape_services.storage.records import FileKind, RecordStore, VersionStore, format_record_key

PREFIX = "{radioscape:maps}:"
# The suffixes of the keys that `storage.surveys` maintains for each site.
SURVEY_FILES_KEY = "survey-files"  # a hash of survey files, by SHA-256
SURVEY_VERSIONS_KEY = "survey-versions"  # a hash of manifests, by the map's SHA-256
SURVEY_PENDING_KEY = "survey-pending"  # a list of the entries that no map includes yet
SURVEY_INDEX_KEYS = ("transmitters", "zones", "survey-digests")  # sets that describe the current survey
LEGACY_SURVEY_KEY = "survey"  # format 1: a list of survey files
SURVEY_KEYS = (SURVEY_FILES_KEY, SURVEY_VERSIONS_KEY, SURVEY_PENDING_KEY, *SURVEY_INDEX_KEYS, LEGACY_SURVEY_KEY)
MAPS = FileKind[Site, MapVersion]("map", "build", 256 * 2**20, MapVersion, lambda site: site.maps)
MapVersionStore = VersionStore[Site, MapVersion]

format_site_key = partial(format_record_key, PREFIX)
find_map = MAPS.find_version


def list_unfinished_builds(site: Site) -> list[Build]:
    """Return the unfinished builds of `site`, oldest first. Their stored state is QUEUED even while they run."""
    return [build for build in site.builds if build.state == BUILD_STATE_QUEUED]


class SiteStore(RecordStore[Site]):
    """The records of radio map sites. A site's other keys change only in the same transaction as its record."""

    prefix = PREFIX
    message_type = Site
    key_suffixes = SURVEY_KEYS
    content_description = "surveys and maps"

    def __init__(self, store: Redis, settings: Settings) -> None:
        super().__init__(store, settings)
        self.fixes = ResultStream(store, PREFIX, "fixes", settings.kept_fixes, round(settings.kept_fixes_mb * 1e6))
        self.scans = WorkQueue(store, "scans", self.fixes, round(settings.scans_queue_mb * 1e6), False)
        self.builds = WorkQueue(store, "builds", self.fixes, 0, False)  # bounded per site instead
        self.queues = [self.scans, self.builds]
        self.result_streams = [self.fixes]
        self.leases = LeaseTable(store, PREFIX, "sensed-sites")

    def update(
        self, name: str, request_id: str, edit: Callable[[Site, Redis], bytes], may_create: bool = False
    ) -> bytes:
        """Run `RecordStore.update`, and register the site for a lease exactly while it has sensors."""

        def edit_and_update_lease(site: Site, transaction: Redis) -> bytes:
            result = edit(site, transaction)
            (self.leases.add if site.sensors else self.leases.remove)(transaction, name)
            return result

        return super().update(name, request_id, edit_and_update_lease, may_create)

    def get_size_bytes(self, site: Site) -> int:
        survey_bytes = site.survey_storage_bytes or site.survey.size_bytes  # format 1 has only the second
        return survey_bytes + sum(version.size_bytes for version in site.maps)
