"""NVRTC compiles the CUDA sources, which needs no GPU."""

import ctypes
import sys
from importlib.metadata import files
from types import SimpleNamespace

import pytest
from against_torch import noise

import blockdnn as bd
from blockdnn import nn
from blockdnn.engine import ops
from blockdnn.engine.cuda import expressions, fused, runtime
from blockdnn.engine.ops.backward import SLOPES
from blockdnn.engine.ops.elementwise import BINARY, UNARY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra has NVRTC only on Linux")


@pytest.fixture(scope="module")
def nvrtc():
    paths = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc-cu12")}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def complaints(nvrtc, source, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source.cu", 0, None, None) == 0
    options = (ctypes.c_char_p * 2)(f"-arch={architecture}".encode(), b"-std=c++17")
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log.value.decode() or status


def every_formula():
    """A result for each function of expressions, and for each elementwise operator that can be fused."""
    x, y, z = (expressions.Expression(SimpleNamespace(name=""), (4,), slot=slot) for slot in range(3))
    results = [
        expressions.combined(template, *[v for i, v in enumerate((x, y, z)) if f"{{{i}}}" in template])
        for template in expressions.FUNCTIONS.values()
    ]
    cases = [(ops.Unary(kind, 0.2, 0.5), [x]) for kind, entry in UNARY.items() if "f" in entry.types]
    cases += [(ops.Binary(kind), [x, y]) for kind, entry in BINARY.items() if "f" in entry.types]
    cases += [(ops.UnaryGradient(ops.Unary(kind, 0.2, 0.5)), [x, y]) for kind in SLOPES]
    for op, operands in cases:
        try:
            results.append(op.reference(expressions.Symbolic(), *operands))
        except expressions.NotFusable:
            continue
    assert len(results) > 50
    return expressions.formula_of(results)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_sources_compile_without_a_warning(nvrtc, architecture, stand_in, monkeypatch):
    stand_in.sources.clear()
    gpu, (formula, operands) = runtime.gpu_named("cuda:0"), every_formula()
    fused.FusedKernel(gpu, formula, (4,))(*[gpu.upload(noise(4)) for _ in operands])
    net = nn.Sequential(nn.Conv2d(4, 4, 3, 2, groups=4), nn.BatchNorm2d(4), nn.MaxPool2d(2)).cuda()
    bd.compile(net)(bd.ones(2, 4, 9, 9, device="cuda", requires_grad=True)).sum().backward()
    monkeypatch.setattr(fused, "LARGEST_INT", 0)
    net.eval()(noise(1, 4, 7, 7))
    assert len(stand_in.sources) > 10
    for source in stand_in.sources:
        assert not complaints(nvrtc, source, architecture)
    assert "undefined" in complaints(nvrtc, "__global__ void broken() { missing(); }", architecture)
