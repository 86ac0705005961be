"""Generators of signals other than Wi-Fi, Bluetooth and ZigBee.

Each generator takes a random generator and a duration in seconds. It returns an observation window of that duration,
which starts at a random phase of the signal's timing and contains at least one region.
"""

import math
from collections.abc import Callable

import numpy as np

from radioscape.spectrum.simulator.interferers import broadcast, gsm_umts, lte, narrowband, pulsed, random_signals
from radioscape.spectrum.simulator.waveform import Waveform

WaveformGenerator = Callable[[np.random.Generator, float], Waveform]

MIN_OBSERVATION_S = 50e-6


def _retry_until_active(generator: WaveformGenerator) -> WaveformGenerator:
    """Wrap `generator` so that it is called again whenever the observation window contains no burst."""

    def generate_active_waveform(rng: np.random.Generator, duration_s: float) -> Waveform:
        if not MIN_OBSERVATION_S <= duration_s < math.inf:
            raise ValueError(f"duration_s must be finite and at least {MIN_OBSERVATION_S} s, got {duration_s} s")
        while not (waveform := generator(rng, float(duration_s))).regions:
            pass
        return waveform

    return generate_active_waveform


GENERATORS: dict[str, WaveformGenerator] = {
    "lte": _retry_until_active(lte.generate_lte_downlink),
    "lte_uplink": _retry_until_active(lte.generate_lte_uplink),
    "nr": _retry_until_active(lte.generate_nr_downlink),
    "umts": _retry_until_active(gsm_umts.generate_umts),
    "dvbt": _retry_until_active(broadcast.generate_digital_broadcast),
    "gsm": _retry_until_active(gsm_umts.generate_gsm),
    "video": _retry_until_active(broadcast.generate_analog_video),
    "chirp": _retry_until_active(pulsed.generate_chirp),
    "tone": _retry_until_active(narrowband.generate_tone),
    "fsk": _retry_until_active(narrowband.generate_keyed_signal),
    "microwave": _retry_until_active(pulsed.generate_microwave_leakage),
    "pulses": _retry_until_active(pulsed.generate_pulses),
    "narrowband": _retry_until_active(narrowband.generate_narrowband_channels),
    "gnss": _retry_until_active(broadcast.generate_gnss),
    "random": _retry_until_active(random_signals.generate_random_signal),
}
