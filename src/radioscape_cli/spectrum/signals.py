"""`radioscape simulate` and `radioscape transform`."""

from pathlib import Path

import click

from radioscape_cli.messages import print_message
from radioscape_cli.options import (
    FILE,
    HERTZ,
    SECONDS,
    output_option,
    reading_options,
    recording_options,
    reject_options,
    seed_option,
    split_names,
)

# Duplicated from the library, which is too slow to import for --help.
_METHODS = (
    "stft",
    "cwt",
    "wigner-ville",
    "pseudo",
    "smoothed",
    "choi-williams",
    "born-jordan",
    "generalised-rectangular",
    "zhao-atlas-marks",
)


@click.command("simulate", context_settings={"show_default": True})
@click.argument("output", type=FILE)
@click.option(
    "--signals",
    default="wifi,bluetooth,zigbee",
    help="Transmitters: wifi, bluetooth, zigbee, lte, lte_uplink, nr, umts, dvbt, gsm, video, chirp, tone, fsk,"
    " microwave, pulses, narrowband, gnss or random. Give none for noise alone.",
)
@click.option("--duration", "duration_s", type=SECONDS, default="20ms", help="The duration, such as 500us or 2s.")
@click.option("--rate", "sample_rate_hz", type=HERTZ, default="50M", help="Samples per second.")
@click.option("--center", "center_hz", type=HERTZ, default="2437M", help="Centre frequency.")
@click.option("--snr", "snr_db", type=float, default=20.0, help="In dB, within each signal's bandwidth.")
@click.option("--faults", "has_faults", is_flag=True, help="Simulate a receiver with random impairments.")
@click.option("--datatype", default="ci16_le", help="Any complex SigMF type.")
@click.option("--overwrite", is_flag=True, help="Replace a recording of this name even if it is not simulated.")
@seed_option
def simulate_command(
    output: Path,
    signals: str,
    datatype: str,
    overwrite: bool,
    duration_s: float,
    sample_rate_hz: float,
    center_hz: float,
    snr_db: float,
    has_faults: bool,
    seed: int,
) -> None:
    """Write a simulated, annotated recording to OUTPUT.sigmf-meta and OUTPUT.sigmf-data."""
    from radioscape.spectrum.results import normalize_class_name
    from radioscape.spectrum.simulator.band import Band, write_simulation

    names = [name for name in map(normalize_class_name, split_names(signals)) if name != "none"]
    band = Band(
        names,
        duration_s=duration_s,
        sample_rate_hz=sample_rate_hz,
        center_hz=center_hz,
        snr_db=snr_db,
        has_faults=has_faults,
        seed=seed,
    )
    click.echo(write_simulation(output, band, datatype, overwrite=overwrite))


@click.command("transform")
@click.argument("source", metavar="RECORDING")
@click.option(
    "--method",
    type=click.Choice(_METHODS, case_sensitive=False),
    default="stft",
    metavar="NAME",
    help=f"One of {', '.join(_METHODS)}. The default is stft.",
)
@click.option("--start", "start_s", type=SECONDS, default=0, help="The plot's start time, such as 1.5ms.")
@click.option("--duration", "duration_s", type=SECONDS, help="The plot's duration. The default depends on the method.")
@click.option("--rows", type=click.IntRange(8, 4096), default=256, show_default=True, help="Frequency bins to compute.")
@click.option("--wavelet", default="morlet", show_default=True, help="For cwt: morlet, shan, fbsp or cgau1 to cgau8.")
@output_option("A PNG, PDF or SVG file to write.")
@recording_options
@reading_options
def transform_command(
    source: str,
    method: str,
    start_s: float,
    duration_s: float | None,
    rows: int,
    wavelet: str,
    output: Path,
    datatype: str | None,
    sample_rate_hz: float | None,
    center_hz: float | None,
    swap_iq: bool,
    variable: str | None,
) -> None:
    """Plot a time-frequency transform of RECORDING, or of standard input for -."""
    inapplicable_options = {"cwt": (), "wigner-ville": ("wavelet", "rows")}.get(method, ("wavelet",))
    reject_options(inapplicable_options, f"does not apply to --method {method}")

    from radioscape._core.plot_style import check_plot_path, save_figure
    from radioscape.spectrum.plotting.transform import draw_transform
    from radioscape.spectrum.recording import open_recording

    check_plot_path(output, [source])
    recording = open_recording(
        source,
        datatype=datatype,
        sample_rate_hz=sample_rate_hz,
        center_hz=center_hz,
        swap_iq=swap_iq,
        variable=variable,
    )
    canvas, warnings = draw_transform(
        recording, method, start_s=start_s, duration_s=duration_s, rows=rows, wavelet=wavelet
    )
    save_figure(canvas.figure, output)
    for warning in (*recording.notices, *warnings):
        print_message(f"{recording.name}: {warning}")
    print_message(f"wrote {output}")
