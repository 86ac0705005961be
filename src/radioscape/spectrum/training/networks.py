"""The network architectures, and conversion between PyTorch networks and ONNX model files.

The attribute names of the modules are the weight names in model files, so they must not change.
"""

import io
import warnings

import onnx
import torch
from torch import Tensor, nn

from radioscape.errors import InputError
from radioscape.spectrum.detection.features import PLANE_COUNT, compute_feature_shape
from radioscape.spectrum.models import METADATA_KEY, Model, ModelCard, parse_model

IMAGE_PIXELS = 224  # the side of the reference network's square input


class DetectorNetwork(nn.Module):
    """The default network: a small U-Net that predicts each class in every cell of a spectrogram.

    It maps features (batch, planes, rows, columns / 4) to logits (batch, classes, rows / 4, columns / 8). The first
    layers downsample immediately and the rest are depthwise, so it costs about 350 multiplications per pixel. It has
    no batch normalization, because batches differ too much in shape and padding for stable statistics.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            *_build_downsampling_layers(PLANE_COUNT, 32, (6, 2), (4, 2), (1, 0)),
            *_build_downsampling_layers(32, 48, (2, 2), (2, 2)),
            *_build_residual_blocks(48, 2),
        )
        self.middle = nn.Sequential(*_build_downsampling_layers(48, 64, (2, 2), (2, 2)), *_build_residual_blocks(64, 3))
        self.coarse = nn.Sequential(
            *_build_downsampling_layers(64, 96, (2, 2), (2, 2)),
            *_build_residual_blocks(96, 3),
            *_build_upsampling_layers(96, 64),
        )
        self.middle_again = nn.Sequential(*_build_residual_blocks(64, 2), *_build_upsampling_layers(64, 48))
        self.fine_again = nn.Sequential(*_build_residual_blocks(48, 2))
        self.head = nn.Conv2d(48, 4 * class_count, 1)
        nn.init.constant_(self.get_parameter("head.bias"), -4)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.fine(features)
        middle = self.middle(fine)
        middle = self.middle_again(middle + self.coarse(middle))
        return nn.functional.pixel_shuffle(self.head(self.fine_again(fine + middle)), 2)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, values: Tensor) -> Tensor:
        return torch.relu(values + self.mix(self.spatial(values)))


def _build_residual_blocks(channels: int, block_count: int) -> list[nn.Module]:
    return [_ResidualBlock(channels) for _ in range(block_count)]


def _build_downsampling_layers(
    input_channels: int,
    output_channels: int,
    kernel_size: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int] = (0, 0),
) -> list[nn.Module]:
    layer = nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return [layer, nn.ReLU()]


def _build_upsampling_layers(input_channels: int, output_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(input_channels, output_channels, 1), nn.Upsample(scale_factor=2)]


class ReferenceNetwork(nn.Module):
    """A reduced AlexNet that classifies a whole 224 by 224 grayscale image, and does not localize bursts.

    It maps features (batch, planes, rows, columns / 4) to logits (batch, classes, 1, 1). The first layer and the two
    layers of 864 units are from "Design and Implementation of Opportunity Signal Perception Unit Based on
    Time-Frequency Representation and Convolutional Neural Network"; the other sizes follow AlexNet.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(1, 16, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)]
        for input_channels, output_channels, kernel_size in ((16, 32, 5), (32, 64, 3), (64, 96, 3)):
            layers += [
                nn.Conv2d(input_channels, output_channels, kernel_size, padding=kernel_size // 2),
                nn.ReLU(),
                nn.MaxPool2d(3, 2, ceil_mode=True),
            ]
        layers.append(nn.Flatten())
        for _ in range(2):
            layers += [nn.Linear(864, 864), nn.ReLU(), nn.Dropout()]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(864, class_count)

    def forward(self, features: Tensor) -> Tensor:
        grayscale = nn.functional.interpolate(
            features[:, 1:2].contiguous(), (IMAGE_PIXELS, IMAGE_PIXELS), mode="bilinear"
        )
        logits: Tensor = self.head(self.body(grayscale - 1))
        return logits[:, :, None, None]


ARCHITECTURES = {"detector": DetectorNetwork, "reference": ReferenceNetwork}


def export_model(network: nn.Module, card: ModelCard) -> Model:
    """Export `network` as an ONNX model with `card` in its metadata."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # The tracing exporter is ten times faster, and preserves the weight names that fine-tuning needs.
        torch.onnx.export(
            network,
            (torch.zeros(1, *compute_feature_shape(64, 128)),),
            buffer,  # type: ignore[arg-type]
            input_names=["features"],
            output_names=["logits"],
            dynamic_axes={"features": {0: "images", 2: "rows", 3: "columns"}},
            opset_version=18,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(graph, {METADATA_KEY: card.to_json()})
    return parse_model(graph.SerializeToString())


def restore_network(model: Model, classes: tuple[str, ...]) -> nn.Module:
    """Return the network of `model` with outputs for `classes`. Classes that `model` has retain their weights."""
    if model.card.architecture not in ARCHITECTURES:
        raise InputError(f"{model.card.name}: its architecture, {model.card.architecture}, cannot be trained further")
    stored_weights = {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in onnx.load_from_string(model.content).graph.initializer
    }
    network = ARCHITECTURES[model.card.architecture](len(classes))
    for name, values in network.state_dict().items():
        if name not in stored_weights:
            raise InputError(f"{model.card.name}: it lacks the weights {name}, so it cannot be trained further")
        if not name.startswith("head."):
            values.copy_(stored_weights[name])
            continue
        for class_name, class_weights in zip(
            model.card.classes, stored_weights[name].chunk(len(model.card.classes)), strict=True
        ):
            if class_name in classes:
                values.chunk(len(classes))[classes.index(class_name)].copy_(class_weights)
    return network
