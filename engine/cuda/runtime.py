"""One GPU, through CuPy: memory, transfers, kernels, events and stream capture."""

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import devices
from ..errors import DeviceError, OutOfMemoryError
from ..ops.base import FLOAT32, Array, Shape

SOURCES = Path(__file__).with_name("data")
THREADS_PER_BLOCK = 256
ALIGNMENT = 16  # bytes, as cuDNN assumes
SMALL_UPLOAD = 1 << 16  # bytes


@cache
def source_of(name: str, size_type: type = np.int64) -> str:
    """A file of kernels, with the definitions that it needs."""
    size = "typedef long long Size;" if size_type is np.int64 else "typedef int Size;"
    return "\n".join([size, (SOURCES / "axis.cuh").read_text(), (SOURCES / name).read_text()])


def _cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy fails to import: {str(error).strip()}"
        raise DeviceError(
            f'a GPU needs CuPy: pip install "blockdnn[cuda12]" or "blockdnn[cuda13]", as the driver allows. {cause}'
        ) from None


def _count() -> int:
    runtime = _cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA finds no GPU ({error}); check the NVIDIA driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        ) from None


def device_count() -> int:
    with suppress(DeviceError):
        return _count()
    return 0


@cache
def gpu_named(name: str) -> "Gpu":
    """`name` is such as "cuda:0"."""
    if (index := devices.Device(name).index) >= (count := _count()):
        raise DeviceError(f"there is no {name}: CUDA finds {count} GPUs; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    gpu = Gpu(index)
    devices.gpu_in_use = True
    return gpu


class HandlePool:
    """A library's handles: one for each thread and GPU.

    A thread's handle returns to the pool when the thread exits. Destroying it could invalidate another's capture.
    """

    def __init__(self, create_handle: Callable[[], Any]) -> None:
        self._create_handle, self._local = create_handle, threading.local()
        self._idle: defaultdict[Gpu, list[Any]] = defaultdict(list)

    def get_handle(self, gpu: "Gpu") -> Any:
        owned = self._local.__dict__.setdefault("by_gpu", {})
        if gpu not in owned:
            try:
                handle = self._idle[gpu].pop()
            except IndexError:
                handle = self._create_handle()
            owned[gpu] = _HandleOwner(handle=handle)
            weakref.finalize(owned[gpu], self._idle[gpu].append, handle)
        return owned[gpu].handle


class _HandleOwner(SimpleNamespace):
    """Unlike its base, it can be referenced weakly."""


class _ArrayModule:
    """What operators' references get as `xp`."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(import_module("cupyx.scipy.special") if name == "erf" else _cupy(), name)
        setattr(self, name, found)
        return found


class Gpu:
    """Call its methods within `active()`. Work goes on the calling thread's current stream."""

    def __init__(self, index: int) -> None:
        self.index, self.name, self.xp = index, f"cuda:{index}", _ArrayModule()
        self._cuda = self.xp.cuda
        self._kernels: dict[str, Any] = {}
        with self.active():
            try:
                self._module.compile()
            except MemoryError:
                raise
            except Exception as error:  # CuPy has no one type for a missing library
                raise DeviceError(
                    f"cannot compile kernels for {self.name} ({error}); check that CUDA's NVRTC library is installed "
                    "and that its version fits the driver's"
                ) from error

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self._cuda.Device(self.index):
                yield
        except self._cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self.name}: {error} Use a smaller batch, a lower workspace_mb_limit, or release() other graphs"
            ) from None

    @property
    def stream(self) -> Any:
        return self._cuda.get_current_stream()

    def empty(self, shape: Sequence[int], dtype: Any = FLOAT32) -> Array:
        return self.xp.empty(tuple(shape), dtype)

    def upload(self, array: np.ndarray) -> Array:
        """The caller may change `array` as soon as this returns. A small one does not wait for the stream."""
        if array.nbytes <= SMALL_UPLOAD:
            return self.xp.asarray(array.copy())
        return self.xp.asarray(array, order="C", blocking=True)

    def packed(self, x: Array, order: Shape | None = None) -> Array:
        """`x` with its axes in `order`, C-ordered and aligned. It is copied only if need be."""
        x = x if order is None else x.transpose(order)
        return x if x.flags.c_contiguous and x.data.ptr % ALIGNMENT == 0 else x.copy(order="C")

    @cached_property
    def memory(self) -> int:
        """In bytes, used or not."""
        return self._cuda.runtime.memGetInfo()[1]

    def free_idle(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    @cached_property
    def _module(self) -> Any:
        return self.xp.RawModule(code=source_of("kernels.cu"))

    def launch(self, name: str, count: int, *arguments: Any) -> None:
        """Run a kernel of kernels.cu on `count` threads. Arrays are packed."""
        if (kernel := self._kernels.get(name)) is None:
            kernel = self._kernels[name] = self._module.get_function(name)
        typed = [np.int64(x) if isinstance(x, int) else np.float32(x) if isinstance(x, float) else x for x in arguments]
        kernel((-(-count // THREADS_PER_BLOCK),), (THREADS_PER_BLOCK,), (np.int64(count), *typed))

    def compiled(self, source: str, name: str) -> Callable[..., None]:
        if (kernel := self._kernels.get(source)) is None:
            kernel = self._kernels[source] = self.xp.RawModule(code=source, options=("-std=c++17",)).get_function(name)
        return kernel

    def timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        """The result of `work`, and the seconds until the GPU has finished it."""
        self.stream.synchronize()
        start = time.perf_counter()
        result = work()
        self.stream.synchronize()
        return result, time.perf_counter() - start

    def event(self) -> Any:
        return self._cuda.Event(disable_timing=True)

    def capture(self, work: Callable[[], Any]) -> tuple[Any, Any, Any]:
        """Record `work` without running it. Gives the CUDA graph, the result, and the pool to keep alive with both.

        Nothing else allocates from that pool, so the addresses in the graph stay its own.
        """
        stream, pool = self._cuda.Stream(non_blocking=True), self._cuda.MemoryPool()
        with stream, self._cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture(), result, pool
