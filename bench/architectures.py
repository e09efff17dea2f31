"""Check exported torchvision and timm architectures against ONNX Runtime.

    python bench/architectures.py [NAME ...]

Each network gets random weights and is exported once, with open batch and image axes.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import timm
import torch
from torch import nn
from torchvision import models

import blockdnn as bd

CACHE = Path.home() / ".cache" / "blockdnn-bench" / "architectures"
TOLERANCE = 1e-4  # of the largest output


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...] = ((1, 3, 96, 96), (2, 3, 75, 109))  # the first is the example for export


class RawDetector(nn.Module):
    """A torchvision detector's backbone and heads. Random weights would make its choice of boxes a toss-up."""

    def __init__(self, name: str) -> None:
        super().__init__()
        detector = models.get_model(name, weights_backbone=None, num_classes=5)
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.head(list(self.backbone(x).values())).values())


class Recognizer(nn.Module):
    """A CRNN: convolutions, then a bidirectional recurrent layer along the width."""

    def __init__(self, recurrent: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.features = nn.Sequential(*models.vgg11_bn().features[:11])
        self.recurrent, self.classifier = recurrent(256, 64, 2, bidirectional=True), nn.Linear(128, 37)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.recurrent(self.features(x).mean(2).permute(2, 0, 1))[0]).log_softmax(2)


def super_resolution() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5, padding=2), nn.PReLU(64), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(32, 27, 3, padding=1), nn.PixelShuffle(3), nn.Upsample(scale_factor=1.5, mode="bicubic")),
    )


def style_transfer() -> nn.Module:
    def block(layer: nn.Conv2d | nn.ConvTranspose2d, padding: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(padding), layer, nn.InstanceNorm2d(layer.out_channels, affine=True), nn.ReLU()]

    return nn.Sequential(
        *block(nn.Conv2d(3, 32, 9), 4),
        *block(nn.Conv2d(32, 64, 3, 2), 1),
        *block(nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), 0),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(32, 3, 3),
    )


def audio_classifier() -> nn.Module:
    def block(layer: nn.Conv1d) -> list[nn.Module]:
        return [layer, nn.BatchNorm1d(layer.out_channels), nn.ReLU(), nn.MaxPool1d(4)]

    layers = [*block(nn.Conv1d(1, 32, 80, 16)), *block(nn.Conv1d(32, 64, 3, dilation=2))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 35))


TORCHVISION = (
    *("resnet18", "resnext50_32x4d", "regnet_x_400mf", "regnet_y_400mf", "densenet121", "squeezenet1_1"),
    *("shufflenet_v2_x0_5", "mobilenet_v2", "mobilenet_v3_small", "mnasnet0_5", "efficientnet_b0", "convnext_tiny"),
)
TIMM = (
    *("tf_efficientnetv2_b0", "tf_mobilenetv3_small_100", "mobilenetv4_conv_small", "mixnet_s"),
    *("ghostnet_100", "convnextv2_atto", "res2net50_48w_2s", "resnest14d", "ecaresnet26t", "resnet50_gn"),
    *("cs3darknet_focus_s", "repvgg_a0", "lcnet_050", "poolformer_s12"),
)
MULTIPLES_OF_32 = ((1, 3, 96, 96), (2, 3, 64, 160))
SEGMENTERS = ("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large")
ARCHITECTURES = {
    **{name: Architecture(partial(models.get_model, name)) for name in TORCHVISION},
    **{name: Architecture(partial(timm.create_model, name)) for name in TIMM},
    **{name: Architecture(partial(models.get_model, name, weights_backbone=None)) for name in SEGMENTERS},
    "inception_v3": Architecture(partial(timm.create_model, "inception_v3"), ((1, 3, 224, 224), (2, 3, 171, 203))),
    **{name: Architecture(partial(timm.create_model, name), MULTIPLES_OF_32) for name in ("dla34", "hrnet_w18_small")},
    "googlenet": Architecture(partial(models.googlenet, aux_logits=False, init_weights=True)),
    "ssdlite": Architecture(
        partial(RawDetector, "ssdlite320_mobilenet_v3_large"), ((1, 3, 160, 160), (2, 3, 139, 171))
    ),
    "fcos": Architecture(partial(RawDetector, "fcos_resnet50_fpn")),
    "r2plus1d_18": Architecture(models.video.r2plus1d_18, ((1, 3, 4, 32, 32), (2, 3, 5, 27, 35))),
    "crnn_lstm": Architecture(partial(Recognizer, nn.LSTM), ((1, 3, 32, 96), (2, 3, 33, 75))),
    "crnn_gru": Architecture(partial(Recognizer, nn.GRU), ((1, 3, 32, 96), (2, 3, 33, 75))),
    "super_resolution": Architecture(super_resolution),
    "style_transfer": Architecture(style_transfer),
    "audio_classifier": Architecture(audio_classifier, ((1, 1, 8000), (2, 1, 5001))),
}


def randomized(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """With every branch alive and activations of a realistic scale."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().ndim == 1 and parameter.abs().max() < 1e-4:  # biases and muted residual branches
                parameter.uniform_(0.05, 0.25)
        for layer in model.eval().modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                layer.train().momentum = 1.0
        model(torch.randn(8, *shape[1:]))
    return model.eval()


def exported(name: str) -> Path:
    path, (build, shapes) = CACHE / f"{name}.onnx", ARCHITECTURES[name]
    if not path.exists():
        torch.manual_seed(0)
        CACHE.mkdir(parents=True, exist_ok=True)
        axes = {axis: f"axis{axis}" for axis in range(len(shapes[0])) if axis != 1}
        with warnings.catch_warnings(action="ignore"):
            model, example = randomized(build(), shapes[0]), (torch.randn(shapes[0]),)
            torch.onnx.export(
                model, example, path, dynamo=False, opset_version=17, input_names=["x"], dynamic_axes={"x": axes}
            )
    return path


def largest_error(name: str) -> float:
    """Relative to the largest output, over both batch sizes at both image sizes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    path, shapes = exported(name), ARCHITECTURES[name].shapes
    session, graph, errors = onnxruntime.InferenceSession(path, options), bd.load(path), []
    for shape in ((batch[0], *image[1:]) for image in shapes for batch in shapes):
        feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        for got, expected in zip(graph.run(feed).values(), session.run(None, feed), strict=True):
            errors.append(abs(got - expected).max() / abs(expected).max() if got.shape == expected.shape else np.inf)
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    names = parser.parse_args().names or list(ARCHITECTURES)
    if unknown := set(names) - ARCHITECTURES.keys():
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    failed = []
    for name in names:
        error = largest_error(name)
        print(f"{name:32}{error:8.1e}", flush=True)
        if not error <= TOLERANCE:
            failed.append(name)
    sys.exit(f"over {TOLERANCE:g}: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
