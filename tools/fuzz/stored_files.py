"""Fuzz targets for stored maps, surveys, models and backups."""

import base64
import io
import json
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from radioscape.errors import InputError
from radioscape.radiomap.emitters import find_emitters
from radioscape.radiomap.export import build_fix_columns
from radioscape.radiomap.maps import RadioMap, open_map
from radioscape.radiomap.reference.perceptron import FeatureScaler, Perceptron
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.suggestions import suggest_positions
from radioscape.radiomap.survey import Origin
from radioscape.rpc.radiomap import decode_survey_file, encode_survey_file
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import METADATA_KEY, parse_model
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape.v1.radiomap_pb2 import BUILD_STATE_QUEUED, Site
from radioscape.v1.tracking_pb2 import TrackedSite
from radioscape_cli.spectrum.classify_json import iter_json_chunks
from radioscape_services.backup.archive import BackupReader, BackupScope, BackupWriter, KeyRecord
from radioscape_services.backup.restore import restore_backup
from radioscape_services.mapper.map_files import describe_map
from radioscape_services.mapper.merging import merge_surveys
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis
from radioscape_services.server.private_redis import start_private_redis
from tools.fuzz._archives import build_archive, flatten_archive
from tools.testing.networks import CARD, build_tiny_model

_EXIT_STACK = ExitStack()
_SENTINEL_KEY = "{radioscape:spectrum}:plan:sentinel"


def generate_stored_map_seeds(directory):
    radio_map = open_map(Path("tests/compatibility/format-1/office.map"))
    yield flatten_archive(radio_map.to_bytes())
    shape = len(radio_map.transmitters), 3 * len(radio_map.zones)
    layer = (np.ones(shape, np.float32),), (np.ones(shape[1], np.float32),)
    perceptron = Perceptron(FeatureScaler.from_survey(radio_map.survey), *layer)
    yield flatten_archive(replace(radio_map, method="raw-mlp", locator=perceptron, missing_dbm=-100).to_bytes())


def fuzz_stored_map(data, directory):
    """Load a map file and run each map operation on it."""
    content = build_archive(data)
    radio_map = RadioMap.from_bytes(content)
    survey = radio_map.survey
    describe_map(content, radio_map)
    build_fix_columns(radio_map.locate(survey.scans[:3]), survey)
    radio_map.predict(survey.points[:3])
    find_emitters(radio_map)
    suggest_positions(radio_map, 1)


def generate_stored_survey_seeds(directory):
    rng = np.random.default_rng(0)
    survey = simulate_site(rng, floor_count=2).simulate_survey(4, rng, 1)
    yield flatten_archive(encode_survey_file(survey))
    scans = replace(survey.scans, time_s=np.arange(4.0), device=np.array(list("abab")))
    annotated_survey = replace(survey, scans=scans, frequency_hz=np.full(3, 2.4e9), origin=Origin(52, 0))
    yield flatten_archive(encode_survey_file(annotated_survey, -100))


def fuzz_stored_survey(data, directory):
    """Decode an uploaded survey and merge it with itself."""
    survey, _ = decode_survey_file(build_archive(data))
    merge_surveys([survey, survey]).check_sufficient("the survey")


def generate_stored_model_seeds(directory):
    graph = onnx.load_from_string(build_tiny_model())
    graph.ClearField("metadata_props")
    yield CARD.to_json().encode() + b"\n" + graph.SerializeToString()


def fuzz_stored_model(data, directory):
    """Load a model and classify with it. `data` is a model card, a newline and an ONNX graph.

    The card is separate so that a mutation can change its length without corrupting the protobuf framing.
    The seed is a small model, because mutations of the bundled model would mostly change weights.
    """
    card, _, content = data.partition(b"\n")
    try:
        graph = onnx.load_from_string(content)
        onnx.helper.set_model_props(graph, {METADATA_KEY: card.decode(errors="replace")})
        content = graph.SerializeToString()
    except DecodeError:
        pass
    b"".join(iter_json_chunks(classify(_simulate_recording(), [parse_model(content)])))


@cache
def _simulate_recording():
    ((samples, _),) = simulate(Band(("wifi", "bluetooth"), 3e-3, 20e6))
    return from_samples(samples, 20e6, 2437e6)


@cache
def start_backup_scope(directory):
    """Start a Redis that runs until this process exits, and return its backup scope."""
    settings = Settings(redis_url=_EXIT_STACK.enter_context(start_private_redis(directory)))
    return BackupScope(connect_redis(settings), settings)


def generate_backup_seeds(directory):
    site = Site(name="a", maps=[{"sha256": "b"}], builds=[{"site": "a", "state": BUILD_STATE_QUEUED}])
    records = [base64.b64encode(message.SerializeToString()).decode() for message in (site, TrackedSite(name="c"))]
    keys = [
        {"name": "{radioscape:maps}:site:a", "kind": "string", "items": records[:1]},
        {"name": "{radioscape:maps}:site:a:map:b", "kind": "hash", "items": ["YQ==", "@values/d"]},
        {"name": "{radioscape:maps}:site:a:survey", "kind": "list", "items": ["YQ=="], "expiry_ms": 4 * 10**12},
        {"name": "{radioscape:tracks}:site:c", "kind": "string", "items": records[1:]},
        {"name": "{radioscape:schedule}:names", "kind": "set", "items": ["YQ=="]},
    ]
    manifest = {"archive_version": 1, "store_version": 1, "created": "", "part_count": 1}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in (("keys/0.json", keys), ("values/d", "e"), ("manifest.json", manifest)):
            archive.writestr(name, json.dumps(content))
    yield flatten_archive(file.getvalue())


def fuzz_backup(data, directory):
    """Restore mutated backup members to a real Redis. A rejected backup must leave Redis unchanged."""
    backup = BackupReader(io.BytesIO(build_archive(data)))
    scope = start_backup_scope(directory)
    scope.store.pipeline().flushdb().set(_SENTINEL_KEY, 1).execute()
    try:
        restore_backup(scope, backup, may_replace=True)
    except InputError:
        assert scope.store.keys("*{*") == [_SENTINEL_KEY.encode()]
        raise
    for records in (scope.sites, scope.networks):
        for name in records.list_names():
            records.read(name)


def generate_backup_zip_seeds(directory):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        writer = BackupWriter(archive)
        writer.add_keys(
            [KeyRecord(name="a", kind="list", items=[writer.encode_item(b"b"), writer.encode_item(bytes(4097))])]
        )
        writer.finish()
    yield file.getvalue()


def fuzz_backup_zip(data, directory):
    """Read a backup whose ZIP container is mutated."""
    backup = BackupReader(io.BytesIO(data))
    for key in backup:
        backup.decode_items(key.items)
