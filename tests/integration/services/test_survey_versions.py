"""A site's survey is versioned with its map. All surveys are simulated, and Redis is real."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.building import build_map
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Origin
from radioscape.rpc.radiomap import decode_survey_file, encode_survey_file
from radioscape.v1 import mapper_pb2 as api
from radioscape.v1 import radiomap_pb2 as messages
from radioscape.v1.ingest_pb2 import AddSurveyRequest
from radioscape_services.ingest.surveys import add_survey
from radioscape_services.mapper.builds import BuildStore, StaleInputError
from radioscape_services.mapper.map_files import MapFile, describe_map
from radioscape_services.mapper.merging import merge_surveys
from radioscape_services.mapper.service import MapperService
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import FORMAT_VERSION, connect_redis
from radioscape_services.storage.records import VersionStore
from radioscape_services.storage.sites import MAPS, SURVEY_FILES_KEY, SiteStore, format_site_key
from tools.testing.processes import Platform

SURVEY = simulate_site(np.random.default_rng(0), transmitter_count=5).simulate_survey(
    400, np.random.default_rng(1), scans_per_position=1
)
BASE_SURVEY = SURVEY[:30]
REPLACEMENT_SURVEY = SURVEY[30:50]
EXTRA_SURVEY = SURVEY[50:58]
UNUSABLE_SURVEY = SURVEY[60:62]  # a map needs three positions
MAX_MAP_VERSIONS = 3


@cache
def build_local_map(start, stop):
    return build_map(SURVEY[start:stop], "knn")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("versions")) as platform:
        client = platform.client(platform.serve("ingest", "mapper"))
        yield SimpleNamespace(maps=client.maps, store=platform.redis.client)


def list_positions(*surveys):
    return [tuple(xy_m) for survey in surveys for xy_m in survey.points.xy_m.tolist()]


def assert_build_contains(maps, site, *surveys):
    assert list_positions(maps.download(site, maps.build(site, "knn").version).survey) == list_positions(*surveys)


def test_roll_back_restores_survey_and_keeps_pending_scans(server):
    maps = server.maps
    maps.upload("back", build_local_map(0, 30))
    maps.wait_for_build(maps.submit_survey("back", REPLACEMENT_SURVEY, "knn", replace=True).build)
    maps.add_survey("back", EXTRA_SURVEY)
    with pytest.warns(InputWarning, match=r"pending scans \(8\)"):
        maps.roll_back("back")
    assert maps.add_survey("back", BASE_SURVEY).was_repeated
    assert_build_contains(maps, "back", BASE_SURVEY, EXTRA_SURVEY)
    maps.activate("back", 2)
    assert maps.sites("back")[0].survey.scan_count == len(REPLACEMENT_SURVEY)


def test_failed_builds_leave_survey_unchanged(server):
    maps = server.maps
    maps.upload("failed", build_local_map(0, 30))
    expected = maps.sites("failed")[0].survey
    with pytest.raises(InputError, match=r"method must be one of .* was not kept"):
        maps.wait_for_build(maps.submit_survey("failed", EXTRA_SURVEY, "typo").build)
    maps.add_survey("failed", UNUSABLE_SURVEY, replace=True)
    with pytest.raises(InputError, match=r"positions.* was not kept"):
        maps.build("failed", "knn")
    assert maps.sites("failed")[0].survey == expected


def test_replacement_survives_build_with_unknown_method_and_blocks_activation(server):
    maps = server.maps
    maps.upload("staged", build_local_map(0, 30))
    maps.add_survey("staged", REPLACEMENT_SURVEY, replace=True)
    with pytest.raises(InputError, match="method must be one of"):
        maps.build("staged", "typo")
    with pytest.raises(InputError, match=r"20 pending scans.*--discard-pending"):
        maps.activate("staged", 1)
    maps.activate("staged", 1, discard_pending=True)
    assert maps.sites("staged")[0].survey.scan_count == len(BASE_SURVEY)


def test_upload_rejects_pending_scans_with_other_coordinates(server):
    server.maps.add_survey("degrees", replace(EXTRA_SURVEY, origin=Origin(52.2, 0.1)))
    with pytest.raises(InputError, match="another kind of coordinates"):
        server.maps.upload("degrees", build_local_map(0, 30))


def test_upload_of_map_built_from_pending_scans_does_not_double_them(server):
    server.maps.add_survey("local", SURVEY[:10])
    server.maps.add_survey("local", SURVEY[10:30])
    server.maps.upload("local", build_local_map(0, 30))
    survey = server.maps.sites("local")[0].survey
    assert (survey.scan_count, survey.pending_scan_count) == (30, 0)


def test_stale_scans_are_reported_and_do_not_hide_a_repeated_survey(server):
    survey = replace(BASE_SURVEY, scans=BASE_SURVEY.scans[np.array([0, 0, *range(2, 30)])])
    server.maps.add_survey("stale", survey)
    with pytest.warns(InputWarning, match="1 of 30 scans repeat"):
        server.maps.build("stale", "knn")
    radio_map = server.maps.download("stale")
    server.maps.upload("stale-uploaded", radio_map)
    assert server.maps.add_survey("stale-uploaded", survey).was_repeated
    server.maps.add_survey("stale-pending", survey)
    server.maps.upload("stale-pending", radio_map)
    assert server.maps.sites("stale-pending")[0].survey.scan_count == 30


def test_concurrent_additions_and_activations_lose_and_double_no_scans(server):
    maps = server.maps
    maps.upload("busy", build_local_map(0, 30))
    maps.upload("busy", build_local_map(30, 50))

    def add_and_activate(index):
        maps.add_survey("busy", SURVEY[50 + 2 * index : 52 + 2 * index])
        maps.activate("busy", index % 2 + 1)

    with pytest.warns(InputWarning, match="pending scans"), ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_activate, range(40)))
    with pytest.warns(InputWarning, match=r"pending scans \(80\)"):
        maps.activate("busy", 2)
    built_map = maps.download("busy", maps.build("busy", "knn").version)
    assert sorted(list_positions(built_map.survey)) == sorted(list_positions(SURVEY[30:130]))


def test_queued_builds_run_in_order(server):
    maps = server.maps
    maps.submit_survey("order", BASE_SURVEY, "knn", replace=True)
    maps.submit_survey("order", UNUSABLE_SURVEY, "knn", replace=True)
    assert maps.wait_for_build(maps.submit_survey("order", EXTRA_SURVEY, "knn").build).scan_count == len(
        BASE_SURVEY
    ) + len(EXTRA_SURVEY)


@pytest.mark.parametrize(
    ("stored_parts", "active_index", "expected_parts"),
    [
        (
            [SURVEY[30:40], SURVEY[40:50], EXTRA_SURVEY],
            1,
            [REPLACEMENT_SURVEY, EXTRA_SURVEY],
        ),  # built, then appended to
        ([REPLACEMENT_SURVEY], 0, [BASE_SURVEY]),  # rolled back
        ([EXTRA_SURVEY], 1, [EXTRA_SURVEY]),  # replaced and never built
        ([], 0, [BASE_SURVEY]),  # uploaded
    ],
)
def test_format_1_site_is_migrated(server, stored_parts, active_index, expected_parts):
    name = f"legacy-{len(stored_parts)}-{active_index}"
    site = messages.Site(name=name, history=[2 - active_index, active_index + 1])
    for index, radio_map in enumerate([build_local_map(0, 30), build_local_map(30, 50)]):
        file = describe_map(radio_map.to_bytes(), radio_map)
        site.maps.add(site=name, version=index + 1, active=index == active_index).MergeFrom(file.metadata)
        server.store.hset(format_site_key(name, "map", file.metadata.sha256), "content", file.content)
    for part in stored_parts:
        site.survey.part_count = server.store.rpush(format_site_key(name, "survey"), encode_survey_file(part))
    server.store.mset({format_site_key(name): site.SerializeToString(), "radioscape:format": 1})

    assert_build_contains(server.maps, name, *expected_parts)
    assert int(server.store.get("radioscape:format")) == FORMAT_VERSION > 1
    assert not server.store.exists(format_site_key(name, "survey"))
    for version, expected in ((1, BASE_SURVEY), (2, REPLACEMENT_SURVEY)):
        server.maps.activate(name, version)
        assert server.maps.sites(name)[0].survey.scan_count == len(expected)


def test_addition_by_older_replica_after_migration_becomes_pending(server):
    server.maps.upload("rolling", build_local_map(0, 30))
    server.store.rpush(format_site_key("rolling", "survey"), encode_survey_file(EXTRA_SURVEY))
    assert server.maps.add_survey("rolling", REPLACEMENT_SURVEY).scan_count == len(BASE_SURVEY) + len(
        EXTRA_SURVEY
    ) + len(REPLACEMENT_SURVEY)


@dataclass
class Entry:
    """A pending entry in the reference model, in which a survey is a list of part numbers."""

    part: int
    replaces: bool
    build_id: str = ""


@dataclass
class SiteModel:
    surveys: dict[int, list[int]] = field(default_factory=dict)  # by map version
    active: list[int] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    build_ids: list[str] = field(default_factory=list)

    def apply(self, entries):
        parts = self.active
        for entry in entries:
            parts = [entry.part] if entry.replaces else [*parts, entry.part]
        return parts

    def list_acknowledged(self):
        return [entry for entry in self.entries if not entry.build_id]

    def list_next_input(self):
        count = next((index for index, entry in enumerate(self.entries) if entry.build_id), len(self.entries))
        owners = [entry.build_id for entry in self.entries[count : count + 1]]
        return self.entries[: count + (owners == self.build_ids[:1])]


class SiteMachine:
    """Random operations on both the services' code and the model. Builds are stepped manually, to interleave them."""

    def __init__(self, store, settings, seed):
        self.rng = np.random.default_rng(seed)
        self.name = f"site-{seed}"
        self.sites = SiteStore(store, settings)
        versions = VersionStore(self.sites, MAPS, MAX_MAP_VERSIONS)
        self.builds = BuildStore(self.sites, versions)
        replica = SimpleNamespace(sites=self.sites, stop_event=threading.Event())
        map_cache = SimpleNamespace(get=lambda *_: None, put=lambda *_: None)  # the maps built here have no locator
        self.service = MapperService(replica, versions, map_cache, self.builds)
        self.model = SiteModel()
        self.parts = {-1: BASE_SURVEY, -2: REPLACEMENT_SURVEY}  # negative numbers are the surveys of uploaded maps
        self.running = None

    def create_request_id(self):
        return self.rng.bytes(8).hex()

    def add_survey(self):
        part = len(self.parts)
        self.parts[part] = SURVEY[60 + 2 * part : 62 + 2 * part]
        replaces = bool(self.rng.random() < 0.2)
        should_build = self.rng.random() < 0.4 and len(self.model.build_ids) < 4
        request = AddSurveyRequest(site=self.name, replace=replaces, request_id=self.create_request_id())
        request.content = encode_survey_file(self.parts[part])
        request.build_method = "knn" if should_build else ""
        response = add_survey(self.sites, request, iter(()))
        assert add_survey(self.sites, request, iter(())) == response
        self.model.entries.append(Entry(part, replaces, response.build.id))
        self.model.build_ids += [response.build.id] * should_build

    def queue_build(self):
        if self.model.apply(self.model.list_acknowledged()) and len(self.model.build_ids) < 4:
            self.model.build_ids.append(self.builds.enqueue(self.name, "knn", self.create_request_id()).id)

    def start_build(self):
        """Start the next build. If one is running, this simulates a mapper crash and failover."""
        if self.model.build_ids:
            build = messages.Build(site=self.name, id=self.model.build_ids[0])
            assert self.builds.is_next(build)
            build_input, files = self.builds.read_input(build)
            entries = self.model.list_next_input()
            parts = self.model.apply(entries)
            if parts:
                merged_survey = merge_surveys([decode_survey_file(content)[0] for content in files])
                assert list_positions(merged_survey) == list_positions(*(self.parts[part] for part in parts))
                self.running = build, build_input, entries, parts

    def finish_build(self):
        if not self.running:
            return self.start_build()
        model = self.model
        build, build_input, entries, parts = self.running
        self.running = None
        content = repr(parts).encode()
        file = MapFile(content, messages.MapVersion(sha256=hashlib.sha256(content).hexdigest()), messages.MapLayout())
        if model.entries[: len(entries)] != entries or model.apply(entries) != parts:
            with pytest.raises(StaleInputError):
                self.builds.record_success(build, build_input, file)
            return None
        for _ in range(2):
            self.builds.record_success(build, build_input, file)
        model.surveys[self.builds.read_build(build).map.version] = model.active = parts
        del model.entries[: len(entries)], model.build_ids[0]
        return None

    def fail_build(self):
        if self.model.build_ids:
            build_id = self.model.build_ids.pop(0)
            self.builds.record_failure(
                messages.Build(site=self.name, id=build_id), messages.BUILD_STATE_FAILED, "killed"
            )
            self.model.entries = [entry for entry in self.model.entries if entry.build_id != build_id]
            self.running = None

    def change_active_map(self):
        model = self.model
        site = self.sites.read(self.name)
        should_discard = bool(self.rng.random() < 0.2)
        fields = {"site": self.name, "request_id": self.create_request_id(), "discard_pending": should_discard}
        choice = self.rng.integers(3)
        upload_marker = None
        if choice == 0 and len(site.history) > 1:
            call, request = self.service.RollBackMap, api.RollBackMapRequest(**fields)
        elif choice == 1:
            version = site.maps[self.rng.integers(len(site.maps))].version
            call, request = self.service.ActivateMap, api.ActivateMapRequest(version=version, **fields)
        else:
            upload_marker = int(self.rng.choice([-1, -2]))
            call, request = self.upload, self.create_upload(upload_marker, **fields)
        if not should_discard and any(entry.replaces for entry in model.list_acknowledged()):
            with pytest.raises(StatusError, match="--discard-pending"):
                call(request, None)
            return
        version = call(request, None).map.version
        assert call(request, None).map.version == version
        model.active = model.surveys.setdefault(version, [upload_marker])
        if should_discard:
            model.entries = [entry for entry in model.entries if entry.build_id]

    def create_upload(self, part, **fields):
        return api.UploadMapRequest(content=build_local_map(*{-1: (0, 30), -2: (30, 50)}[part]).to_bytes(), **fields)

    def upload(self, request, context):
        return self.service.UploadMap(iter([request]), context)

    def check_totals(self):
        site = self.sites.read(self.name)
        parts = self.model.apply(self.model.list_acknowledged())
        assert site.survey.part_count == len(parts)
        assert site.survey.scan_count == sum(len(self.parts[part]) for part in parts)
        assert site.survey.transmitter_count == len(SURVEY.scans.transmitters)
        files = self.sites.store.hvals(format_site_key(self.name, SURVEY_FILES_KEY))
        assert site.survey_storage_bytes == sum(map(len, files))
        referenced_parts = {part for version in site.maps for part in self.model.surveys[version.version]}
        assert len(referenced_parts | set(parts)) <= len(files) <= len(referenced_parts) + len(self.model.entries)

    def run(self, step_count):
        version = self.upload(self.create_upload(-1, site=self.name), None).map.version
        self.model.surveys[version] = [-1]
        self.model.active = self.model.surveys[version]
        operations = [self.add_survey, self.queue_build, self.start_build, self.finish_build, self.fail_build]
        operations.append(self.change_active_map)
        for index in self.rng.choice(len(operations), step_count, p=[0.27, 0.08, 0.12, 0.28, 0.05, 0.2]):
            operations[index]()
            self.check_totals()


def test_random_operations_match_model(platform):
    settings = Settings(redis_url=platform.redis.url)
    with connect_redis(settings) as store:
        for seed in range(5):
            SiteMachine(store, settings, seed).run(100)
