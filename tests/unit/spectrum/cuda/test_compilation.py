"""The interpreter accepts code that Triton's compiler rejects, so the kernels are also compiled. This needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

MAX_SHARED_BYTES = 99 * 1024  # per block at compute capability 8.6, the minimum among the supported GPUs

SCRIPT = """
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from radioscape.spectrum.cuda.convolution import FusedConvolution
from radioscape.spectrum.cuda.features import compute_features
from radioscape.spectrum.cuda.spectrogram import compute_spectrograms
from radioscape.spectrum.imaging.geometry import select_geometry

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)
launch = triton.JITFunction.run
shared_bytes = []


def compile_only(function, *arguments, warmup, **options):
    shared_bytes.append(launch(function, *arguments, warmup=True, **options).metadata.shared)


triton.JITFunction.run = compile_only
torch.Tensor.is_cuda = True  # selects the GPU's block sizes
compute_spectrograms(torch.zeros((1, 2), dtype=torch.int16), torch.zeros((1, 2), dtype=int), select_geometry(56e6), 512)
features = compute_features(torch.ones((1, 256, 512)), torch.float16)[0]
for depthwise in (None, torch.ones((2, 4))):
    matrix = torch.ones((8 if depthwise is None else 4, 4), dtype=torch.float16)
    FusedConvolution(matrix, torch.ones(4), depthwise, (1, 2), (1, 1), (0, 1, 0, 0), True)(features, features)
print(json.dumps(shared_bytes))
"""


@pytest.mark.parametrize("capability", ["86", "90"])  # 9.0 uses different matrix instructions
def test_kernels_compile_within_shared_memory_limit(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    shared_bytes = json.loads(
        subprocess.check_output([sys.executable, "-c", SCRIPT, capability], env=environment, timeout=300)
    )
    assert len(shared_bytes) == 6
    assert max(shared_bytes) <= MAX_SHARED_BYTES
