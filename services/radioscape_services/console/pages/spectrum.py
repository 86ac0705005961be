"""Endpoints of the Spectrum page: the waterfall, channel occupancy, and classification of uploaded recordings."""

import math
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from flask import Blueprint, Response, request

from radioscape._core.channels import format_channel, get_band
from radioscape.client import Client
from radioscape.errors import InputError
from radioscape.spectrum.occupancy import Occupancy, summarize_occupancy
from radioscape.spectrum.recording import open_recording, write_annotations
from radioscape.spectrum.recording.metadata import META_SUFFIX, is_true
from radioscape.spectrum.recording.raw_files import PORTAPACK_TYPES
from radioscape.spectrum.results import generate_annotations
from radioscape.v1.classifier_pb2 import WatchResponse
from radioscape.v1.spectrum_pb2 import Sightings
from radioscape_services.console.pages.spectrum_occupancy import compute_occupancy_history
from radioscape_services.console.platform import SubscriptionPool, get_client, message_to_dict, save_uploads

if TYPE_CHECKING:
    from radioscape_services.console.pages.spectrum_waterfall import View, Waterfall

_MAX_GAPS = 2000
_GAPS_ONLY_BAND_HZ = 0.0, 1.0  # a band filter that excludes every burst; gaps are not filtered

GapBuffer = deque[Sightings]

blueprint = Blueprint("spectrum", __name__)


def _watch_gaps(client: Client, sensor: str) -> Iterator[WatchResponse]:
    return client.watch([sensor], band_hz=_GAPS_ONLY_BAND_HZ, check_names=False)


def _append_gaps(gaps: GapBuffer, response: WatchResponse) -> None:
    gaps.extend(sightings for sightings in response.sightings if sightings.gap)
    while len(gaps) > _MAX_GAPS:
        gaps.popleft()


def _create_waterfall() -> "Waterfall":
    from radioscape_services.console.pages.spectrum_waterfall import Waterfall

    return Waterfall()


_waterfall_subscriptions = SubscriptionPool(
    _create_waterfall,
    lambda client, sensor: client.watch_pictures(sensor),
    lambda waterfall, picture: waterfall.add_picture(picture),
)
_gap_subscriptions = SubscriptionPool(GapBuffer, _watch_gaps, _append_gaps)


@blueprint.get("/sensors")
def list_sensors() -> dict[str, Any]:
    return {"sensors": [message_to_dict(sensor) for sensor in get_client().status().sensors]}


@blueprint.get("/<any(detail, overview):view_name>")
def get_waterfall_view(view_name: str) -> Response:
    """Return the view `view_name`, or status 204 if the waterfall is empty or its version equals `after`."""
    sensor = request.args.get("sensor", "")
    with _gap_subscriptions.lock_state(sensor) as gap_buffer:
        gaps = list(gap_buffer)
    with _waterfall_subscriptions.lock_state(sensor) as waterfall:
        if not waterfall.version or waterfall.version == request.args.get("after"):
            return Response(status=204)
        metadata, pixels = waterfall.render_detail(gaps) if view_name == "detail" else waterfall.render_overview(gaps)
    return _encode_view(metadata, pixels)


@blueprint.get("/occupancy")
def get_occupancy() -> dict[str, Any]:
    return compute_occupancy_history(get_client(), request.args.get("sensor", ""), request.args.get("minutes", 30, int))


@blueprint.post("/classify")
def classify_upload() -> dict[str, Any]:
    with save_uploads() as paths:
        return _classify_recording(get_client(), paths, request.form)


def _encode_view(metadata: "View", pixels: bytes) -> Response:
    """Return a deflated response of one JSON line, `metadata`, followed by `pixels`.

    Noise has no repeated sequences, so Huffman-only coding is both the smallest and the fastest.
    """
    compressor = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)
    body = (
        compressor.compress(orjson.dumps(metadata) + b"\n")
        + compressor.flush(zlib.Z_BLOCK)
        + compressor.compress(pixels)
    )
    return Response(
        body + compressor.flush(), headers={"Content-Encoding": "deflate"}, mimetype="application/octet-stream"
    )


def _classify_recording(client: Client, paths: Sequence[Path], form: Mapping[str, str]) -> dict[str, Any]:
    """Classify the recording in `paths` with the options in `form`; return its occupancy tables and annotations."""
    metadata_paths = [path for path in paths if path.suffix.lower() == META_SUFFIX]
    portapack_stems = {path.stem for path in paths if path.suffix.lower() in PORTAPACK_TYPES}
    paths = [path for path in paths if not (path.suffix.lower() == ".txt" and path.stem in portapack_stems)]
    sources = metadata_paths or paths
    if len(sources) > 1:
        raise InputError("drop one recording at a time: a file, or a SigMF or PortaPack pair")
    recording = open_recording(
        sources[0],
        datatype=form.get("datatype", "").strip() or None,
        sample_rate_hz=_parse_frequency_hz(form, "rate_mhz"),
        center_hz=_parse_frequency_hz(form, "center_mhz"),
        swap_iq=is_true(form.get("swap_iq")),
        variable=form.get("variable", "").strip() or None,
    )
    recording = replace(recording, name=sources[0].name)
    result = client.classify(recording)
    totals, channels = summarize_occupancy(result)
    warning_messages = list(result.notices)
    annotations_file = None
    try:
        path = write_annotations(recording, generate_annotations(result))
        annotations_file = {"name": path.name, "text": path.read_text("utf-8")}
    except InputError as error:  # the occupancy tables are still returned
        warning_messages.append(str(error))
    return {
        "name": result.name,
        "duration_s": result.duration_s,
        "sample_rate_hz": result.sample_rate_hz,
        "simulated": result.simulated,
        "is_covered": bool(result.models),
        "labels": result.labels,
        "notices": [message.replace(f"{sources[0].parent}/", "") for message in warning_messages],
        "totals": _convert_occupancy_rows(totals, result.technologies),
        "channels": [
            row | {"channel_name": _format_row_channel(row)}
            for row in _convert_occupancy_rows(channels, result.technologies)
        ],
        "annotations": annotations_file,
    }


def _parse_frequency_hz(form: Mapping[str, str], name: str) -> float | None:
    try:
        return float(form[name]) * 1e6 if form.get(name) else None
    except ValueError:
        raise InputError(f"{name} must be a number") from None


def _convert_occupancy_rows(table: Occupancy, technologies: Sequence[str]) -> list[dict[str, Any]]:
    column_names = table.dtype.names or ()
    return [
        {name: value if math.isfinite(value) else None for name, value in zip(column_names, row, strict=True)}
        | {"technology": technologies[row[column_names.index("technology")]]}
        for row in table.tolist()
    ]


def _format_row_channel(row: Mapping[str, Any]) -> str | None:
    if row["channel"] is None:
        return None
    return format_channel(row["technology"], int(row["channel"]), get_band(row["center_hz"]))
