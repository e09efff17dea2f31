"""Start any engine on one network. Every call takes a NumPy array and gives one."""

import contextlib
import tempfile

import numpy as np
import torch

from blockdnn.cli import peers

ONNX_ENGINES = ["blockdnn", *peers.installed_peers()]
ALL_ENGINES = [*ONNX_ENGINES, "pytorch"]


def onnx_call(engine, path, x, threads):
    inputs = {"x": x}
    run = peers.ENGINES[engine](path, peers.shapes_of(inputs), threads)
    return lambda: run(inputs)[0]


def pytorch_call(module, x, memory_format=torch.channels_last):
    module = module.eval().requires_grad_(False).to(memory_format=memory_format)
    return lambda: module(torch.from_numpy(x).contiguous(memory_format=memory_format)).numpy()


def mnn_call(path, x, threads):
    import _tools  # MNN's converter itself; the wrapper around it sends usage reports
    import MNN

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", "net.mnn"])
        net = MNN.Interpreter("net.mnn")
    session = net.createSession({"numThread": threads, "precision": "high"})
    source = net.getSessionInput(session)
    net.resizeTensor(source, x.shape)
    net.resizeSession(session)
    sink = net.getSessionOutput(session)

    def host(array):
        return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)

    result = host(np.zeros(sink.getShape(), np.float32))

    def call():
        source.copyFrom(host(x))
        net.runSession(session)
        sink.copyToHostTensor(result)
        return result.getNumpyData().copy()

    return call
