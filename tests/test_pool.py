"""The native executor, on kernels that record how they were run."""

import ctypes
import ctypes.util
import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pool_support import described, mixed, routine, run_python, step

import blockdnn as bd
from blockdnn._native.blockdnn_runtime import Routine, cpu_features


@pytest.mark.parametrize("lanes", [1, 2, 3, 8])
@pytest.mark.parametrize("tasks", [0, 1, 2, 7, 65_535, 65_536, 200_003])
def test_every_task_runs_once(lanes, tasks):
    counts = np.zeros(tasks + 1, np.int64)
    routine(step("count", 1, tasks), step("count", 10, tasks // 2)).run([None, counts, None], 0, lanes)
    assert counts.tolist() == [11] * (tasks // 2) + [1] * (tasks - tasks // 2) + [0]


@pytest.mark.parametrize("lanes", [2, 3, 8])
def test_a_step_sees_all_of_the_last(lanes):
    expected = mixed(1)
    assert all(mixed(lanes) == expected for _ in range(300))


def test_callers_share_the_pool():
    expected = mixed(1)
    with ThreadPoolExecutor(5) as callers:
        assert all(result == expected for result in callers.map(mixed, [2, 3, 1, 4] * 400))


def test_each_lane_has_one_thread_and_its_own_scratch():
    rows = described(lanes=3, tasks=60)
    assert len(set(rows["thread"])) == len(set(rows[["thread", "scratch"]].tolist())) == 3
    assert sorted(set(rows["scratch"] - rows["scratch"].min())) == [0, 64, 128]
    assert rows["previous"].tolist() == rows["last"].tolist()
    assert not (rows["parameters"] % 64).any() and not rows["null"].any()


def test_lanes_keep_their_threads_and_start_at_their_shares():
    first, second = described(3, 60, 3000), described(3, 60, 3000)
    assert set(first[["thread", "scratch"]].tolist()) == set(second[["thread", "scratch"]].tolist())
    assert np.flatnonzero(first["previous"] == -1).tolist() == [0, 20, 40]
    assert first["thread"][0] == threading.get_ident()


def test_workers_block_signals():
    rows = described(2, 40)
    assert rows["blocks_signals"].tolist() == (rows["thread"] != threading.get_ident()).tolist()


def test_kernels_have_their_own_floating_point_mode():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    one, bit, tiny = 1.0, 2.0**-60, np.float32(1e-40)
    libm.fesetround(upward)
    try:
        rows = described(2, 40)
        assert one + bit > 1 and tiny * np.float32(1e20) > 0
        with bd.threads(2):
            in_tasks = bd.Engine.dnn_computing.invoke_and_wait(
                [lambda: time.sleep(0.01) or (one + bit == 1 and tiny * np.float32(1e20) > 0)] * 4
            )
        assert one + bit > 1
    finally:
        libm.fesetround(0)
    assert rows["kernel_mode"].all() and all(in_tasks)
    assert described(2, 40)["kernel_mode"].all()


def test_slots_are_offsets_or_addresses():
    counts = np.zeros(4, np.int64)
    frozen = np.frombuffer(b"", np.uint8)
    Routine([step("count", 1, 1)], [(-1, 0), (2, 16), (1, 0)]).run([None, frozen, counts], 0, 1)
    Routine([step("count", 5, 1)], [(-1, 0), (-1, counts.ctypes.data)]).run([], 0, 1)
    assert counts.tolist() == [5, 0, 1, 0]


def test_step_times_accumulate():
    seconds = np.ones(2)
    routine(step("nap", 20_000, 1), step("count", 1, 0)).run([None, np.zeros(1, np.int64), None], 0, 2, seconds)
    assert seconds[0] >= 1.02 and seconds[1] >= 1


@pytest.mark.parametrize(
    ("bases", "offset", "lanes", "seconds", "message"),
    [
        ([np.zeros(16)], 0, 2, None, "needs 3 bases"),
        ([np.zeros(16), None, None], 64, 2, None, "scratch spans"),
        ([np.zeros(32)[::2], None, None], 0, 2, None, "contiguous"),
        ([np.zeros(16), None, None], 0, 0, None, "lanes"),
        ([np.zeros(16), None, None], 0, 2, np.zeros(0), "seconds"),
    ],
)
def test_unsafe_calls_are_refused(bases, offset, lanes, seconds, message):
    with pytest.raises(ValueError, match=message):
        routine(step("count", 1, 4, scratch_bytes=1)).run(bases, offset, lanes, seconds)


@pytest.mark.parametrize("lanes", [1, 2])
def test_ctrl_c_ends_a_long_run(lanes):
    counts = np.zeros(10_000, np.int64)
    long = routine(step("nap", 2000, 10_000), step("count", 100, 10_000))
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        long.run([None, counts, None], 0, lanes)
    assert counts.max() == 1 and counts.sum() * 0.002 / lanes < 0.55
    assert mixed(lanes) == mixed(1)


def test_a_signal_handler_may_compute_and_return():
    results = []
    before = signal.signal(signal.SIGUSR1, lambda *_: results.append(mixed(2)))
    try:
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        rows = described(2, 400)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert results == [mixed(1)] and rows["kernel_mode"].all()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_cpu_features_match_the_kernels_list():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    needs = {"avx2": "avx2 fma bmi1 bmi2", "avx512": "avx512f avx512dq avx512bw avx512vl"}
    assert cpu_features() == {name for name, words in needs.items() if flags >= set(words.split())}


def test_a_stalled_thread_holds_up_only_the_task_it_is_in():
    """Both workers stall in their first task until the caller has done the rest of their shares."""
    everyone_else, done, in_time = threading.Event(), [], []
    kernel_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_ssize_t))
    caller = threading.get_ident()

    def stall_workers(_, task):
        if threading.get_ident() != caller:
            in_time.append(everyone_else.wait(10))
        else:
            time.sleep(0.001)
        done.append(task[2])
        if len(done) >= 98:
            everyone_else.set()

    kernel = kernel_type(stall_workers)
    Routine([(ctypes.cast(kernel, ctypes.c_void_p).value, b"", 100, 0)], []).run([], 0, 3)
    assert sorted(done) == list(range(100)) and all(in_time)


@pytest.mark.skipif(platform.system() != "Linux", reason="needs affinity masks")
def test_more_threads_than_cores_do_not_spin_away_the_time():
    """A step must cost microseconds of CPU, not the time slice of a thread that waits for one without a core."""
    printed = run_python("""
        import os, time
        from pool_support import mixed
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        expected, start = mixed(1, rounds=500), time.process_time()
        assert mixed(8, rounds=500) == expected
        print((time.process_time() - start) / 1000)
    """)
    assert float(printed) < 0.001
