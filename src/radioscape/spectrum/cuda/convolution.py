# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""A convolution as an implicit matrix product, fused with a preceding depthwise convolution, a residual and ReLU.

The networks are small and memory-bound, so fusion removes most of their cost. Unlike cuDNN, the kernel needs no plan
for each batch size and image size.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
_MAX_BLOCK_OUTPUTS = 128
_BLOCK_DEPTH = 32
_PIXELS_PER_PROGRAM = 64


@dataclass(frozen=True)
class FusedConvolution:
    """Computes relu(matrix @ patches + bias + residual), with float32 accumulation.

    Without `depthwise`, a patch holds every tap of every channel, ordered by (row, column, channel).
    With it, a patch holds each channel's taps summed with those weights.
    """

    matrix: Tensor  # (patch length, output channels), in the type of the activations
    bias: Tensor  # (output channels,), float32
    depthwise: Tensor | None  # (taps, channels), float32
    kernel_shape: tuple[int, int]
    strides: tuple[int, int]
    pads: tuple[int, int, int, int]  # top, left, bottom, right
    has_relu: bool

    def __call__(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        image_count, channel_count, height, width = values.shape
        depth, output_count = self.matrix.shape
        tap_count = self.kernel_shape[0] * self.kernel_shape[1] if self.depthwise is None else 1
        if channel_count * tap_count != depth:
            raise ValueError(f"the convolution expects {depth // tap_count} channels, got {channel_count}")
        output_height = (height + self.pads[0] + self.pads[2] - self.kernel_shape[0]) // self.strides[0] + 1
        output_width = (width + self.pads[1] + self.pads[3] - self.kernel_shape[1]) // self.strides[1] + 1
        output = torch.empty(
            (image_count, output_count, output_height, output_width),
            dtype=values.dtype,
            device=values.device,
            memory_format=torch.channels_last,
        )
        is_fused = residual is None or residual.shape == output.shape  # otherwise the addition broadcasts
        pixel_count = image_count * output_height * output_width
        block_pixels = _PIXELS_PER_PROGRAM if values.is_cuda else _get_interpreted_block_size(pixel_count)
        block_outputs = min(max(1 << (output_count - 1).bit_length(), _MIN_DOT_SIZE), _MAX_BLOCK_OUTPUTS)
        _convolution_kernel[(-(-pixel_count // block_pixels), -(-output_count // block_outputs))](
            values.contiguous(memory_format=torch.channels_last),
            self.matrix,
            self.bias,
            self.depthwise,
            residual.contiguous(memory_format=torch.channels_last) if residual is not None and is_fused else None,
            output,
            pixel_count,
            height,
            width,
            output_height,
            output_width,
            channel_count,
            output_count,
            depth,
            *self.kernel_shape,
            *self.strides,
            *self.pads[:2],
            self.has_relu and is_fused,
            block_pixels,
            block_outputs,
            _BLOCK_DEPTH,
            num_stages=1,
        )
        if residual is None or is_fused:
            return output
        return (output + residual).relu() if self.has_relu else output + residual


def _get_interpreted_block_size(pixel_count: int) -> int:
    """The interpreter's cost grows with both the program count and the padding."""
    return min(max(1 << (pixel_count - 1).bit_length(), _MIN_DOT_SIZE), 2048)


@triton.jit(do_not_specialize=["pixel_count", "height", "width", "output_height", "output_width"])
def _convolution_kernel(
    values,
    matrix,
    bias,
    depthwise,
    residual,
    output,
    pixel_count,
    height,
    width,
    output_height,
    output_width,
    channel_count: tl.constexpr,
    output_count: tl.constexpr,
    depth: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    row_stride: tl.constexpr,
    column_stride: tl.constexpr,
    top_pad: tl.constexpr,
    left_pad: tl.constexpr,
    has_relu: tl.constexpr,
    block_pixels: tl.constexpr,
    block_outputs: tl.constexpr,
    block_depth: tl.constexpr,
):
    pixel = tl.program_id(0) * block_pixels + tl.arange(0, block_pixels)[:, None]
    output_channel = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)[None, :]
    top = pixel // output_width % output_height * row_stride - top_pad
    left = pixel % output_width * column_stride - left_pad
    image = (pixel // (output_width * output_height)).to(tl.int64)
    patch_start = values + ((image * height + top) * width + left) * channel_count
    total = tl.zeros((block_pixels, block_outputs), tl.float32)
    for first in range(0, depth, block_depth):
        index = first + tl.arange(0, block_depth)[None, :]
        mask = (pixel < pixel_count) & (index < depth)
        if depthwise is None:
            row = index // (kernel_width * channel_count)
            row_offset = index % (kernel_width * channel_count)
            mask &= _is_inside(top + row, left + row_offset // channel_count, height, width)
            patches = tl.load(patch_start + (row * width * channel_count + row_offset), mask, other=0)
        else:
            sums = tl.zeros((block_pixels, block_depth), tl.float32)
            for tap in tl.static_range(kernel_height * kernel_width):
                tap_mask = mask & _is_inside(top + tap // kernel_width, left + tap % kernel_width, height, width)
                tap_offset = (tap // kernel_width * width + tap % kernel_width) * channel_count
                tap_values = tl.load(patch_start + (tap_offset + index), tap_mask, other=0)
                sums += tap_values.to(tl.float32) * tl.load(depthwise + tap * depth + index, index < depth, other=0)
            patches = sums.to(matrix.dtype.element_ty)
        matrix_row = first + tl.arange(0, block_depth)[:, None]
        matrix_mask = (matrix_row < depth) & (output_channel < output_count)
        weights = tl.load(matrix + matrix_row * output_count + output_channel, matrix_mask, other=0)
        total = tl.dot(patches, weights, total, input_precision="tf32x3")  # the precision applies only to float32
    total += tl.load(bias + output_channel, output_channel < output_count, other=0)
    offsets = pixel.to(tl.int64) * output_count + output_channel
    output_mask = (pixel < pixel_count) & (output_channel < output_count)
    if residual is not None:
        total += tl.load(residual + offsets, output_mask, other=0).to(tl.float32)
    if has_relu:
        total = tl.where(total < 0, 0, total)  # keeps NaN, so that an overflow reaches the logits
    tl.store(output + offsets, total, output_mask)


@triton.jit
def _is_inside(row, column, height, width):
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)
