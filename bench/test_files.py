"""One-off work: loading, saving, building and quantising, beside what a user would otherwise call."""

import onnx
import pytest
import torch
import training_step
import zoo
from engines import ONNX_ENGINES, onnx_call
from quantizers import QUANTIZERS

import blockdnn as bd

pytestmark = pytest.mark.benchmark(min_rounds=3)
each_file = pytest.mark.parametrize("name", ["ocr_det", "mobilenetv2", "resnet50"])
each_module = pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50"])
each_library = pytest.mark.parametrize(
    ("engine", "library"), [("blockdnn", bd), ("pytorch", torch)], ids=["bd", "torch"]
)


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@each_file
def test_load(name, engine, thread_count, measure, models):
    path, x = zoo.onnx_file(name, models), zoo.photos(1, 224)
    assert len(measure("load and first result", name, engine, lambda: onnx_call(engine, path, x, thread_count)())) == 1


@pytest.mark.parametrize("engine", ["blockdnn", "onnx"])
@each_file
def test_save(name, engine, measure, models, tmp_path):
    load, save = (bd.load, bd.Graph.save) if engine == "blockdnn" else (onnx.load, onnx.save)
    model = load(zoo.onnx_file(name, models))
    measure("save", name, engine, lambda: save(model, tmp_path / "saved.onnx"))
    onnx.checker.check_model(tmp_path / "saved.onnx")


@each_library
@each_module
def test_build(name, engine, library, measure):
    assert measure("build with random weights", name, engine, lambda: training_step.network(name, library)).state_dict()


@each_library
@each_module
def test_checkpoint(name, engine, library, measure, tmp_path):
    module, path = training_step.network(name, library), tmp_path / "weights"

    def round_trip():
        library.save(module.state_dict(), path)
        return module.load_state_dict((bd.load_checkpoint if library is bd else torch.load)(path))

    assert not measure("save and load a checkpoint", name, engine, round_trip).missing_keys


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", ["mobilenetv2", "resnet50"])
def test_quantize(name, engine, benchmark, record, models, tmp_path):
    target = tmp_path / ("int8.xml" if engine == "openvino" else "int8.onnx")
    benchmark.pedantic(QUANTIZERS[engine], (zoo.onnx_file(name, models), list(zoo.noise(32, 1, 3, 224, 224)), target))
    assert target.stat().st_size
    record("quantise on 32 images (s)", name, engine, benchmark.stats["median"])
