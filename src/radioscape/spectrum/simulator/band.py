"""Simulation of a band with transmitters on their standard channels, as an annotated recording of any duration."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from radioscape._core.channels import WIDTH_HZ, get_channel_plan
from radioscape.errors import InputError
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.recording import Annotation, open_recording, write_sigmf
from radioscape.spectrum.recording.arrays import check_tuning
from radioscape.spectrum.recording.metadata import DATA_SUFFIX
from radioscape.spectrum.recording.writer import as_meta_path
from radioscape.spectrum.simulator import traffic
from radioscape.spectrum.simulator.impairments import (
    Emission,
    RadioLink,
    Receiver,
    apply_capture_impairments,
    generate_link,
    generate_receiver,
)
from radioscape.spectrum.simulator.interferers import GENERATORS
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.scenes import IQ_IMAGE_LABEL, render_scene
from radioscape.spectrum.simulator.waveform import sample_choice

SIGNAL_NAMES = (*traffic.PACKET_GENERATORS, *GENERATORS)
MAX_DURATION_S = 600.0
MAX_TRANSMITTERS = 64
MAX_BURSTS = 900_000  # at about 275 bytes each, more could exceed the size limit of a recording's metadata
_MIN_BURSTS_FOR_RATE_ESTIMATE = 1000
_CHUNK_S = 20e-3  # no packet crosses a chunk boundary, and interferers repeat with this period
_MEAN_GAP_S = {"wifi": 1.2e-3, "bluetooth": 1.5e-3, "zigbee": 3e-3}
_COMMON_WIFI_CHANNELS_HZ = (2412e6, 2437e6, 2462e6)


@dataclass(frozen=True)
class Band:
    """The parameters of a simulated band.

    Parameters
    ----------
    signals : sequence of str
        One transmitter for each entry, from `SIGNAL_NAMES`. A repeated name gives several transmitters.
    duration_s : float
        Duration in seconds, from 50 µs to `MAX_DURATION_S`.
    sample_rate_hz : float
        Complex sample rate in hertz.
    center_hz : float
        Center frequency in hertz.
    snr_db : float
        SNR within each signal's bandwidth, from -30 to 60 dB. Transmitters deviate from it by up to 3 dB.
    has_faults : bool
        Whether to use a random receiver with random impairments instead of an ideal one.
    seed : int
        Seed of the random generator. Equal parameters give identical samples.

    Raises
    ------
    InputError
        If a signal name is unknown or a value is out of range.
    """

    signals: Sequence[str] = ("wifi", "bluetooth", "zigbee")
    duration_s: float = 20e-3
    sample_rate_hz: float = 50e6
    center_hz: float = 2437e6
    snr_db: float = 20.0
    has_faults: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_tuning(self.sample_rate_hz, self.center_hz)
        select_geometry(self.sample_rate_hz)
        if unknown_names := [signal_name for signal_name in self.signals if signal_name not in SIGNAL_NAMES]:
            raise InputError(
                f"{unknown_names[0]!r} cannot be simulated; signals must be among {', '.join(SIGNAL_NAMES)}"
            )
        if len(self.signals) > MAX_TRANSMITTERS:
            raise InputError(f"signals names {len(self.signals):,} transmitters, above the limit of {MAX_TRANSMITTERS}")
        if not 50e-6 <= self.duration_s <= MAX_DURATION_S:
            raise InputError(f"the duration must be from 50 µs to {MAX_DURATION_S:g} s, got {self.duration_s:g} s")
        if not -30 <= self.snr_db <= 60:
            raise InputError(f"the signal-to-noise ratio must be from -30 to 60 dB, got {self.snr_db:g}")


def simulate(band: Band) -> Iterator[tuple[Samples, list[Annotation]]]:
    """Generate the samples of `band` in chunks of 20 ms, with their ground truth.

    Parameters
    ----------
    band : Band
        The simulation parameters.

    Yields
    ------
    samples : ndarray of complex64, shape (sample_count,)
        Baseband samples, where full scale is 1.
    annotations : list of Annotation
        The chunk's bursts, sorted by start. Sample indices count from the start of the simulation.

    Raises
    ------
    InputError
        If a requested technology has no channel inside the band.
    """
    rng = np.random.default_rng(band.seed)
    rate_hz = band.sample_rate_hz
    receiver = generate_receiver(rng, rate_hz) if band.has_faults else Receiver(rate_hz)
    transmitters = [_generate_transmitter(rng, band, signal_name) for signal_name in band.signals]
    peak_amplitude = math.sqrt(1 + sum(10 ** (link.snr_db / 10) for _, link, _ in transmitters))
    total_samples = round(band.duration_s * rate_hz)
    chunk_samples = round(_CHUNK_S * rate_hz)
    for start_sample in range(0, total_samples, chunk_samples):
        duration_s = min(chunk_samples, total_samples - start_sample) / rate_hz
        emissions = [
            emission for transmitter in transmitters for emission in _generate_emissions(rng, *transmitter, duration_s)
        ]
        scene = render_scene(rng, emissions, receiver, duration_s, start_sample)
        if band.has_faults:
            apply_capture_impairments(rng, scene.samples, rate_hz, peak_amplitude / 2)
        chunk_annotations = [
            Annotation(
                box.label,
                start_sample + round(box.start_s * rate_hz),
                max(round((box.end_s - box.start_s) * rate_hz), 1),
                band.center_hz + box.low_hz,
                band.center_hz + box.high_hz,
                f"{box.detail}, {box.snr_db:.1f} dB SNR",
            )
            for box in scene.boxes
            if box.label != IQ_IMAGE_LABEL
        ]
        samples = np.multiply(scene.samples, np.float32(0.1 / peak_amplitude), out=scene.samples)
        yield samples, sorted(chunk_annotations, key=lambda annotation: annotation.start_sample)


def write_simulation(path: str | Path, band: Band, datatype: str = "ci16_le", *, overwrite: bool = False) -> Path:
    """Simulate `band` and write it as an annotated SigMF recording that is marked as simulated.

    Parameters
    ----------
    path : str or Path
        The recording's path, with or without a SigMF suffix.
    band : Band
        The simulation parameters.
    datatype : str
        A complex SigMF sample type.
    overwrite : bool
        Whether to replace an existing recording that is not simulated. A simulated one is always replaced.

    Returns
    -------
    Path
        The path of the metadata file.

    Raises
    ------
    InputError
        If the recording may not be replaced, or would have more than `MAX_BURSTS` bursts.
    """
    overwrite = overwrite or _is_simulated_pair(as_meta_path(Path(path)))
    annotations: list[Annotation] = []

    def generate_chunks() -> Iterator[Samples]:
        for chunk_count, (samples, chunk_annotations) in enumerate(simulate(band), 1):
            annotations.extend(chunk_annotations)
            max_duration_s = MAX_BURSTS / max(len(annotations), 1) * chunk_count * _CHUNK_S
            if len(annotations) > _MIN_BURSTS_FOR_RATE_ESTIMATE and band.duration_s > max_duration_s:
                raise InputError(
                    f"these signals reach the limit of {MAX_BURSTS:,} bursts after about {max_duration_s:.3g} s;"
                    " give a shorter --duration"
                )
            yield samples

    description = f"Simulated: {', '.join(band.signals) or 'noise'} at {band.snr_db:g} dB SNR, seed {band.seed}"
    rate_hz = band.sample_rate_hz
    center_hz = band.center_hz
    return write_sigmf(
        path,
        generate_chunks(),
        rate_hz,
        center_hz,
        annotations,
        datatype=datatype,
        description=description,
        simulated=True,
        overwrite=overwrite,
    )


def _is_simulated_pair(meta_path: Path) -> bool:
    with suppress(InputError):
        recording = open_recording(meta_path)
        # Metadata with core:dataset describes another file, not the data file with the same stem.
        data_name = recording.origin.data_path.name if recording.origin else ""
        return recording.simulated and data_name == meta_path.with_suffix(DATA_SUFFIX).name
    return False


def _generate_transmitter(
    rng: np.random.Generator, band: Band, signal_name: str
) -> tuple[str, RadioLink, list[float] | Emission]:
    """Return a transmitter's name, its link, and either its packets' frequency offsets or its continuous emission."""
    snr_db = band.snr_db + rng.uniform(-3, 3)
    if signal_name in GENERATORS:
        emission = traffic.generate_interferer(rng, band.sample_rate_hz, min(band.duration_s, _CHUNK_S), 0, signal_name)
        link = replace(emission.link, snr_db=snr_db)
        return signal_name, link, replace(emission, link=link)
    max_offset_hz = max(0.92 * band.sample_rate_hz - WIDTH_HZ[signal_name], 0) / 2
    channels_hz = [
        channel_hz for channel_hz in get_channel_plan(signal_name) if abs(channel_hz - band.center_hz) <= max_offset_hz
    ]
    if not channels_hz:
        raise InputError(
            f"no {signal_name} channel lies in {band.sample_rate_hz / 1e6:g} MHz around {band.center_hz / 1e6:g} MHz"
        )
    if signal_name == "bluetooth":  # hops among the channels that LE and Classic have in common
        channels_hz = [channel_hz for channel_hz in channels_hz if channel_hz % 2e6 == 0] or channels_hz
    else:
        channels_hz = [
            sample_choice(
                rng, [channel_hz for channel_hz in channels_hz if channel_hz in _COMMON_WIFI_CHANNELS_HZ] or channels_hz
            )
        ]
    return signal_name, generate_link(rng, 0, snr_db), [channel_hz - band.center_hz for channel_hz in channels_hz]


def _generate_emissions(
    rng: np.random.Generator,
    signal_name: str,
    link: RadioLink,
    offsets_or_emission: list[float] | Emission,
    duration_s: float,
) -> Iterator[Emission]:
    if isinstance(offsets_or_emission, Emission):
        yield offsets_or_emission
        return
    start_s = rng.uniform(0, min(_MEAN_GAP_S[signal_name], duration_s / 4))
    while start_s < duration_s:
        packet = traffic.generate_packet(rng, signal_name)
        if start_s + traffic.get_duration_s(packet) < _CHUNK_S:
            yield Emission(
                packet, start_s, replace(link, offset_hz=link.offset_hz + sample_choice(rng, offsets_or_emission))
            )
        start_s += traffic.get_duration_s(packet) + 100e-6 + rng.exponential(_MEAN_GAP_S[signal_name])
