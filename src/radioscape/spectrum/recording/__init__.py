"""Readers for SigMF, WAV, NumPy, MATLAB and raw I/Q recordings, and a SigMF writer."""

from radioscape.spectrum.recording.arrays import from_samples, read_samples, to_complex
from radioscape.spectrum.recording.reader import RecordingInput, convert_to_recording, open_recording
from radioscape.spectrum.recording.types import (
    ZERO_AND_FULL_SCALE,
    Annotation,
    Block,
    Geolocation,
    IqSamples,
    Recording,
)
from radioscape.spectrum.recording.writer import write_annotations, write_sigmf

__all__ = [
    "ZERO_AND_FULL_SCALE",
    "Annotation",
    "Block",
    "Geolocation",
    "IqSamples",
    "Recording",
    "RecordingInput",
    "convert_to_recording",
    "from_samples",
    "open_recording",
    "read_samples",
    "to_complex",
    "write_annotations",
    "write_sigmf",
]
