"""Spectrograms for live display. They use Redis Pub/Sub, so they take no space in Redis's memory or append-only log."""

import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress

import redis

from radioscape.rpc.spectrograms import encode_picture
from radioscape.v1.classifier_pb2 import Picture
from radioscape.v1.spectrum_pb2 import QueuedImages
from radioscape_services.runtime.interceptors import RateLimiter
from radioscape_services.runtime.result_streams import HEARTBEAT_S
from radioscape_services.runtime.store import Command, Redis
from radioscape_services.storage.spectrum import PREFIX

_CHANNEL_PREFIX = PREFIX + "pictures:"
_MAX_MESSAGES_PER_S = 100  # per sensor: above a live radio's rate, and below that of an unpaced recording
_MAX_BUFFERED_MESSAGES = 8
_POLL_TIMEOUT_S = 0.5


class SpectrogramPublisher:
    """Publishes the spectrograms of sensors that have subscribers, at a limited rate. It is thread-safe."""

    def __init__(self, store: Redis) -> None:
        self._store = store
        self._rate_limiters = dict[str, RateLimiter]()

    def refresh_subscriptions(self) -> None:
        """Update the set of sensors with subscribers. Call it about once a second, from outside the workers."""
        with suppress(redis.RedisError):
            sensors = (
                name.decode().removeprefix(_CHANNEL_PREFIX)
                for name in self._store.pubsub_channels(_CHANNEL_PREFIX + "*")
            )
            self._rate_limiters = {
                sensor: self._rate_limiters.get(sensor) or RateLimiter(_MAX_MESSAGES_PER_S) for sensor in sensors
            }

    def build_commands(self, queued_images: QueuedImages) -> list[Command]:
        sensor = queued_images.stretch.source.sensor
        if (rate_limiter := self._rate_limiters.get(sensor)) is None or rate_limiter.acquire_tokens():
            return []
        return [
            (
                "PUBLISH",
                _CHANNEL_PREFIX + sensor,
                encode_picture(queued_images.stretch, queued_images.images).SerializeToString(),
            )
        ]


def subscribe_spectrograms(store: Redis, sensor: str) -> Generator[Picture | None, None, None]:
    """Yield the spectrograms of `sensor`, and None at the start and after each `HEARTBEAT_S` without one.

    A thread drains the subscription, so that Redis does not buffer messages for a slow client.
    """
    buffer = deque[bytes | Exception](maxlen=_MAX_BUFFERED_MESSAGES)
    condition = threading.Condition()
    stop_event = threading.Event()

    def enqueue_item(item: bytes | Exception) -> None:
        with condition:
            buffer.append(item)
            condition.notify()

    def read_subscription() -> None:
        try:
            with store.pubsub(ignore_subscribe_messages=True) as subscription:
                subscription.subscribe(_CHANNEL_PREFIX + sensor)
                while not stop_event.is_set():
                    if message := subscription.get_message(timeout=_POLL_TIMEOUT_S):
                        enqueue_item(message["data"])
        except Exception as error:
            enqueue_item(error)

    threading.Thread(target=read_subscription, daemon=True).start()
    try:
        yield None
        while True:
            with condition:
                item = buffer.popleft() if condition.wait_for(lambda: buffer, HEARTBEAT_S) else None
            if isinstance(item, Exception):
                raise item
            yield None if item is None else Picture.FromString(item)
    finally:
        stop_event.set()
