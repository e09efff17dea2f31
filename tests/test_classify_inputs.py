"""The classifier follows its model's configuration and input, or names what it cannot follow."""

import json

import numpy as np
import onnx
import pytest
import torch
from against_torch import assert_close
from PIL import Image
from safetensors.torch import save_file
from test_classify import GREY, torch_resnet

import blockdnn as bd
from blockdnn import vision

PIXELS = np.asarray(GREY)


@pytest.fixture(scope="module")
def weights():
    return torch_resnet(False).state_dict()


@pytest.fixture
def load_resnet(weights, tmp_path):
    def load(config, state=weights):
        save_file(state, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config))
        return vision.Classifier(tmp_path)

    return load


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18"}, "resnetblur18"),
        ({"architecture": "resnetaa50"}, "resnetaa50"),
        ({"architecture": "resnet50", "model_args": {"act_layer": "silu", "num_classes": 3}}, "act_layer='silu', but"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"architecture": "resnet50", "global_pool": "max"}, "global_pool='max'"),
        ({"crop_mode": "border"}, "crop_mode='border'"),
    ],
)
def test_unsupported_configuration_is_named(config, message, load_resnet):
    with pytest.raises(bd.Error, match=message):
        load_resnet(config)


@pytest.mark.parametrize("architecture", ["resnet18", "wide_resnet50_2", "resnext101_32x8d", "gluon_resnet34_v1b"])
def test_flat_configuration(architecture, load_resnet):
    settings = {"input_size": [3, 40, 50], "crop_pct": 1, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [2]}
    classifier = load_resnet({"architecture": architecture, "labels": ["a", "b", "c"], **settings})
    assert classifier.preprocessing == vision.Preprocessing(40, 50, 1, Image.Resampling.BILINEAR, (0.5,) * 3, (2,) * 3)
    assert classifier.labels == ["a", "b", "c"]


@pytest.mark.parametrize("key", ["label_names", "id2label"])
def test_labels_by_index(key, load_resnet):
    assert load_resnet({key: {"2": "c", "0": "a"}}).labels == ["a", "class 1", "c"]


def test_squash_mode_keeps_the_whole_image(load_resnet):
    config = {"input_size": [3, 20, 20], "crop_pct": 1, "crop_mode": "squash", "mean": 0, "std": 1 / 255}
    assert_close(load_resnet(config).preprocessing(GREY.convert("RGB"))[0], np.float32(GREY.resize((20, 20))))


def test_grey_bfloat16_resnet(load_resnet, tmp_path):
    net = torch_resnet(False)
    net.conv1 = torch.nn.Conv2d(1, 4, 7, 2, 3, bias=False)
    config = {"input_size": [1, 60, 90], "crop_pct": 1, "mean": [0.5], "std": [2]}
    classifier = load_resnet(config, net.bfloat16().state_dict())
    GREY.save(tmp_path / "image.png")
    expected = net.float()((torch.tensor(PIXELS)[None, None] / 255 - 0.5) / 2).softmax(1)[0]
    assert_close(classifier.probabilities(tmp_path / "image.png"), expected)


def load_onnx_classifier(declaration, directory, output_type=1):
    """The scores are a hundredth of the mean input, and 0."""
    text = f"""<ir_version: 8, opset_import: ["" : 17]> net ({declaration} x) => (y) <float[2] w = {{0.01, 0}}> {{
        f = Cast<to=1>(x) m = ReduceMean<axes=[1, 2, 3]>(f) r = Flatten(m) s = Mul(r, w) y = Cast<to={output_type}>(s)
    }}"""
    onnx.save(onnx.parser.parse_model(text), directory / "net.onnx")
    Image.new("RGB", (30, 20), (200, 110, 20)).save(directory / "image.png")
    return vision.Classifier(directory / "net.onnx")


@pytest.mark.parametrize(
    ("declaration", "expected_mean"),
    [
        ("float[N, 1, 28, 28]", (127 / 255 - 0.485) / 0.229),
        ("float[1, 28, 28, 1]", (127 / 255 - 0.485) / 0.229),
        ("uint8[N, H, W, 3]", 110),
        ("uint8[4, 1, 8, 8]", 127),
    ],
)
def test_onnx_input_kinds(declaration, expected_mean, tmp_path):
    first, second = load_onnx_classifier(declaration, tmp_path).probabilities(tmp_path / "image.png")
    assert 100 * np.log(first / second) == pytest.approx(expected_mean, abs=1e-3)


def test_integer_scores_are_refused(tmp_path):
    classifier = load_onnx_classifier("uint8[1, 8, 8, 3]", tmp_path, onnx.TensorProto.UINT8)
    with pytest.raises(bd.Error, match="scores are uint8"):
        classifier.top(tmp_path / "image.png")


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (PIXELS / np.float32(255), "image.tif"),
        (PIXELS.astype(np.float32), "image.tif"),
        (PIXELS.astype(np.int32), "image.tif"),
        (PIXELS.astype(np.int32) * 257, "image.tif"),
        (PIXELS.astype(np.uint16) * 257, "image.tif"),
        (PIXELS.astype(np.int32) * 257, "image.pgm"),
    ],
)
def test_wide_pixels_are_scaled(values, name, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(np.asarray(vision.read_image(tmp_path / name))[..., 0], PIXELS)


@pytest.mark.parametrize(
    "values", [np.float32([[-1, 1]]), np.float32([[0, 1.1]]), np.float32([[0, np.nan]]), np.int32([[0, 4095]])]
)
def test_unknown_pixel_range_is_refused(values, tmp_path):
    Image.fromarray(values).save(tmp_path / "image.tif")
    with pytest.raises(bd.Error, match=r"image\.tif: its .* pixels range from"):
        vision.read_image(tmp_path / "image.tif")
