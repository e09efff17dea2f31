"""The commands in a new process, beside the short script that a user would otherwise write."""

import subprocess
import sys

import numpy as np
import pytest
import zoo

from blockdnn import vision

pytestmark = pytest.mark.benchmark(min_rounds=3, max_time=1)

TIMM = """
import sys, timm, torch
from PIL import Image
threads, *photos = sys.argv[1:]
torch.set_num_threads(int(threads))
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(memory_format=torch.channels_last)
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
names = timm.data.ImageNetInfo()
with torch.inference_mode():
    for photo in photos:
        best = model(prepare(Image.open(photo).convert("RGB"))[None]).softmax(1)[0].topk(5)
        print([names.index_to_description(index) for index in best.indices.tolist()], best.values)
"""
ONNX_RUNTIME = """
import sys, numpy, onnxruntime
model, source, target, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options)
numpy.savez(target, *session.run(None, {session.get_inputs()[0].name: numpy.load(source)}))
"""


def output_of(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


@pytest.mark.parametrize("engine", ["blockdnn", "timm"])
@pytest.mark.parametrize("count", [1, 100])
def test_classify(count, engine, thread_count, measure):
    program = ("-m", "blockdnn", "classify", "--threads") if engine == "blockdnn" else ("-c", TIMM)
    arguments = *program, thread_count, *[vision.SAMPLE_PHOTO] * count
    printed = measure("classify in a new process", f"{count} photos", engine, lambda: output_of(*arguments))
    assert printed.count("  espresso\n" if engine == "blockdnn" else "['espresso'") == count


@pytest.mark.parametrize("engine", ["blockdnn", "onnxruntime"])
@pytest.mark.parametrize(("name", "batch"), [("mobilenetv2", 1), ("resnet50", 1), ("resnet50", 32)])
def test_run(name, batch, engine, thread_count, measure, models, tmp_path):
    model, source, target = zoo.onnx_file(name, models), tmp_path / "x.npy", tmp_path / "y.npz"
    np.save(source, zoo.photos(batch, 224))
    if engine == "blockdnn":
        arguments = "-m", "blockdnn", "run", model, source, "-o", target, "--threads", thread_count
    else:
        arguments = "-c", ONNX_RUNTIME, model, source, target, thread_count
    measure("run in a new process", f"{name}, {batch}", engine, lambda: output_of(*arguments))
    assert [y.shape for y in np.load(target).values()] == [(batch, 1000)]
