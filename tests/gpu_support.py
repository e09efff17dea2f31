"""Fixtures that give a test a GPU: a stand-in, and under the mark `gpu` a real one."""

import importlib
import sys

import fake_cuda_libraries
import fake_cupy
import pytest

import blockdnn as bd
from blockdnn.engine import devices
from blockdnn.engine.cuda import cublas, cudnn, runtime


def forget_gpus():
    for cached in (runtime.gpu_named, cudnn.frontend, cudnn.is_installed):
        cached.cache_clear()
    devices.gpu_in_use = False


@pytest.fixture
def stand_in(monkeypatch):
    """What the stand-in counts, and its limits."""
    modules = {"cupy": fake_cupy, "cupyx.scipy.special": fake_cupy.special, "cudnn": fake_cuda_libraries.cudnn}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(cublas, "_library", fake_cuda_libraries.Cublas)
    forget_gpus()
    yield fake_cupy.machine
    forget_gpus()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy, or its stand-in."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    elif not bd.cuda.is_available():
        pytest.skip("there is no GPU, or no CuPy")
    yield importlib.import_module("cupy")
    forget_gpus()


@pytest.fixture(params=["cudnn", "cupy"])
def engine(request, cupy):
    if request.param == "cudnn" and not cudnn.is_installed():
        pytest.skip("cuDNN is not installed")
    return request.param
