"""Launches services in this process, and configures the local platform of `up` and `demo`."""

import importlib
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from radioscape._core.allocator import limit_malloc_arenas
from radioscape.errors import InputError
from radioscape.rpc.local_token import publish_local_token
from radioscape_services.runtime.settings import Settings, load_settings
from radioscape_services.runtime.telemetry import configure_logs
from radioscape_services.server.private_redis import NO_CREDENTIALS, get_log_directory, start_private_redis
from radioscape_services.server.replica import Replica

SERVICE_NAMES = ("ingest", "classifier", "mapper", "tracker", "scheduler", "console")
_TOKEN_BYTES = 24  # 192 random bits


@dataclass(frozen=True)
class LocalPlatform:
    """The settings of all services, and the admin token that was generated if the user configured no token."""

    settings: Settings
    generated_token: str

    def advertise(self, port: int) -> AbstractContextManager[None]:
        """Return a context in which this user's clients find the generated token for the gRPC `port`."""
        if not self.generated_token:
            return nullcontext()
        return publish_local_token(self.generated_token, self.settings.host.strip("[]"), port)

    def format_console_url(self, http_port: int) -> str:
        """Return the console's address. The token is in the fragment, which no request or Referer contains."""
        url = f"http://{self.settings.format_address(self.settings.console_port or http_port)}"
        is_token_valid = self.generated_token and not self.settings.console_server
        return f"{url}/#token={self.generated_token}" if is_token_valid else url


@contextmanager
def start_local_platform(data_dir: Path, port: int | None, http_port: int | None) -> Iterator[LocalPlatform]:
    """Start the private Redis in `data_dir`, and yield the configuration of the local services while it runs."""
    os.environ.setdefault("RADIOSCAPE_WORKERS", str(min((os.cpu_count() or 1) + 1, 4)))
    os.environ.setdefault("RADIOSCAPE_LOG_LEVEL", "warning")
    ports = {name: value for name, value in (("port", port), ("http_port", http_port)) if value is not None}
    overrides: dict[str, object] = {**ports, **NO_CREDENTIALS}
    settings = load_settings(**overrides)  # an invalid setting is rejected before anything is created
    token = ""
    if not any(map(settings.get_tokens, ("read", "write", "admin"))):
        # A new one for each run, so that a token left in a log or a browser tab expires with this process.
        token = secrets.token_hex(_TOKEN_BYTES)
        overrides["admin_token"] = token
        if settings.host.lower() == "localhost":  # gRPC does not report which of a name's addresses it could bind
            overrides["host"] = "127.0.0.1"
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # closing the terminal also drains, except under nohup
        signal.signal(signal.SIGHUP, _handle_sighup)
    with start_private_redis(data_dir) as url:
        yield LocalPlatform(load_settings(**overrides, redis_url=url, redis_log_dir=get_log_directory(data_dir)), token)


def _handle_sighup(*_: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell and the kernel may each send one
    signal.raise_signal(signal.SIGTERM)


def serve(
    names: Sequence[str],
    settings: Settings,
    on_ready: Callable[[int, int], None],
    advertise: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Run the services `names` until SIGINT or SIGTERM, then drain. `on_ready` is called with the gRPC and HTTP ports.

    `advertise` is called with the gRPC port, and returns a context that is open while that port accepts calls.
    """
    if unknown_names := [name for name in names if name not in SERVICE_NAMES]:
        raise InputError(f"there is no service {unknown_names[0]!r}; choose from {', '.join(SERVICE_NAMES)}")
    limit_malloc_arenas()
    configure_logs(settings.log_level)
    names = list(dict.fromkeys(names))
    stop_event = threading.Event()
    run_server: Callable[[Callable[[int, int], None]], None]
    if names == ["console"] and settings.console_server:
        from radioscape_services.console.app import run_standalone  # Flask is imported only for the console

        run_server = partial(run_standalone, settings, stop_event)
    else:
        replica = Replica(settings, names, stop_event)
        replica.advertise = advertise
        for name in names:
            module_name = "app" if name == "console" else "service"
            importlib.import_module(f"radioscape_services.{name}.{module_name}").add_to(replica)
        run_server = replica.run

    def handle_stop_signal(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)  # a second signal terminates immediately
        threading.Thread(target=stop_event.set).start()  # this thread may be holding the event's lock

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_stop_signal)
    run_server(on_ready)
