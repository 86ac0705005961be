"""Training schedules: the loss, learning rate and epoch count of each phase."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """Consecutive epochs with one peak learning rate, using the negative-learning loss if `is_negative`."""

    epochs: float
    learning_rate: float
    is_negative: bool = False


@dataclass(frozen=True)
class Schedule:
    """A sequence of phases, with the batch size and the optimizer that they share."""

    phases: tuple[Phase, ...]
    images_per_step: int
    is_tuned: bool  # Muon with warm-up and decay; otherwise Adam at a constant rate


def build_tuned_schedule(epochs: float, is_fine_tuning: bool = False, images_per_step: int = 72) -> Schedule:
    """Return one phase of positive learning with Muon, at a lower learning rate if `is_fine_tuning`."""
    return Schedule((Phase(epochs, 2e-3 if is_fine_tuning else 6e-3),), images_per_step, is_tuned=True)


def build_paper_schedule(epochs: float = 55) -> Schedule:
    """Return phases of negative, positive and negative learning, in the ratio 10:30:15.

    The ratio and the learning rates are from "Design and Implementation of Opportunity Signal Perception Unit Based on
    Time-Frequency Representation and Convolutional Neural Network".
    """
    scale = epochs / 55
    phases = Phase(10 * scale, 2e-6, True), Phase(30 * scale, 3e-4), Phase(15 * scale, 1e-5, True)
    return Schedule(phases, images_per_step=30, is_tuned=False)
