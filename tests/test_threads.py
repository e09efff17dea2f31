"""Thread limits, Python tasks on the pool, and background calls."""

import ast
import asyncio
import functools
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from pool_support import mixed, process_threads, run_python

import blockdnn as bd
from blockdnn.engine import limits, streams

invoke_and_wait = bd.Engine.dnn_computing.invoke_and_wait
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or affinity masks")


@pytest.fixture(autouse=True)
def three_threads():
    with process_threads(3):
        yield


class Overlap:
    """A task that records how many of its kind ran at once."""

    def __init__(self):
        self.lock, self.now, self.most = threading.Lock(), 0, 0

    def __call__(self):
        with self.lock:
            self.now += 1
            self.most = max(self.most, self.now)
        time.sleep(0.005)
        with self.lock:
            self.now -= 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None, True, 10**30])
def test_nonsense_counts_change_nothing(count):
    with pytest.raises(bd.Error, match="whole number"):
        bd.set_num_threads(count)
    with pytest.raises(bd.Error, match="whole number"), bd.threads(count):
        pass
    assert bd.get_num_threads() == 3


def test_a_scope_holds_for_its_thread_alone_and_nests():
    with bd.threads(np.int64(1)), ThreadPoolExecutor(1) as other:
        assert other.submit(bd.get_num_threads).result() == 3
        with pytest.raises(KeyError), bd.threads(5):
            assert bd.get_num_threads() == 5
            raise KeyError
        assert bd.get_num_threads() == 1
    assert bd.get_num_threads() == 3


def test_scopes_of_asyncio_tasks_stay_apart():
    async def scoped(count):
        with bd.threads(count):
            await asyncio.sleep(0.001 * count)
            return bd.get_num_threads()

    async def main():
        return await asyncio.gather(scoped(1), scoped(2), scoped(4))

    assert asyncio.run(main()) == [1, 2, 4]
    assert bd.get_num_threads() == 3


def test_threadpoolctl_lists_sets_and_restores_the_pool():
    printed = run_python(
        """
        import blockdnn as bd, threadpoolctl
        from blockdnn.engine.threads import thread_limit_source as source
        print([pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blockdnn"])
        with bd.threads(2), threadpoolctl.threadpool_limits(1):
            pass
        with threadpoolctl.threadpool_limits(1):
            print(bd.get_num_threads(), source())
        print(bd.get_num_threads(), source())
        """,
        BLOCKDNN_NUM_THREADS="5",
    )
    assert printed.splitlines() == ["[5]", "1 threadpoolctl", "5 BLOCKDNN_NUM_THREADS"]


def test_the_library_never_calls_blas():
    """BLAS has threads of its own, beyond the limit. `einsum` avoids it, unless told to optimize."""
    names = {"dot", "vdot", "vecdot", "inner", "matmul", "matvec", "vecmat", "tensordot", "linalg", "correlate"}

    def uses_blas(node):
        match node:
            case ast.MatMult() | ast.keyword(arg="optimize") | ast.Attribute(attr="dot"):
                return True
            case ast.Attribute(value=ast.Name(id="np" | "xp") | ast.Attribute(attr="xp")):
                return node.attr in names
        return False

    files = {file for package in (bd, bd.engine) for file in Path(package.__file__).parent.rglob("*.py")}
    assert len(files) > 20
    assert [file for file in files if any(map(uses_blas, ast.walk(ast.parse(file.read_bytes()))))] == []


@linux
def test_a_real_affinity_mask_is_respected():
    source = "import os, blockdnn; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(f"{source}; print(blockdnn.get_num_threads())") == "1"


@linux
@pytest.mark.skipif(len(limits.physical_cores()) < 2, reason="needs two cores")
def test_workers_start_on_first_use_and_are_pinned_on_request():
    run_python("""
        import os, pytest, blockdnn as bd
        from pool_support import described, worker_ids
        allowed = os.sched_getaffinity(0)
        bd.set_num_threads(2)
        assert worker_ids() == []
        bd.set_num_threads(2, pin=True)
        described(2, 20)
        [worker] = worker_ids()
        assert len(os.sched_getaffinity(worker)) == 1 and os.sched_getaffinity(0) == allowed
        with pytest.raises(bd.Error, match="cannot pin"):
            bd.set_num_threads(len(allowed) + 1, pin=True)
        assert bd.get_num_threads() == 2
        bd.set_num_threads(2)
        assert os.sched_getaffinity(worker) == allowed
    """)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")
def test_the_native_modules_leave_the_gil_off():
    printed = run_python("""
        import importlib, pkgutil, sys, blockdnn._native as native
        from blockdnn._native.blockdnn_runtime import cpu_features
        for module in pkgutil.iter_modules(native.__path__):
            if {"kernels_avx512": "avx512", "kernels_avx2": "avx2"}.get(module.name) in {None, *cpu_features()}:
                importlib.import_module(f"blockdnn._native.{module.name}")
        print(sys._is_gil_enabled())
    """)
    assert printed == "False"


@pytest.mark.parametrize("count", [0, 1, 2, 1000])
def test_results_come_in_order(count):
    assert invoke_and_wait(functools.partial(pow, i, 2) for i in range(count)) == [i * i for i in range(count)]


def test_tasks_run_side_by_side_within_the_limit():
    barrier, overlap = threading.Barrier(3, timeout=20), Overlap()
    assert sorted(invoke_and_wait([barrier.wait] * 3)) == [0, 1, 2]
    with bd.threads(2):
        invoke_and_wait([lambda: invoke_and_wait([overlap] * 4)] * 4)
    assert overlap.most <= 2


def test_tasks_divide_the_limit():
    with bd.threads(4):
        assert [invoke_and_wait([bd.get_num_threads] * count)[0] for count in (1, 2, 3, 9)] == [4, 2, 1, 1]


def test_the_earliest_exception_reaches_the_caller_and_stops_the_rest():
    barrier, started = threading.Barrier(3, timeout=20), []

    def fail(error):
        barrier.wait()
        raise error

    failing = [functools.partial(fail, error) for error in (KeyError("first"), SystemExit(), OSError())]
    with pytest.raises(KeyError, match="first"):
        invoke_and_wait([*failing, lambda: started.append(True)])
    assert not started
    with pytest.raises(bd.Error, match="task 1 must be callable"):
        invoke_and_wait([lambda: started.append(True), 3])
    assert not started


def test_tasks_may_use_the_pool_again():
    def nested(depth):
        return invoke_and_wait([lambda: nested(depth - 1)] * 2)[1] if depth else mixed(3)

    assert nested(5) == mixed(1)


def test_processes_started_by_tasks_receive_signals():
    barrier = threading.Barrier(3, timeout=20)

    def task():
        barrier.wait()
        return subprocess.run([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGTERM)"]).returncode

    assert invoke_and_wait([task] * 3) == [-signal.SIGTERM] * 3


def test_ctrl_c_stops_python_tasks():
    done = []
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        invoke_and_wait([lambda: done.append(time.sleep(0.01))] * 1000)
    assert len(done) < 200


def test_a_future_carries_the_result_the_error_and_the_submitters_limit():
    async def main():
        with bd.threads(2):
            future = streams.submit(bd.get_num_threads)
        return await asyncio.wrap_future(future)

    assert asyncio.run(main()) == 2
    with pytest.raises(ZeroDivisionError):
        streams.submit(lambda: 1 / 0).result(20)


@pytest.mark.parametrize(("each", "most"), [(1, 3), (2, 1), (3, 1), (8, 1)])
def test_background_calls_keep_to_the_limit(each, most):
    barrier, overlap = threading.Barrier(most, timeout=20), Overlap()
    with bd.threads(each):
        futures = [streams.submit(task) for task in [barrier.wait] * most + [overlap] * 12]
    for future in futures:
        future.result(20)
    assert 1 <= overlap.most <= most


def test_a_full_queue_holds_the_submitter_back():
    gate, ran = threading.Event(), []
    futures = [streams.submit(gate.wait)]
    try:
        futures += [streams.submit(lambda: ran.append(True)) for _ in range(3 * streams.WAITING_PER_THREAD)]
        with ThreadPoolExecutor(1) as other:
            late = other.submit(streams.submit, lambda: "late")
            held_back, cancelled = wait([late], 0.1).not_done, futures[1].cancel()
            gate.set()
            assert held_back and cancelled and late.result(20).result(20) == "late"
    finally:
        gate.set()
    assert len(ran) == len(futures) - 2


def test_callbacks_may_submit_or_raise_without_stalling_the_queue(caplog):
    gate, later = threading.Event(), []
    with process_threads(1):
        first = streams.submit(gate.wait)
        first.add_done_callback(lambda _: later.extend(streams.submit(int) for _ in range(50)))
        first.add_done_callback(sys.exit)
        second = streams.submit(int)
        gate.set()
        assert second.result(20) == 0 and [future.result(20) for future in later] == [0] * 50
    assert "callback raised" in caplog.text
