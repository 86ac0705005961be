"""Validation of a hop plan against a radio's tuning limits, shared by the sensor and the platform."""

from dataclasses import dataclass

import numpy as np

from radioscape.errors import InputError
from radioscape.scheduling.hopping import Hopper, Plan
from radioscape.spectrum.radios.discovery import Ranges, check_tunable

USABLE_FRACTION = 0.9  # of the sample rate; the remainder is in the roll-off of the radio's filter
SETTLE_S = 0.005
MAX_SETTLE_S = 1.0


def get_usable_width_hz(sample_rate_hz: float, bandwidth_hz: float) -> float:
    """Return the width that counts as observed. A `bandwidth_hz` of 0 means that the filter is unknown."""
    return bandwidth_hz if 0 < bandwidth_hz < USABLE_FRACTION * sample_rate_hz else USABLE_FRACTION * sample_rate_hz


@dataclass(frozen=True)
class Tuner:
    """A radio's tuning ranges, usable bandwidth and settling time."""

    tuning_hz: Ranges
    usable_hz: float
    settle_s: float = SETTLE_S

    def __post_init__(self) -> None:
        if not 0 <= self.settle_s <= MAX_SETTLE_S:
            raise InputError(f"the settling time must be from 0 to {MAX_SETTLE_S:g} s, not {self.settle_s:g} s")
        if not 1e5 <= self.usable_hz <= 1e10:
            raise InputError(f"a radio's usable width must be from 0.1 MHz to 10 GHz, not {self.usable_hz:g} Hz")

    def create_hopper(self, plan: Plan, rng: np.random.Generator) -> Hopper:
        """Return a hopper for `plan`. Raise InputError, naming the frequency, if a dwell is outside `tuning_hz`."""
        hopper = Hopper(plan, self.usable_hz, rng, self.settle_s)
        for center_hz in hopper.centers_hz.tolist():
            check_tunable(center_hz, self.tuning_hz)
        return hopper
