"""Limits on stored archives, radio maps and the mapper's gRPC methods."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from grpc import StatusCode
from PIL import Image
from scipy.sparse import csr_array

from radioscape._core.archive import MAX_BYTES as MAX_ARCHIVE_BYTES
from radioscape._core.archive import MAX_MEMBERS, MAX_METADATA_BYTES
from radioscape.radiomap.export import MAX_GRID_VALUES as MAX_EXPORTED_VALUES
from radioscape.radiomap.grid import MAX_CELLS
from radioscape.radiomap.interpolation.gridded import MAX_MICE_TRANSMITTERS as MAX_MICE_TRANSMITTERS
from radioscape.radiomap.maps import open_map
from radioscape.radiomap.plotting.layout import MAX_PIXELS
from radioscape.radiomap.sensing.sensors import MAX_SENSORS, Sensors
from radioscape.radiomap.suggestions import MAX_CANDIDATES
from radioscape.radiomap.survey import Points, Scans, Survey, Zone
from radioscape.rpc.common import split_file
from radioscape.rpc.radiomap import (
    MAX_BATCH_SCANS,
    MAX_LIVE_SCANS,
    MAX_PREDICT_POINTS,
    MAX_SITE_TRANSMITTERS,
    MAX_SITE_ZONES,
    MAX_TRANSMITTER_NAME_BYTES,
)
from radioscape.v1.ingest_pb2 import AddSurveyRequest, SendScansRequest, SurveyPoint
from radioscape.v1.ingest_pb2_grpc import IngestServiceStub
from radioscape.v1.mapper_pb2 import LocateBatchRequest, PredictRequest, UploadMapRequest
from radioscape.v1.mapper_pb2_grpc import MapperServiceStub
from radioscape.v1.radiomap_pb2 import PackedScans
from radioscape_cli.map.build import MAX_SIMULATED_VALUES
from radioscape_services.ingest.surveys import MAX_POINTS_PER_CALL, MAX_SURVEY_SCANS
from radioscape_services.ingest.surveys import MAX_SURVEY_BYTES as MAX_SURVEY_BYTES
from radioscape_services.storage.sites import MAPS
from tools.testing.limits.registry import (
    MIB,
    command_case,
    open_raw_channel,
    open_zip,
    server_case,
    write_file,
    write_zip_member,
)

MAP_PATH = Path(__file__).parents[3] / "tests/compatibility/format-1/office.map"
SITE = "limits"


def build_zip_bomb(member_name, size_bytes):
    buffer = io.BytesIO()
    with open_zip(buffer) as archive:
        write_zip_member(archive, member_name, size_bytes)
    return buffer.getvalue()


@command_case(MAX_ARCHIVE_BYTES // MIB)
def violate_archive_file_size_limit(directory):
    return ["map", "emitters", write_file(directory / "site.map", size_bytes=8 * MAX_ARCHIVE_BYTES)]


@command_case(MAX_ARCHIVE_BYTES // MIB, is_slow=True)
def violate_archive_uncompressed_size_limit(directory):
    return ["map", "emitters", write_file(directory / "site.map", build_zip_bomb("levels.npy", MAX_ARCHIVE_BYTES))]


@command_case(MAX_METADATA_BYTES // MIB)
def violate_archive_metadata_size_limit(directory):
    return ["map", "emitters", write_file(directory / "site.map", build_zip_bomb("about.json", MAX_METADATA_BYTES))]


@command_case(MAX_MEMBERS)
def violate_archive_member_count_limit(directory):
    with open_zip(directory / "site.map") as archive:
        for index in range(MAX_MEMBERS + 1):
            archive.writestr(f"{index}.npy", b"")
    return ["map", "emitters", directory / "site.map"]


@command_case(MAX_CELLS)
def violate_grid_cell_count_limit(directory):
    return ["map", "export", MAP_PATH, "-o", directory / "grid.csv", "--cell", 0.01]


def prepare_export(directory, extra_transmitter_count, *options):
    """Write the stored map with extra transmitters that are detected everywhere, and return its export command."""
    radio_map = open_map(MAP_PATH)
    extra_names = [f"extra{index}" for index in range(extra_transmitter_count)]
    rssi_dbm = np.pad(radio_map.survey.scans.to_dense(), ((0, 0), (0, len(extra_names))), constant_values=-60)
    survey = replace(radio_map.survey, scans=Scans.from_dense([*radio_map.transmitters, *extra_names], rssi_dbm))
    locator = replace(radio_map.locator, survey=survey, cell_predictions=None)
    replace(radio_map, survey=survey, locator=locator).save(directory / "site.map")
    return ["map", "export", directory / "site.map", "-o", directory / "grid.csv", *options]


@command_case(MAX_EXPORTED_VALUES)
def violate_exported_value_count_limit(directory):
    return prepare_export(directory, 5000, "--cell", 0.1)


@command_case(MAX_MICE_TRANSMITTERS)
def violate_mice_transmitter_count_limit(directory):
    return prepare_export(directory, MAX_MICE_TRANSMITTERS, "--interpolator", "mice", "--cell", 1)


@command_case(MAX_PIXELS, is_slow=True)
def violate_floor_plan_pixel_count_limit(directory):
    path = directory / "plan.png"
    Image.new("1", (10_001, MAX_PIXELS // 10_000)).save(path)
    return ["map", "plot", MAP_PATH, "-o", directory / "map.png", "--plan", path, "--plan-extent", 0, 0, 1, 1]


@command_case(MAX_CANDIDATES)
def violate_candidate_position_count_limit(directory):
    rows = f"1,2,{open_map(MAP_PATH).zones[0].floor}\n" * (MAX_CANDIDATES + 1)
    return ["map", "suggest", MAP_PATH, "--among", write_file(directory / "points.csv", "x_m,y_m,floor\n" + rows)]


@command_case(MAX_SIMULATED_VALUES)
def violate_simulated_survey_size_limit(directory):
    return ["map", "simulate", directory / "survey.csv", "--positions", 10**9]


@server_case(MAX_SENSORS)
def violate_site_sensor_count_limit(server):
    count = MAX_SENSORS + 1
    names = tuple(f"s{index}" for index in range(count))
    xy_m = np.random.default_rng(0).uniform(0, 50, (count, 2))
    return lambda: server.client.maps.set_sensors(SITE, Sensors(names, xy_m, np.zeros(count)))


def generate_upload(message_type, size_bytes):
    yield message_type(site=SITE)
    yield from [message_type(content=bytes(MIB))] * (size_bytes // MIB + 1)


def connect_mapper(server):
    server.client.maps.upload(SITE, open_map(MAP_PATH))
    return MapperServiceStub(open_raw_channel(server))


def connect_ingest(server):
    return IngestServiceStub(open_raw_channel(server))


@server_case(MAPS.max_bytes // MIB, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_map_upload_size_limit(server):
    return partial(connect_mapper(server).UploadMap, generate_upload(UploadMapRequest, MAPS.max_bytes))


@server_case(MAX_SURVEY_BYTES // MIB, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_survey_upload_size_limit(server):
    return partial(connect_ingest(server).AddSurvey, generate_upload(AddSurveyRequest, MAX_SURVEY_BYTES))


@server_case(MAX_ARCHIVE_BYTES // MIB, StatusCode.INVALID_ARGUMENT, is_slow=True)
def violate_survey_uncompressed_size_limit(server):
    chunks = split_file(build_zip_bomb("rssi_dbm.npy", MAX_ARCHIVE_BYTES))
    return partial(connect_ingest(server).AddSurvey, (AddSurveyRequest(site=SITE, content=chunk) for chunk in chunks))


def prepare_survey_upload(server, scan_count=1, transmitter_count=1, zone_count=1, name_prefix="ap"):
    zones = tuple(Zone(floor=str(index)) for index in range(zone_count))
    points = Points(np.zeros((scan_count, 2)), np.zeros(scan_count, int), zones)
    names = tuple(f"{name_prefix}{index}" for index in range(transmitter_count))
    survey = Survey(points, Scans(names, csr_array((scan_count, transmitter_count), dtype=np.float32)))
    return partial(server.client.maps.add_survey, SITE, survey, replace=True)


@server_case(MAX_SURVEY_SCANS, StatusCode.RESOURCE_EXHAUSTED)
def violate_survey_scan_count_limit(server):
    return prepare_survey_upload(server, scan_count=MAX_SURVEY_SCANS + 1)


@server_case(MAX_SITE_TRANSMITTERS)
def violate_transmitter_count_limit(server):
    return prepare_survey_upload(server, transmitter_count=MAX_SITE_TRANSMITTERS + 1)


@server_case(MAX_SITE_ZONES)
def violate_zone_count_limit(server):
    return prepare_survey_upload(server, zone_count=MAX_SITE_ZONES + 1)


@server_case(MAX_TRANSMITTER_NAME_BYTES)
def violate_transmitter_name_length_limit(server):
    return prepare_survey_upload(server, name_prefix="a" * MAX_TRANSMITTER_NAME_BYTES)


@server_case(MAX_POINTS_PER_CALL, StatusCode.RESOURCE_EXHAUSTED)
def violate_survey_points_per_call_limit(server):
    request = AddSurveyRequest(site=SITE, points=[SurveyPoint()] * (MAX_POINTS_PER_CALL + 1))
    return partial(connect_ingest(server).AddSurvey, iter([request]))


@server_case(MAX_BATCH_SCANS, StatusCode.INVALID_ARGUMENT)
def violate_scans_per_locate_request_limit(server):
    scans = PackedScans(counts=bytes(4 * (MAX_BATCH_SCANS + 1)))
    return partial(connect_mapper(server).LocateBatch, LocateBatchRequest(site=SITE, scans=scans))


@server_case(MAX_LIVE_SCANS, StatusCode.INVALID_ARGUMENT)
def violate_live_scans_per_request_limit(server):
    scans = PackedScans(counts=bytes(4 * (MAX_LIVE_SCANS + 1)))
    return partial(connect_ingest(server).SendScans, SendScansRequest(site=SITE, packed=scans))


@server_case(MAX_PREDICT_POINTS, StatusCode.INVALID_ARGUMENT)
def violate_points_per_predict_request_limit(server):
    stub = connect_mapper(server)
    zeros = [0.0] * (MAX_PREDICT_POINTS + 1)
    return lambda: list(stub.Predict(PredictRequest(site=SITE, x_m=zeros, y_m=zeros)))
