"""The scheduling policy's input and output types."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self


class Signal(NamedTuple):
    """A named emitter and its frequency range."""

    name: str
    low_hz: float = math.nan  # if NaN, every receiver is eligible
    high_hz: float = math.nan


class Order(NamedTuple):
    """A command to wake a receiver for a signal, or to put it on standby."""

    time_s: float
    receiver: str
    is_awake: bool
    signal: Signal | None
    reason: str  # signal, idle, override, failed, or perception silent


@dataclass
class Ledger:
    """Cumulative energy and coverage totals of a schedule."""

    joules: float = 0.0  # including the perception radio
    always_on_joules: float = 0.0  # the baseline: every receiver awake, and no perception radio
    signal_s: float = 0.0  # summed over all present signals
    missed_s: float = 0.0  # the part of `signal_s` without an assigned receiver that had finished waking

    @property
    def saving(self) -> float:
        return 1 - self.joules / self.always_on_joules if self.always_on_joules else 0.0

    def to_dict(self) -> dict[str, float]:
        """Return the totals under their keys in the stored schedule state."""
        return {
            "joules": self.joules,
            "always_on_joules": self.always_on_joules,
            "signal_s": self.signal_s,
            "missed_s": self.missed_s,
        }

    @classmethod
    def from_dict(cls, values: dict[str, float]) -> Self:
        """Invert `to_dict`."""
        return cls(
            joules=values["joules"],
            always_on_joules=values["always_on_joules"],
            signal_s=values["signal_s"],
            missed_s=values["missed_s"],
        )
