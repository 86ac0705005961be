"""The result of a classification, its class names, and its conversion to SigMF annotations."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from radioscape._core.channels import format_channel, get_band
from radioscape.errors import InputError
from radioscape.spectrum.recording import Annotation

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from radioscape.spectrum.recording import RecordingInput


OTHER = "other"
WIFI = "wifi"
_CLASS_ALIASES = {"wi-fi": "wifi", "wlan": "wifi", "ble": "bluetooth", "802.15.4": "zigbee"}

BURST_DTYPE = np.dtype(
    [
        ("technology", "i4"),  # index into `Classification.technologies`
        ("start_s", "f8"),  # sample count over sample rate
        ("duration_s", "f8"),
        ("low_hz", "f8"),  # absolute frequency, or an offset from the center frequency if `tuned_hz` is NaN
        ("high_hz", "f8"),
        ("tuned_hz", "f8"),  # the receiver's center frequency
        ("channel", "f4"),  # in the technology's channel plan; NaN if unknown
        ("power_dbfs", "f4"),
        ("snr_db", "f4"),  # within the burst's bandwidth; NaN if the noise floor is unknown
        ("probability", "f4"),
    ]
)
Bursts = NDArray[np.void]
"""An array of `BURST_DTYPE` rows, sorted by start time."""


def normalize_class_name(label: str) -> str:
    """Return the canonical class name for `label`, ignoring letter case and resolving aliases."""
    name = " ".join(label.casefold().split())
    return _CLASS_ALIASES.get(name, name)


def resolve_class_names(labels: Iterable[str], valid_names: Collection[str]) -> tuple[str, ...]:
    """Return the canonical names of `labels`. Raise InputError for one that is not in `valid_names`."""
    names = tuple(map(normalize_class_name, labels))
    if unknown_names := [name for name in names if name not in valid_names]:
        raise InputError(f"unknown class {unknown_names[0]!r}; the models' classes are {', '.join(valid_names)}")
    return names


@dataclass(frozen=True)
class Classification:
    """The technologies and bursts in one recording, from `classify`.

    Attributes
    ----------
    name
        The recording's name.
    sample_rate_hz, duration_s
        The recording's sample rate and length.
    labels
        The technologies that are present, including "other".
    probabilities
        The probability of presence of each technology that was searched for.
    technologies
        The names that `bursts["technology"]` indexes.
    bursts
        A structured array of shape (bursts,), in order of start time. `to_dataframe` describes its fields.
    models
        The names of the models used. It is empty if no model covers the band.
    notices
        Warnings about the recording.
    simulated
        Whether the recording is from a simulator.
    observed_s
        The observation time at each center frequency in Hz, excluding gaps.
    device
        "cpu" or "cuda (GPU name)"; None for a result from a server.
    bandwidth_hz
        The filter bandwidth of a live radio, or None. Frequencies outside it were not observed.
    """

    name: str
    sample_rate_hz: float
    duration_s: float
    labels: tuple[str, ...]
    probabilities: dict[str, float]
    technologies: tuple[str, ...]
    bursts: Bursts
    models: tuple[str, ...]
    notices: tuple[str, ...] = ()
    simulated: bool = False
    observed_s: dict[float | None, float] = field(default_factory=dict)
    device: str | None = field(default=None, compare=False)
    bandwidth_hz: float | None = None

    def __repr__(self) -> str:
        labels = ", ".join(self.labels) or ("no signals" if self.models else "not classified")
        summary = f"{labels}; {len(self.bursts):,} bursts in {self.duration_s:g} s{', simulated' * self.simulated}"
        return f"<Classification {self.name!r}: {summary}>"

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per burst, with the fields of `bursts` in `radioscape classify --json`, unrounded.

        Returns
        -------
        pandas.DataFrame
            `technology` (its name), `start_s`, `duration_s`, `low_hz`, `high_hz`, `tuned_hz`, `channel`,
            `power_dbfs`, `snr_db` and `probability`. Unknown values are NaN. Where `tuned_hz` is NaN, `low_hz`
            and `high_hz` are offsets from the center frequency.
        """
        import pandas as pd

        names = np.array(self.technologies, str)[self.bursts["technology"]]
        return pd.DataFrame(self.bursts).assign(technology=names)

    def plot(
        self, recording: "RecordingInput | None" = None, start_s: float | None = None, duration_s: float | None = None
    ) -> "Figure":
        """Plot the bursts as boxes in time and frequency.

        Parameters
        ----------
        recording
            The input that was classified, to draw its spectrogram under the boxes. A result holds no samples.
        start_s, duration_s
            The interval to plot. The default is the whole duration, or with `recording` its busiest 25 ms.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.spectrum.plotting.bursts import draw_burst_timeline, draw_bursts
        from radioscape.spectrum.recording import Recording, convert_to_recording

        if recording is None:
            return draw_burst_timeline(self, start_s or 0.0, duration_s)
        if not isinstance(recording, Recording):
            center_hz = next(iter(self.observed_s)) if len(self.observed_s) == 1 else None
            recording = convert_to_recording(recording, self.sample_rate_hz, center_hz)
        return draw_bursts(recording, self, start_s, duration_s).figure


def generate_annotations(result: Classification) -> Iterator[Annotation]:
    """Yield one SigMF annotation per burst, with its channel, power, SNR and probability in the comment."""
    fields = ["technology", "start_s", "duration_s", "low_hz", "high_hz", "channel", "power_dbfs", "snr_db"]
    rows = zip(result.bursts[fields].tolist(), result.bursts["probability"].tolist(), strict=True)
    for (technology, start_s, duration_s, low_hz, high_hz, channel, power_dbfs, snr_db), probability in rows:
        measurements = {"{:.1f} dBFS": power_dbfs, "SNR {:.1f} dB": snr_db}
        comment_fields = [template.format(value) for template, value in measurements.items() if math.isfinite(value)]
        if math.isfinite(channel):
            band = get_band((low_hz + high_hz) / 2)
            comment_fields.insert(0, f"channel {format_channel(result.technologies[technology], int(channel), band)}")
        yield Annotation(
            result.technologies[technology],
            round(start_s * result.sample_rate_hz),
            max(round(duration_s * result.sample_rate_hz), 1),
            round(low_hz),
            round(high_hz),
            ", ".join([*comment_fields, f"probability {probability:.2f}"]),
        )
