"""`blockdnn classify`: models, photos and failures."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from against_torch import assert_close, noise
from PIL import Image
from safetensors.torch import save_file

from blockdnn import vision
from blockdnn.cli import main

PHOTO = Image.open(vision.SAMPLE_PHOTO).resize((90, 60))


class TorchBlock(torch.nn.Module):
    def __init__(self, channels, stride, bottleneck):
        super().__init__()
        shapes = [(1, 1, 1), (3, stride, 2), (1, 1, 1)] if bottleneck else [(3, stride, 1), (3, 1, 1)]
        for number, (side, step, groups) in enumerate(shapes, 1):
            conv = torch.nn.Conv2d(channels if number == 1 else 8, 8, side, step, side // 2, 1, groups, False)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", torch.nn.BatchNorm2d(8))
        shortcut = [torch.nn.Conv2d(channels, 8, 1, stride, bias=False), torch.nn.BatchNorm2d(8)]
        self.downsample = torch.nn.Sequential(*shortcut * (stride > 1 or channels != 8))

    def forward(self, x):
        *inner, conv, norm, shortcut = self.children()
        y = x
        for inner_conv, inner_norm in zip(inner[::2], inner[1::2]):
            y = inner_norm(inner_conv(y)).relu()
        return (norm(conv(y)) + shortcut(x)).relu()


def torch_resnet(bottleneck):
    torch.manual_seed(0)
    layers, net = torch.nn, torch.nn.Sequential()
    net.conv1, net.bn1 = layers.Conv2d(3, 4, 7, 2, 3, bias=False), layers.BatchNorm2d(4)
    net.stem = layers.Sequential(layers.ReLU(), layers.MaxPool2d(3, 2, 1))
    for stage, (channels, stride) in enumerate([(4, 1), (8, 2), (8, 2), (8, 2)], 1):
        blocks = TorchBlock(channels, stride, bottleneck), TorchBlock(8, 1, bottleneck)
        net.add_module(f"layer{stage}", layers.Sequential(*blocks))
    net.pool, net.fc = layers.Sequential(layers.AdaptiveAvgPool2d(1), layers.Flatten()), layers.Linear(8, 3)
    net(torch.tensor(noise(4, 3, 64, 64)))  # moves the statistics
    return net.eval()


def test_default_model_recognises_the_bundled_photo(capsys):
    """Fetches the model from the hub, unless it is in the cache."""
    assert main(["classify"]) == 0
    _, best, *others = capsys.readouterr().out.splitlines()
    assert best.split()[1] == "espresso" and float(best.split("%")[0]) > 99 and len(others) == 4


@pytest.mark.parametrize("bottleneck", [False, True])
def test_local_weights_with_their_configuration(bottleneck, tmp_path):
    net = torch_resnet(bottleneck)
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    settings = {
        "input_size": [3, 60, 90],
        "crop_pct": 1,
        "interpolation": "bilinear",
        "mean": [0.5] * 3,
        "std": [2] * 3,
    }
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings, "label_names": ["a", "b", "c"]}))
    PHOTO.save(photo := tmp_path / "photo.png")
    expected = net((torch.tensor(np.asarray(PHOTO)).permute(2, 0, 1)[None] / 255 - 0.5) / 2).softmax(1)[0]
    classifier = vision.Classifier(tmp_path / "model.safetensors")
    assert_close(classifier.probabilities(photo), expected)
    assert classifier.top(photo)[0][0] == "abc"[expected.argmax()]


@pytest.mark.parametrize(("shape", "axes"), [("N, 3, H, W", "2, 3"), ("1, 32, 48, 3", "1, 2")])
@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_onnx_classifier(shape, axes, last, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        colours (float[{shape}] x) => (float[1, 3] y)
        {{ m = ReduceMean<axes=[{axes}], keepdims=0>(x) y = {last}(m) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "colours.onnx")
    Image.new("RGB", (5, 4000), "lime").save(tmp_path / "green.png")
    scores = np.exp((np.array([0, 1, 0]) - vision.Preprocessing.mean) / vision.Preprocessing.std)
    best = vision.Classifier(tmp_path / "colours.onnx").top(tmp_path / "green.png")[0]
    assert best == ("class 1", pytest.approx(scores[1] / scores.sum(), 1e-4))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif, quality=95)


GREY, WHITE = PHOTO.convert("L"), Image.new("RGB", PHOTO.size, "white")


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda path: GREY.save(path, "PNG"), GREY),
        (lambda path: Image.fromarray(np.asarray(GREY) * np.uint16(257)).save(path, "PNG"), GREY),
        (lambda path: PHOTO.quantize().save(path, "GIF"), PHOTO),
        (lambda path: PHOTO.convert("CMYK").save(path, "JPEG", quality=95), PHOTO),
        (lambda path: PHOTO.convert("RGBA").save(path, "PNG"), PHOTO),
        (lambda path: Image.new("LA", PHOTO.size).save(path, "PNG"), WHITE),
        (lambda path: Image.new("P", PHOTO.size).save(path, "PNG", transparency=0), WHITE),
        (rotated, PHOTO),
    ],
)
def test_kinds_of_photo(save, expected, tmp_path):
    save(tmp_path / "photo")
    difference = np.asarray(vision.read_image(tmp_path / "photo"), int) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() < 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.jpg", "absent.jpg"),
        ("text.jpg --model good.safetensors", "cannot read the image text.jpg"),
        ("short.jpg --model good.safetensors", "truncated"),
        ("--model absent.safetensors", "absent.safetensors"),
        ("--model short.safetensors", "not a whole safetensors file"),
        ("--model other.safetensors", "not those of a ResNet"),
        ("--model text.jpg", "text.jpg"),
    ],
)
def test_error_is_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(torch_resnet(False).state_dict(), "good.safetensors")
    save_file({"embedding": torch.ones(1)}, "other.safetensors")
    (tmp_path / "short.safetensors").write_bytes((tmp_path / "good.safetensors").read_bytes()[:-9])
    (tmp_path / "short.jpg").write_bytes(vision.SAMPLE_PHOTO.read_bytes()[:9000])
    (tmp_path / "text.jpg").write_text("no photo")
    assert main(["classify", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_a_network_it_fails_quickly_and_says_what_to_do(offline, tmp_path):
    with socket.socket() as closed:  # bound, so the port stays ours, but not listening
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        hub = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": endpoint}
        environment = os.environ | hub | {"HF_HUB_OFFLINE": offline, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "blockdnn", "classify"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=15)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "give a local .safetensors or .onnx file" in line


def test_import_leaves_heavy_packages_out():
    script = "import sys, blockdnn.cli; print(*{'torch', 'onnx', 'PIL', 'huggingface_hub'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
