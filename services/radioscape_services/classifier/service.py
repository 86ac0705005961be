"""The gRPC `ClassifierService`: classification of recordings, streams of sightings, and model management."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, cast

import grpc
import numpy as np
from prometheus_client import Gauge

from radioscape.errors import InputError
from radioscape.rpc.common import check_name
from radioscape.rpc.samples import SampleBuffer, decode_blocks, decode_iq_request
from radioscape.rpc.spectrograms import decode_quantized_window, encode_image_batches
from radioscape.rpc.spectrum import SampleClock, encode_bursts
from radioscape.spectrum.backend import Backend, CpuBackend, select_backend
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.detection.stream import StreamingDetector
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import generate_windows
from radioscape.spectrum.models import MAX_MODEL_BYTES, RangeHz, load_bundled_model
from radioscape.spectrum.recording import Recording, from_samples
from radioscape.spectrum.recording.arrays import check_tuning
from radioscape.spectrum.results import Classification, normalize_class_name
from radioscape.v1 import classifier_pb2 as api
from radioscape.v1.classifier_pb2 import WatchRequest
from radioscape.v1.classifier_pb2_grpc import add_ClassifierServiceServicer_to_server
from radioscape.v1.spectrum_pb2 import GAP_SET_ASIDE, GAP_SHED, Burst, IqChunk, Sightings
from radioscape_services.classifier import occupancy, spectrograms
from radioscape_services.classifier.batching import Batcher, configure_backend
from radioscape_services.classifier.registry import ModelCatalog, ModelRegistry
from radioscape_services.classifier.worker import ClassifierWorker
from radioscape_services.runtime.interceptors import ConcurrencyLimiter, Role, concatenate_chunks, raise_if_draining
from radioscape_services.runtime.result_streams import generate_watch_responses
from radioscape_services.runtime.telemetry import SAMPLES, log
from radioscape_services.server.replica import Replica

if TYPE_CHECKING:
    from radioscape.spectrum.cuda.backend import TorchBackend

DEVICE = Gauge("radioscape_classifier_device", "1 for the device that runs this replica's network.", ["device"])
_GAP_BY_CAUSE = {b"shed": GAP_SHED, b"dead": GAP_SET_ASIDE}
MAX_CLASSIFY_CALLS = 16
MAX_PICTURE_CALLS = 32
MAX_REQUESTED_MODELS = 16
_MAX_BURSTS = 1_000_000
_BURSTS_PER_RESPONSE = 10_000

_Requests = Iterator[tuple[api.ClassifyRequest, SampleBuffer]]
_Context = grpc.ServicerContext


class SightingsFilter:
    """Selects the sightings and bursts that a `WatchRequest` matches."""

    def __init__(self, request: WatchRequest, band_hz: RangeHz | None) -> None:
        self._request = request
        self._decode_band_hz = band_hz
        self._sensors = set(request.sensors)
        self._technologies = set(map(normalize_class_name, request.technologies))

    def filter_entry(self, fields: dict[bytes, bytes]) -> Sightings | None:
        sightings = Sightings.FromString(fields[b"payload"])
        if self._sensors and sightings.source.sensor not in self._sensors:
            return None
        sightings.gap = _GAP_BY_CAUSE.get(fields.get(b"cause", b""), sightings.gap)
        if self._technologies or self._request.min_probability or self._decode_band_hz:
            matching_bursts = list(filter(self._matches_request, sightings.bursts))
            sightings.ClearField("bursts")
            sightings.bursts.extend(matching_bursts)
        return sightings if sightings.bursts or sightings.gap or self._request.include_quiet else None

    def _matches_request(self, burst: Burst) -> bool:
        band_hz = self._decode_band_hz
        if band_hz and not (burst.HasField("tuned_hz") and burst.low_hz < band_hz[1] and band_hz[0] < burst.high_hz):
            return False
        matches_technology = not self._technologies or burst.technology in self._technologies
        return matches_technology and burst.probability >= self._request.min_probability


def add_to(replica: Replica) -> None:
    settings = replica.settings
    backend = CpuBackend() if settings.torchserve_url else select_backend(settings.device)
    device_name = "torchserve" if settings.torchserve_url else backend.description
    log.info("device selected", device=device_name)
    DEVICE.labels(device_name).set(1)
    if settings.torchserve_url:
        from radioscape_services.classifier.torchserve.backend import TorchServeBackend

        token = settings.torchserve_token.get_secret_value() or None
        torchserve = TorchServeBackend(settings.torchserve_url, token, settings.torchserve_key_file)
        registry = ModelRegistry(replica.store, torchserve.create_remote_model)
        replica.checks.append(torchserve.check_health)
    else:
        registry = ModelRegistry(replica.store, lambda model: model)
    batcher = None
    if not isinstance(backend, CpuBackend):
        gpu_backend = cast("TorchBackend", backend)
        configure_backend(gpu_backend)
        replica.add_liveness_check(lambda: gpu_backend.fatal_error_message)
        batcher = Batcher(backend, settings.gpu_batch_windows, settings.gpu_batch_delay_s, settings.gpu_workers)
    warm_up_kernels(backend, batcher)
    publisher = spectrograms.SpectrogramPublisher(replica.store)
    replica.checks += [registry.load_active_models, publisher.refresh_subscriptions]
    worker = ClassifierWorker(registry, replica.spectrum.sightings, publisher, settings.max_sensors, batcher)
    worker_count = settings.gpu_workers if batcher else settings.workers
    replica.add_workers(
        [replica.spectrum.live_queue, replica.spectrum.recorded_queue], worker.handle_message, worker_count
    )
    roles = dict.fromkeys(("Classify", "Watch", "WatchPictures", "GetOccupancy", "ListModels"), Role.READ)
    replica.add_api(
        ClassifierService(replica, registry, backend),
        add_ClassifierServiceServicer_to_server,
        roles,
        Classify=partial(decode_iq_request, api.ClassifyRequest),
    )


def warm_up_kernels(backend: Backend | None = None, batcher: Batcher | None = None) -> None:
    """Compile the kernels at start-up. Otherwise other replicas would reclaim the first messages as stalled."""
    model = load_bundled_model()
    recording = from_samples(np.ones((10_000, 2), np.int16), 20e6)
    geometry = select_geometry(recording.sample_rate_hz)
    classify(recording, [model], device=backend or "cpu")
    (batch,) = encode_image_batches(generate_windows(recording.blocks(), geometry), SampleClock(20e6), False, "")
    window = decode_quantized_window(batch.images[0], geometry, None)
    detector = BurstDetector(model, model.card.classes)
    # Also needed with a GPU, which falls back to these kernels.
    StreamingDetector(detector).detect_bursts([window.compute_window()])
    if batcher:
        batcher.detect_quantized([(window, detector)])


class ClassifierService:
    def __init__(self, replica: Replica, registry: ModelRegistry, backend: Backend) -> None:
        self._backend = backend
        self._replica = replica
        self._registry = registry
        self._classify_slots = ConcurrencyLimiter(
            MAX_CLASSIFY_CALLS, f"{MAX_CLASSIFY_CALLS} recordings are being classified"
        )
        self._picture_slots = ConcurrencyLimiter(MAX_PICTURE_CALLS, f"{MAX_PICTURE_CALLS} waterfalls are being watched")

    def Classify(self, request_iterator: _Requests, context: _Context) -> Iterator[api.ClassifyResponse]:
        first_request, _ = next(request_iterator, (api.ClassifyRequest(), b""))
        if not first_request.HasField("settings"):
            raise InputError("the first message must contain the settings")
        with self._classify_slots:
            result = self._classify_recording(first_request.settings, request_iterator)
            yield api.ClassifyResponse(
                summary=api.ClassifyResponse.Summary(
                    duration_s=result.duration_s,
                    labels=result.labels,
                    technologies=result.technologies,
                    probabilities=[result.probabilities[name] for name in result.technologies],
                    models=result.models,
                    notices=result.notices,
                    tunings=[
                        api.Tuning(center_hz=center_hz, sample_rate_hz=result.sample_rate_hz, observed_s=observed_s)
                        for center_hz, observed_s in result.observed_s.items()
                    ],
                )
            )
            for start in range(0, len(result.bursts), _BURSTS_PER_RESPONSE):
                bursts = result.bursts[start : start + _BURSTS_PER_RESPONSE]
                yield api.ClassifyResponse(bursts=encode_bursts(bursts, result.technologies))

    def _classify_recording(self, settings: api.ClassifyRequest.Settings, requests: _Requests) -> Classification:
        def generate_chunks() -> Iterator[tuple[IqChunk, SampleBuffer]]:
            for request, samples in requests:
                if not request.HasField("iq"):
                    raise InputError("after the settings, every message must contain IQ samples")
                yield request.iq, samples

        check_tuning(settings.sample_rate_hz, None)
        name = settings.name[:500] or "the recording"
        catalog = self._registry.get_catalog()
        if len(settings.models) > MAX_REQUESTED_MODELS:
            raise InputError(f"a call may name at most {MAX_REQUESTED_MODELS} models")
        versions = [*map(catalog.resolve_version, settings.models)] or [
            version for _, version in catalog.get_activations()
        ]
        models = {version: self._registry.get_model(version) for version in versions}
        result = classify(
            Recording(name, settings.sample_rate_hz, None, lambda: decode_blocks(generate_chunks())),
            list(models.values()),
            classes=settings.classes,
            select_models=None
            if settings.models
            else lambda center_hz: [models[catalog.get_active_version(center_hz)]],
            max_burst_count=_MAX_BURSTS,
            device=self._backend,
        )
        if not result.duration_s:
            raise InputError(f"{name}: empty: it contains no samples")
        SAMPLES.labels("called").inc(result.duration_s * result.sample_rate_hz)
        return result

    def Watch(self, request: api.WatchRequest, context: _Context) -> Iterator[api.WatchResponse]:
        if not 0 <= request.min_probability <= 1:
            raise InputError(f"min_probability must be from 0 to 1, got {request.min_probability:g}")
        pages = self._replica.spectrum.sightings.tail(request.resume_token)
        for sightings, token, has_gap in generate_watch_responses(
            pages, SightingsFilter(request, _decode_band_hz(request)).filter_entry, self._replica.stop_event, context
        ):
            yield api.WatchResponse(sightings=sightings, resume_token=token, missed=has_gap)

    def WatchPictures(
        self, request: api.WatchPicturesRequest, context: _Context
    ) -> Iterator[api.WatchPicturesResponse]:
        sensor = check_name("sensor", request.sensor)
        with (
            self._picture_slots,
            closing(spectrograms.subscribe_spectrograms(self._replica.store, sensor)) as subscription,
        ):
            for picture in subscription:
                yield api.WatchPicturesResponse(picture=picture)
                raise_if_draining(self._replica.stop_event)
                if not context.is_active():
                    return

    def GetOccupancy(self, request: api.GetOccupancyRequest, context: _Context) -> api.GetOccupancyResponse:
        return occupancy.read_history(self._replica.store, request)

    def UploadModel(
        self, request_iterator: Iterator[api.UploadModelRequest], context: _Context
    ) -> api.UploadModelResponse:
        content = concatenate_chunks((request.content for request in request_iterator), MAX_MODEL_BYTES, "a model")
        return api.UploadModelResponse(model=self._registry.upload(content))

    def ListModels(self, request: api.ListModelsRequest, context: _Context) -> api.ListModelsResponse:
        catalog = self._registry.read_catalog()
        return api.ListModelsResponse(
            models=self._registry.describe_models(catalog), activations=_encode_activations(catalog)
        )

    def ActivateModel(self, request: api.ActivateModelRequest, context: _Context) -> api.ActivateModelResponse:
        catalog = self._registry.activate(request.model, _decode_band_hz(request), request.request_id)
        return api.ActivateModelResponse(activations=_encode_activations(catalog))

    def RollBackModel(self, request: api.RollBackModelRequest, context: _Context) -> api.RollBackModelResponse:
        catalog = self._registry.roll_back(_decode_band_hz(request), request.request_id)
        return api.RollBackModelResponse(activations=_encode_activations(catalog))

    def DeleteModel(self, request: api.DeleteModelRequest, context: _Context) -> api.DeleteModelResponse:
        self._registry.delete(request.version, request.request_id)
        return api.DeleteModelResponse()


def _decode_band_hz(request: api.WatchRequest | api.ActivateModelRequest | api.RollBackModelRequest) -> RangeHz | None:
    if not request.HasField("band"):
        return None
    if not 0 <= request.band.low_hz < request.band.high_hz < 1e13:
        raise InputError(
            "a band's edges must be finite, non-negative and ascending,"
            f" got {request.band.low_hz:g} to {request.band.high_hz:g} Hz"
        )
    return request.band.low_hz, request.band.high_hz


def _encode_activations(catalog: ModelCatalog) -> list[api.Activation]:
    return [
        api.Activation(band=band and api.Band(low_hz=band[0], high_hz=band[1]), version=version)
        for band, version in catalog.get_activations()
    ]
