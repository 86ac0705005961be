"""`IngestService`, the gRPC entry point for all sensor data."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import grpc

from radioscape.errors import InputError
from radioscape.rpc.samples import SampleBuffer, decode_blocks, decode_iq_request
from radioscape.rpc.spectrograms import check_image, encode_image_batches, warm_up_spectrogram_kernels
from radioscape.rpc.spectrum import SampleClock
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import generate_windows
from radioscape.spectrum.recording import Block
from radioscape.v1.ingest_pb2 import (
    AddSurveyRequest,
    AddSurveyResponse,
    SendScansRequest,
    SendScansResponse,
    StreamLinksRequest,
    StreamLinksResponse,
    StreamSpectrumRequest,
    StreamSpectrumResponse,
)
from radioscape.v1.ingest_pb2_grpc import add_IngestServiceServicer_to_server
from radioscape.v1.spectrum_pb2 import ImageBatch, IqChunk
from radioscape_services.ingest.plans import register_plan_service
from radioscape_services.ingest.streams import LinkWriter, SpectrumWriter
from radioscape_services.ingest.surveys import add_survey, queue_scans
from radioscape_services.runtime.interceptors import ConcurrencyLimiter, Role, raise_if_cancelled, raise_if_draining
from radioscape_services.server.replica import Replica

_Requests = Iterator[tuple[StreamSpectrumRequest, SampleBuffer]]
# An acknowledgement costs about as much as an image, so one is sent only when either interval has elapsed.
_ACK_INTERVAL_SAMPLES = 4_000_000
_ACK_INTERVAL_S = 0.2
_LINKS_ACK_INTERVAL_S = 1.0
_MAX_SURVEY_CALLS = 4


def add_to(replica: Replica) -> None:
    warm_up_spectrogram_kernels(select_geometry(20e6))
    register_plan_service(replica)
    replica.add_api(
        IngestService(replica),
        add_IngestServiceServicer_to_server,
        dict.fromkeys(("StreamSpectrum", "AddSurvey", "SendScans", "StreamLinks"), Role.WRITE),
        StreamSpectrum=partial(decode_iq_request, StreamSpectrumRequest),
    )


class IngestService:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._survey_limiter = ConcurrencyLimiter(_MAX_SURVEY_CALLS, "too many concurrent survey uploads")

    def AddSurvey(
        self, request_iterator: Iterator[AddSurveyRequest], context: grpc.ServicerContext
    ) -> AddSurveyResponse:
        first_request = next(request_iterator, AddSurveyRequest())
        with self._survey_limiter:
            return add_survey(self._replica.sites, first_request, request_iterator)

    def SendScans(self, request: SendScansRequest, context: grpc.ServicerContext) -> SendScansResponse:
        queue_scans(self._replica.sites, request)
        return SendScansResponse()

    def StreamLinks(
        self, request_iterator: Iterator[StreamLinksRequest], context: grpc.ServicerContext
    ) -> Iterator[StreamLinksResponse]:
        first_request = next(request_iterator, StreamLinksRequest())
        if not first_request.HasField("source"):
            raise InputError("the first message must contain the source")
        replica = self._replica
        check_cancelled = partial(raise_if_cancelled, replica.stop_event, context)
        writer = LinkWriter(replica.networks, first_request.source, replica.settings.max_frames_per_s, check_cancelled)
        if writer.stored_frame:
            replica.networks.set_ended(first_request.source, False)
        yield StreamLinksResponse(stored_frame=writer.stored_frame)
        last_ack_s = time.monotonic()
        for request in request_iterator:
            raise_if_draining(replica.stop_event)
            if request.HasField("links"):
                writer.set_links(request.links)
                continue
            if not request.HasField("frames"):
                raise InputError("after the source, every message must contain links or frames")
            writer.write(request.frames)
            if time.monotonic() - last_ack_s >= _LINKS_ACK_INTERVAL_S:
                last_ack_s = time.monotonic()
                yield StreamLinksResponse(stored_frame=writer.stored_frame)
        replica.networks.end_stream(first_request.source)
        if writer.stored_frame:
            replica.networks.set_ended(first_request.source, True)
        yield StreamLinksResponse(stored_frame=writer.stored_frame)

    def StreamSpectrum(
        self, request_iterator: _Requests, context: grpc.ServicerContext
    ) -> Iterator[StreamSpectrumResponse]:
        first_request, _ = next(request_iterator, (StreamSpectrumRequest(), b""))
        if not first_request.HasField("source"):
            raise InputError("the first message must contain the source")
        writer = SpectrumWriter(self._replica.spectrum, first_request.source)
        writer.set_ended(False)
        yield writer.build_acknowledgement()
        if (first_data_request := next(request_iterator, None)) is None:
            writer.set_ended(True)
            return
        last_ack_sample = writer.resume_sample
        last_ack_s = time.monotonic()
        is_iq = first_data_request[0].HasField("iq")
        requests = self._validate_requests(chain([first_data_request], request_iterator), "iq" if is_iq else "images")
        for batch in _compute_image_batches(requests, writer) if is_iq else _validate_image_batches(requests, writer):
            while not writer.has_queue_capacity():
                raise_if_draining(self._replica.stop_event)
                if not context.is_active():
                    return
                self._replica.stop_event.wait(0.01)
            writer.write(batch, needs_context=is_iq)
            if (
                writer.resume_sample - last_ack_sample >= _ACK_INTERVAL_SAMPLES
                or time.monotonic() - last_ack_s >= _ACK_INTERVAL_S
            ):
                last_ack_sample = writer.resume_sample
                last_ack_s = time.monotonic()
                yield writer.build_acknowledgement()
        writer.set_ended(True)
        yield writer.build_acknowledgement()

    def _validate_requests(self, requests: _Requests, expected_field: str) -> _Requests:
        for request, samples in requests:
            raise_if_draining(self._replica.stop_event)
            if request.WhichOneof("content") != expected_field:
                raise InputError(
                    f"after the source, all messages must contain iq or all images; expected {expected_field}"
                )
            yield request, samples


def _compute_image_batches(requests: _Requests, writer: SpectrumWriter) -> Iterator[ImageBatch]:
    clock = SampleClock(writer.source.sample_rate_hz)

    def generate_chunks() -> Iterator[tuple[IqChunk, SampleBuffer]]:
        for request, samples in requests:
            chunk = request.iq
            clock.set_time(chunk.start_sample, chunk.start_time if chunk.HasField("start_time") else None)
            yield chunk, samples

    def generate_blocks() -> Iterator[Block]:
        """Yield blocks, using resent context only if it is complete, so that its columns align with stored ones."""
        has_context = None
        for block in decode_blocks(generate_chunks(), resume_sample):
            has_context = block.start_sample == resume_sample if has_context is None else has_context
            skip_count = 0 if has_context else max(stored_sample - block.start_sample, 0)
            if skip_count < len(block.pairs):
                yield replace(block, pairs=block.pairs[skip_count:], start_sample=block.start_sample + skip_count)

    stored_sample = writer.stored_sample or 0
    resume_sample = writer.resume_sample
    windows = generate_windows(generate_blocks(), writer.geometry, stored_sample)
    yield from encode_image_batches(windows, clock, writer.source.live, writer.source.sensor)


def _validate_image_batches(requests: _Requests, writer: SpectrumWriter) -> Iterator[ImageBatch]:
    for request, _ in requests:
        batch = request.images
        for image in batch.images:
            check_image(image, writer.geometry)
        yield batch
