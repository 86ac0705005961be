"""The `radioscape` entry point. Subcommand modules are imported on demand to minimize start-up time."""

import os
import pkgutil
import sys
import warnings

import click

from radioscape._core.allocator import retain_freed_memory
from radioscape.errors import InputError, InputWarning, MissingExtraError
from radioscape_cli.messages import print_message

# Command name: (module:attribute in this package, summary for --help)
COMMANDS = {
    "demo": ("demo:demo_command", "Run a live demo of a simulated site in a browser."),
    "classify": ("spectrum.classify:classify_command", "Classify the signals in recordings or from a live radio."),
    "radios": ("spectrum.radios:radios_command", "List the available radios."),
    "simulate": ("spectrum.signals:simulate_command", "Write a simulated, annotated recording."),
    "transform": ("spectrum.signals:transform_command", "Plot a time-frequency transform of a recording."),
    "train": ("spectrum.models:train_command", "Train a model on the simulator or on your recordings."),
    "models": ("spectrum.models:models_command", "List, add, activate and delete models."),
    "map": ("map:map_command", "Build radio maps from surveys; plot, export and manage them."),
    "locate": ("map.query:locate_command", "Estimate the positions of scans."),
    "track": ("track:track_command", "Count and track people who carry no device."),
    "schedule": ("schedule:schedule_command", "Put idle receivers on standby, and report the energy saved."),
    "receiver": ("schedule.receiver:receiver_command", "Run the agent that executes a receiver's orders."),
    "up": ("platform:up_command", "Run all services on this computer."),
    "serve": ("platform:serve_command", "Run selected services, as on a cluster."),
    "stream": ("stream:stream_command", "Stream a recording, a radio or a sensor network to a platform."),
    "plan": ("spectrum.radios:plan_command", "Show or change a sensor's tuning plan."),
    "watch": ("watch:watch_command", "Print a platform's sightings in real time."),
    "status": ("status:status_command", "Show a platform's services, sensors and backlogs."),
    "backup": ("backup:backup_command", "Back up a platform's user data."),
    "restore": ("backup:restore_command", "Restore a backup."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"radioscape_cli.{COMMANDS[cmd_name][0]}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="radioscape")
def radioscape() -> None:
    """Radio sensing: signal classification, device localization and device-free tracking."""
    click.get_current_context().with_resource(warnings.catch_warnings())
    warnings.simplefilter("always", InputWarning)
    warnings.showwarning = lambda message, *_: print_message(message)


def main() -> None:
    """Run the command line, and exit with 0 on success, 1 on failure, or 2 on invalid input or usage."""
    # Idle BLAS threads busy-wait for longer than a short recording takes to classify.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # the client reports each gRPC failure as one line
    retain_freed_memory()
    try:
        radioscape(prog_name="radioscape")
    except (InputError, MissingExtraError, OSError) as error:
        print_message(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        print_message("there is not enough memory for this job")
        sys.exit(1)
