"""One server process: a gRPC server for any set of services, with their workers, health checks and metrics."""

import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc
import redis
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from radioscape.errors import InputError, UnavailableError
from radioscape.rpc.common import MAX_MESSAGE_BYTES, is_loopback
from radioscape.v1 import platform_pb2
from radioscape.v1.platform_pb2_grpc import add_PlatformServiceServicer_to_server
from radioscape_services.runtime import telemetry
from radioscape_services.runtime.interceptors import AuthInterceptor, Role, RpcMethod
from radioscape_services.runtime.leases import LeaseManager, LeaseTable
from radioscape_services.runtime.queues import Consumer, HandlerResult, WorkQueue
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import StorageError, check_format, connect_redis, describe_error
from radioscape_services.runtime.telemetry import log
from radioscape_services.server.health import (
    LivenessMonitor,
    PlatformService,
    deregister_replica,
    register_replica,
    serve_probes,
)
from radioscape_services.server.sensor_metrics import LOST_SENSORS, count_sensors
from radioscape_services.storage.networks import NetworkStore
from radioscape_services.storage.sites import SiteStore
from radioscape_services.storage.spectrum import SpectrumStore

MAX_GRPC_METADATA_BYTES = 16 * 2**10
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second platform would silently share the port
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.absolute_max_metadata_size": MAX_GRPC_METADATA_BYTES,
    "grpc.http2.max_frame_size": MAX_MESSAGE_BYTES,
    "grpc.http2.lookahead_bytes": MAX_MESSAGE_BYTES,  # lets the next message arrive while this one is processed
    "grpc.max_connection_age_ms": 120_000,  # clients then resolve the name again, and discover new replicas
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 2000,
    "grpc.http2.max_pings_without_data": 0,
}


class CallThreadPool(ThreadPoolExecutor):
    """A pool that queues a call if no thread can be created, since an error would permanently stop gRPC's loop."""

    def _adjust_thread_count(self) -> None:
        with suppress(RuntimeError):
            super()._adjust_thread_count()


def _run_checks(checks: Sequence[Callable[[], object]]) -> str:
    """Return the error message of the first of `checks` that fails, or an empty string."""
    try:
        return next((str(error_message) for check in checks if (error_message := check())), "")
    except (redis.RedisError, UnavailableError, InputError) as error:
        return str(error)


class Replica:
    """A server process. Services register their APIs and workers, then `run` serves until `stop_event` is set."""

    def __init__(self, settings: Settings, services: Sequence[str], stop_event: threading.Event) -> None:
        self.settings = settings
        self.stop_event = stop_event
        self.store = connect_redis(settings)
        self.spectrum = SpectrumStore(self.store, settings)
        self.sites = SiteStore(self.store, settings)
        domain_stores = self.spectrum, self.sites  # every replica trims and reports them all, whatever it runs
        self._queues = [queue for domain_store in domain_stores for queue in domain_store.queues]
        self.networks = NetworkStore(self.store, settings)
        self._result_streams = [
            *(result_stream for domain_store in domain_stores for result_stream in domain_store.result_streams),
            self.networks.tracks,
        ]
        self.checks: list[Callable[[], object]] = []  # on failure, each returns an error message or raises
        self.checks.append(self._check_eviction)
        self._eviction_policy = "noeviction"  # as last read, so that each change is logged once
        self._worker_checks: list[Callable[[], object]] = []
        self._liveness = LivenessMonitor(settings.stall_s)
        self._has_served = False
        self._redis_error = ""  # the most recent error, which may be resolved by now
        self._status = platform_pb2.Replica(services=services, version=version("radioscape"), problem="starting")
        self._status.name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._interceptor = AuthInterceptor(settings, self.store.check_storage)
        self._health = health.HealthServicer()
        self._server = grpc.server(
            CallThreadPool(settings.max_calls),
            interceptors=[self._interceptor],
            options=list(_GRPC_OPTIONS.items()),
            maximum_concurrent_rpcs=settings.max_calls,
        )
        # Given the host and the gRPC port, it starts serving /metrics and returns the HTTP port.
        self.serve_http: Callable[[str, int], int] = lambda host, _: telemetry.serve_metrics(host, settings.http_port)
        # Given the gRPC port, it returns a context that is open while this replica accepts calls on that port.
        self.advertise: Callable[[int], AbstractContextManager[object]] = nullcontext
        self._advertisement = ExitStack()
        self._api_names: list[str] = []
        self._consumers: list[Consumer] = []
        self._workers: list[threading.Thread] = []
        self._platform = PlatformService(self.spectrum, self.networks, self._queues, self._interceptor, self._status)
        self.add_api(self._platform, add_PlatformServiceServicer_to_server, {"GetStatus": Role.READ})

    def add_api(
        self,
        servicer: object,
        register_servicer: Callable[[Any, grpc.Server], None],
        roles: Mapping[str, Role],
        **parsers: Callable[[bytes], object],
    ) -> None:
        """Register `servicer`, whose class name is the gRPC service name. `roles` and `parsers` are keyed by method."""
        register_servicer(servicer, self._server)
        api_name = type(servicer).__name__
        self._interceptor.roles |= {RpcMethod(api_name, name): role for name, role in roles.items()}
        self._interceptor.parsers |= {RpcMethod(api_name, name): parser for name, parser in parsers.items()}
        self._api_names.append(f"radioscape.v1.{api_name}")

    def add_workers(
        self,
        queues: Sequence[WorkQueue],
        handler: Callable[[bytes], HandlerResult],
        worker_count: int | None = None,
        on_dead_letter: Callable[[bytes, str], None] | None = None,
    ) -> None:
        for _ in range(worker_count or self.settings.workers):
            name = f"{self._status.name}-{len(self._workers)}"
            consumer = Consumer(name, queues, handler, self.settings.reclaim_s, self.stop_event, on_dead_letter)
            self._consumers.append(consumer)
            self._worker_checks.append(partial(consumer.describe_stall, self.settings.stall_s))
            self._liveness.stall_checks.append(partial(consumer.is_stuck, self.settings.stall_s))
            self._workers.append(threading.Thread(target=consumer.run, name=name, daemon=True))

    def create_lease_manager(self, leases: LeaseTable) -> LeaseManager:
        """Return a manager that renews this replica's `leases`. A task must poll it, and call `release_all` on exit."""
        lease_manager = LeaseManager(leases, self._status.name, self.settings.reclaim_s, self.settings.stall_s)
        self._worker_checks.append(lease_manager.describe_stall)
        self._liveness.stall_checks.append(lease_manager.describe_stall)
        self.add_task(partial(lease_manager.renew_until, self.stop_event))
        return lease_manager

    def add_liveness_check(self, needs_restart: Callable[[], object]) -> None:
        """Fail the liveness probe while `needs_restart` returns a truthy value. The replica keeps serving."""
        self._liveness.fatal_checks.append(needs_restart)

    def add_task(self, task: Callable[[], None]) -> None:
        """Run `task` in a thread that starts with the workers. It should return soon after `stop_event` is set."""
        self._workers.append(threading.Thread(target=task, daemon=True))

    def run(self, on_ready: Callable[[int, int], None]) -> None:
        """Serve until `stop_event` is set. Call `on_ready` with the gRPC and HTTP ports when first healthy."""
        self._liveness.record_tick(has_outage=True)  # the workers have not started
        with self._serve_probes(), self._advertisement:
            self._serve(on_ready)

    def _serve_probes(self) -> AbstractContextManager[None]:
        if self.settings.health_port is None:
            return nullcontext()
        return serve_probes(
            self.settings.format_address(self.settings.health_port),
            is_ready=lambda: not (self._status.problem or self.stop_event.is_set()),
            is_alive=lambda: self.stop_event.is_set() or self._liveness.is_alive(),
            is_routable=self._is_routable,
        )

    def _is_routable(self) -> bool:
        """Return whether clients should be sent here: also in a Redis outage, so that they learn its cause and retry.

        A replica that has never served is excluded, so that a wrong Redis address or password blocks a rollout.
        """
        error_message = self._status.problem
        return self._has_served and not self.stop_event.is_set() and error_message in ("", self._redis_error)

    def _serve(self, on_ready: Callable[[int, int], None]) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._api_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        self._set_health("starting")
        self._check_store()  # rejects a newer format before any call can read it
        ports = self._listen()
        has_started_workers = False
        self._server.start()
        try:
            while not self.stop_event.is_set():
                error_message = self._check_store()
                self._redis_error = error_message or self._redis_error
                for service in self._status.services:
                    telemetry.REDIS_UP.labels(service).set(not error_message)
                if not error_message and not has_started_workers:  # the storage format has now been verified
                    has_started_workers = True
                    for worker in self._workers:
                        worker.start()
                error_message = error_message or _run_checks(self.checks)
                self._liveness.record_tick(has_outage=bool(error_message))
                self._set_health(error_message or _run_checks(self._worker_checks))
                with suppress(redis.RedisError):
                    for consumer in self._consumers:  # first, since Redis allows this even when it is full
                        consumer.renew_claim(2 * self.settings.stall_s)
                    register_replica(self.store, self._status)
                self._interceptor.cancel_idle_calls()
                if not self._has_served and not self._status.problem:
                    self._has_served = True
                    on_ready(*ports)
                self.stop_event.wait(1 if self._has_served else 0.05)
        finally:
            self._drain()

    def _listen(self) -> tuple[int, int]:
        settings = self.settings
        host = settings.host.strip("[]")
        address = settings.format_address(settings.port)
        try:
            if settings.tls_cert and settings.tls_key:
                key_cert_pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                client_ca = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
                port = self._server.add_secure_port(
                    address, grpc.ssl_server_credentials([key_cert_pair], client_ca, bool(client_ca))
                )
            else:
                port = self._server.add_insecure_port(address)
                if not is_loopback(host):
                    log.warning("TLS is off, so only clients that set RADIOSCAPE_TLS=off can connect")
        except RuntimeError:
            reason = "it is in use, or the TLS files are not a PEM pair" if settings.tls_cert else "it may be in use"
            raise OSError(f"cannot listen on {address}: {reason}") from None
        self._advertisement.enter_context(self.advertise(port))
        return port, self.serve_http(host, port)

    def _check_store(self) -> str:
        try:
            check_format(self.store)
            self.store.check_storage()
            for result_stream in self._result_streams:
                result_stream.trim()
            for queue in self._platform.list_backlogs():
                telemetry.BACKLOG.labels(queue.name).set(queue.unread)
                telemetry.BACKLOG_BYTES.labels(queue.name).set(queue.size_bytes)
                telemetry.BACKLOG_AGE.labels(queue.name).set(queue.oldest_s)
            radios = self.spectrum.list_sensors()
            sites = self.networks.list_activities()
            count_sensors(radios, sites)
            LOST_SENSORS.update(radios, sites, self.spectrum, self.networks)
        except redis.RedisError as error:
            return describe_error(error)
        except StorageError as error:
            return str(error)
        return ""

    def _check_eviction(self) -> str:
        """Return an error message if Redis may evict stored data, and log a policy that evicts only expiring keys."""
        try:
            memory = self.store.info("memory")
        except redis.ResponseError:  # some managed servers forbid INFO
            memory = {}
        policy = str(memory.get("maxmemory_policy", "unknown"))
        if policy not in (self._eviction_policy, "noeviction"):
            log.warning("Redis may evict keys", maxmemory_policy=policy, advice="set maxmemory-policy to noeviction")
        self._eviction_policy = policy
        if policy.startswith("allkeys") and memory.get("maxmemory"):
            return f"Redis's maxmemory-policy is {policy}, which evicts stored data; set it to noeviction"
        return ""

    def _set_health(self, error_message: str) -> None:
        if bool(error_message) != bool(self._status.problem) or (self._status.problem == "starting" != error_message):
            if error_message:
                log.warning("not serving", cause=error_message)
            else:
                log.info("serving", replica=self._status.name)
        self._status.problem = error_message
        response_type = health_pb2.HealthCheckResponse
        for name in ("", *self._api_names):
            self._health.set(name, response_type.NOT_SERVING if error_message else response_type.SERVING)
        for service in self._status.services:
            telemetry.SERVING.labels(service, self._status.version).set(not error_message)

    def _drain(self) -> None:
        """Reject new calls, make streaming clients reconnect, and let in-flight calls and work finish."""
        log.info("draining")
        self._advertisement.close()
        self.stop_event.set()
        self._health.enter_graceful_shutdown()
        deadline_s = time.monotonic() + self.settings.drain_s
        self._server.stop(self.settings.drain_s).wait()
        for worker in filter(threading.Thread.is_alive, self._workers):
            worker.join(max(deadline_s - time.monotonic(), 1))
        with suppress(redis.RedisError):
            deregister_replica(self.store, self._status.name)
