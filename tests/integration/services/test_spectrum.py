"""Tests of ingest and the classifier through the client. They share one ingest and two classifier replicas."""

import json
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

import grpc
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.errors import InputError
from radioscape.rpc.common import MAX_MESSAGE_BYTES
from radioscape.rpc.samples import encode_iq_request
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import METADATA_KEY, load_bundled_model
from radioscape.spectrum.occupancy import summarize_occupancy
from radioscape.spectrum.recording import Block, Recording, from_samples, open_recording, read_samples, to_complex
from radioscape.v1.classifier_pb2 import RollBackModelRequest
from radioscape.v1.classifier_pb2_grpc import ClassifierServiceStub
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest
from radioscape.v1.ingest_pb2_grpc import IngestServiceStub
from radioscape.v1.spectrum_pb2 import GAP_LOST, GAP_NO_MODEL, Source
from radioscape_services.console.pages.spectrum_occupancy import compute_occupancy_history
from tools.testing.processes import RADIOSCAPE, Platform, build_environment, wait_until
from tools.testing.streams import (
    CENTER_HZ,
    RATE_HZ,
    assert_covered_once,
    build_busy_recording,
    collect_sightings,
    simulate_iq_samples,
)

START_TIME = datetime(2026, 5, 1, 12, 0, 59, 950_000, UTC)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("site")) as platform:
        ingest, *classifiers = [platform.launch(name) for name in ("ingest", "classifier", "classifier")]
        sender = platform.client(ingest.wait_until_ready())
        reader = platform.client(*(service.wait_until_ready() for service in classifiers))
        yield SimpleNamespace(ingest=ingest, classifiers=classifiers, sender=sender, reader=reader, platform=platform)


def stream_and_collect(site, recording, sensor, **options):
    return collect_sightings(site.reader, sensor, site.sender.stream(recording, sensor, **options))


def build_relabeled_model(name, *classes, **changes):
    graph = onnx.load_from_string(load_bundled_model().content)
    card = replace(load_bundled_model().card, name=name, classes=(*classes, "other"), **{"bands_hz": {}} | changes)
    onnx.helper.set_model_props(graph, {METADATA_KEY: card.to_json()})
    return graph.SerializeToString()


@pytest.mark.parametrize("center_hz", [CENTER_HZ, None, 900e6])
def test_classify_rpc_matches_library_for_multi_message_recording(site, center_hz):
    recording = from_samples(to_complex(simulate_iq_samples()), RATE_HZ, center_hz)
    assert recording.sample_count * 8 > 3 * MAX_MESSAGE_BYTES
    remote = site.reader.classify(recording)
    local = classify(recording)
    assert remote.bursts.tobytes() == local.bursts.tobytes()
    assert replace(remote, bursts=None) == replace(local, bursts=None)


def test_client_and_server_input_errors_name_recording(site):
    samples = to_complex(simulate_iq_samples())
    samples[1_000_000] = np.nan
    invalid_recording = from_samples(samples, RATE_HZ, name="broken")
    with pytest.raises(InputError, match=r"^broken: .*NaN"):
        site.reader.classify(invalid_recording)
    for raw in (False, True):
        with pytest.raises(InputError, match=r"^broken: .*NaN"):
            site.sender.stream(invalid_recording, "broken", raw=raw)

    def generate_truncated_blocks():
        yield Block(simulate_iq_samples(), 0, None)
        raise InputError("short: truncated")

    with pytest.raises(InputError, match="short: truncated"):
        site.reader.classify(Recording("short", RATE_HZ, None, generate_truncated_blocks))


def test_calls_are_balanced_round_robin(site):
    def read_counters():
        return np.array(
            [service.read_metric("radioscape_calls_total", method="ListModels") for service in site.classifiers]
        )

    wait_until(lambda: site.reader.list_models() and read_counters().all())
    before = read_counters()
    for _ in range(10):
        site.reader.list_models()
    assert (read_counters() - before).tolist() == [5, 5]


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"live": True, "paced": True}], ids=["images", "iq", "live"])
def test_streamed_bursts_match_classify(site, options):
    messages = stream_and_collect(site, build_busy_recording(), "-".join(["same", *options]), **options)
    assert_covered_once(messages, build_busy_recording().sample_count)
    streamed_bursts = [burst for message in messages for burst in message.bursts if not burst.continued]
    result = classify(build_busy_recording())
    starts_s = np.array([burst.start_s for burst in streamed_bursts])
    is_matched = [
        any(streamed_bursts[index].technology == result.technologies[row["technology"]] for index in candidate_indices)
        for row in result.bursts
        for candidate_indices in [np.flatnonzero(abs(starts_s - row["start_s"]) < 25e-6)]
    ]
    assert np.mean(is_matched) > 0.9
    assert len(streamed_bursts) == pytest.approx(len(result.bursts), rel=0.1)


@pytest.mark.parametrize("raw", [False, True])
def test_stream_preserves_times_gaps_and_retunes(site, raw):
    iq_samples = simulate_iq_samples()[:500_000]
    blocks = [
        Block(iq_samples, 0, CENTER_HZ),
        Block(iq_samples, 700_000, CENTER_HZ),
        Block(iq_samples, 1_200_000, 900e6, 1),
    ]
    messages = stream_and_collect(
        site, Recording("gaps", RATE_HZ, None, lambda: iter(blocks)), f"gaps{raw}", raw=raw, start_time=START_TIME
    )
    assert_covered_once(messages, 1_700_000)
    assert [(message.start_sample, message.end_sample) for message in messages if message.gap == GAP_LOST] == [
        (500_000, 700_000)
    ]
    assert {(message.gap, message.center_hz) for message in messages if message.start_sample >= 1_200_000} == {
        (GAP_NO_MODEL, 900e6)
    }
    for message in messages:
        elapsed_s = (message.start_time.ToDatetime(UTC) - START_TIME).total_seconds()
        assert elapsed_s == pytest.approx(message.start_sample / RATE_HZ, abs=2e-6)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 150_000), st.integers(1, 90_000)), min_size=1, max_size=6))
def test_interrupted_and_resent_iq_is_counted_once(site, calls):
    name = uuid4()
    source = Source(sensor=name.hex, stream_id="one", sample_rate_hz=2e6)
    stored_sample = 0
    with grpc.insecure_channel(site.ingest.address) as channel:
        for start, count in [(0, 2), *calls, (0, 2)]:
            requests = [StreamSpectrumRequest(source=source)]
            requests += [
                StreamSpectrumRequest.FromString(
                    encode_iq_request(Block(simulate_iq_samples()[start : start + count], start, None))
                )
            ]
            requests += [StreamSpectrumRequest()] * (count % 2)  # an invalid message ends the call without a flush
            with suppress(grpc.RpcError):
                for response in IngestServiceStub(channel).StreamSpectrum(iter(requests)):
                    assert stored_sample <= response.stored_sample >= response.resume_sample
                    stored_sample = response.stored_sample
            assert count % 2 or stored_sample >= start + count
    wait_until(lambda: not any(queue.size_bytes for queue in site.reader.status().queues))
    assert_covered_once(collect_sightings(site.reader, name.hex, stored_sample), stored_sample)


def test_watch_filters_and_resumes(site):
    token = next(site.reader.watch()).resume_token
    all_messages = stream_and_collect(site, build_busy_recording(), "filtered", live=True)
    stream_and_collect(site, build_busy_recording(), "unwanted")

    def watch_burst_starts(expected, **filters):
        received_bursts = []
        resume_token = token
        for _ in range(50):  # a new call for each response
            responses = site.reader.watch(["filtered"], resume_token=resume_token, **filters)
            response = next(response for response in responses if response.sightings)
            received_bursts += [burst for message in response.sightings for burst in message.bursts]
            resume_token = response.resume_token
            if len(received_bursts) >= len(expected):
                break
        return sorted(burst.start_s for burst in received_bursts)

    all_bursts = [burst for message in all_messages for burst in message.bursts]
    for filters, predicate in [
        ({"technologies": ["BLE"]}, lambda burst: burst.technology == "bluetooth"),
        ({"min_probability": 0.99}, lambda burst: burst.probability >= np.float32(0.99)),
        ({"band_hz": (2443e6, 2500e6)}, lambda burst: burst.high_hz > 2443e6),
    ]:
        expected = sorted(burst.start_s for burst in all_bursts if predicate(burst))
        assert 0 < len(expected) < len(all_bursts)
        assert watch_burst_starts(expected, **filters) == expected


def test_occupancy_is_stored_per_minute(site):
    messages = stream_and_collect(
        site, replace(build_busy_recording(), simulated=True), "history", live=True, start_time=START_TIME
    )
    minutes = site.reader.occupancy("history", START_TIME - timedelta(hours=9), START_TIME + timedelta(hours=9))
    assert [minute.start_time.ToDatetime().minute for minute in minutes] == [0, 1]
    assert sum(minute.observed_s for minute in minutes) == pytest.approx(0.1, abs=1e-5)
    assert all(minute.simulated for minute in minutes)
    rows = [row for minute in minutes for row in minute.channels if (row.technology, row.channel) == ("wifi", 6)]
    wifi_bursts = [
        burst for message in messages for burst in message.bursts if (burst.technology, burst.channel) == ("wifi", 6)
    ]
    assert sum(row.busy_s for row in rows) == pytest.approx(sum(burst.duration_s for burst in wifi_bursts), rel=0.02)


def test_hopping_and_fixed_sensors_report_same_occupancy(site):
    iq_samples = simulate_iq_samples()
    zero_samples = np.zeros_like(simulate_iq_samples())
    blocks = [
        Block(iq_samples, 0, CENTER_HZ),
        Block(zero_samples, len(iq_samples), 2470e6),
        Block(zero_samples, 3 * len(iq_samples), 2409e6),
    ]
    hopping = Recording("hopping", RATE_HZ, None, partial(iter, blocks))
    occupancies = []
    assert site.reader.classify(hopping).observed_s == pytest.approx({CENTER_HZ: 0.1, 2470e6: 0.1, 2409e6: 0.1})
    for sensor, recording in {"staying": build_busy_recording(), "hopping": hopping}.items():
        stream_and_collect(site, recording, sensor, start_time=datetime.now(UTC) - timedelta(minutes=2))
        rows = compute_occupancy_history(site.reader, sensor, 30)["rows"]
        channels = summarize_occupancy(site.reader.classify(recording))[1]
        occupancies += [row["share"] for row in rows if (row["technology"], row["channel"]) == ("wifi", "6")]
        occupancies += channels["share"][(channels["technology"] == 0) & (channels["channel"] == 6)].tolist()
    assert occupancies == pytest.approx([occupancies[0]] * 4, rel=0.05)


def test_band_activation_and_rollback_reach_all_replicas(site):
    band_hz = (2430e6, 2440e6)
    version = site.reader.upload_model(build_relabeled_model("lab", "a", "b", "c")).version
    assert site.reader.upload_model(build_relabeled_model("lab", "a", "b", "c")).version == version
    assert [model.version for model in site.reader.list_models().models] == ["ism", version]
    assert "a" in site.reader.classify(build_busy_recording(), ["lab"]).labels

    def has_active_metric(expected):
        return all(
            service.read_metric("radioscape_model_active", version=version) == expected for service in site.classifiers
        )

    assert [activation.version for activation in site.reader.activate_model("lab", band_hz)] == [version, "ism"]
    wait_until(lambda: has_active_metric(1))
    assert {
        message.model_version for message in stream_and_collect(site, build_busy_recording(), "inside", live=True)
    } == {version}
    assert {message.model_version for message in stream_and_collect(site, build_busy_recording(2462e6), "outside")} == {
        "ism"
    }
    assert [
        site.reader.classify(build_busy_recording(center_hz)).models for center_hz in (CENTER_HZ, CENTER_HZ, 2462e6)
    ] == [
        ("lab",),
        ("lab",),
        ("ism",),
    ]
    with pytest.raises(InputError, match="is active"):
        site.reader.delete_model(version)

    site.reader.activate_model("ism", band_hz)
    with grpc.insecure_channel(site.classifiers[0].address) as channel:
        request = RollBackModelRequest(band={"low_hz": band_hz[0], "high_hz": band_hz[1]}, request_id="retried")
        versions = [ClassifierServiceStub(channel).RollBackModel(request).activations[0].version for _ in range(2)]
    assert versions == [version, version]
    assert [activation.version for activation in site.reader.roll_back_model(band_hz)] == ["ism"]
    wait_until(lambda: has_active_metric(0))
    assert {message.model_version for message in stream_and_collect(site, build_busy_recording(), "restored")} == {
        "ism"
    }
    site.reader.delete_model(version)
    assert len(site.reader.list_models().models) == 1


def test_unusable_models_are_rejected(site):
    with pytest.raises(InputError, match="not a Radioscape model"):
        site.reader.upload_model(b"not a model")
    with pytest.raises(InputError, match="no model 'absent'"):
        site.reader.activate_model("absent")
    with pytest.raises(InputError, match="has no class in that band"):
        site.reader.activate_model("ism", (860e6, 870e6))
    with pytest.raises(InputError, match="no model has been activated"):
        site.reader.roll_back_model((1e6, 2e6))
    version = site.reader.upload_model(build_relabeled_model("wavelets", "a", "b", "c", transform="cwt")).version
    with pytest.raises(InputError, match="STFT"):
        site.reader.activate_model(version)
    site.reader.delete_model(version)


def test_metrics_count_samples_and_sightings(site):
    def sum_metric(name, **labels):
        return sum(service.read_metric(name, **labels) for service in (site.ingest, *site.classifiers))

    def read_counters():
        samples = [sum_metric("radioscape_samples_total", stage=stage) for stage in ("ingested", "classified")]
        return np.array(
            [
                *samples,
                sum_metric("radioscape_sightings_total"),
                sum_metric("radioscape_sighting_latency_seconds_count"),
            ]
        )

    wait_until(lambda: not any(queue.size_bytes for queue in site.reader.status().queues))
    before = read_counters()
    messages = stream_and_collect(site, build_busy_recording(), "counted", live=True)
    burst_count = sum(not burst.continued for message in messages for burst in message.bursts)
    wait_until(lambda: (read_counters() - before).tolist() == [2_000_000, 2_000_000, burst_count, len(messages)])
    assert sum_metric("radioscape_call_seconds_count", method="StreamSpectrum") > 0


def test_chunks_with_repeated_start_sample_are_rejected(site):
    blocks = [Block(simulate_iq_samples()[:50_000], 0, None)] * 2
    recording = Recording("uncounted", RATE_HZ, None, lambda: iter(blocks))
    for call in (site.reader.classify, partial(site.sender.stream, sensor="uncounted", raw=True)):
        with pytest.raises(InputError, match="the previous chunk ended at 50000"):
            call(recording)


@pytest.mark.parametrize("raw", [False, True])
def test_stream_preserves_capture_timestamps(site, tmp_path, raw):
    simulate_iq_samples()[:1_000_000].tofile(tmp_path / "dated.sigmf-data")
    captures = [
        {"core:sample_start": start, "core:frequency": center_hz, "core:datetime": f"2026-05-01T{hour}:00:00Z"}
        for start, center_hz, hour in ((0, 2412e6, 10), (600_000, 2437e6, 11))
    ]
    global_fields = {"core:datatype": "ci16_le", "core:sample_rate": RATE_HZ}
    (tmp_path / "dated.sigmf-meta").write_text(json.dumps({"global": global_fields, "captures": captures}))
    for message in stream_and_collect(site, open_recording(tmp_path / "dated.sigmf-meta"), f"dated{raw}", raw=raw):
        first_sample, hour = (0, 10) if message.start_sample < 600_000 else (600_000, 11)
        elapsed_time = message.start_time.ToDatetime(UTC) - datetime(2026, 5, 1, hour, tzinfo=UTC)
        assert elapsed_time.total_seconds() == pytest.approx((message.start_sample - first_sample) / RATE_HZ, abs=2e-6)


def test_idle_call_is_cancelled(site):
    release_event = threading.Event()
    with grpc.insecure_channel(site.ingest.address) as channel, pytest.raises(grpc.RpcError) as error_info:
        channel.stream_unary("/grpc.health.v1.Health/Check")(iter(release_event.wait, True), timeout=60)
    release_event.set()
    assert error_info.value.code() == grpc.StatusCode.CANCELLED


def test_group_server_option_overrides_environment_variable(site):
    command = [RADIOSCAPE, "models", "--server", site.classifiers[0].address, "delete", "absent"]
    process = subprocess.run(command, env=build_environment(server=site.ingest.address), capture_output=True, text=True)
    assert (process.returncode, "no uploaded model" in process.stderr) == (2, True)


def test_client_classifies_array_like_library(site):
    samples = read_samples(build_busy_recording(), sample_count=500_000)
    expected = classify(samples, sample_rate_hz=RATE_HZ, center_hz=CENTER_HZ).to_dataframe()
    actual = site.reader.classify(samples, sample_rate_hz=RATE_HZ, center_hz=CENTER_HZ).to_dataframe()
    assert len(expected)
    assert actual.equals(expected)
