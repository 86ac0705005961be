"""`radioscape classify`, for a live radio."""

from collections.abc import Callable
from dataclasses import replace

from radioscape.errors import InputError
from radioscape.perception.sensor import Sensor
from radioscape.spectrum.results import Classification
from radioscape_cli.messages import show_progress, stop_on_signal
from radioscape_cli.spectrum.radio_options import describe_sample_loss

_DEFAULT_DURATION_S = 3.0


def classify_radio(
    classify: Callable[..., Classification], sensor: Sensor, duration_s: float | None, is_local: bool
) -> Classification:
    """Classify `duration_s` of live samples. Ctrl-C ends the capture early and returns the partial result.

    Bursts are fed back to the hopping plan only if `is_local`, because a server responds after the capture ends.
    """
    if sensor.plan_runner.plan is None:
        raise InputError(f"{sensor.name}: give --center or --band to select a frequency")
    duration_s = duration_s or _DEFAULT_DURATION_S
    feedback = {"seen": sensor.saw_bursts} if is_local else {}
    sample_count = round(duration_s * sensor.sample_rate_hz)
    with stop_on_signal(sensor.stop), show_progress(sample_count, sensor.sample_rate_hz) as progress:
        result = classify(sensor.recording(duration_s), progress=progress, **feedback)
    warnings = [*result.notices, *describe_sample_loss(sensor)]
    if (unobserved_mhz := round(sensor.plan_runner.unobserved_hz / 1e6, 1)) > 0:
        warnings.append(f"{unobserved_mhz:g} MHz of the band was never in view; it needs a hopping plan and more time")
    return replace(result, notices=tuple(warnings))
