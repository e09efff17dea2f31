"""ResNet, ResNeXt and Wide ResNet under the key names of timm and torchvision."""

from collections.abc import Mapping
from itertools import count, takewhile

import numpy as np

from .. import nn
from ..engine.errors import ModelError
from ..nn import functional as F
from ..tensors import Tensor

Weights = Mapping[str, np.ndarray]


def _conv(weights: Weights, name: str, channels: int, stride: int) -> nn.Conv2d:
    """The convolution of `channels` inputs that fits the stored filters."""
    if f"{name}.weight" not in weights:
        raise ModelError(f"the weights are not those of a ResNet: {name}.weight is missing")
    shape = weights[f"{name}.weight"].shape
    if len(shape) != 4 or 0 in shape or channels % shape[1]:
        raise ModelError(f"the weights are not those of a ResNet: {name}.weight has shape {shape}")
    filters, per_group, side, _ = shape
    return nn.Conv2d(channels, filters, side, stride, side // 2, groups=channels // per_group, bias=False)


class Block(nn.Module):
    """Two convolutions, or a bottleneck of three, beside a shortcut."""

    def __init__(self, weights: Weights, name: str, channels: int, stride: int) -> None:
        super().__init__()
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        self.depth, self.out_channels = len(strides), channels
        for number, step in enumerate(strides, 1):
            conv = _conv(weights, f"{name}.conv{number}", self.out_channels, step)
            self.out_channels = conv.out_channels
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or channels != self.out_channels:
            shortcut = _conv(weights, f"{name}.downsample.0", channels, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = F.relu(y if number < self.depth else y + self.downsample(x))
        return y


class ResNet(nn.Module):
    """The network that `weights` describe, with them loaded. Depth, widths and groups are read off their shapes."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        is_grey = np.shape(weights.get("conv1.weight", ()))[1:2] == (1,)
        self.conv1 = _conv(weights, "conv1", 1 if is_grey else 3, 2)
        channels = self.conv1.out_channels
        self.bn1 = nn.BatchNorm2d(channels)
        for stage in range(1, 5):
            blocks = nn.Sequential()
            names = (f"layer{stage}.{index}" for index in count())
            for name in takewhile(lambda name: f"{name}.conv1.weight" in weights, names):
                blocks.append(Block(weights, name, channels, 2 if stage > 1 and not blocks else 1))
                channels = blocks[-1].out_channels
            self.add_module(f"layer{stage}", blocks)
        if "fc.bias" not in weights:
            raise ModelError("the weights are not those of a ResNet classifier: fc.bias is missing")
        self.fc = nn.Linear(channels, weights["fc.bias"].size)
        self.load_state_dict(weights)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))
