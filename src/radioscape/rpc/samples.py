"""Protobuf framing of I/Q samples with minimal copying.

The protobuf library would copy the samples three times on each side, which costs more than classifying them. This
module frames that one field in standard wire format, and the library handles the other fields.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from radioscape.errors import InputError
from radioscape.rpc.common import CHUNK_BYTES
from radioscape.rpc.spectrum import check_sample_index, decode_center_hz
from radioscape.spectrum.recording.storage import swap_components
from radioscape.spectrum.recording.types import Block
from radioscape.v1 import spectrum_pb2
from radioscape.v1.classifier_pb2 import ClassifyRequest
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest
from radioscape.v1.spectrum_pb2 import IqChunk

SampleBuffer = bytes | memoryview
_Request = TypeVar("_Request", ClassifyRequest, StreamSpectrumRequest)
_CHUNK_TAG = b"\x12"  # field 2, length-delimited: `iq` in both request types
_SAMPLES_TAG = b"\x0a"  # field 1, length-delimited: `IqChunk.samples`
_DTYPES_BY_SAMPLE_TYPE: dict[spectrum_pb2.SampleType.ValueType, np.dtype[Any]] = {
    spectrum_pb2.SAMPLE_TYPE_INT8: np.dtype("i1"),
    spectrum_pb2.SAMPLE_TYPE_UINT8: np.dtype("u1"),
    spectrum_pb2.SAMPLE_TYPE_INT16: np.dtype("<i2"),
    spectrum_pb2.SAMPLE_TYPE_FLOAT32: np.dtype("<f4"),
}
_SAMPLE_TYPES_BY_DTYPE = {dtype: value for value, dtype in _DTYPES_BY_SAMPLE_TYPE.items()}


def split_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Split `blocks` into views that each fit in one message."""
    for block in blocks:
        chunk_sample_count = 2 * CHUNK_BYTES // (2 * block.pairs.itemsize)
        for start in range(0, len(block.pairs), chunk_sample_count):
            yield Block(
                block.pairs[start : start + chunk_sample_count],
                block.start_sample + start,
                block.center_hz,
                block.segment,
            )


def encode_iq_request(block: Block, start_time: Timestamp | None = None) -> bytes:
    """Serialize `block` as a `ClassifyRequest` or `StreamSpectrumRequest`, which have the same encoding."""
    other_fields = IqChunk(
        sample_type=_SAMPLE_TYPES_BY_DTYPE[block.pairs.dtype],
        start_sample=block.start_sample,
        center_hz=block.center_hz,
        segment=block.segment,
        start_time=start_time,
    ).SerializeToString()
    samples_bytes = block.pairs.nbytes
    samples_header = _SAMPLES_TAG + _encode_varint(samples_bytes)
    return b"".join(
        [
            _CHUNK_TAG,
            _encode_varint(len(samples_header) + samples_bytes + len(other_fields)),
            samples_header,
            block.pairs.data,
            other_fields,
        ]
    )


def decode_iq_request(request_type: type[_Request], data: bytes) -> tuple[_Request, SampleBuffer]:
    """Return the request and its samples, which are a view of `data` if they are the first field, as is standard."""
    if data[:1] == _CHUNK_TAG:
        chunk_bytes, chunk_start = _decode_varint(data, 1)
        samples_bytes, start = _decode_varint(data, chunk_start + 1)
        has_samples_first = data[chunk_start : chunk_start + 1] == _SAMPLES_TAG
        if has_samples_first and start + samples_bytes <= chunk_start + chunk_bytes == len(data):
            chunk = IqChunk.FromString(data[start + samples_bytes :])
            # The last occurrence of a field takes precedence, and a small view would retain a large buffer.
            if not chunk.samples and 2 * samples_bytes > len(data):
                return request_type(iq=chunk), memoryview(data)[start : start + samples_bytes]
    request = request_type.FromString(data)
    return request, request.iq.samples


def decode_blocks(chunks: Iterable[tuple[IqChunk, SampleBuffer]], from_sample: int = 0) -> Iterator[Block]:
    """Validate `chunks` and yield them as blocks, skipping the retransmitted samples before `from_sample`."""
    first_type = None
    end_sample = 0
    for chunk, samples in chunks:
        first_type = first_type or chunk.sample_type
        if chunk.sample_type not in _DTYPES_BY_SAMPLE_TYPE or chunk.sample_type != first_type:
            raise InputError("sample_type must be set, and the same in every chunk")
        dtype = _DTYPES_BY_SAMPLE_TYPE[chunk.sample_type]
        sample_bytes = 2 * dtype.itemsize
        if len(samples) % sample_bytes:
            raise InputError(f"the size of samples must be a multiple of {sample_bytes} bytes, got {len(samples)}")
        if check_sample_index(chunk.start_sample) < end_sample:
            raise InputError(f"start_sample is {chunk.start_sample}, but the previous chunk ended at {end_sample}")
        start_sample = max(chunk.start_sample, from_sample)
        end_sample = chunk.start_sample + len(samples) // sample_bytes
        iq_samples = np.frombuffer(samples, dtype).reshape(-1, 2)[start_sample - chunk.start_sample :]
        if len(iq_samples):
            if chunk.swap_iq:
                iq_samples = swap_components(iq_samples)
            yield Block(iq_samples, start_sample, decode_center_hz(chunk), chunk.segment)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the next offset, which exceeds `len(data)` if the varint is invalid."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 5]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    return 0, len(data) + 1
