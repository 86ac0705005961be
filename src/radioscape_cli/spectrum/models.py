"""`radioscape models` and `radioscape train`."""

import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape._core.devices import DEVICES
from radioscape._core.filesystem import check_output_path, write_atomically
from radioscape.errors import InputError, MissingExtraError
from radioscape_cli.messages import escape_unprintable, print_message, show_stage_progress
from radioscape_cli.options import (
    HERTZ,
    FiniteFloatRange,
    band_option,
    create_client,
    duration_option,
    json_option,
    output_option,
    propagate_server_option,
    reading_options,
    recording_options,
    seed_option,
    server_option,
)

if TYPE_CHECKING:
    from collections.abc import Iterable

    from radioscape.spectrum.imaging.geometry import Transform
    from radioscape.spectrum.training.trainer import ValidationResult
    from radioscape.v1.classifier_pb2 import Activation, ListModelsResponse

_BAND_HELP = "Apply to centre frequencies in this band.  [default: all frequencies outside other bands]"


@click.group("models")
@server_option
def models_command(server: str | None) -> None:
    """Manage the models that classify selects from, locally or on a platform."""
    propagate_server_option(server)


@models_command.command("list")
@json_option("Print a line of JSON per model.")
@server_option
def list_command(as_json: bool, server: str | None) -> None:
    """List the installed models, or a platform's."""
    if server:
        _print_server_models(create_client(server).list_models(), as_json)
        return
    from radioscape.spectrum.models import load_available_models

    for card in (model.card for model in load_available_models()):
        if as_json:
            click.echo(card.to_json())
            continue
        click.echo(escape_unprintable(f"{card.name}: {card.architecture} on {card.transform}; {card.trained_on}"))
        for name in card.classes:
            bands = ", ".join(_format_band(*band_hz) for band_hz in card.bands_hz.get(name, ()))
            click.echo(f"  {escape_unprintable(name):12} {bands or 'any band'}")


@models_command.command("add")
@click.argument("file")
@click.option("--replace", is_flag=True, help="Overwrite an installed model of the same name.")
@server_option
def add_command(file: str, replace: bool, server: str | None) -> None:
    """Install a model file, or upload it to a platform."""
    from radioscape.spectrum.models import install_model, load_model

    if server:
        version = create_client(server).upload_model(load_model(file).content).version
        print_message(f"uploaded {version}; `radioscape models activate` puts it to use")
    else:
        print_message(f"installed {install_model(load_model(file), replace)}")


@models_command.command("delete")
@click.argument("name")
@server_option
def delete_command(name: str, server: str | None) -> None:
    """Delete an installed model, or a version on a platform."""
    from radioscape.spectrum.models import delete_model

    (create_client(server).delete_model if server else delete_model)(name)


@models_command.command("activate")
@click.argument("model")
@band_option(_BAND_HELP)
@server_option
def activate_command(model: str, band_hz: tuple[float, float] | None, server: str | None) -> None:
    """Activate an uploaded model on a platform, by version or name."""
    _print_activations(create_client(server).activate_model(model, band_hz))


@models_command.command("roll-back")
@band_option(_BAND_HELP)
@server_option
def roll_back_command(band_hz: tuple[float, float] | None, server: str | None) -> None:
    """Undo a platform's last activation in a band."""
    _print_activations(create_client(server).roll_back_model(band_hz))


@models_command.command("export")
@click.argument("model")
@output_option("The directory to write.", metavar="DIRECTORY")
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="Processes, one per core.",
)
@click.option(
    "--batch-size", type=click.IntRange(1, 64), default=8, show_default=True, help="Maximum windows per batch."
)
@duration_option("--batch-delay", "2ms", "1ms", "1s", "The maximum wait for a batch to fill.")
def export_command(model: str, output: Path, worker_count: int, batch_size: int, batch_delay_s: float) -> None:
    """Write a model archive and settings for TorchServe.

    MODEL is a file or a name.
    """
    if output.is_file():
        raise InputError(f"{output}: it is a file; --output must be a directory")

    from radioscape.spectrum.models import load_model
    from radioscape_services.classifier.torchserve import archive

    click.echo(
        archive.export_archive(
            load_model(model),
            output,
            worker_count=worker_count,
            batch_size=batch_size,
            batch_delay_ms=round(1e3 * batch_delay_s),
        )
    )
    print_message(f"in {output}, run: {archive.START_COMMAND}")


def _print_server_models(response: "ListModelsResponse", as_json: bool) -> None:
    for model in response.models:
        if as_json:
            model_activations = [
                activation for activation in response.activations if activation.version == model.version
            ]
            active_bands_hz = [
                [activation.band.low_hz, activation.band.high_hz] if activation.HasField("band") else None
                for activation in model_activations
            ]
            metadata = {"version": model.version, "classes": list(model.classes), "trained_on": model.trained_on}
            click.echo(json.dumps(metadata | {"size_bytes": model.size_bytes, "active_hz": active_bands_hz}))
        else:
            click.echo(escape_unprintable(f"{model.version}: {', '.join(model.classes)}; {model.trained_on}"))
    if not as_json:
        _print_activations(response.activations)


def _format_band(low_hz: float, high_hz: float) -> str:
    return f"{low_hz / 1e6:g} to {high_hz / 1e6:g} MHz"


def _print_activations(activations: "Iterable[Activation]") -> None:
    for activation in activations:
        scope_text = (
            f"in {_format_band(activation.band.low_hz, activation.band.high_hz)}"
            if activation.HasField("band")
            else "by default"
        )
        click.echo(escape_unprintable(f"Active {scope_text}: {activation.version}"))


@click.command("train")
@click.argument("sources", metavar="[RECORDING]...", nargs=-1)
@output_option("The model file, NAME.onnx.")
@click.option("--name", help="The model's name.  [default: the output's stem]")
@click.option(
    "--label-by-folder",
    "label_by_directory",
    is_flag=True,
    help="Label each file by its directory's name: drone, wifi+zigbee or none.",
)
@click.option(
    "--from", "initial_model", metavar="MODEL|scratch", help="[default: ism with recordings, otherwise scratch]"
)
@click.option(
    "--band",
    "bands_hz",
    type=(HERTZ, HERTZ),
    metavar="LOW HIGH",
    multiple=True,
    help="A band in which your classes can occur.  [default: the recorded bands]",
)
@click.option(
    "--architecture", type=click.Choice(["detector", "reference"]), help="reference is the published baseline."
)
@click.option("--transform", type=click.Choice(["stft", "cwt"]), help="[default: stft; cwt for the reference]")
@click.option("--schedule", type=click.Choice(["tuned", "paper"]), help="The paper schedule uses negative learning.")
@click.option("--scenes", "scene_count", type=click.IntRange(0), help="The number of scenes to simulate.")
@click.option(
    "--epochs", type=FiniteFloatRange(0, 10_000, min_open=True), help="The number of passes over the examples."
)
@click.option(
    "--device",
    type=click.Choice(DEVICES),
    help="The training device; auto uses a GPU if available.  [default: RADIOSCAPE_DEVICE, or auto]",
)
@seed_option
@recording_options
@reading_options
def train_command(
    sources: tuple[str, ...],
    output: Path,
    name: str | None,
    label_by_directory: bool,
    initial_model: str | None,
    architecture: str | None,
    datatype: str | None,
    sample_rate_hz: float | None,
    center_hz: float | None,
    swap_iq: bool,
    variable: str | None,
    transform: "Transform | None",
    schedule: str | None,
    scene_count: int | None,
    epochs: float | None,
    bands_hz: tuple[tuple[float, float], ...],
    device: str | None,
    seed: int,
) -> None:
    """Train a model on annotated or labelled recordings, or without recordings on the simulator alone."""
    if not all(map(importlib.util.find_spec, ("torch", "onnx"))):
        raise MissingExtraError('training needs PyTorch; in a clone of Radioscape, run: pip install ".[learn]"')
    check_output_path(output, sources, (".onnx",))
    if any(low_hz >= high_hz for low_hz, high_hz in bands_hz):
        raise click.BadParameter("LOW must be less than HIGH", param_hint="--band")
    is_new_network = bool(architecture or transform)
    initial_model = initial_model or ("ism" if sources and not is_new_network else "scratch")
    if is_new_network and initial_model != "scratch":
        raise click.UsageError("a fine-tuned model keeps its own --architecture and --transform")

    from radioscape.spectrum.models import load_model
    from radioscape.spectrum.recording import open_recording
    from radioscape.spectrum.training.labelled import deduplicate_recordings, parse_directory_labels, with_labels
    from radioscape.spectrum.training.trainer import Plan, train

    unique_recordings = deduplicate_recordings(
        open_recording(
            source,
            datatype=datatype,
            sample_rate_hz=sample_rate_hz,
            center_hz=center_hz,
            swap_iq=swap_iq,
            variable=variable,
        )
        for source in sources
    )
    recordings = [
        with_labels(recording, parse_directory_labels(recording.name) if label_by_directory else None)
        for recording in unique_recordings
    ]
    for recording in unique_recordings:
        for warning in recording.notices:
            print_message(f"{recording.name}: {warning}")
    base = None if initial_model == "scratch" else load_model(initial_model)
    plan = Plan(
        name or output.stem,
        base,
        architecture or "detector",
        transform=transform,
        schedule=schedule,
        scenes=scene_count,
        epochs=epochs,
        bands_hz=bands_hz,
        seed=seed,
        device=device,
    )
    with show_stage_progress() as report_progress:
        training_result = train(plan, recordings, lambda stage, fraction: report_progress(fraction, stage))
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(training_result.model.content)
    if plan.device or training_result.device != "cpu":
        print_message(f"trained on {training_result.device}")
    _print_validation(
        training_result.validation_results, "held-out recordings" if recordings else "new simulated scenes at 10 dB"
    )
    print_message(f"wrote {output}; use it with classify --model, or install it with models add")


def _print_validation(results: list["ValidationResult"], dataset_description: str) -> None:
    if not results:
        print_message("the model is not validated: holding one out needs two recordings with the same labels")
        return
    correct_count = sum(result.is_correct for result in results)
    click.echo(f"Exactly the right labels in {correct_count} of {len(results)} {dataset_description}")
    for name in sorted({name for result in results for name in result.true_labels | result.predicted_labels}):
        predictions_when_present = [name in result.predicted_labels for result in results if name in result.true_labels]
        predictions_when_absent = [
            name in result.predicted_labels for result in results if name not in result.true_labels
        ]
        true_positives = f"{sum(predictions_when_present)} of {len(predictions_when_present)}"
        false_positives = f"{sum(predictions_when_absent)} of {len(predictions_when_absent)}"
        click.echo(f"  {escape_unprintable(name)}: found in {true_positives}, falsely in {false_positives}")
