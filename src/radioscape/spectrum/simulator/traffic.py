"""Traffic models: the waveform, start time, frequency offset and SNR of each emission in a scene."""

import math

import numpy as np

from radioscape._core.channels import WIDTH_HZ
from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.bluetooth import generate_classic_packet, generate_le_packet
from radioscape.spectrum.simulator.impairments import Emission, RadioLink, generate_link
from radioscape.spectrum.simulator.interferers import GENERATORS, MIN_OBSERVATION_S
from radioscape.spectrum.simulator.interferers.narrowband import generate_carrier_burst
from radioscape.spectrum.simulator.waveform import Waveform, sample_log_uniform, sample_weighted
from radioscape.spectrum.simulator.wifi_dsss import generate_dsss_packet
from radioscape.spectrum.simulator.wifi_ofdm import generate_ofdm_packet
from radioscape.spectrum.simulator.zigbee import generate_zigbee_packet

PACKET_GENERATORS = {
    "wifi": {generate_ofdm_packet: 3.0, generate_dsss_packet: 1.0},
    "bluetooth": {generate_le_packet: 2.0, generate_classic_packet: 1.0},
    "zigbee": {generate_zigbee_packet: 1.0},
}

_CELLULAR_WEIGHTS = {"lte": 24.0, "lte_uplink": 5, "nr": 6, "umts": 3, "dvbt": 4, "gsm": 7}
_INTERFERER_WEIGHTS = _CELLULAR_WEIGHTS | {"video": 8, "chirp": 4, "tone": 7, "fsk": 7, "microwave": 3, "pulses": 3}
_INTERFERER_WEIGHTS |= {"narrowband": 4, "gnss": 2, "random": 15}
# At low SNR, these families are indistinguishable from a packet.
_AMBIGUOUS_AT_LOW_SNR = {"fsk", "random", "chirp", "lte_uplink", "microwave"}


def sample_snr_db(rng: np.random.Generator) -> float:
    """Return a random SNR between -8 and 55 dB."""
    return rng.uniform(*sample_weighted(rng, {(-8, 3): 35.0, (3, 25): 40.0, (25, 55): 25.0}))


def sample_offset_hz(
    rng: np.random.Generator, width_hz: float, sample_rate_hz: float, center_probability: float = 0.1
) -> float:
    """Return a random frequency offset: usually in band, sometimes across its edge, and 0 with `center_probability`."""
    if rng.random() < center_probability:
        return 0.0
    if rng.random() < 0.2:
        max_offset_hz = sample_rate_hz / 2 + 0.1 * width_hz
    else:
        max_offset_hz = abs(0.92 * sample_rate_hz - width_hz) / 2
    return rng.uniform(-max_offset_hz, max_offset_hz)


def generate_packet(rng: np.random.Generator, technology: str) -> Waveform:
    """Return a random packet of `technology`, or an unmodulated carrier burst if it is `OTHER`."""
    return (
        generate_carrier_burst(rng) if technology == OTHER else sample_weighted(rng, PACKET_GENERATORS[technology])(rng)
    )


def get_duration_s(waveform: Waveform) -> float:
    """Return the duration of `waveform` in seconds."""
    return len(waveform.samples) / waveform.sample_rate_hz


def generate_single_emission(rng: np.random.Generator, technology: str, link: RadioLink, duration_s: float) -> Emission:
    """Return one packet at a random time, occasionally truncated by the start or end of the observation window."""
    packet = generate_packet(rng, technology)
    overhang_s = get_duration_s(packet) * 0.6 * (rng.random() < 0.2)
    min_start_s, max_start_s = sorted([-overhang_s, duration_s - get_duration_s(packet) + overhang_s])
    return Emission(packet, rng.uniform(min_start_s, max_start_s), link)


def generate_packet_train(
    rng: np.random.Generator,
    technology: str,
    links: list[RadioLink],
    gap_s: float,
    duration_s: float,
    max_packet_count: int,
) -> list[Emission]:
    """Return consecutive packets that cycle through `links`, as in a packet exchange or a repeating test signal."""
    packet_generator = sample_weighted(rng, PACKET_GENERATORS[technology])
    distinct_packet_count = sample_weighted(rng, {1: 1.0, 2: 2.0, 6: 2.0})
    packets = [packet_generator(rng) for _ in range(min(distinct_packet_count, max_packet_count))]
    has_jitter = rng.random() < 0.5
    start_s = rng.uniform(-get_duration_s(packets[0]) / 2, min(gap_s + 200e-6, duration_s / 2))
    emissions: list[Emission] = []
    while start_s < duration_s and len(emissions) < max_packet_count:
        packet = packets[len(emissions) % len(packets)]
        emissions.append(Emission(packet, start_s, links[len(emissions) % len(links)]))
        start_s += get_duration_s(packet) + (10e-6 + rng.exponential(gap_s) * rng.integers(2) if has_jitter else gap_s)
    return emissions


def generate_device_traffic(
    rng: np.random.Generator, technology: str, sample_rate_hz: float, duration_s: float, snr_db: float | None
) -> list[Emission]:
    """Return the emissions of one to three devices of `technology`, all at about `snr_db` unless it is None."""

    def generate_device_link(offset_hz: float) -> RadioLink:
        return generate_link(rng, offset_hz, sample_snr_db(rng) if snr_db is None else snr_db + rng.normal(0, 1))

    emissions = []
    for _ in range(rng.integers(1, 3 + (duration_s > 3e-3 and sample_rate_hz > 15e6))):
        offset_hz = sample_offset_hz(rng, WIDTH_HZ[technology], sample_rate_hz)
        if rng.random() < (0.35 if technology == "wifi" else 0.2):
            links = [generate_device_link(offset_hz) for _ in range(rng.integers(1, 3))]
            gap_s = sample_log_uniform(rng, 15e-6 if technology == "wifi" else 150e-6, 1.5e-3)
            emissions += generate_packet_train(
                rng, technology, links, gap_s, duration_s, int(sample_log_uniform(rng, 2, 20))
            )
        else:
            emissions.append(generate_single_emission(rng, technology, generate_device_link(offset_hz), duration_s))
    return emissions


def generate_interferer(
    rng: np.random.Generator,
    sample_rate_hz: float,
    duration_s: float,
    center_probability: float,
    family: str | None = None,
) -> Emission:
    """Return a signal other than Wi-Fi, Bluetooth or ZigBee that spans the whole observation window."""
    family = family or sample_weighted(rng, _INTERFERER_WEIGHTS)
    # The margin at each end keeps the spectral splatter of the truncation out of the scene's samples.
    margin_s = 12e-6
    waveform = GENERATORS[family](rng, max(duration_s + 2 * margin_s, MIN_OBSERVATION_S))
    snr_db = sample_snr_db(rng)
    if (snr_db > 40 and rng.random() < 0.5) or (family in _AMBIGUOUS_AT_LOW_SNR and snr_db < 4):
        snr_db = rng.uniform(4, 35)
    width_hz = 2 * max(max(-region.low_hz, region.high_hz) for region in waveform.regions)
    offset_hz = sample_offset_hz(rng, width_hz, sample_rate_hz, center_probability)
    link = generate_link(rng, offset_hz, snr_db)
    if width_hz > 1.2 * waveform.bandwidth_hz:  # a filter of one carrier's width would remove the adjacent carriers
        link = RadioLink(link.offset_hz, snr_db, link.echoes, cutoff_bandwidths=math.inf)
    return Emission(waveform, -margin_s, link)
