"""`radioscape classify`. Heavy dependencies are imported inside the functions."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.radios.address import is_radio_address
from radioscape_cli.messages import print_message, show_progress
from radioscape_cli.options import (
    SECONDS,
    create_client,
    json_option,
    reading_options,
    recording_options,
    reject_options,
    server_option,
    split_names,
)
from radioscape_cli.pipes import make_interruptible
from radioscape_cli.spectrum.radio_options import (
    RADIO_ONLY_MESSAGE,
    RADIO_PARAMETER_NAMES,
    PlanOptions,
    RadioOptions,
    plan_options,
    radio_options,
)

if TYPE_CHECKING:
    from radioscape.spectrum.recording import Recording
    from radioscape.spectrum.results import Classification


def _build_plot_paths(target: Path, sources: Sequence[str]) -> list[Path]:
    """Return a unique plot path for each of `sources`. A `target` without a suffix is created as a directory."""
    from radioscape._core.plot_style import check_plot_path
    from radioscape.spectrum.recording.storage import prefix_errors

    if target.suffix and not target.is_dir():
        check_plot_path(target)
        if len(sources) > 1:
            raise InputError(f"{target}: one picture cannot hold {len(sources)} recordings; give --picture a directory")
        return [target]
    with prefix_errors(target):
        target.mkdir(parents=True, exist_ok=True)
    paths: dict[str, Path] = {}
    for source in sources:
        stem = Path(source).stem
        candidates = (f"{stem}-{number}.png" if number > 1 else f"{stem}.png" for number in count(1))
        name = next(name for name in candidates if name.casefold() not in paths)  # some file systems ignore case
        paths[name.casefold()] = target / name
    return list(paths.values())


@click.command("classify")
@click.argument("sources", metavar="RECORDING...", nargs=-1, required=True)
@json_option("Print a line of JSON per recording, with every burst.")
@click.option("--model", "model_names", metavar="MODEL", multiple=True, help="A model's file or name; may be repeated.")
@click.option("--classes", metavar="A,B", help="Detect only these classes, such as wifi,zigbee.")
@click.option("--annotate", is_flag=True, help="Write the bursts to NAME.radioscape.sigmf-meta beside the samples.")
@click.option("--overwrite", is_flag=True, help="Let --annotate replace manually edited annotations.")
@click.option(
    "--picture",
    "plot_target",
    metavar="PNG|DIRECTORY",
    type=click.Path(path_type=Path),
    help="Plot a spectrogram with a bounding box around each burst.",
)
@click.option("--start", "start_s", type=SECONDS, help="The plot's start time.  [default: the busiest interval]")
@click.option(
    "--duration",
    "duration_s",
    type=SECONDS,
    help="The duration of the plot, or of a radio's capture.  [default: 25ms; 3s]",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    help="Where inference runs; auto uses a GPU for long recordings.  [default: RADIOSCAPE_DEVICE, or cpu]",
)
@recording_options
@reading_options
@plan_options
@radio_options
@server_option
def classify_command(
    sources: tuple[str, ...],
    as_json: bool,
    model_names: tuple[str, ...],
    classes: str | None,
    annotate: bool,
    overwrite: bool,
    plot_target: Path | None,
    start_s: float | None,
    duration_s: float | None,
    device: str | None,
    datatype: str | None,
    sample_rate_hz: float | None,
    center_hz: float | None,
    swap_iq: bool,
    variable: str | None,
    hopping: PlanOptions,
    radio: RadioOptions,
    server: str | None,
) -> None:
    """Classify the signals in recordings or from a live radio.

    A RECORDING is SigMF, two-channel WAV, NumPy, MATLAB, SDRangel, PortaPack, URH or raw samples, or - for standard
    input. A radio is named as `radioscape radios` lists it, such as soapy:driver=hackrf, and needs --center or --band.
    """
    selected_classes = None if classes is None else _parse_class_names(classes)
    if duration_s is not None and not 0 < duration_s < math.inf:
        raise click.BadParameter(f"it must be positive and finite, got {duration_s:g} s", param_hint="--duration")
    if any(map(is_radio_address, sources)):
        from radioscape_cli.spectrum.classify_radio import classify_radio

        if len(sources) > 1:
            raise click.UsageError("a live radio must be the only source")
        reject_options(
            ("plot_target", "annotate", "overwrite", "start_s", "datatype", "variable"),
            "cannot be used with a live radio",
        )
        sensor = radio.open_sensor(sources[0], sample_rate_hz, hopping.build_plan(center_hz), swap_iq)
        classify = _build_classifier(server, model_names, selected_classes, device)
        _print_result(classify_radio(classify, sensor, duration_s, not server), as_json)
        return
    reject_options(RADIO_PARAMETER_NAMES, RADIO_ONLY_MESSAGE)
    _check_plot_interval(plot_target, start_s, duration_s)
    plot_paths = _build_plot_paths(plot_target, sources) if plot_target else [None] * len(sources)

    from radioscape.spectrum.recording import open_recording, write_annotations
    from radioscape.spectrum.results import generate_annotations

    classify = _build_classifier(server, model_names, selected_classes, device)
    exit_status = 0
    for source, plot_path in zip(sources, plot_paths, strict=True):
        try:
            recording = open_recording(
                source,
                datatype=datatype,
                sample_rate_hz=sample_rate_hz,
                center_hz=center_hz,
                swap_iq=swap_iq,
                variable=variable,
            )
            if recording.sample_count is None and (plot_target or annotate):
                option = "--picture" if plot_target else "--annotate"
                raise InputError(f"{recording.name}: a pipe cannot be read twice; save it to a file to use {option}")
            progress_bar = show_progress(recording.sample_count, recording.sample_rate_hz)
            with progress_bar as progress, make_interruptible(recording) as interruptible_recording:
                result = classify(interruptible_recording, progress=progress)
            _print_result(result, as_json, recording)
            if plot_path:
                from radioscape._core.plot_style import save_figure
                from radioscape.spectrum.plotting.bursts import draw_bursts

                save_figure(draw_bursts(recording, result, start_s, duration_s).figure, plot_path)
                print_message(f"wrote {plot_path}")
            if annotate:
                annotations_path = write_annotations(recording, generate_annotations(result), overwrite=overwrite)
                print_message(f"wrote {annotations_path}")
        except (BrokenPipeError, UnavailableError):
            raise  # standard output is closed or the server is unavailable, so the remaining sources would fail too
        except (InputError, OSError) as error:
            print_message(error)
            exit_status = max(exit_status, 2 if isinstance(error, InputError) else 1)
    sys.exit(exit_status)


def _build_classifier(
    server: str | None, model_names: tuple[str, ...], classes: tuple[str, ...] | None, device: str | None
) -> Callable[..., "Classification"]:
    if server:
        reject_options(("device",), "cannot be used with --server, which selects its own device")
        return partial(create_client(server).classify, models=model_names, classes=classes)
    from radioscape.spectrum.backend import resolve_device, select_backend
    from radioscape.spectrum.classifier import classify, resolve_model_classes
    from radioscape.spectrum.models import load_available_models, load_model

    models = [load_model(name) for name in model_names] or load_available_models()
    resolve_model_classes(models, classes)
    resolved_device = resolve_device(device)
    if resolved_device == "cuda":
        select_backend("cuda")  # an unusable GPU is one error, not one for each recording

    def classify_locally(recording: "Recording", **options: Any) -> "Classification":
        result = classify(recording, models, classes=classes, device=device, **options)
        if resolved_device != "cpu":
            print_message(f"{result.name}: classified on {result.device}")
        return result

    return classify_locally


def _check_plot_interval(plot_target: Path | None, start_s: float | None, duration_s: float | None) -> None:
    if plot_target is None and (start_s, duration_s) != (None, None):
        raise click.UsageError("--start and --duration choose what --picture shows; the whole recording is classified")
    if start_s is not None and start_s < 0:
        raise click.BadParameter(f"it must not be negative, got {start_s:g} s", param_hint="--start")


def _parse_class_names(text: str) -> tuple[str, ...]:
    if names := tuple(split_names(text)):
        return names
    raise click.BadParameter("name at least one class, such as wifi", param_hint="--classes")


def _print_result(result: "Classification", as_json: bool, recording: "Recording | None" = None) -> None:
    for warning in result.notices:
        print_message(f"{result.name}: {warning}")
    if as_json:
        from radioscape_cli.spectrum.classify_json import iter_json_chunks

        for chunk in iter_json_chunks(result, recording):
            click.echo(chunk, nl=False)
    else:
        from radioscape_cli.spectrum.classify_table import print_occupancy_table

        print_occupancy_table(result)
