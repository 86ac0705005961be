"""Health probes, the replica registry and `PlatformService`.

Probes have a separate plaintext port, since the kubelet's gRPC probes do not support TLS.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from radioscape.v1 import platform_pb2 as api
from radioscape.v1.platform_pb2_grpc import PlatformServiceServicer
from radioscape_services.runtime.interceptors import AuthInterceptor, Role
from radioscape_services.runtime.queues import WorkQueue
from radioscape_services.runtime.store import Redis, get_redis_time_ms
from radioscape_services.storage.networks import NetworkStore
from radioscape_services.storage.spectrum import SpectrumStore

_REPLICAS_KEY = "{radioscape:replicas}"
_HEARTBEATS_KEY = "{radioscape:replicas}:reported"
_REPLICA_TTL_MS = 5000
_DEPENDENCY_TIMEOUTS_S = 30.0  # the time that one main loop iteration may wait for Redis, TorchServe and DNS
_MAX_CONCURRENT_PROBES = 16
_GRPC_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 1024)]


class LivenessMonitor:
    """The liveness check, which fails only for a stall or a fatal error that a restart would fix."""

    def __init__(self, stall_timeout_s: float) -> None:
        self.stall_checks: list[Callable[[], object]] = []  # each returns a truthy value while its worker is stalled
        self.fatal_checks: list[Callable[[], object]] = []  # as `stall_checks`, but they also count in an outage
        self._stall_timeout_s = stall_timeout_s
        self._last_tick_s = time.monotonic()
        self._last_outage_s = self._last_tick_s

    def record_tick(self, has_outage: bool) -> None:
        """Record one main loop iteration. With `has_outage` (Redis or TorchServe), worker stalls do not count."""
        self._last_tick_s = time.monotonic()
        if has_outage:
            self._last_outage_s = self._last_tick_s

    def is_alive(self) -> bool:
        if any(needs_restart() for needs_restart in self.fatal_checks):
            return False
        if time.monotonic() - self._last_tick_s > self._stall_timeout_s + _DEPENDENCY_TIMEOUTS_S:
            return False
        has_recent_outage = self._last_tick_s - self._last_outage_s <= self._stall_timeout_s
        return has_recent_outage or not any(is_stalled() for is_stalled in self.stall_checks)


class _ProbeServicer(health_pb2_grpc.HealthServicer):
    def __init__(self, checks: dict[str, Callable[[], bool]]) -> None:
        self._checks = checks

    def Check(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> HealthCheckResponse:  # noqa: N802
        if request.service not in self._checks:
            context.abort(grpc.StatusCode.NOT_FOUND, 'the service must be "", "liveness" or "routing"')
        is_healthy = self._checks[request.service]()
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if is_healthy else HealthCheckResponse.NOT_SERVING
        )


@contextmanager
def serve_probes(
    address: str, is_ready: Callable[[], bool], is_alive: Callable[[], bool], is_routable: Callable[[], bool]
) -> Iterator[None]:
    """Serve health checks on `address`, with a separate thread pool so that a saturated replica still responds."""
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CONCURRENT_PROBES),
        options=_GRPC_OPTIONS,
        maximum_concurrent_rpcs=_MAX_CONCURRENT_PROBES,
    )
    checks = {"": is_ready, "liveness": is_alive, "routing": is_routable}
    health_pb2_grpc.add_HealthServicer_to_server(_ProbeServicer(checks), server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"cannot serve health on {address}: it may be in use") from None
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()


def register_replica(store: Redis, replica: api.Replica) -> None:
    """Store the status and a heartbeat of `replica`, and deregister the replicas whose heartbeat has expired."""
    now_ms = get_redis_time_ms(store)
    for name in store.zrangebyscore(_HEARTBEATS_KEY, "-inf", now_ms - _REPLICA_TTL_MS):
        deregister_replica(store, name)
    pipeline = store.pipeline().hset(_REPLICAS_KEY, replica.name, replica.SerializeToString())
    pipeline.zadd(_HEARTBEATS_KEY, {replica.name: now_ms}).execute()


def deregister_replica(store: Redis, name: str | bytes) -> None:
    store.pipeline().hdel(_REPLICAS_KEY, name).zrem(_HEARTBEATS_KEY, name).execute()


class PlatformService(PlatformServiceServicer):
    def __init__(
        self,
        spectrum: SpectrumStore,
        networks: NetworkStore,
        queues: Sequence[WorkQueue],
        interceptor: AuthInterceptor,
        replica: api.Replica,
    ) -> None:
        self._replica = replica
        self._spectrum = spectrum
        self._networks = networks
        self._queues = queues
        self._interceptor = interceptor

    def list_backlogs(self) -> list[api.Queue]:
        return [*map(WorkQueue.get_status, self._queues), self._networks.get_status()]

    def GetStatus(self, request: api.GetStatusRequest, context: grpc.ServicerContext) -> api.GetStatusResponse:
        reports = self._spectrum.store.hgetall(_REPLICAS_KEY)
        # The stored report is stale while Redis rejects writes, which is when its `problem` matters most.
        reports[self._replica.name.encode()] = self._replica.SerializeToString()
        return api.GetStatusResponse(
            replicas=[api.Replica.FromString(report) for _, report in sorted(reports.items())],
            sensors=self._spectrum.list_sensors(),
            queues=self.list_backlogs(),
            tracked_sites=self._networks.list_activities(),
            may_write=self._interceptor.identify_caller(context)[1] in (Role.WRITE, Role.ADMIN),
        )

    def ListDeadLetters(
        self, request: api.ListDeadLettersRequest, context: grpc.ServicerContext
    ) -> Iterator[api.ListDeadLettersResponse]:
        for queue in self._queues:
            yield from queue.read_dead_letters()
