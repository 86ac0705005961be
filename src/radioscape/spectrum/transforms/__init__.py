"""Time-frequency transforms of complex samples, for analysis and plots. Models use the `imaging` package instead."""

from radioscape.spectrum.transforms.fourier import stft
from radioscape.spectrum.transforms.grid import TimeFrequency
from radioscape.spectrum.transforms.quadratic import COHEN_KERNELS, cohen, wigner_ville
from radioscape.spectrum.transforms.wavelets import cwt

__all__ = ["COHEN_KERNELS", "TimeFrequency", "cohen", "cwt", "stft", "wigner_ville"]
