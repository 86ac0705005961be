"""The Redis schema shared by ingest and the classifiers: spectrogram queues, sightings and the sensor registry."""

import time
from collections.abc import Sequence

import grpc

from radioscape.v1.platform_pb2 import Sensor
from radioscape.v1.spectrum_pb2 import Source
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.queues import WorkQueue
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import Command, Redis

PREFIX = "{radioscape:spectrum}:"
_SENSORS_KEY = PREFIX + "sensors"
_LAST_SEEN_KEY = PREFIX + "sensors:heard"
SENSOR_TTL_S = 86_400
_EVICTION_IDLE_S = 600
_REGISTER_SENSOR_SCRIPT = """
local last_seen, sensors = KEYS[1], KEYS[2]
local name, now_s, max_sensors, eviction_idle_s = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
if not redis.call('ZSCORE', last_seen, name) and redis.call('ZCARD', last_seen) >= max_sensors then
  local oldest = redis.call('ZRANGE', last_seen, 0, 0, 'WITHSCORES')
  if now_s - oldest[2] < eviction_idle_s then return 0 end
  redis.call('ZREM', last_seen, oldest[1])
  redis.call('HDEL', sensors, oldest[1])
end
redis.call('ZADD', last_seen, now_s, name)
return 1
"""


def _get_ended_key(source: Source) -> str:
    return f"{PREFIX}stream:{source.sensor}:{source.stream_id}:ended"


class SpectrumStore:
    def __init__(self, store: Redis, settings: Settings) -> None:
        self.store = store
        self._max_sensors = settings.max_sensors
        self._register_script = store.register_script(_REGISTER_SENSOR_SCRIPT)
        self.sightings = ResultStream(
            store, PREFIX, "sightings", settings.kept_sightings, round(settings.kept_sightings_mb * 1e6)
        )
        self.live_queue = WorkQueue(store, "images-live", self.sightings, round(settings.live_queue_mb * 1e6), True)
        self.recorded_queue = WorkQueue(
            store, "images-recorded", self.sightings, round(settings.recorded_queue_mb * 1e6), False
        )
        self.queues = [self.live_queue, self.recorded_queue]
        self.result_streams = [self.sightings]

    def register_sensor(self, sensor: str) -> None:
        """Register `sensor`. At the limit, it evicts a sensor that has been idle for ten minutes, or is rejected."""
        if not self._register_script(
            [_LAST_SEEN_KEY, _SENSORS_KEY], [sensor, time.time(), self._max_sensors, _EVICTION_IDLE_S]
        ):
            message = f"there are already {self._max_sensors} sensors; RADIOSCAPE_MAX_SENSORS raises the limit"
            raise StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)

    def build_activity_commands(self, sensor: Sensor) -> list[Command]:
        name = sensor.source.sensor
        return [("ZADD", _LAST_SEEN_KEY, time.time(), name), ("HSET", _SENSORS_KEY, name, sensor.SerializeToString())]

    def set_ended(self, source: Source, has_ended: bool) -> None:
        """Record whether the sender of a live stream has closed it."""
        if source.live:
            self.store.set(_get_ended_key(source), int(has_ended), ex=SENSOR_TTL_S)

    def get_ended_flags(self, sources: Sequence[Source]) -> list[bool]:
        """Return, for each stream, whether its sender has closed it."""
        return [flag == b"1" for flag in self.store.mget([*map(_get_ended_key, sources)])] if sources else []

    def list_sensors(self) -> list[Sensor]:
        pipeline = self.store.pipeline().zrangebyscore(
            _LAST_SEEN_KEY, time.time() - SENSOR_TTL_S, "+inf", withscores=True
        )
        last_seen, records = pipeline.hgetall(_SENSORS_KEY).execute()
        sensors = []
        for name, last_seen_s in sorted(last_seen):
            if name in records:
                sensors.append(Sensor.FromString(records[name]))
                sensors[-1].silent_s = max(time.time() - last_seen_s, 0)
        return sensors
