"""Simulated IQ inputs, and the PyTorch baseline of the classifier."""

from functools import cache

import numpy as np
import torch

from radioscape.spectrum.simulator.band import Band, simulate
from radioscape.spectrum.training.networks import IMAGE_PIXELS, ReferenceNetwork

RATE_HZ = 50e6
CENTER_HZ = 2440e6
RAW_OPTIONS = ("--datatype", "sc16", "--rate", RATE_HZ, "--center", CENTER_HZ)
_SPECTROGRAM_SAMPLES = IMAGE_PIXELS * 1024
_HOP_SAMPLES = 128


@cache
def simulate_busy_band(duration_s=0.2, sample_rate_hz=RATE_HZ, seed=0):
    """Return int16 IQ samples of shape (samples, 2), with about 1,500 bursts per second."""
    band = Band(("wifi", "wifi", "bluetooth", "zigbee"), duration_s, sample_rate_hz, CENTER_HZ, snr_db=15, seed=seed)
    samples = np.concatenate([chunk for chunk, _ in simulate(band)])
    return (samples.view(np.float32) * 32767).astype(np.int16).reshape(-1, 2)


def generate_iq_samples(rng, duration_ms):
    """Return a busy band whose first 40 ms repeat, because simulation is much slower than classification."""
    iq_samples = simulate_busy_band(min(duration_ms, 40) / 1e3, seed=int(rng.integers(2**31)))
    return np.resize(iq_samples, (round(duration_ms * RATE_HZ / 1e3), 2))


def compute_torch_spectrograms(iq_samples):
    """Yield torch.stft power spectrograms: 256-point Hann window, 50% overlap, eight frames per column, one thread."""
    torch.set_num_threads(1)
    for start in range(0, len(iq_samples) - _SPECTROGRAM_SAMPLES - _HOP_SAMPLES, _SPECTROGRAM_SAMPLES):
        chunk = torch.from_numpy(iq_samples[start : start + _SPECTROGRAM_SAMPLES + _HOP_SAMPLES])
        samples = torch.view_as_complex(chunk.float())
        window = torch.hann_window(256)
        frames = torch.stft(samples, 256, _HOP_SAMPLES, window=window, center=False, return_complex=True)
        squares = torch.view_as_real(frames.T).square_().reshape(-1, 8, 512).sum(1)
        yield squares[:, ::2] + squares[:, 1::2]


@torch.inference_mode()
def classify_with_torch(iq_samples):
    """Run torch.stft and the reference CNN."""
    network = _build_reference_network()
    for spectrogram in compute_torch_spectrograms(iq_samples):
        network.head(network.body(spectrogram[:, 16:240].log10()[None, None]))


@cache
def _build_reference_network():
    return ReferenceNetwork(3).eval()
