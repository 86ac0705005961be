"""`radioscape up` and `radioscape serve`."""

from pathlib import Path

import click


@click.command("up")
@click.option("--port", type=click.IntRange(0, 65535), help="The gRPC port; 0 selects a free port.  [default: 7650]")
@click.option("--http-port", type=click.IntRange(0, 65535), help="The console and /metrics port.  [default: 7651]")
@click.option(
    "--data-dir",
    type=click.Path(path_type=Path, file_okay=False),
    help="The directory for Redis's data.  [default: RADIOSCAPE_HOME, or your user data directory]",
)
def up_command(port: int | None, http_port: int | None, data_dir: Path | None) -> None:
    """Run all services on this computer, until Ctrl-C.

    The services use a private Redis, whose data persists between runs. Unless you set a token, one is generated in a
    file that only you can read; your commands load it automatically, and the console's URL contains it.
    """
    from radioscape._core.filesystem import get_home_directory
    from radioscape.rpc.local_token import get_token_path
    from radioscape_services.launcher import SERVICE_NAMES, serve, start_local_platform

    data_dir = data_dir or get_home_directory()

    def print_addresses(port: int, http_port: int) -> None:
        settings = platform.settings
        rows = {
            "gRPC": settings.format_address(port),
            "Metrics": f"http://{settings.format_address(http_port)}/metrics",
            "Redis": settings.redis_url.get_secret_value(),
            "Data": str(data_dir),
        }
        if platform.generated_token:
            rows["Token"] = str(get_token_path(settings.host, port))
        rows["Console"] = platform.format_console_url(http_port)
        click.echo("".join(f"{name:9}{value}\n" for name, value in rows.items()) + "Ready. Ctrl-C stops it.")

    with start_local_platform(data_dir, port, http_port) as platform:
        serve(SERVICE_NAMES, platform.settings, print_addresses, platform.advertise)


@click.command("serve")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def serve_command(names: tuple[str, ...]) -> None:
    """Run the named services on one port.

    NAME is ingest, classifier, mapper, tracker, scheduler or console. RADIOSCAPE_* variables configure the services.
    """
    from radioscape_services.launcher import serve
    from radioscape_services.runtime.settings import ConsoleSettings, Settings, load_settings
    from radioscape_services.runtime.telemetry import log

    settings = load_settings(ConsoleSettings if set(names) == {"console"} else Settings)
    serve(names, settings, lambda port, http_port: log.info("ready", port=port, http_port=http_port))
