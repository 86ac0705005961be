"""Memory sampling and leak detection."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import redis

from tools.soak.cluster import Cluster
from tools.testing.measurement import read_memory_mb

_WINDOW_COUNT = 9
_SAMPLE_INTERVAL_S = 1.0
_STREAM_KEY_SUFFIXES = ("sightings", "fixes", "tracks", "orders", "log")
MAX_TREND_MB = 8.0  # a replica without a leak fluctuates by about 6 MB
MAX_RISE_MB = 32.0  # and by about 15 MB in a load burst
MAX_REDIS_RISE_MB = 1.0  # request IDs (retained for an hour) and stream records (for a day) use a third of this


class MemoryGrowth(NamedTuple):
    last_mb: float
    rise_mb: float
    trend_mb: float  # the rise excluding isolated steps, such as heap expansion in a load burst


def measure_growth(samples_mb: list[float]) -> MemoryGrowth:
    """Return the growth between the lower quartiles of equal windows, which are robust to a transient backlog."""
    quartiles_mb = [np.quantile(window, 0.25) for window in np.array_split(samples_mb, _WINDOW_COUNT)]
    rise_mb = quartiles_mb[-1] - quartiles_mb[0]
    return MemoryGrowth(quartiles_mb[-1], rise_mb, min(np.median(np.diff(quartiles_mb)) * (_WINDOW_COUNT - 1), rise_mb))


def is_memory_stable(name: str, memory_growth: MemoryGrowth) -> bool:
    if name == "Redis":
        return memory_growth.rise_mb <= MAX_REDIS_RISE_MB
    return memory_growth.trend_mb <= MAX_TREND_MB and memory_growth.rise_mb <= MAX_RISE_MB


class MemorySampler:
    """Samples each service's anonymous resident memory and Redis's data size during the second half of a run."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.samples_mb = defaultdict[str, list[float]](list)
        self.untrimmed_streams: list[str] | None = None  # streams below their retention limit at the first sample

    def run(self, start_s: float, stop_event: threading.Event) -> None:
        store = self._cluster.store
        stop_event.wait(start_s - time.monotonic())
        while not stop_event.wait(_SAMPLE_INTERVAL_S):
            for name, replica in self._cluster.persistent_replicas.items():
                self.samples_mb[name].append(read_memory_mb("RssAnon", replica.process.pid))
            with suppress(redis.RedisError):
                memory_info = store.info("memory")
                data_bytes = (
                    memory_info["used_memory"] - memory_info["mem_clients_normal"] - memory_info["mem_aof_buffer"]
                )
                if self.untrimmed_streams is None:
                    self.untrimmed_streams = self._find_untrimmed_streams()
                self.samples_mb["Redis"].append(data_bytes / 2**20)

    def measure_growths(self) -> dict[str, MemoryGrowth | None]:
        """Return the memory growth of each process, or None where there are too few samples."""
        samples_by_name = {name: self.samples_mb[name] for name in (*self._cluster.persistent_replicas, "Redis")}
        return {
            name: measure_growth(samples_mb) if len(samples_mb) >= _WINDOW_COUNT else None
            for name, samples_mb in samples_by_name.items()
        }

    def _find_untrimmed_streams(self) -> list[str]:
        store = self._cluster.store
        keys = [key.decode() for key in store.scan_iter(count=1000, _type="stream")]
        streams = {key: store.xinfo_stream(key) for key in keys if key.endswith(_STREAM_KEY_SUFFIXES)}
        return [key for key, metadata in streams.items() if metadata["entries-added"] == metadata["length"]]
