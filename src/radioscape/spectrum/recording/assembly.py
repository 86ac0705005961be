"""Assembly of a validated `Recording` from a dataset and SigMF metadata, to which every format is converted first."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

from radioscape.errors import InputError
from radioscape.spectrum.recording.metadata import (
    Fields,
    coerce_count,
    find_geolocation,
    get_count_field,
    get_number_field,
    has_unreadable_edge,
    is_true,
    normalize_annotations,
    parse_capture_times,
    to_annotation,
)
from radioscape.spectrum.recording.plausibility import check_samples
from radioscape.spectrum.recording.storage import (
    Dataset,
    Datatype,
    SampleLayout,
    SampleSpan,
    is_real_datatype,
    parse_datatype,
    prefix_block_errors,
)
from radioscape.spectrum.recording.types import Annotation, Block, Recording, SigmfSource

MAX_CHANNELS = 1024
MAX_HASHED_BYTES = 8 << 30  # SHA-512 delays opening by 1 to 2 s per GiB
_HASH_BLOCK_BYTES = 1 << 23
SAMPLE_BITS_KEY = "radioscape:sample_bits"  # in global metadata: 24 if that many low bits of a ci32 are full scale


@dataclass(frozen=True)
class CaptureLayout:
    """The positions of SigMF captures in a dataset. The spans cover the samples that are present."""

    spans: tuple[SampleSpan, ...]
    captures: list[Fields]  # sorted, with indices relative to the dataset's first sample
    first_index: int  # the metadata's index of that sample
    truncation_reason: str  # empty if the dataset is complete


def locate_captures(metadata: Fields, size_bytes: int, frame_bytes: int) -> CaptureLayout:
    """Locate the captures of `metadata` in a dataset of `size_bytes`, with `frame_bytes` per sample of all channels."""
    captures = _sort_captures(metadata["captures"] or [{}])
    header_sizes_bytes = [get_count_field(capture, "core:header_bytes") or 0 for capture in captures]
    end_byte = size_bytes - (get_count_field(metadata["global"], "core:trailing_bytes") or 0)
    total_sample_count, remainder_bytes = divmod(end_byte - sum(header_sizes_bytes), frame_bytes)
    if total_sample_count < 0:
        raise InputError(f"truncated: {size_bytes:,} bytes is less than the header and trailing bytes alone")
    if total_sample_count == 0:
        raise InputError(
            "truncated: it holds less than one sample" if remainder_bytes else "empty: it holds no samples"
        )

    first_index = _resolve_first_index(metadata["global"], captures[0]["core:sample_start"], total_sample_count)
    captures = [capture | {"core:sample_start": capture["core:sample_start"] - first_index} for capture in captures]
    starts = [capture["core:sample_start"] for capture in captures]
    truncation_reason = ""
    if starts[-1] > total_sample_count:
        truncation_reason = f"a capture starts at sample {starts[-1]:,}, but there are only {total_sample_count:,}"
    elif remainder_bytes:
        truncation_reason = f"it ends {remainder_bytes} bytes into a sample of {frame_bytes}"

    spans: list[SampleSpan] = []
    segment = header_bytes = 0
    previous_center_hz = None
    previous_index_offset = None  # `core:global_index` minus the sample index; a change indicates dropped samples
    bounds = pairwise([0, *starts[1:], total_sample_count])  # any samples before the first capture belong to it
    for index, (capture, capture_header_bytes, (start, end)) in enumerate(
        zip(captures, header_sizes_bytes, bounds, strict=True)
    ):
        frequency_hz = get_number_field(capture, "core:frequency") or 0
        center_hz = frequency_hz if frequency_hz > 0 else None
        global_index = get_count_field(capture, "core:global_index")
        index_offset = (previous_index_offset or 0) if global_index is None else global_index - starts[index]
        if spans and (center_hz != previous_center_hz or index_offset != previous_index_offset):
            segment = spans[-1].segment + 1
        previous_center_hz = center_hz
        previous_index_offset = index_offset
        header_bytes += capture_header_bytes
        start_byte = header_bytes + start * frame_bytes
        span_sample_count = min(end, total_sample_count) - start
        if span_sample_count <= 0:
            continue
        last_span = spans[-1] if spans else None
        if (
            last_span
            and last_span.segment == segment
            and last_span.start_byte + last_span.sample_count * frame_bytes == start_byte
        ):
            spans[-1] = replace(last_span, sample_count=last_span.sample_count + span_sample_count)
        else:
            spans.append(SampleSpan(start_byte, start, span_sample_count, center_hz, segment))
    return CaptureLayout(tuple(spans), captures, first_index, truncation_reason)


def _sort_captures(captures: list[Fields]) -> list[Fields]:
    """Return `captures` sorted by `core:sample_start`, which is derived from `core:length` where it is missing."""
    captures_with_start = []
    next_start: int | None = 0
    for number, capture in enumerate(captures, 1):
        declared_start = get_count_field(capture, "core:sample_start")
        start = next_start if declared_start is None else declared_start
        if start is None:
            raise InputError(f"capture {number} has no core:sample_start")
        length = get_count_field(capture, "core:length")  # SDRangel gives lengths in place of starts
        next_start = None if length is None else start + length
        captures_with_start.append(capture | {"core:sample_start": start})
    return sorted(captures_with_start, key=lambda capture: capture["core:sample_start"])


def _resolve_first_index(global_fields: Fields, first_start: int, total_sample_count: int) -> int:
    """Return the index that the metadata assigns to the dataset's first sample."""
    offset = get_count_field(global_fields, "core:offset")
    if offset is None:
        # IQEngine's converter continues the sample index across files without writing core:offset.
        return first_start if first_start >= total_sample_count else 0
    return offset if first_start >= offset else 0


@dataclass(frozen=True)
class RecordingFormat:
    """Format values from the user's options, a file name or a header. None means unspecified."""

    datatype: Datatype | None = None
    sample_rate_hz: float | None = None
    center_hz: float | None = None


def assemble_recording(
    name: str, dataset: Dataset, metadata: Fields, overrides: RecordingFormat, warnings: tuple[str, ...] = ()
) -> Recording:
    """Validate `dataset` against `metadata` and return its recording. `overrides` takes precedence over `metadata`."""
    global_fields = metadata["global"]
    datatype, channel_count = resolve_sample_format(global_fields, overrides)
    sample_rate_hz = resolve_sample_rate_hz(metadata, overrides)
    capture_layout = locate_captures(metadata, dataset.size_bytes, datatype.sample_bytes * channel_count)
    spans = capture_layout.spans
    if overrides.center_hz is not None:
        if len({span.center_hz for span in spans}) > 1:
            warnings += ("--center replaces the several frequencies that the captures give",)
        spans = tuple(replace(span, center_hz=overrides.center_hz or None) for span in spans)
    layout = SampleLayout(dataset, datatype, channel_count, spans)

    # Checked before the length, since a wrong sample type also makes a complete file appear truncated.
    gain, scale_warnings = check_samples(layout)
    if datatype.name == "ci32_le" and global_fields.get(SAMPLE_BITS_KEY) == 24:
        gain = 2.0**8
    if capture_layout.truncation_reason:
        raise InputError(f"truncated: {capture_layout.truncation_reason}")
    annotation_fields = list(normalize_annotations(metadata["annotations"], capture_layout.first_index))
    annotations = _build_annotations(annotation_fields, capture_layout, layout.sample_count)

    if channel_count > 1:
        warnings += (f"only the first of its {channel_count} channels is read",)
    warnings += scale_warnings + _verify_checksum(dataset, global_fields)
    if skipped_count := len(metadata["annotations"]) - len(annotation_fields):
        warnings += (f"annotations with no usable position are ignored: {skipped_count}",)
    fields_without_edges = (
        fields
        for fields, annotation in zip(annotation_fields, annotations, strict=True)
        if None in (annotation.low_hz, annotation.high_hz)
    )
    if skipped_count := sum(map(has_unreadable_edge, fields_without_edges)):
        warnings += (f"annotations whose frequency edges are not numeric are read without them: {skipped_count}",)
    last_capture = capture_layout.captures[-1]
    if (
        declared_count := last_capture["core:sample_start"] + (coerce_count(last_capture.get("core:length")) or 0)
    ) > layout.sample_count:
        warnings += (f"it holds {layout.sample_count:,} of the {declared_count:,} samples that core:length declares",)

    def iter_blocks(start_sample: int = 0) -> Iterator[Block]:
        return prefix_block_errors(name, layout.iter_blocks(start_sample, gain))

    global_fields = global_fields | {"core:datatype": datatype.name, "core:sample_rate": sample_rate_hz}
    if "core:num_channels" in global_fields:
        global_fields["core:num_channels"] = channel_count
    captures = capture_layout.captures
    if overrides.center_hz is not None:
        captures = [capture | {"core:frequency": overrides.center_hz} for capture in captures]
    return Recording(
        name,
        sample_rate_hz,
        layout.sample_count,
        iter_blocks,
        annotations,
        simulated=is_true(global_fields.get("radioscape:simulated")),
        notices=warnings,
        center_hz=spans[0].center_hz,
        blocks_from=iter_blocks,
        origin=_build_sigmf_source(layout, global_fields, captures, annotation_fields),
        start_time=_find_start_time(captures, sample_rate_hz),
        geolocation=find_geolocation([captures[0], global_fields, *captures[1:]]),
    )


def assemble_with_header(
    name: str,
    dataset: Dataset,
    header: RecordingFormat,
    overrides: RecordingFormat,
    global_fields: Fields | None = None,
    capture_fields: Fields | None = None,
) -> Recording:
    """Assemble a recording whose sample type is fixed by its file's own header."""
    warnings: tuple[str, ...] = ()
    if header.datatype and overrides.datatype not in (None, header.datatype):
        warnings = (f"--datatype is ignored: the file's header states {header.datatype.name}",)
    merged_global_fields = {"core:sample_rate": header.sample_rate_hz or 0} | (global_fields or {})
    capture = ({"core:frequency": header.center_hz} if header.center_hz else {}) | (capture_fields or {})
    metadata = {"global": merged_global_fields, "captures": [capture], "annotations": []}
    return assemble_recording(name, dataset, metadata, replace(overrides, datatype=header.datatype), warnings)


def _verify_checksum(dataset: Dataset, global_fields: Fields) -> tuple[str, ...]:
    """Return a warning if the data does not match `core:sha512`. Cropped recordings often keep a stale one."""
    expected = str(global_fields.get("core:sha512", "")).strip().lower()
    if not re.fullmatch("[0-9a-f]{128}", expected):
        return ()
    if dataset.size_bytes > MAX_HASHED_BYTES:
        return (f"core:sha512 is not verified above {MAX_HASHED_BYTES >> 30} GiB; compare it with sha512sum's output",)
    digest = hashlib.sha512()
    with dataset.open() as read:
        for offset in range(0, dataset.size_bytes, _HASH_BLOCK_BYTES):
            digest.update(read(offset, min(_HASH_BLOCK_BYTES, dataset.size_bytes - offset)).data)
    if digest.hexdigest() == expected:
        return ()
    return (
        f"the data ({dataset.size_bytes:,} bytes) does not match core:sha512: it was truncated or modified after"
        " recording, so samples may be missing",
    )


def _find_start_time(captures: list[Fields], sample_rate_hz: float) -> datetime | None:
    with suppress(OverflowError):
        for start_sample, capture_time in parse_capture_times(captures):
            return capture_time - timedelta(seconds=start_sample / sample_rate_hz)
    return None


def resolve_sample_format(global_fields: Fields, overrides: RecordingFormat) -> tuple[Datatype, int]:
    """Return the sample type and the number of interleaved channels."""
    channel_count = get_count_field(global_fields, "core:num_channels") or 1
    if channel_count > MAX_CHANNELS:
        raise InputError(f"core:num_channels is above the limit of {MAX_CHANNELS}")
    datatype_name = str(global_fields.get("core:datatype", ""))
    if overrides.datatype:
        # Converted WAV files have I and Q as two real channels.
        return overrides.datatype, 1 if channel_count == 2 and is_real_datatype(datatype_name) else channel_count
    if not datatype_name:
        raise InputError("the metadata has no core:datatype; give --datatype")
    return parse_datatype(datatype_name), channel_count


def resolve_sample_rate_hz(metadata: Fields, overrides: RecordingFormat) -> float:
    """Return the overriding sample rate, or else the global one, or else the one that all captures share."""
    if overrides.sample_rate_hz:
        return overrides.sample_rate_hz
    keys = ("core:sample_rate", "sdrangel:sample_rate")
    rates_hz = {
        capture_rate_hz
        for capture in metadata["captures"]
        for key in keys
        if (capture_rate_hz := get_number_field(capture, key))
    }
    if len(rates_hz) > 1:
        raise InputError("the sample rate changes between captures; split the recording where it does")
    rate_hz = get_number_field(metadata["global"], "core:sample_rate") or next(iter(rates_hz), None)
    if rate_hz is None or rate_hz <= 0:
        raise InputError("it states no positive sample rate; give --rate")
    return rate_hz


def _build_annotations(
    annotation_fields: list[Fields], capture_layout: CaptureLayout, sample_count: int
) -> tuple[Annotation, ...]:
    ends = [*(capture["core:sample_start"] for capture in capture_layout.captures[1:]), sample_count]
    annotations = []
    for fields in annotation_fields:
        start = fields["core:sample_start"]
        annotation_sample_count = fields.get("core:sample_count")
        if (
            end := start + (annotation_sample_count or 0)
        ) > sample_count + 1:  # allows for rounding and 1-based indices
            raise InputError(f"truncated: an annotation reaches sample {end:,}, but there are only {sample_count:,}")
        if annotation_sample_count is None:  # the annotation extends to the end of its capture
            annotation_sample_count = max(ends[min(bisect_right(ends, start), len(ends) - 1)] - start, 0)
        annotations.append(to_annotation(fields, annotation_sample_count))
    return tuple(annotations)


def _build_sigmf_source(
    layout: SampleLayout, global_fields: Fields, captures: list[Fields], annotations: list[Fields]
) -> SigmfSource | None:
    """Return the data file with metadata that describes it, or None if SigMF cannot reference the samples."""
    dataset = layout.dataset
    if dataset.path is None or layout.datatype.bits == 24:
        return None
    global_fields = dict(global_fields)
    if offset := global_fields.pop("core:offset", None):
        global_fields["radioscape:original_offset"] = offset  # positions now count from the file's first sample
    trailing_bytes = dataset.path.stat().st_size - dataset.start_byte - dataset.size_bytes
    if dataset.start_byte or trailing_bytes:
        global_fields.pop("core:sha512", None)  # the checksum covers the dataset, not the enclosing file
        global_fields["core:trailing_bytes"] = trailing_bytes + (
            get_count_field(global_fields, "core:trailing_bytes") or 0
        )
        header_bytes = dataset.start_byte + (get_count_field(captures[0], "core:header_bytes") or 0)
        captures = [captures[0] | {"core:header_bytes": header_bytes}, *captures[1:]]
    return SigmfSource(dataset.path, {"global": global_fields, "captures": captures, "annotations": annotations})
