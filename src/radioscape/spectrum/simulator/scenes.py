"""Short, randomized, labeled scenes for training."""

import math
from dataclasses import dataclass, replace

import numpy as np

from radioscape._core.channels import WIDTH_HZ
from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator import traffic
from radioscape.spectrum.simulator.impairments import (
    BurstBox,
    Emission,
    RadioLink,
    Receiver,
    add_emission,
    apply_capture_impairments,
    generate_link,
    generate_receiver,
    generate_white_noise,
)
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.waveform import sample_log_uniform, sample_weighted

IQ_IMAGE_LABEL = "mirror"  # labels a signal's I/Q image, a receiver artifact that resembles a real signal

_SAMPLE_RATE_MHZ_WEIGHTS = {2: 2.0, 2.4: 1, 4: 5, 5: 2, 8: 4, 10: 10, 12.5: 1, 15.36: 2, 16: 4, 19.2: 3, 20: 17, 25: 5}
_SAMPLE_RATE_MHZ_WEIGHTS |= {30.72: 4, 40: 8, 50: 12, 56: 4, 61.44: 2, 80: 0.6, 100: 0.6, 125: 0.6}
_DURATION_RANGE_MS_WEIGHTS = {
    (10.45, 10.45): 20.0,
    (6, 10.4): 3,
    (4, 5.2): 40,
    (1.4, 2.6): 20,
    (0.3, 1.3): 14,
    (0.04, 0.3): 3,
}


@dataclass(frozen=True)
class Scene:
    """Received samples and the ground truth of their bursts."""

    samples: Samples  # the receiver's noise has unit power
    sample_rate_hz: float
    boxes: list[BurstBox]


def generate_random_scene(rng: np.random.Generator) -> Scene:
    """Return a shared band, distant devices, a bench test, an interferer or only noise, through a random receiver."""
    if rng.random() < 0.88:
        sample_rate_hz = 1e6 * sample_weighted(rng, _SAMPLE_RATE_MHZ_WEIGHTS)
    else:
        sample_rate_hz = 1e6 * sample_log_uniform(rng, 2, 64)
    duration_s = 1e-3 * rng.uniform(*sample_weighted(rng, _DURATION_RANGE_MS_WEIGHTS))
    scene_type_weights = {
        "shared": 28.0,
        "bench": 28.0,
        "other": 27.0 if duration_s > 1.3e-3 else 8.0,
        "quiet": 3.0,
        "distant": 40.0 * (duration_s > 1.3e-3 and sample_rate_hz > 7e6),
    }
    scene_type = sample_weighted(rng, scene_type_weights)
    if scene_type == "distant":
        emissions = _generate_distant_devices(rng, sample_rate_hz, duration_s)
        return _render_with_capture_impairments(rng, emissions, generate_receiver(rng, sample_rate_hz), duration_s)
    if scene_type == "bench":
        return _generate_bench_scene(rng, sample_rate_hz, duration_s)
    emissions = _generate_shared_band(rng, sample_rate_hz, duration_s) if scene_type == "shared" else []
    if scene_type == "other" or (scene_type == "shared" and rng.random() < 0.2):
        center_probability = 0.45 if scene_type == "other" else 0.05
        emissions.append(traffic.generate_interferer(rng, sample_rate_hz, duration_s, center_probability))
    extra_interferer_count = rng.integers(1, 4) if scene_type == "other" and rng.random() < 0.35 else 0
    for _ in range(extra_interferer_count):
        emissions.append(traffic.generate_interferer(rng, sample_rate_hz, duration_s, center_probability=0))
    return _render_with_capture_impairments(rng, emissions, generate_receiver(rng, sample_rate_hz), duration_s)


def generate_reference_scene(rng: np.random.Generator, snr_db: float) -> Scene:
    """Return any of the eight combinations of Wi-Fi, Bluetooth and ZigBee, in 5 ms of a 50 MHz band.

    This is the task of "Design and Implementation of Opportunity Signal Perception Unit Based on Time-Frequency
    Representation and Convolutional Neural Network".
    """
    sample_rate_hz = 50e6
    duration_s = 5e-3
    emissions = []
    for technology, width_hz in WIDTH_HZ.items():
        for _ in range(rng.integers(1, 4) if rng.random() < 0.5 else 0):
            packet = traffic.generate_packet(rng, technology)
            link = generate_link(rng, rng.uniform(-0.5, 0.5) * (0.9 * sample_rate_hz - width_hz), snr_db)
            emissions.append(Emission(packet, rng.random() * (duration_s - traffic.get_duration_s(packet)), link))
    return render_scene(rng, emissions, Receiver(sample_rate_hz, dc_offset=rng.uniform(0, 0.5)), duration_s)


def render_scene(
    rng: np.random.Generator, emissions: list[Emission], receiver: Receiver, duration_s: float, start_sample: int = 0
) -> Scene:
    """Return the samples and ground-truth boxes of `emissions` as received by `receiver`."""
    samples = receiver.generate_noise(rng, round(duration_s * receiver.sample_rate_hz))
    boxes = [box for emission in emissions for box in add_emission(rng, samples, emission, receiver)]
    if receiver.iq_image_gain:
        image_gain_db = 20 * math.log10(abs(receiver.iq_image_gain))
        boxes += [
            BurstBox(IQ_IMAGE_LABEL, box.start_s, box.end_s, -box.high_hz, -box.low_hz, box.snr_db + image_gain_db)
            for box in boxes
            if box.snr_db + image_gain_db > -8 and box.label != OTHER and box.low_hz * box.high_hz > 0
        ]
    return Scene(receiver.apply_mixer_impairments(rng, samples, start_sample), receiver.sample_rate_hz, boxes)


def _render_with_capture_impairments(
    rng: np.random.Generator, emissions: list[Emission], receiver: Receiver, duration_s: float
) -> Scene:
    scene = render_scene(rng, emissions, receiver, duration_s)
    powers = [10 ** (emission.link.snr_db / 10) * emission.waveform.bandwidth_hz for emission in emissions]
    signal_amplitude = math.sqrt(max(powers, default=0) / scene.sample_rate_hz)
    apply_capture_impairments(rng, scene.samples, scene.sample_rate_hz, signal_amplitude)
    return scene


def _generate_shared_band(rng: np.random.Generator, sample_rate_hz: float, duration_s: float) -> list[Emission]:
    snr_db = rng.uniform(*sample_weighted(rng, {(-7, 2): 3.0, (2, 30): 2.0})) if rng.random() < 0.5 else None
    emissions = []
    for technology in traffic.PACKET_GENERATORS:
        if rng.random() < (0.2 if technology == "wifi" and sample_rate_hz < 15e6 else 0.6):
            emissions += traffic.generate_device_traffic(rng, technology, sample_rate_hz, duration_s, snr_db)
    if emissions and rng.random() < 0.25:  # force a collision, since random timing produces too few
        victim = emissions[rng.integers(len(emissions))]
        offset_hz = victim.link.offset_hz + rng.uniform(-0.6, 0.6) * max(victim.waveform.bandwidth_hz, 4e6)
        packet = traffic.generate_packet(rng, sample_weighted(rng, {"bluetooth": 1.0, "zigbee": 1.0}))
        delay_s = rng.uniform(-traffic.get_duration_s(packet), traffic.get_duration_s(victim.waveform)) * 0.7
        link = generate_link(rng, offset_hz, victim.link.snr_db + rng.normal(1, 4))
        emissions.append(Emission(packet, victim.start_s + delay_s, link))
    return emissions


def _generate_distant_devices(rng: np.random.Generator, sample_rate_hz: float, duration_s: float) -> list[Emission]:
    """Return scattered packets of similar SNR, usually near the noise floor, where examples are most informative."""
    snr_db = rng.uniform(*sample_weighted(rng, {(-7, 1): 3.0, (1, 22): 1.0}))
    emissions = []
    packet_count = 1 + rng.poisson(rng.uniform(0.2, 1) * min(sample_rate_hz * duration_s / 12e3, 20))
    technology_weights = {"wifi": 0.5 * (sample_rate_hz > 18e6), "bluetooth": 1.5, "zigbee": 1.0, OTHER: 0.05}
    for _ in range(packet_count):
        technology = sample_weighted(rng, technology_weights)
        offset_hz = traffic.sample_offset_hz(rng, WIDTH_HZ.get(technology, 0), sample_rate_hz, center_probability=0.05)
        link = generate_link(rng, offset_hz, snr_db + rng.normal(0, 1))
        emissions.append(traffic.generate_single_emission(rng, technology, link, duration_s))
    return emissions


def _generate_bench_scene(rng: np.random.Generator, sample_rate_hz: float, duration_s: float) -> Scene:
    """Return one strong device near the center frequency, often trimmed to one packet or synthesized in software."""
    technology = sample_weighted(rng, {"wifi": 1.6, "bluetooth": 1.1, "zigbee": 0.9, OTHER: 0.3})
    if technology == "wifi" and (sample_rate_hz < 19e6 or rng.random() < 0.2):
        sample_rate_hz = 20e6
    if technology == "zigbee":
        sample_rate_hz = max(sample_rate_hz, 4e6)
    offset_hz = traffic.sample_offset_hz(rng, WIDTH_HZ.get(technology, 0), sample_rate_hz, center_probability=0.65)
    is_synthetic = rng.random() < 0.25
    snr_db = rng.uniform(*sample_weighted(rng, {(8, 40): 1.0, (40, 130): 2.0})) if is_synthetic else rng.uniform(10, 62)
    link = RadioLink(offset_hz, snr_db) if is_synthetic else generate_link(rng, offset_hz, snr_db)

    train_weight = {"wifi": 6.0, OTHER: 0.0}.get(technology, 3.0)
    layout = sample_weighted(rng, {"trimmed": 4.0, "train": train_weight, "single": 2.5})
    if layout == "trimmed":
        packet = traffic.generate_packet(rng, technology)
        leading_gap_s = sample_log_uniform(rng, 1e-6, 500e-6) * (rng.random() < 0.65)
        trailing_gap_s = sample_log_uniform(rng, 1e-6, 500e-6) * (rng.random() < 0.65)
        emissions = [Emission(packet, leading_gap_s, link)]
        duration_s = leading_gap_s + traffic.get_duration_s(packet) + trailing_gap_s
    elif layout == "train":
        gap_s = sample_log_uniform(rng, 60e-6 if technology != "wifi" else 20e-6, 2e-3)
        if technology == "wifi" and rng.random() < 0.55:  # a saturated channel, or a file with idle time removed
            gap_s = sample_log_uniform(rng, 0.5e-6, 20e-6)
            duration_s = min(duration_s, sample_log_uniform(rng, 0.5e-3, 12e-3))
        links = [link, generate_link(rng, offset_hz, snr_db - rng.uniform(0, 25))][: 1 + (rng.random() < 0.35)]
        emissions = traffic.generate_packet_train(rng, technology, links, gap_s, duration_s, max_packet_count=150)
    else:
        emissions = [traffic.generate_single_emission(rng, technology, link, duration_s)]
    duration_s = max(duration_s, 40e-6)

    if is_synthetic:
        scene = render_scene(rng, emissions, Receiver(sample_rate_hz), duration_s)
        _apply_synthetic_padding(rng, scene, emissions)
        return scene
    if technology != "wifi" and rng.random() < 0.25:  # an interference test
        interferer_link = replace(
            link,
            offset_hz=offset_hz + rng.normal(0, sample_log_uniform(rng, 5e4, 3e6)),
            snr_db=snr_db + rng.normal(0, 6),
        )
        interferer_technology = sample_weighted(rng, {"bluetooth": 1.0, "zigbee": 1.0, OTHER: 1.0})
        emissions.append(traffic.generate_single_emission(rng, interferer_technology, interferer_link, duration_s))
    return _render_with_capture_impairments(rng, emissions, generate_receiver(rng, sample_rate_hz), duration_s)


def _apply_synthetic_padding(rng: np.random.Generator, scene: Scene, emissions: list[Emission]) -> None:
    """Imitate synthesized files: fill the gaps between packets with zeros or a constant, and maybe add a DC offset."""
    samples = scene.samples
    sample_rate_hz = scene.sample_rate_hz
    if rng.random() < 0.6:
        active_mask = np.zeros(len(samples), bool)
        for emission in emissions:
            end_s = emission.start_s + traffic.get_duration_s(emission.waveform)
            active_mask[max(round(emission.start_s * sample_rate_hz), 0) : max(round(end_s * sample_rate_hz), 0)] = True
        samples[~active_mask] = samples[active_mask.argmax()] if rng.random() < 0.25 else 0
    if rng.random() < 0.15:
        samples += abs(samples).max() * np.float32(sample_log_uniform(rng, 0.03, 1.5)) * generate_white_noise(rng, 1)
