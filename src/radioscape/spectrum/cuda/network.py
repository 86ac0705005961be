"""A model's ONNX graph, translated to PyTorch operations and fused convolutions.

Each translation is compared with ONNX Runtime before use: first in float16, then in float32. If neither agrees, or an
operator has no translation, the network runs in ONNX Runtime on the host, so every valid model works.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional
from triton import TritonError

from radioscape.spectrum.cuda.convolution import FusedConvolution
from radioscape.spectrum.detection.features import compute_network_input
from radioscape.spectrum.models import Model

_MAX_LOGIT_ERROR = 0.05  # on the probe, plus `_MAX_RELATIVE_ERROR` of the logit
_MAX_RELATIVE_ERROR = 0.01
_PROBE_SHAPE = (64, 128)  # spectrogram rows and columns
# Raised for an operator, attribute or shape that the translation, Triton's compiler or the GPU does not support.
_TRANSLATION_ERRORS = (RuntimeError, LookupError, TypeError, ValueError, AttributeError, TritonError)
# Only the caching allocator raises OutOfMemoryError. The driver, cuBLAS and cuDNN raise a RuntimeError with this text.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|_ALLOC(ATION)?_FAILED")


@dataclass(frozen=True)
class _Node:
    operator: str
    inputs: tuple[str, ...]  # "" is an omitted optional input
    output: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Tensor]
    inputs: tuple[str, ...]
    output: str


class Network:
    """Maps a batch of features to float32 logits on one device.

    Attributes
    ----------
    dtype : torch.dtype
        The type of the features and activations.
    is_translated : bool
        False if the network runs in ONNX Runtime on the host.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._graph: _TorchGraph | None = None
        self.dtype = torch.float32
        probe = _build_probe()
        expected = self(probe)
        for dtype in (torch.float16, torch.float32):
            try:
                graph = _TorchGraph(model.content, device, dtype)
                logits = graph(probe.to(device, dtype)).float().cpu()
            except _TRANSLATION_ERRORS as error:
                if is_out_of_memory(error):  # temporary, so it must not determine where the network runs
                    raise
                continue
            if logits.shape == expected.shape and logits.allclose(expected, _MAX_RELATIVE_ERROR, _MAX_LOGIT_ERROR):
                self._graph = graph
                self.dtype = dtype
                break

    @property
    def is_translated(self) -> bool:
        return self._graph is not None

    def __call__(self, features: Tensor) -> Tensor:
        if self._graph:
            try:
                logits = self._graph(features.to(self.dtype))
                return logits.to(torch.float32, memory_format=torch.contiguous_format)
            except _TRANSLATION_ERRORS as error:
                if is_out_of_memory(error):
                    raise
        # ONNX Runtime either supports this image size or raises the CPU back end's error.
        return torch.from_numpy(
            np.stack(list(map(self._model.compute_logits, features.float().contiguous().cpu().numpy())))
        )


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation of device memory or pinned memory."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _build_probe() -> Tensor:
    """Return the features of two different spectrograms, so that a graph that mixes a batch's windows is detected."""
    power = np.random.default_rng(0).gamma(4, 0.25, (2, *_PROBE_SHAPE)).astype(np.float32)
    power[0, 10:16, 20:60] *= 1e6
    power[1, 5:55, 70:100] *= 30
    return torch.from_numpy(np.stack([compute_network_input(spectrogram)[0] for spectrogram in power]))


class _TorchGraph:
    """Integer tensors, which hold shapes, stay on the host; floating-point tensors are on the device."""

    def __init__(self, content: bytes, device: torch.device, dtype: torch.dtype) -> None:
        graph = onnx.load_from_string(content).graph
        self._device = device
        self._dtype = dtype
        self._output = graph.output[0].name
        constants = {tensor.name: _read_tensor(tensor) for tensor in graph.initializer}
        nodes = []
        for node in map(_read_node, graph.node):
            if node.operator == "Constant":
                constants[node.output] = node.attributes["value"]
            elif node.operator == "Identity" and node.inputs[0] in constants:
                constants[node.output] = constants[node.inputs[0]]
            else:
                nodes.append(node)
        self._steps = self._fuse_convolutions(nodes, constants)
        self._constants: dict[str, Tensor | None] = {"": None}
        for step in self._steps:
            for name in constants.keys() & step.inputs:
                constant = constants[name]
                self._constants[name] = constant.to(device, dtype) if constant.is_floating_point() else constant
        self._last_reader = {name: step for step in self._steps for name in step.inputs if name != self._output}

    def __call__(self, features: Tensor) -> Tensor:
        values: dict[str, Any] = self._constants | {"features": features}
        for step in self._steps:
            values[step.output] = step.function(*[values[name] for name in step.inputs])
            for name in step.inputs:
                if self._last_reader.get(name) is step:
                    values.pop(name, None)
        logits: Tensor = values[self._output]
        return logits

    def _fuse_convolutions(self, nodes: list[_Node], constants: dict[str, Tensor]) -> list[_Step]:
        """Replace each chain of [depthwise Conv, pointwise] Conv [, Add] [, Relu] with one step."""
        reader_counts = Counter([self._output, *(name for node in nodes for name in node.inputs)])
        producers = {node.output: node for node in nodes}
        only_readers = {name: node for node in nodes for name in node.inputs if reader_counts[name] == 1}
        replacements: dict[str, _Step | None] = {}

        def get_next(node: _Node, operator: str) -> _Node | None:
            reader = only_readers.get(node.output)
            return reader if reader and reader.operator == operator and reader.output not in replacements else None

        for node in nodes:
            if not _is_fusible(node, constants) or node.attributes.get("group", 1) != 1:
                continue
            chain = [node]
            weight, bias = _get_weights(node, constants)
            matrix = weight.permute(2, 3, 1, 0).flatten(0, 2)
            depthwise = None
            previous = producers.get(node.inputs[0])
            is_pointwise = _get_window(node, constants) == ((1, 1), (1, 1), (0, 0, 0, 0))
            if is_pointwise and previous and previous.output in only_readers and _is_depthwise(previous, constants):
                chain.insert(0, previous)
                depthwise_weight, depthwise_bias = _get_weights(previous, constants)
                depthwise = depthwise_weight.flatten(1).T.contiguous().to(self._device)
                bias = bias + depthwise_bias @ matrix
            inputs = [chain[0].inputs[0]]
            if addition := get_next(node, "Add"):
                chain.append(addition)
                inputs += [name for name in addition.inputs if name != node.output]
            if activation := get_next(chain[-1], "Relu"):
                chain.append(activation)
            convolution = FusedConvolution(
                matrix.contiguous().to(self._device, self._dtype),
                bias.to(self._device),
                depthwise,
                *_get_window(chain[0], constants),
                has_relu=activation is not None,
            )
            replacements |= dict.fromkeys(member.output for member in chain)
            replacements[chain[-1].output] = _Step(convolution, tuple(inputs), chain[-1].output)
        steps = [
            replacements[node.output] if node.output in replacements else _translate_node(node, constants)
            for node in nodes
        ]
        return [step for step in steps if step]


def _read_tensor(tensor: onnx.TensorProto) -> Tensor:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"tensor {tensor.name} refers to an external file")
    return torch.from_numpy(onnx.numpy_helper.to_array(tensor).copy())


def _read_node(node: onnx.NodeProto) -> _Node:
    if node.domain not in ("", "ai.onnx"):
        raise NotImplementedError(f"operator domain {node.domain}")
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = _read_tensor(value)
    if attributes.get("auto_pad") == b"NOTSET":
        del attributes["auto_pad"]
    return _Node(node.op_type, tuple(node.input), node.output[0], attributes)


def _is_fusible(node: _Node, constants: dict[str, Tensor]) -> bool:
    return (
        node.operator == "Conv"
        and all(name in constants for name in node.inputs[1:])
        and constants[node.inputs[1]].ndim == 4
        and set(node.attributes.get("dilations", [1])) == {1}
        and "auto_pad" not in node.attributes
    )


def _is_depthwise(node: _Node, constants: dict[str, Tensor]) -> bool:
    group_count = node.attributes.get("group", 1)
    return _is_fusible(node, constants) and constants[node.inputs[1]].shape[:2] == (group_count, 1) and group_count > 1


def _get_weights(node: _Node, constants: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    weight = constants[node.inputs[1]].float()
    return weight, constants[node.inputs[2]].float() if len(node.inputs) > 2 else torch.zeros(len(weight))


def _get_window(node: _Node, constants: dict[str, Tensor]) -> tuple[Any, Any, Any]:
    """Return a convolution's kernel shape, strides and pads."""
    return (
        tuple(constants[node.inputs[1]].shape[2:]),
        tuple(node.attributes.get("strides", (1, 1))),
        tuple(node.attributes.get("pads", (0, 0, 0, 0))),
    )


def _translate_node(node: _Node, constants: dict[str, Tensor]) -> _Step:
    """ONNX attributes become keyword arguments, so an unsupported attribute raises TypeError."""
    function = partial(_OPERATORS[node.operator], **node.attributes)
    if node.operator == "Resize" and len(node.inputs) > 2 and node.inputs[2] in constants:
        # The scales determine a shape, so they stay on the host in full precision.
        inputs = (node.inputs[0], *node.inputs[3:])
        return _Step(partial(function, scales=constants[node.inputs[2]].tolist()), inputs, node.output)
    if node.operator == "Resize":
        return _Step(function, (node.inputs[0], node.inputs[3]), node.output)
    return _Step(function, node.inputs, node.output)


def _pad_spatially(values: Tensor, pads: Sequence[int]) -> Tensor:
    top, left, bottom, right = pads
    return functional.pad(values, (left, right, top, bottom)) if any(pads) else values


def _get_symmetric_padding(pads: Sequence[int]) -> tuple[int, ...]:
    if tuple(pads[:2]) != tuple(pads[2:]):
        raise NotImplementedError(f"asymmetric pads {pads}")
    return tuple(pads[:2])


def _resize(
    values: Tensor,
    sizes: Tensor | None = None,
    *,
    scales: Sequence[float] = (),
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"half_pixel",
    nearest_mode: bytes = b"round_prefer_floor",
    cubic_coeff_a: float = -0.75,
) -> Tensor:
    size = None if sizes is None else sizes.tolist()[2:]
    factors = list(scales[2:]) or None
    if (mode, coordinate_transformation_mode, nearest_mode) == (b"nearest", b"asymmetric", b"floor"):
        resized: Tensor = functional.interpolate(values, size, factors)
    elif mode == b"linear":
        is_aligned = {b"half_pixel": False, b"pytorch_half_pixel": False, b"align_corners": True}
        resized = functional.interpolate(values, size, factors, "bilinear", is_aligned[coordinate_transformation_mode])
    else:
        raise NotImplementedError(f"Resize with mode {mode!r} and {coordinate_transformation_mode!r}")
    return resized


def _slice(
    values: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = [slice(None)] * values.ndim
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        slices[index if axes is None else int(axes[index])] = slice(
            start, end, 1 if steps is None else int(steps[index])
        )
    return values[tuple(slices)]


def _reduce(function: Callable[..., Tensor], values: Tensor, axes: Any = None, *, keepdims: int = 1) -> Tensor:
    return function(values, [int(axis) for axis in (range(values.ndim) if axes is None else axes)], bool(keepdims))


def _unsqueeze(values: Tensor, axes: Any) -> Tensor:
    rank = values.ndim + len(axes)
    return reduce(torch.unsqueeze, sorted(int(axis) % rank for axis in axes), values)


def _reshape(values: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return values.reshape([size if size or allowzero else values.shape[i] for i, size in enumerate(shape.tolist())])


def _cast(values: Tensor, *, to: int) -> Tensor:
    if to != onnx.TensorProto.INT64 or values.is_floating_point():
        raise NotImplementedError(f"Cast from {values.dtype} to type {to}")
    return values.long()


_NO_PADS = (0, 0, 0, 0)
# The parameters have the names and defaults of the ONNX operators' inputs and attributes.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": lambda x, *, kernel_shape, strides=1, pads=_NO_PADS, ceil_mode=0, count_include_pad=0: (
        functional.avg_pool2d(
            x, kernel_shape, strides, _get_symmetric_padding(pads), bool(ceil_mode), bool(count_include_pad)
        )
    ),
    "BatchNormalization": lambda x, scale, bias, mean, variance, *, epsilon=1e-5, momentum=0.9, training_mode=0: (
        functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": _cast,
    "Clip": lambda x, low=None, high=None: torch.clamp(x, low, high),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Conv": lambda x, weight, bias=None, *, kernel_shape=None, strides=1, pads=_NO_PADS, dilations=1, group=1: (
        functional.conv2d(_pad_spatially(x, pads), weight, bias, strides, 0, dilations, group)
    ),
    "ConvTranspose": lambda x, w, bias=None, *, kernel_shape=None, strides=1, pads=_NO_PADS, dilations=1, group=1: (
        functional.conv_transpose2d(x, w, bias, strides, _get_symmetric_padding(pads), 0, group, dilations)
    ),
    "DepthToSpace": lambda x, *, blocksize, mode: {b"CRD": functional.pixel_shuffle}[mode](x, blocksize),
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "Gemm": lambda a, b, c, *, alpha=1.0, beta=1.0, transA=0, transB=0: torch.addmm(  # noqa: N803
        c, a.T if transA else a, b.T if transB else b, alpha=alpha, beta=beta
    ),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), keepdim=True),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": torch.matmul,
    "Max": lambda *tensors: reduce(torch.maximum, tensors),
    "MaxPool": lambda x, *, kernel_shape, strides=1, pads=_NO_PADS, dilations=1, ceil_mode=0: functional.max_pool2d(
        x, kernel_shape, strides, _get_symmetric_padding(pads), dilations, bool(ceil_mode)
    ),
    "Min": lambda *tensors: reduce(torch.minimum, tensors),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pow": torch.pow,
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
