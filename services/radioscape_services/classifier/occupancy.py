"""Channel occupancy history, stored as one Redis hash per sensor and minute.

A channel's fields are KIND:CHANNEL:TECHNOLOGY@BAND, or KIND::TECHNOLOGY if its number is unknown. Release 0.1.0 stored
no @BAND, which is then inferred from the minute's tunings.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from prometheus_client import Counter

from radioscape._core.channels import (
    WIDTH_HZ,
    format_channel_id,
    get_band,
    get_channel_centers_hz,
    get_channel_plan,
    is_channel_observed,
)
from radioscape.errors import InputError
from radioscape.perception.tuner import USABLE_FRACTION, get_usable_width_hz
from radioscape.rpc.common import CHUNK_BYTES, check_name, decode_timestamp, encode_timestamp
from radioscape.v1.classifier_pb2 import GetOccupancyRequest, GetOccupancyResponse, OccupancyMinute
from radioscape.v1.spectrum_pb2 import Burst, Sightings
from radioscape_services.runtime.store import Command, Redis
from radioscape_services.runtime.telemetry import get_origin_labels
from radioscape_services.storage.spectrum import PREFIX

_RETENTION_S = 86_400
_TUNING_PREFIX = "tuning "
_MINUTE_NS = 60 * 10**9
_PAGE_MINUTES = 240
_MAX_QUERY_MINUTES = 1440
_ChannelKey = tuple[str, int | None, str]  # technology, number and band

OBSERVED = Counter("radioscape_observed_seconds", "Air time classified, over all sensors.", ["source", "data"])
BUSY = Counter(
    "radioscape_busy_seconds", "Air time in which a channel was in use.", ["technology", "channel", "source", "data"]
)
IN_VIEW = Counter(
    "radioscape_in_view_seconds",
    "Air time in which a channel's center was in the observed band: the total, and the busy part.",
    ["technology", "channel", "part", "source", "data"],
)


def compute_increments(sightings: Sightings) -> dict[str, float]:
    """Return the increment of each hash field. Times are in microseconds, so that the stored integer sums are exact."""
    source = sightings.source
    increments: dict[str, float] = {}
    increments["observed"] = (sightings.end_sample - sightings.start_sample) / source.sample_rate_hz * 1e6
    increments["simulated"] = source.simulated
    center_mhz = round(sightings.center_hz / 1e6)  # rounded, to bound the number of hash fields
    rate_hz = round(source.sample_rate_hz)
    usable_hz = get_usable_width_hz(rate_hz, source.bandwidth_hz)
    if center_mhz:
        bandwidth_suffix = f" {round(usable_hz)}" if usable_hz < USABLE_FRACTION * rate_hz else ""
        increments[f"{_TUNING_PREFIX}{center_mhz} {rate_hz}{bandwidth_suffix}"] = increments["observed"]
    channels: dict[_ChannelKey, list[Burst]] = defaultdict(list)
    for burst in sightings.bursts:
        if burst.HasField("channel"):
            channels[burst.technology, burst.channel, get_band((burst.low_hz + burst.high_hz) / 2)].append(burst)
        else:
            channels[burst.technology, None, ""].append(burst)
    for (technology, channel, band), bursts in channels.items():
        busy_s = busy_until_s = 0.0
        for burst in bursts:
            start_s = burst.start_s
            if (end_s := start_s + burst.duration_s) > busy_until_s:
                busy_s = busy_s + end_s - max(start_s, busy_until_s)
                busy_until_s = end_s
        suffix = f":{technology}" if channel is None else f"{channel}:{technology}@{band}"
        increments[f"busy:{suffix}"] = busy_s * 1e6
        increments[f"bursts:{suffix}"] = sum(not burst.continued for burst in bursts)
        if channel is not None and not is_channel_observed(technology, channel, band, center_mhz * 1e6, usable_hz):
            increments[f"edge:{suffix}"] = busy_s * 1e6
    return increments


def build_increment_commands(sightings: Sightings, increments: dict[str, float]) -> Iterator[Command]:
    """Yield the Redis commands that add `increments` to the hash of the minute in which `sightings` starts."""
    key = _build_hash_key(sightings.source.sensor, sightings.start_time.seconds // 60)
    yield from (("HINCRBY", key, field, round(amount)) for field, amount in increments.items() if round(amount))
    yield "EXPIRE", key, _RETENTION_S


def update_metrics(sightings: Sightings, increments: dict[str, float]) -> None:
    labels = get_origin_labels(sightings.source.live, sightings.source.simulated)
    observed_s = increments["observed"] / 1e6
    OBSERVED.labels(*labels).inc(observed_s)
    for field, amount in increments.items():
        if field.startswith("busy:"):
            suffix = field.removeprefix("busy:")
            technology, channel, band = _parse_channel_key(suffix)
            channel_id = "unknown" if channel is None else format_channel_id(channel, band)
            BUSY.labels(technology, channel_id, *labels).inc(max(amount, 0) / 1e6)
            if channel is not None and f"edge:{suffix}" not in increments:
                IN_VIEW.labels(technology, channel_id, "busy", *labels).inc(max(amount, 0) / 1e6)
        elif field.startswith(_TUNING_PREFIX):
            for counter in _get_observed_channel_counters(field, *labels):
                counter.inc(observed_s)


@lru_cache(1024)
def _get_observed_channel_counters(tuning: str, *labels: str) -> list[Counter]:
    center_hz, rate_hz, bandwidth_hz = _parse_tuning_field(tuning)
    return [
        IN_VIEW.labels(technology, format_channel_id(channel, get_band(channel_hz)), "all", *labels)
        for technology in WIDTH_HZ
        for channel_hz, channel in get_channel_plan(technology).items()
        if is_channel_observed(
            technology, channel, get_band(channel_hz), center_hz, get_usable_width_hz(rate_hz, bandwidth_hz)
        )
    ]


def read_history(store: Redis, request: GetOccupancyRequest) -> GetOccupancyResponse:
    end_ns = decode_timestamp(request.end_time) if request.HasField("end_time") else time.time_ns()
    start_ns = decode_timestamp(request.start_time) if request.HasField("start_time") else end_ns - 60 * _MINUTE_NS
    if not 0 <= end_ns - start_ns <= (_MAX_QUERY_MINUTES + 5) * _MINUTE_NS:  # the client read its clock earlier
        raise InputError("the end time must be after the start time, by at most a day")
    minutes = range(start_ns // _MINUTE_NS, -(-end_ns // _MINUTE_NS))
    pipeline = store.pipeline(False)
    for minute in minutes[:_PAGE_MINUTES]:
        pipeline.hgetall(_build_hash_key(check_name("sensor", request.sensor), minute))
    minute_messages = list[OccupancyMinute]()
    size_bytes = 0
    remaining_minutes = minutes
    for minute, fields in zip(minutes, pipeline.execute(), strict=False):
        if size_bytes > CHUNK_BYTES:  # a wide sweep has many tunings
            break
        if fields:
            minute_messages.append(_decode_minute(minute, fields))
            size_bytes += minute_messages[-1].ByteSize()
        remaining_minutes = remaining_minutes[1:]
    return GetOccupancyResponse(
        minutes=minute_messages,
        next_start_time=encode_timestamp(remaining_minutes[0] * _MINUTE_NS) if remaining_minutes else None,
    )


def _build_hash_key(sensor: str, minute: int) -> str:
    return f"{PREFIX}occupancy:{sensor}:{minute}"


def _decode_minute(minute: int, fields: dict[bytes, bytes]) -> OccupancyMinute:
    totals = defaultdict(int, {name.decode(): int(amount) for name, amount in fields.items()})
    message = OccupancyMinute(start_time=encode_timestamp(minute * _MINUTE_NS), observed_s=totals["observed"] / 1e6)
    message.simulated = bool(totals["simulated"])
    for name in sorted(name for name in totals if name.startswith(_TUNING_PREFIX)):
        center_hz, rate_hz, bandwidth_hz = _parse_tuning_field(name)
        message.tunings.add(
            center_hz=center_hz, sample_rate_hz=rate_hz, bandwidth_hz=bandwidth_hz, observed_s=totals[name] / 1e6
        )
    rows: dict[_ChannelKey, OccupancyMinute.Channel] = {}
    for suffix in {name.partition(":")[2] for name in totals} - {""}:
        technology, channel, band = _parse_channel_key(suffix)
        if channel is not None and not band:
            band = _infer_band(technology, channel, message)
        row = rows.setdefault(
            (technology, channel, band), OccupancyMinute.Channel(technology=technology, channel=channel, band=band)
        )
        row.bursts += totals[f"bursts:{suffix}"]
        row.busy_s += totals[f"busy:{suffix}"] / 1e6
        row.edge_busy_s += totals[f"edge:{suffix}"] / 1e6
    message.channels.extend(sorted(rows.values(), key=lambda row: (row.technology, row.channel, row.band)))
    return message


def _parse_tuning_field(field: str) -> tuple[float, float, float]:
    """Return the center frequency, sample rate and filter bandwidth in Hz. The bandwidth is 0 if it was not stored."""
    center_mhz, rate_hz, *bandwidth_hz = map(int, field.removeprefix(_TUNING_PREFIX).split())
    return center_mhz * 1e6, rate_hz, bandwidth_hz[0] if bandwidth_hz else 0


def _parse_channel_key(suffix: str) -> _ChannelKey:
    channel, _, technology = suffix.partition(":")
    if not channel:
        return technology, None, ""
    technology, _, band = technology.partition("@")
    return technology, int(channel), band


def _infer_band(technology: str, channel: int, minute: OccupancyMinute) -> str:
    """Return the only band in which the minute's tunings could receive this channel number, or "" if ambiguous."""
    bands = list(get_channel_centers_hz(technology, channel))
    if len(bands) > 1:
        observed_bands_hz = [
            (tuning.center_hz, tuning.sample_rate_hz + WIDTH_HZ[technology]) for tuning in minute.tunings
        ]
        bands = [
            band
            for band in bands
            if any(
                is_channel_observed(technology, channel, band, *observed_band_hz)
                for observed_band_hz in observed_bands_hz
            )
        ]
    return bands[0] if len(bands) == 1 else ""
