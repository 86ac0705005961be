"""Exactly-once writers: link frames to a site's log, and spectrograms to a work queue."""

import time
from collections.abc import Callable
from itertools import pairwise

import grpc

from radioscape.errors import InputError
from radioscape.rpc.common import check_name
from radioscape.rpc.spectrograms import MAX_IMAGES_PER_BATCH, get_valid_sample_range
from radioscape.rpc.spectrum import SampleClock, decode_center_hz
from radioscape.rpc.tracking import decode_frames, decode_links, decode_nodes, encode_frame_batches
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import MARGIN_COLUMNS
from radioscape.tracking.links import Link
from radioscape.v1.ingest_pb2 import StreamSpectrumResponse
from radioscape.v1.platform_pb2 import Sensor
from radioscape.v1.spectrum_pb2 import GAP_LOST, ImageBatch, QueuedImages, Sightings, Source
from radioscape.v1.tracking_pb2 import FrameBatch, Links, LinkSource, TrackedSite
from radioscape_services.runtime.interceptors import Code, RateLimiter, StatusError
from radioscape_services.runtime.store import Command, Redis
from radioscape_services.runtime.telemetry import SAMPLES
from radioscape_services.storage.networks import FRAMES, MAX_ENTRY_FRAMES, NetworkStore, compress_links
from radioscape_services.storage.records import build_missing_site_error
from radioscape_services.storage.spectrum import PREFIX, SpectrumStore

_FRAME_INDEX_LIMIT = 2**40
_POLL_INTERVAL_S = 0.02
_STREAM_POSITION_TTL_S = 86_400  # a stream that resumes within this time stores no duplicates


class LinkWriter:
    """A writer of one stream's frames to its site's log. It calls `raise_if_cancelled` before every wait."""

    def __init__(
        self, networks: NetworkStore, source: LinkSource, frames_per_s: float, raise_if_cancelled: Callable[[], None]
    ) -> None:
        check_name("stream_id", source.stream_id)
        source.DiscardUnknownFields()
        if source.nodes:
            decode_nodes(source.nodes)
        self._networks = networks
        self._source = source
        self._raise_if_cancelled = raise_if_cancelled
        self._rate_limiter = RateLimiter(frames_per_s)
        self._is_registered = False
        self._links: tuple[Link, ...] | None = None
        self._compressed_links = b""
        self._node_names = {node.name for node in source.nodes or networks.read(source.site).nodes}
        self.stored_frame = networks.get_stored_frame(source)

    def set_links(self, message: Links) -> None:
        message.DiscardUnknownFields()
        links = decode_links(message)
        for link in links:
            if unknown_nodes := {link.sender, link.receiver} - self._node_names:
                raise InputError(
                    f"the link {link} has the node {min(unknown_nodes)!r}, which is not among the site's nodes"
                )
        self._links = links
        self._compressed_links = compress_links(message)

    def write(self, batch: FrameBatch) -> None:
        frames = decode_frames(batch, self._links)
        if not 0 <= batch.start_frame < _FRAME_INDEX_LIMIT:
            raise InputError(f"start_frame must be from 0 to 2^40, not {batch.start_frame}")
        duplicate_count = max(self.stored_frame - batch.start_frame, 0)
        for entry_batch in encode_frame_batches(
            frames[duplicate_count:], MAX_ENTRY_FRAMES, batch.start_frame + duplicate_count
        ):
            while delay_s := self._rate_limiter.acquire_tokens(token_count=len(entry_batch.time_s)):
                self._wait(delay_s)
            self._append(entry_batch)

    def _append(self, batch: FrameBatch) -> None:
        site_name = self._source.site
        frame_count = len(batch.time_s)
        lost_count = batch.start_frame - self.stored_frame if self.stored_frame else 0
        if not self._is_registered:
            self._register_nodes()
        while (
            status := self._networks.append(self._source, self.stored_frame, self._compressed_links, batch, lost_count)
        ) == b"full":
            self._wait(_POLL_INTERVAL_S)
        if status == b"gone":
            raise build_missing_site_error(site_name)
        if status == b"busy":
            raise _build_site_busy_error(site_name)
        if status == b"moved":
            raise StatusError(Code.ABORTED, "another call is writing this stream")
        self.stored_frame = batch.start_frame + frame_count
        FRAMES.labels("shed" if status == b"shed" else "ingested").inc(frame_count)
        if lost_count:
            FRAMES.labels("lost").inc(lost_count)

    def _register_nodes(self) -> None:
        """Store the nodes. This runs only with the first frames, so that a rejected stream changes nothing."""
        source = self._source
        if self._networks.get_active_stream(source.site) not in ("", source.stream_id):
            raise _build_site_busy_error(source.site)

        def set_nodes(site: TrackedSite, _: Redis) -> bytes:
            del site.nodes[:]
            site.nodes.extend(source.nodes)
            return b""

        if source.nodes:
            self._networks.update(source.site, "", set_nodes, may_create=True)
        self._is_registered = True

    def _wait(self, delay_s: float) -> None:
        self._raise_if_cancelled()
        time.sleep(min(delay_s, 1))


def _build_site_busy_error(site: str) -> StatusError:
    return StatusError(Code.RESOURCE_EXHAUSTED, f"another stream is sending to the site {site}", 1)


class SpectrumWriter:
    """A writer that queues one stream's images and advances its position atomically, by compare-and-set."""

    def __init__(self, spectrum: SpectrumStore, source: Source) -> None:
        self._key = f"{PREFIX}stream:{check_name('sensor', source.sensor)}:{check_name('stream_id', source.stream_id)}"
        source.DiscardUnknownFields()
        self.source = source
        self.geometry = select_geometry(source.sample_rate_hz)
        self._spectrum = spectrum
        self._queue = spectrum.live_queue if source.live else spectrum.recorded_queue
        self._queue_bytes = self._queue.max_bytes  # forces the first capacity check to query Redis
        self._clock = SampleClock(source.sample_rate_hz)
        spectrum.register_sensor(source.sensor)
        self._position: bytes = spectrum.store.get(self._key) or b""

    @property
    def stored_sample(self) -> int | None:
        return int(self._position.split()[0]) if self._position else None

    @property
    def resume_sample(self) -> int:
        return int(self._position.split()[1]) if self._position else 0

    def build_acknowledgement(self) -> StreamSpectrumResponse:
        return StreamSpectrumResponse(stored_sample=self.stored_sample or 0, resume_sample=self.resume_sample)

    def set_ended(self, has_ended: bool) -> None:
        """Record whether the sender has closed the stream, unless it has stored nothing."""
        if self._position:
            self._spectrum.set_ended(self.source, has_ended)

    def has_queue_capacity(self) -> bool:
        if self._queue.may_shed:
            return True
        if self._queue_bytes >= self._queue.max_bytes:
            self._queue_bytes = self._queue.get_size_bytes()
        return self._queue_bytes < self._queue.max_bytes

    def write(self, batch: ImageBatch, needs_context: bool) -> None:
        """Queue the images of `batch` that are not stored yet, and publish a gap if earlier samples are missing."""
        if not 1 <= len(batch.images) <= MAX_IMAGES_PER_BATCH:
            raise InputError(f"a batch must contain 1 to {MAX_IMAGES_PER_BATCH} images, got {len(batch.images)}")
        sample_ranges = [get_valid_sample_range(image, self.geometry) for image in batch.images]
        stored_sample = self.stored_sample
        if any(previous[1] != current[0] for previous, current in pairwise(sample_ranges)):
            raise InputError("the images of a batch must be contiguous")
        duplicate_count = sum(end_sample <= (stored_sample or 0) for _, end_sample in sample_ranges)
        if duplicate_count == len(sample_ranges):
            return
        start_sample = sample_ranges[duplicate_count][0]
        end_sample = sample_ranges[-1][1]
        if start_sample < (stored_sample or 0):
            raise InputError(
                f"an image that starts at sample {start_sample} overlaps the stream's stored position, {stored_sample}"
            )

        self._clock.set_time(batch.images[0].start_sample, batch.start_time if batch.HasField("start_time") else None)
        tuned_hz = decode_center_hz(batch)
        sightings = Sightings(
            source=self.source,
            start_sample=start_sample,
            end_sample=end_sample,
            start_time=self._clock.get_time(start_sample),
            center_hz=tuned_hz,
        )
        needs_margin = needs_context and batch.images[-1].HasField("own_end_column")
        position = b"%d %d" % (end_sample, end_sample - needs_margin * MARGIN_COLUMNS * self.geometry.column_samples)
        commands: list[Command] = [("SET", self._key, position, "EX", _STREAM_POSITION_TTL_S)]
        commands += self._spectrum.build_activity_commands(
            Sensor(source=self.source, center_hz=tuned_hz, stored_sample=end_sample)
        )
        lost_count = 0 if stored_sample is None else start_sample - stored_sample
        if lost_count:
            gap = Sightings(
                source=self.source, start_sample=start_sample - lost_count, end_sample=start_sample, gap=GAP_LOST
            )
            gap.start_time.CopyFrom(self._clock.get_time(start_sample - lost_count))
            commands.append(self._spectrum.sightings.build_append_command(gap.SerializeToString()))

        payload = QueuedImages(stretch=sightings, images=batch.images[duplicate_count:]).SerializeToString()
        guard = self._key, self._position
        size_bytes = self._queue.put(payload, sightings.SerializeToString(), guard, commands, self.source.sensor)
        if size_bytes is None:
            raise StatusError(grpc.StatusCode.ABORTED, "another call is writing this stream")
        self._position = position
        self._queue_bytes = size_bytes
        SAMPLES.labels("ingested").inc(end_sample - start_sample)
        SAMPLES.labels("lost").inc(lost_count)
