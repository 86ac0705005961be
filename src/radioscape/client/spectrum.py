"""Conversion of a recording to the requests of `Classify` and `StreamSpectrum`."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from radioscape.client.resend import PendingMessage
from radioscape.rpc.common import encode_timestamp
from radioscape.rpc.samples import encode_iq_request, split_blocks
from radioscape.rpc.spectrum import SampleClock, decode_bursts, decode_classification
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.recording.metadata import parse_capture_times
from radioscape.spectrum.recording.types import Block, Recording
from radioscape.spectrum.results import Classification
from radioscape.v1.classifier_pb2 import ClassifyRequest, ClassifyResponse
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest


def classify_remotely(
    call: Callable[[Iterator[bytes]], Iterator[ClassifyResponse]],
    recording: Recording,
    models: Sequence[str],
    classes: Collection[str],
    progress: Callable[[int], None] | None,
) -> Classification:
    """Run one `Classify` call. An error in reading `recording` takes precedence over a gRPC error."""
    read_errors: list[Exception] = []

    def generate_requests() -> Iterator[bytes]:
        name = recording.name.encode(errors="replace").decode()
        rate_hz = recording.sample_rate_hz
        yield ClassifyRequest(
            settings=ClassifyRequest.Settings(name=name, sample_rate_hz=rate_hz, classes=classes, models=models)
        ).SerializeToString()
        try:
            for block in split_blocks(recording.blocks()):
                yield encode_iq_request(block)
                if progress:
                    progress(block.start_sample + len(block.pairs))
        except Exception as error:  # gRPC would log it and report only a cancelled call
            read_errors.append(error)

    try:
        responses = call(generate_requests())
        summary = next(responses).summary
        technologies = tuple(summary.technologies)
        burst_arrays = [decode_bursts(response.bursts, technologies) for response in responses]
    except grpc.RpcError:
        if not read_errors:
            raise
    if read_errors:
        raise read_errors[0]
    return decode_classification(summary, burst_arrays, recording)


class Pacer:
    """A throttle that limits a stream to its real-time sample rate, if `is_paced`."""

    def __init__(self, sample_rate_hz: float, is_paced: bool) -> None:
        self._rate_hz = sample_rate_hz
        self._is_paced = is_paced
        self._start_time_s = time.monotonic()

    def wait_for_sample(self, sample_index: int) -> None:
        if self._is_paced and (delay_s := self._start_time_s + sample_index / self._rate_hz - time.monotonic()) > 0:
            time.sleep(delay_s)


def generate_iq_messages(recording: Recording, is_paced: bool, start_time: datetime | None) -> Iterator[PendingMessage]:
    pacer, clock = _create_pacer_and_clock(recording, is_paced, start_time)
    for block in split_blocks(_apply_block_times(recording.blocks(), clock)):
        end_sample = block.start_sample + len(block.pairs)
        pacer.wait_for_sample(end_sample)
        yield PendingMessage(encode_iq_request(block, clock.get_time(block.start_sample)), end_sample)


def generate_spectrogram_messages(
    recording: Recording, is_paced: bool, start_time: datetime | None, is_live: bool
) -> Iterator[PendingMessage]:
    # Imported here because numba is slow to import.
    from radioscape.rpc.spectrograms import encode_image_batches, get_valid_sample_range, warm_up_spectrogram_kernels
    from radioscape.spectrum.imaging.windows import generate_windows

    geometry = select_geometry(recording.sample_rate_hz)
    warm_up_spectrogram_kernels(geometry)
    pacer, clock = _create_pacer_and_clock(recording, is_paced, start_time)
    windows = generate_windows(
        _apply_block_times(recording.blocks(), clock), geometry, wait_for_sample=pacer.wait_for_sample
    )
    for batch in encode_image_batches(windows, clock, is_live, recording.name):
        end_sample = get_valid_sample_range(batch.images[-1], geometry)[1]
        yield PendingMessage(StreamSpectrumRequest(images=batch).SerializeToString(), end_sample)


def _apply_block_times(blocks: Iterable[Block], clock: SampleClock) -> Iterator[Block]:
    """Yield `blocks`, setting `clock` from their timestamps. After a retune, sample indices do not give the time."""
    for block in blocks:
        if block.start_ns is not None:
            clock.set_time(block.start_sample, encode_timestamp(block.start_ns))
        yield block


def _create_pacer_and_clock(
    recording: Recording, is_paced: bool, start_time: datetime | None
) -> tuple[Pacer, SampleClock]:
    """Return a pacer, and a clock set from `start_time`, else the recording's capture times, else the current time."""
    clock = SampleClock(recording.sample_rate_hz)
    metadata = recording.origin.metadata if recording.origin else {}
    capture_times = list(parse_capture_times(metadata.get("captures", ()))) if start_time is None else [(0, start_time)]
    for sample_index, capture_time in capture_times or [(0, datetime.now(UTC))]:
        timestamp = Timestamp()
        timestamp.FromDatetime(capture_time.astimezone())
        clock.set_time(sample_index, timestamp)
    return Pacer(recording.sample_rate_hz, is_paced), clock
