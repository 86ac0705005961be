"""`radioscape demo`: all services and a simulated site, in a temporary data directory."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from radioscape_cli.messages import print_message

_HOST = "127.0.0.1"
_PORT_RANGE = click.IntRange(0, 65535)
# The script blocks on a pipe from this process, which closes even after kill -9. It creates the directory itself, so
# that no signal can arrive between creation and the start of cleanup. A writer that is still stopping can make `rm`
# fail once, hence the retry.
_CLEANUP_SCRIPT = """
trap '' HUP INT TERM PIPE
mkdir -m 700 "$1" || exit
echo created
read -r _
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


@click.command("demo")
@click.option("--port", type=_PORT_RANGE, help="The gRPC port.  [default: 7650, or a free port]")
@click.option("--http-port", type=_PORT_RANGE, help="The console's port.  [default: 7651, or a free port]")
def demo_command(port: int | None, http_port: int | None) -> None:
    """Run all services with a simulated site, and print the console's URL. Ctrl-C stops them and deletes the data."""
    print_message("starting. The first run compiles for about half a minute.")
    import redis

    from radioscape.client import Client
    from radioscape.rpc.common import DEFAULT_PORT
    from radioscape_cli.simulated_site.site import LiveSite
    from radioscape_services.launcher import SERVICE_NAMES, serve, start_local_platform

    def start_site(port: int, http_port: int) -> None:
        client = Client(f"{_HOST}:{port}", token=platform.generated_token)
        site = LiveSite(client, on_failure=lambda: os.kill(os.getpid(), signal.SIGTERM))
        stack.callback(site.close)
        site.start()
        click.echo(platform.format_console_url(http_port))
        print_message(
            f"open that in a browser. All data is simulated. Commands take --server {client.server}. Ctrl-C stops it."
        )

    port = _select_port(DEFAULT_PORT, http_port) if port is None else port
    http_port = _select_port(DEFAULT_PORT + 1, port) if http_port is None else http_port
    with ExitStack() as stack:
        directory = stack.enter_context(_create_temporary_directory())
        for name in [name for name in os.environ if name.upper().startswith("RADIOSCAPE_")]:
            del os.environ[name]  # these variables configure the user's platform, not the demo
        os.environ.update(RADIOSCAPE_HOME=str(directory), RADIOSCAPE_WORKERS="1", RADIOSCAPE_DRAIN_S="2")
        platform = stack.enter_context(start_local_platform(directory, port, http_port))
        with redis.Redis.from_url(platform.settings.redis_url.get_secret_value(), protocol=2) as store:
            store.config_set("appendonly", "no")  # logging the spectrograms would write 10 MB/s to disk
        serve(SERVICE_NAMES, platform.settings, start_site, platform.advertise)


def _select_port(port: int, other_port: int | None) -> int:
    """Return `port` if it is free and differs from `other_port`; otherwise 0, which requests any free port."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError:
        return 0
    return 0 if port == other_port else port


@contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory that is deleted when this process exits, even if it is killed."""
    directory = Path(tempfile.gettempdir()).absolute() / f"radioscape-demo-{secrets.token_hex(6)}"
    arguments = ["sh", "-c", _CLEANUP_SCRIPT, "radioscape-demo-cleanup", str(directory)]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as cleanup_process:
        if not (cleanup_process.stdout and cleanup_process.stdout.readline()):
            raise OSError(f"cannot create a temporary directory in {directory.parent}")
        yield directory
