import numpy as np
import pytest


@pytest.fixture(scope="session")
def make_noise():
    """Return a factory of seeded complex white noise."""

    def factory(sample_count, seed=0):
        return np.random.default_rng(seed).normal(size=(sample_count, 2)) @ [1, 1j]

    return factory


@pytest.fixture(scope="session")
def make_gaussian_atoms():
    """Return a factory of continuous signals x(t), t in samples: Gaussian atoms within the band and `sample_count`."""

    def factory(sample_count, seed=0):
        rng = np.random.default_rng(seed)
        centers = rng.uniform(0.42 * sample_count, 0.58 * sample_count, 4)
        frequencies = rng.uniform(-0.36, 0.36, 4)
        amplitudes = rng.normal(size=(4, 2)) @ [1, 1j]

        def evaluate_signal(times):
            times = np.asarray(times)[..., np.newaxis]
            return np.exp(-0.5 * ((times - centers) / 7) ** 2 + 2j * np.pi * frequencies * times) @ amplitudes

        return evaluate_signal

    return factory
