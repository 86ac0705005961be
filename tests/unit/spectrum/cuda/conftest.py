"""These tests run on PyTorch's CPU device with Triton interpreted, or on a GPU with RADIOSCAPE_TEST_DEVICE=cuda."""

import os
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]  # Triton is published only for Linux


@pytest.fixture(scope="session")
def device():
    import torch

    return torch.device(os.environ["RADIOSCAPE_TEST_DEVICE"])


@pytest.fixture(scope="session")
def backend(device):
    from radioscape.spectrum.backend import select_backend
    from radioscape.spectrum.cuda.backend import TorchBackend

    return select_backend("cuda") if device.type == "cuda" else TorchBackend(device)
