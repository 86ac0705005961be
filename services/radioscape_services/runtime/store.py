"""The Redis client, the storage format version, Lua script loading and idempotent transactions."""

import re
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, MasterDownError
from redis.retry import Retry

from radioscape.errors import InputError, UnavailableError
from radioscape_services.runtime.append_log import AppendLog, flush_log
from radioscape_services.runtime.settings import Settings

FORMAT_VERSION = 2  # 2: surveys are versioned with their maps
_FORMAT_KEY = "radioscape:format"
_REQUEST_ID_TTL_S = 3600  # far longer than a client's retry timeout
_MAX_REQUEST_ID_LENGTH = 64
_MAX_ERROR_LENGTH = 300
_REPLICA_ERROR = re.compile(r"\b(READONLY|MASTERDOWN) |instance state changed")

Redis = Any
"""A `redis.Redis`. Its own annotations make every reply a union with an awaitable."""
Command = tuple[str | bytes | float, ...]


class StorageError(UnavailableError):
    """Redis accepts writes, but its log on disk is missing or cannot be flushed."""


class _RedisClient(redis.Redis):
    append_log: AppendLog | None = None

    def check_storage(self) -> None:
        """Raise unless all writes that Redis has confirmed are in its log, and that log is still on disk."""
        self._measure_log()
        self._check_last_write()

    def sync_log(self, key: str = "") -> None:
        """Run `check_storage`, and flush the log after a change to `key`. Redis could only flush after every write."""
        sizes = self._measure_log()
        self._check_last_write()  # after measuring, since Redis truncates a write that fails part-way
        if self.append_log:
            try:
                flush_log(self.append_log.directory, sizes, key)
            except OSError as error:
                raise StorageError(f"cannot flush {self.append_log.directory} to disk: {error.strerror}") from None

    def _check_last_write(self) -> None:
        """Raise if the last log append failed. Redis still confirms that write, but PING then returns MISCONF."""
        self.ping()

    def _measure_log(self) -> dict[str, int]:
        if self.append_log is None:
            return {}
        try:
            return self.append_log.measure_files()
        except OSError as error:
            raise StorageError(
                f"Redis's log in {self.append_log.directory} was removed or replaced ({error.strerror or error}), so"
                " writes would be lost. Before you stop Redis, save its data: set RADIOSCAPE_REDIS_URL to its address"
                " and run `radioscape backup FILE`"
            ) from None


def _reconnect_after_failover(pool: Any) -> None:
    """Make `pool` replace all its connections when one finds that its server has become a replica.

    A proxy or DNS name routes only new connections to the new primary, and redis-py keeps the old ones open.
    """

    class FailoverConnection(pool.connection_class):  # type: ignore[misc]  # TCP, TLS or Unix, by the URL
        def read_response(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super().read_response(*arguments, **options)
            except redis.ResponseError as error:
                if _is_replica_error(error):
                    pool.update_active_connections_for_reconnect()  # on release: a transaction has more replies
                    pool.disconnect(inuse_connections=False)
                raise

    pool.connection_class = FailoverConnection


def _is_replica_error(error: Exception) -> bool:
    """Return whether `error` comes from a replica. The role may also change within MULTI or a blocking read."""
    if isinstance(error, redis.ReadOnlyError | MasterDownError):
        return True
    return isinstance(error, redis.ResponseError) and bool(_REPLICA_ERROR.search(str(error)))


def connect_redis(settings: Settings) -> Redis:
    """Return a client that connects lazily. It never retries a command, since only the caller knows if that is safe."""
    options: dict[str, Any] = {"password": settings.redis_password.get_secret_value() or None}
    paths = {"ssl_ca_certs": settings.redis_ca, "ssl_certfile": settings.redis_cert, "ssl_keyfile": settings.redis_key}
    options |= {name: str(path) for name, path in paths.items() if path}
    try:
        pool: Any = redis.ConnectionPool.from_url(
            settings.redis_url.get_secret_value(),
            protocol=2,
            socket_timeout=5,
            socket_connect_timeout=2,
            socket_read_size=2**20,
            # An update may read on a second connection during its transaction.
            max_connections=2 * (settings.max_calls + settings.workers + settings.gpu_workers) + 16,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
        pool.connection_class(**pool.connection_kwargs)  # an unknown option in the URL fails only here
    except (ValueError, TypeError, redis.RedisError):
        raise InputError("RADIOSCAPE_REDIS_URL must look like redis://HOST:PORT, rediss://... or unix://PATH") from None
    _reconnect_after_failover(pool)
    store: Redis = _RedisClient.from_pool(pool)
    if settings.redis_log_dir:
        store.append_log = AppendLog(settings.redis_log_dir, get_run_id=lambda: store.info("server")["run_id"])
    return store


def describe_error(error: redis.RedisError) -> str:
    """Return a one-line message, without the command text that a pipeline adds."""
    if isinstance(error, AskError):  # MOVED or ASK
        return (
            f"Redis: hash slot {error.slot_id} is on the cluster node {error.host}:{error.port}, but the node that"
            " RADIOSCAPE_REDIS_URL names must hold all slots"
        )
    return f"Redis: {str(error).rpartition('caused error: ')[2][:_MAX_ERROR_LENGTH]}"


def check_format(store: Redis) -> int:
    """Return the stored format version, and initialize it in an empty Redis. Raise InputError if it is newer."""
    if (stored_version := store.get(_FORMAT_KEY)) is None:
        store.set(_FORMAT_KEY, FORMAT_VERSION, nx=True)
        return FORMAT_VERSION
    if not stored_version.isdigit() or int(stored_version) > FORMAT_VERSION:
        version_text = stored_version[:20].decode(errors="replace")
        raise InputError(f"this Redis holds format {version_text}, which needs a newer Radioscape")
    return int(stored_version)


def upgrade_format_version(store: Redis) -> None:
    """Store FORMAT_VERSION, so that an older release rejects this Redis. Call before writing data in the new format."""
    if store.get(_FORMAT_KEY) != b"%d" % FORMAT_VERSION:
        check_format(store)
        store.set(_FORMAT_KEY, FORMAT_VERSION)


def load_script(store: Redis, name: str, package: str = __package__) -> Any:
    """Register the Lua file `name` of `package`, preceded by common.lua."""
    return store.register_script(
        (files(__package__) / "common.lua").read_bytes() + (files(package) / name).read_bytes()
    )


def flatten_commands(commands: Iterable[Command]) -> list[str | bytes | float]:
    """Return `commands` as length-prefixed script arguments, for `run_commands` in common.lua."""
    return [argument for command in commands for argument in (len(command), *command)]


def format_request_key(key: str, request_id: str) -> str:
    """Return the key that stores the result of the request `request_id` on `key`."""
    if len(request_id) > _MAX_REQUEST_ID_LENGTH:
        raise InputError(f"request_id must have at most {_MAX_REQUEST_ID_LENGTH} characters, got {len(request_id)}")
    return f"{key}:request:{request_id}"


def update_idempotently(
    store: Redis, key: str, request_id: str, edit: Callable[[bytes | None, Redis], bytes], skip_fsync: bool = False
) -> bytes:
    """Run `edit(value, transaction)` on the value of `key` at most once per `request_id`, and return its result.

    `edit` runs again if `key` changes concurrently. If it raises, nothing is written. A repeated request gets the
    stored result. Unless `skip_fsync` is set, the change is flushed to disk if the Redis log is on this host.
    """
    request_key = format_request_key(key, request_id)

    def run_transaction(transaction: Redis) -> bytes:
        value, result = transaction.mget(key, request_key)
        if result is None:
            transaction.multi()
            result = edit(value, transaction)
            if request_id:
                transaction.set(request_key, result, ex=_REQUEST_ID_TTL_S)
        return bytes(result)

    if not skip_fsync:
        store.check_storage()  # so that a change that cannot be stored is not applied in memory either
    result = store.transaction(run_transaction, key, request_key, value_from_callable=True)
    if not skip_fsync:
        store.sync_log(key)
    return bytes(result)


def is_outage(error: Exception) -> bool:
    """Return whether `error` means that Redis is unreachable or rejects all writes, regardless of the command."""
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.OutOfMemoryError):
        return True
    return _is_replica_error(error) or (isinstance(error, redis.ResponseError) and "MISCONF" in str(error))


def parse_entry_id(entry_id: bytes | str) -> int:
    """Return the first component of a stream entry ID: the insertion time in ms, unless the writer set the ID."""
    return int((entry_id.decode() if isinstance(entry_id, bytes) else entry_id).partition("-")[0])


def get_redis_time_ms(store: Redis) -> int:
    """Return the Unix time in ms by the Redis clock, which all replicas share."""
    seconds, microseconds = store.time()
    return int(seconds * 1000 + microseconds // 1000)
