from unittest.mock import Mock

import numpy as np
import pytest
import torch
import triton
from onnx import helper
from torch import nn

from radioscape.spectrum.cuda.convolution import FusedConvolution
from radioscape.spectrum.cuda.network import Network
from radioscape.spectrum.models import load_bundled_model, parse_model
from radioscape.spectrum.training.networks import ReferenceNetwork, export_model
from tools.testing.networks import CARD, build_tiny_model

FEATURES = np.random.default_rng(0).normal(0, 0.5, (3, 4, 32, 48)).astype(np.float32)


class MixedNetwork(nn.Module):
    """Fused and unfused operators that the bundled model lacks."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 10, (5, 3), (4, 2), (2, 1))
        self.separable = nn.Sequential(nn.Conv2d(10, 10, (1, 5), padding=(0, 2), groups=10), nn.Conv2d(10, 10, 1))
        self.left = nn.Conv2d(10, 10, 1)
        self.right = nn.Conv2d(10, 10, 1)
        self.context = nn.Conv2d(10, 10, 1)
        self.head = nn.Sequential(
            nn.Conv2d(10, 10, 3, padding=2, dilation=2, groups=2),
            nn.GELU(),
            nn.AvgPool2d(2),
            nn.ConvTranspose2d(10, len(CARD.classes), 2, 2),
        )

    def forward(self, features):
        values = self.separable(nn.functional.silu(self.stem(features)))
        values = torch.relu(self.context(values.mean((2, 3), keepdim=True)) + values)
        return self.head(self.left(values) + self.right(values))


def export_network(network_class, *arguments):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return export_model(network_class(*arguments).eval(), CARD)


def assert_matches_cpu(network, model, device, tolerance):
    logits = network(torch.from_numpy(FEATURES).to(device)).cpu().numpy()
    np.testing.assert_allclose(logits, list(map(model.compute_logits, FEATURES)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("build_model", "tolerance"),
    [
        pytest.param(load_bundled_model, 0.03, id="bundled"),
        pytest.param(lambda: export_network(MixedNetwork), 1e-3, id="mixed"),
        pytest.param(lambda: export_network(ReferenceNetwork, len(CARD.classes)), 1e-3, id="reference"),
    ],
)
def test_network_runs_in_half_precision(device, build_model, tolerance):
    model = build_model()
    network = Network(model, device)
    assert network.is_translated
    assert network.dtype == torch.float16
    assert_matches_cpu(network, model, device, tolerance)


def test_network_that_overflows_half_precision_runs_in_single_precision(device):
    nodes = [
        helper.make_node("Mul", ["features", "gain"], ["large"]),
        helper.make_node("Div", ["large", "gain"], ["planes"]),
    ]
    model = parse_model(build_tiny_model(*nodes, gain=np.float32(1e6)))
    network = Network(model, device)
    assert network.is_translated
    assert network.dtype == torch.float32
    assert_matches_cpu(network, model, device, 1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param([helper.make_node("Atan", ["features"], ["planes"])], id="unknown-operator"),
        pytest.param(
            [
                helper.make_node("ReduceMax", ["features"], ["peak"]),
                helper.make_node("Sub", ["features", "peak"], ["planes"]),
            ],
            id="reduces-over-batch",
        ),
    ],
)
def test_untranslatable_network_runs_in_onnx_runtime(device, nodes):
    model = parse_model(build_tiny_model(*nodes))
    network = Network(model, device)
    assert not network.is_translated
    assert_matches_cpu(network, model, device, 0)


def test_network_whose_kernel_exceeds_gpu_limits_runs_in_onnx_runtime(device, monkeypatch):
    monkeypatch.setattr(FusedConvolution, "__call__", Mock(side_effect=triton.OutOfResources(2, 1, "shared memory")))
    model = load_bundled_model()
    network = Network(model, device)
    assert not network.is_translated
    assert_matches_cpu(network, model, device, 0)


@pytest.mark.parametrize(
    "message",
    ["Triton Error [CUDA]: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"],
)
def test_out_of_memory_during_translation_is_raised(device, monkeypatch, message):
    monkeypatch.setattr(FusedConvolution, "__call__", Mock(side_effect=RuntimeError(message)))
    with pytest.raises(RuntimeError, match="CUDA"):
        Network(load_bundled_model(), device)
