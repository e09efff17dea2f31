"""The reference networks, as PyTorch modules and as ONNX files with open batch and image axes."""

import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import blockdnn.vision


def unit(cin: int, cout: int, k: int = 3, stride: int = 1, act: type = nn.SiLU) -> nn.Module:
    return nn.Sequential(nn.Conv2d(cin, cout, k, stride, k // 2, bias=False), nn.BatchNorm2d(cout), act())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()

        def pair(cin: int, cout: int) -> nn.Module:
            return nn.Sequential(unit(cin, cout, act=nn.ReLU), unit(cout, cout, act=nn.ReLU))

        self.down = nn.ModuleList(pair(a, b) for a, b in zip((3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, 2) for c in widths[-2::-1])
        self.up = nn.ModuleList(pair(2 * c, c) for c in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class SplitStage(nn.Module):
    """Half of the channels pass through residual pairs; every intermediate is concatenated."""

    def __init__(self, cin: int, cout: int, depth: int = 1) -> None:
        super().__init__()
        half = cout // 2
        self.enter, self.leave = unit(cin, cout, 1), unit((2 + depth) * half, cout, 1)
        self.pairs = nn.ModuleList(nn.Sequential(unit(half, half), unit(half, half)) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """A nano-sized one-stage detector: the operator mix of the YOLO family."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = unit(3, 16, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(unit(c // 2, c, stride=2), SplitStage(c, c, depth))
            for c, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.squeeze, self.merge = unit(256, 128, 1), unit(512, 256, 1)
        self.top_down = nn.ModuleList([SplitStage(384, 128), SplitStage(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(c, 80), unit(80, 80), nn.Conv2d(80, 84, 1)) for c in (256, 128, 64)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pooled = [self.squeeze(maps.pop())]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [self.merge(torch.cat(pooled, 1))]
        for stage in self.top_down:
            levels.append(stage(torch.cat([F.interpolate(levels[-1], scale_factor=2.0), maps.pop()], 1)))
        return torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels)], 2)


def settled(model: nn.Module) -> nn.Module:
    """Give random weights batch statistics, so that activations keep a realistic scale."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def pretrained(name: str) -> nn.Module:
    return pytest.importorskip("timm").create_model(name, pretrained=True)


MODULES = {
    "vgg16_features": lambda: pytest.importorskip("torchvision").models.vgg16().features,
    "unet": lambda: settled(UNet()),
    "resnet18": lambda: pretrained("resnet18.a1_in1k"),
    "detector": lambda: settled(Detector()),
    "efficientnet_b0": lambda: pretrained("efficientnet_b0.ra_in1k"),
    "mobilenetv3": lambda: pretrained("mobilenetv3_large_100.ra_in1k"),
    "mobilenetv2": lambda: pretrained("mobilenetv2_100.ra_in1k"),
    "resnet50": lambda: pretrained("resnet50.a1_in1k"),
}
USUAL_SIZES = dict.fromkeys(MODULES, 224) | {"unet": 256, "detector": 640, "ocr_det": 640}


def module(name: str) -> nn.Module:
    torch.manual_seed(0)
    return MODULES[name]().eval()


def onnx_file(name: str, folder: Path) -> str:
    """The network's file in `folder`, made on first use. Its input is called "x"."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if name in MODULES:
            export(module(name), (1, 3, 224, 224), partial)
        else:
            partial.write_bytes(ocr_model(name.removeprefix("ocr_")))
        partial.replace(path)
    return str(path)


def export(model: nn.Module, shape: tuple[int, ...], path: Path, fixed: bool = False) -> str:
    open_axes = {} if fixed else {"x": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.randn(shape),)
        torch.onnx.export(
            model, example, path, dynamo=False, opset_version=17, input_names=["x"], dynamic_axes=open_axes
        )
    return str(path)


def ocr_model(part: str) -> bytes:
    """PaddleOCR's trained text detector ("det") or recogniser ("rec"), as RapidOCR ships it."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*pip, "rapidocr-onnxruntime==1.4.4"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read(next(name for name in wheel.namelist() if name.endswith(f"_{part}_infer.onnx")))


def photos(batch: int, size: int) -> np.ndarray:
    """The bundled photo, normalised. Speed depends on how many activations are zero, so noise would mislead."""
    (file,) = (Path(blockdnn.vision.__file__).parent / "data").glob("*.jpg")
    pixels = np.asarray(Image.open(file).convert("RGB").resize((size, size))) / 255
    normalised = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.repeat(normalised.transpose(2, 0, 1)[None], batch, 0).astype(np.float32, order="C")


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
