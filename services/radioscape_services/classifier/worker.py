"""The queue handler that converts spectrograms to sightings."""

import collections
import time
from functools import lru_cache, partial

from prometheus_client import Counter, Histogram

from radioscape.rpc.spectrograms import decode_quantized_window
from radioscape.rpc.spectrum import decode_center_hz, encode_bursts
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.detection.stream import StreamingDetector
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.models import Model, RangeHz, choose_models, compute_tuned_range_hz
from radioscape.v1.spectrum_pb2 import GAP_NO_MODEL, QueuedImages, Sightings
from radioscape_services.classifier import occupancy
from radioscape_services.classifier.batching import Batcher
from radioscape_services.classifier.registry import ModelRegistry
from radioscape_services.classifier.spectrograms import SpectrogramPublisher
from radioscape_services.runtime.queues import HandlerResult
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.telemetry import SAMPLES, SECONDS_BUCKETS

SIGHTINGS = Counter("radioscape_sightings", "Bursts detected in streams.", ["technology"])
LATENCY = Histogram(
    "radioscape_sighting_latency_seconds", "Time from a live batch's end to its sightings.", buckets=SECONDS_BUCKETS
)


class ClassifierWorker:
    """Classifies `QueuedImages` messages, with one streaming detector per sensor and model. It is thread-safe."""

    def __init__(
        self,
        registry: ModelRegistry,
        sightings: ResultStream,
        publisher: SpectrogramPublisher,
        max_sensor_count: int,
        batcher: Batcher | None,
    ) -> None:
        self._batcher = batcher
        self._registry = registry
        self._sightings = sightings
        self._publisher = publisher
        self._get_detector = lru_cache(2 * max_sensor_count)(self._create_detector)

    def handle_message(self, payload: bytes) -> HandlerResult:
        queued_images = QueuedImages.FromString(payload)
        sightings = queued_images.stretch
        geometry = select_geometry(sightings.source.sample_rate_hz)
        tuned_hz = decode_center_hz(sightings)
        version = self._registry.get_catalog().get_active_version(tuned_hz)
        model = self._registry.get_model(version)
        if not (classes := _get_model_classes(model, compute_tuned_range_hz(tuned_hz, geometry.sample_rate_hz))):
            sightings.gap = GAP_NO_MODEL
            commands = [
                self._sightings.build_append_command(sightings.SerializeToString()),
                *self._publisher.build_commands(queued_images),
            ]
            return HandlerResult(commands, lambda: None)
        streaming_detector = self._get_detector(sightings.source.sensor, version, classes)
        windows = [decode_quantized_window(image, geometry, tuned_hz) for image in queued_images.images]
        if self._batcher:
            detections = self._batcher.detect_quantized([(window, streaming_detector.detector) for window in windows])
            bursts, is_continued = streaming_detector.add_detections(
                zip([window.extent for window in windows], detections, strict=True)
            )
        else:
            bursts, is_continued = streaming_detector.detect_bursts(window.compute_window() for window in windows)
        sightings.model_version = version
        sightings.bursts.extend(encode_bursts(bursts, model.card.classes))
        for index in is_continued.nonzero()[0]:
            sightings.bursts[index].continued = True
        increments = occupancy.compute_increments(sightings)
        commands = [
            self._sightings.build_append_command(sightings.SerializeToString()),
            *occupancy.build_increment_commands(sightings, increments),
        ]
        return HandlerResult(
            commands + self._publisher.build_commands(queued_images), partial(_update_metrics, sightings, increments)
        )

    def _create_detector(self, sensor: str, version: str, classes: tuple[str, ...]) -> StreamingDetector:
        return StreamingDetector(BurstDetector(self._registry.get_model(version), classes))


@lru_cache(64)
def _get_model_classes(model: Model, band_hz: RangeHz | None) -> tuple[str, ...]:
    return next((classes for _, classes in choose_models([model], band_hz)), ())


def _update_metrics(sightings: Sightings, increments: dict[str, float]) -> None:
    occupancy.update_metrics(sightings, increments)
    sample_count = sightings.end_sample - sightings.start_sample
    SAMPLES.labels("classified").inc(sample_count)
    burst_counts = collections.Counter(burst.technology for burst in sightings.bursts if not burst.continued)
    for technology, count in burst_counts.items():
        SIGHTINGS.labels(technology).inc(count)
    if sightings.source.live:
        end_s = sightings.start_time.ToNanoseconds() / 1e9 + sample_count / sightings.source.sample_rate_hz
        LATENCY.observe(max(time.time() - end_s, 0))
