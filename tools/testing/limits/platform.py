"""Limits that apply to every replica, limits from the settings, and limits on backups."""

import json
import urllib.error
import urllib.request
from functools import partial

import numpy as np
from grpc import Compression, StatusCode

from radioscape.radiomap.simulator import simulate_site
from radioscape.rpc.common import MAX_MESSAGE_BYTES
from radioscape.rpc.spectrograms import MAX_IMAGES_PER_BATCH
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.kernel import count_columns
from radioscape.spectrum.recording import from_samples
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest
from radioscape.v1.ingest_pb2_grpc import IngestServiceStub
from radioscape.v1.spectrum_pb2 import Image, ImageBatch, Source
from radioscape_services.backup.archive import MAX_BACKUP_BYTES as MAX_BACKUP_BYTES
from radioscape_services.backup.archive import MAX_PART_BYTES, MAX_VALUE_BYTES
from radioscape_services.runtime.settings import Settings
from radioscape_services.server.replica import MAX_GRPC_METADATA_BYTES
from radioscape_services.storage.sites import SiteStore
from radioscape_services.storage.spectrum import SpectrumStore
from tools.testing.limits.registry import MIB, command_case, open_raw_channel, open_zip, server_case, write_zip_member

DEFAULTS = Settings.model_construct()
STATUS_METHOD = "/radioscape.v1.PlatformService/GetStatus"
HEALTH_METHOD = "/grpc.health.v1.Health/Watch"


@server_case(MAX_MESSAGE_BYTES, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_message_size_limit(server):
    return partial(open_raw_channel(server).unary_unary(STATUS_METHOD), bytes(64 * MAX_MESSAGE_BYTES))


@server_case(None, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_decompressed_message_size_limit(server):
    return partial(violate_message_size_limit(server), compression=Compression.Gzip)


@server_case(MAX_GRPC_METADATA_BYTES, StatusCode.RESOURCE_EXHAUSTED)
def violate_metadata_size_limit(server):
    metadata = [("padding", "x" * 2 * MAX_GRPC_METADATA_BYTES)]
    return partial(open_raw_channel(server).unary_unary(STATUS_METHOD), b"", metadata=metadata)


@server_case(
    "CALLS_PER_S", StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True, server_settings={"max_calls_per_s": 50}
)
def violate_call_rate_limit(server):
    call = open_raw_channel(server).unary_unary(HEALTH_METHOD)

    def send_calls():
        for _ in range(100):  # a malformed request counts too, and has the fastest response
            for future in [call.future(b"\xff") for _ in range(100)]:
                if future.code() != StatusCode.INVALID_ARGUMENT:
                    future.result()

    return send_calls


@server_case(None, StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True)
def violate_concurrent_calls_limit(server):
    watch = open_raw_channel(server).unary_stream(HEALTH_METHOD)

    def open_calls():
        calls = [watch(b"", timeout=60) for _ in range(DEFAULTS.max_calls + 1)]
        next(calls[-1])

    return open_calls


@server_case(MAX_IMAGES_PER_BATCH, StatusCode.INVALID_ARGUMENT)
def violate_spectrograms_per_message_limit(server):
    geometry = select_geometry(20e6)
    stub = IngestServiceStub(open_raw_channel(server))
    image = Image(sample_count=1, levels=bytes(geometry.rows * count_columns(1, geometry)))
    requests = [
        StreamSpectrumRequest(source=Source(sensor="limits", stream_id="one", sample_rate_hz=20e6)),
        StreamSpectrumRequest(images=ImageBatch(images=[image] * 10_000)),
    ]
    return lambda: list(stub.StreamSpectrum(iter(requests)))


@server_case(64)
def violate_name_length_limit(server):
    return partial(server.client.occupancy, "x" * 10**6)


@server_case("MAX_SENSORS", StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True)
def violate_sensor_count_limit(server):
    store = SpectrumStore(server.platform.redis.client, DEFAULTS)
    for index in range(DEFAULTS.max_sensors):
        store.register_sensor(f"sensor-{index}")
    return partial(server.client.stream, from_samples(np.ones((2000, 2), np.int16), 20e6, 2437e6), "extra", raw=True)


def prepare_extra_site(server, site_sizes_bytes):
    """Add the existing sites to the index only, which is all that the limits read."""
    store = SiteStore(server.platform.redis.client, DEFAULTS)
    rng = np.random.default_rng(0)
    server.platform.redis.client.hset(store.index_key, mapping=site_sizes_bytes)
    return partial(server.client.maps.add_survey, "extra", simulate_site(rng, (20, 10), 4).simulate_survey(10, rng, 1))


@server_case("MAX_SITES", StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True)
def violate_site_count_limit(server):
    return prepare_extra_site(server, {f"site-{index}": 1 for index in range(DEFAULTS.max_sites)})


@server_case("SITES_MB", StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True)
def violate_site_storage_limit(server):
    return prepare_extra_site(server, {"large": round(DEFAULTS.sites_mb * 1e6)})


@server_case(413, urllib.error.HTTPError)
def violate_console_upload_size_limit(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{server.service.http_port}/api"
    headers = {"X-Radioscape": "1"}
    opener.open(urllib.request.Request(f"{url}/system/status", headers=headers)).close()  # authenticates the client
    request = urllib.request.Request(f"{url}/maps/survey", b"", headers | {"Content-Length": str(10**11)})
    return partial(opener.open, request, timeout=60)


def prepare_restore(directory, items, member_name, member_bytes, part_count=1):
    """Write a backup of one list of `items`, with a compressible member."""
    manifest = {"archive_version": 1, "store_version": 1, "created": "", "part_count": part_count}
    keys = [{"name": "{radioscape:maps}:site:a:survey", "kind": "list", "items": items}]
    with open_zip(directory / "backup.zip") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("keys/0.json", json.dumps(keys))
        write_zip_member(archive, member_name, member_bytes)
    return ["restore", directory / "backup.zip", "--data-dir", directory / "data"]


@command_case(MAX_PART_BYTES // MIB, is_slow=True)
def violate_backup_key_list_size_limit(directory):
    return prepare_restore(directory, [""], "keys/1.json", 4 * MAX_PART_BYTES, part_count=2)


@command_case(MAX_VALUE_BYTES // MIB, is_slow=True)
def violate_backup_value_size_limit(directory):
    return prepare_restore(directory, ["@values/a"], "values/a", MAX_VALUE_BYTES)


@command_case(MAX_BACKUP_BYTES // 2**30, is_slow=True)
def violate_backup_size_by_repeated_value_limit(directory):
    return prepare_restore(directory, ["@values/a"] * 10**6, "values/a", 16 * MIB)
