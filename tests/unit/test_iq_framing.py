"""The manual framing of I/Q samples agrees with the protobuf library in encoding and decoding."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from radioscape.rpc.samples import decode_blocks, decode_iq_request, encode_iq_request
from radioscape.spectrum.recording import Block
from radioscape.v1.classifier_pb2 import ClassifyRequest
from radioscape.v1.ingest_pb2 import StreamSpectrumRequest
from radioscape.v1.spectrum_pb2 import SAMPLE_TYPE_INT8, IqChunk


@given(st.integers(1, 40_000), st.sampled_from(["i1", "u1", "i2", "f4"]), st.integers(0, 2**50), st.booleans())
def test_block_round_trips_and_matches_protobuf_encoding(sample_count, sample_type, start_sample, is_tuned):
    block = Block(
        np.arange(2 * sample_count).astype(sample_type).reshape(-1, 2), start_sample, 2.4e9 if is_tuned else None, 3
    )
    data = encode_iq_request(block)
    for request_type in (ClassifyRequest, StreamSpectrumRequest):
        assert request_type.FromString(data).SerializeToString() == data
        request, samples = decode_iq_request(request_type, data)
        (decoded_block,) = decode_blocks([(request.iq, samples)])
        np.testing.assert_array_equal(decoded_block.pairs, block.pairs, strict=True)
        assert (decoded_block.start_sample, decoded_block.center_hz, decoded_block.segment) == (
            start_sample,
            block.center_hz,
            3,
        )


@given(st.binary(max_size=6), st.binary(max_size=6), st.integers(0, 12), st.integers(0, 8))
def test_decoding_of_arbitrary_bytes_matches_protobuf(samples, other_fields, chunk_size, samples_size):
    valid_header = bytes([0x12, 2 + len(samples) + len(other_fields), 0x0A, len(samples)])
    for data in (
        valid_header + samples + other_fields,
        bytes([0x12, chunk_size, 0x0A, samples_size]) + samples + other_fields,
        b"\x12" + other_fields,
    ):
        try:
            expected = ClassifyRequest.FromString(data)
        except DecodeError:
            with pytest.raises(DecodeError):
                decode_iq_request(ClassifyRequest, data)
        else:
            request, decoded_samples = decode_iq_request(ClassifyRequest, data)
            assert (bytes(decoded_samples), request.iq.start_sample) == (expected.iq.samples, expected.iq.start_sample)


def test_swap_iq_field_exchanges_components():
    chunk = IqChunk(samples=bytes([1, 2, 3, 4]), sample_type=SAMPLE_TYPE_INT8, swap_iq=True)
    request, samples = decode_iq_request(ClassifyRequest, ClassifyRequest(iq=chunk).SerializeToString())
    (block,) = decode_blocks([(request.iq, samples)])
    assert block.pairs.tolist() == [[2, 1], [4, 3]]
