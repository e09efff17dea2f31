"""What threads cost: sparse calls, streams side by side, and more threads than cores. Needs two idle cores."""

import contextlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import blockdnn as bd
from blockdnn.engine.limits import physical_cores

CORES = physical_cores()[:2]
SECONDS = 0.5  # of one measurement
ROUNDS = 5  # of alternating measurements, whose medians are compared

pytestmark = pytest.mark.skipif(len(CORES) < 2 or not hasattr(os, "sched_setaffinity"), reason="needs Linux, 2 cores")

graph = x = start_line = None  # in a measuring process


def prepare(path, barrier):
    global graph, x, start_line
    os.sched_setaffinity(0, CORES)
    graph, start_line = bd.load(path), barrier
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    graph(x)


@contextlib.contextmanager
def processes(path, count=1):
    """New processes on two cores, so that no other engine's threads count."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, prepare, (path, context.Barrier(count))) as pool:
        yield pool


def cpu_per_call(threads, pause):
    with bd.threads(threads):
        graph(x)
        start = time.process_time()
        for _ in range(10):
            if pause:
                time.sleep(pause)
            graph(x)
        return (time.process_time() - start) / 10


def stream_rate(threads):
    with bd.threads(threads):
        graph(x)
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            graph(x)
            calls += 1
        return calls / (time.perf_counter() - start)


def calls_per_second(threads, streams=1):
    start_line.wait()
    with ThreadPoolExecutor(streams) as callers:
        return sum(callers.map(stream_rate, [threads] * streams))


@pytest.fixture(params=["mobilenetv2", "resnet18"])
def path(request, models):
    import zoo  # here, since the measuring processes import this file and must not load PyTorch

    return zoo.onnx_file(request.param, models)


@pytest.fixture
def medians(benchmark):
    """`medians(measure, ...)` runs the measurements in turn, several times, and gives the median of each."""

    def run(*measures):
        rows = []
        benchmark.pedantic(lambda: rows.append([measure() for measure in measures]), rounds=ROUNDS)
        return [statistics.median(column) for column in zip(*rows)]

    return run


@pytest.fixture
def report(benchmark, capsys, request):
    def show(what, ratio, goal):
        benchmark.extra_info[what] = ratio
        with capsys.disabled():
            print(f"\n{request.node.callspec.id}: {what}: {ratio:.2f}x (goal: {goal})")

    return show


def on(pool, function, *arguments):
    return lambda: pool.submit(function, *arguments).result()


def test_ten_calls_a_second(path, medians, report):
    with processes(path) as pool:
        cases = [on(pool, cpu_per_call, threads, pause) for threads in (1, 2) for pause in (0, 0.1)]
        warm_alone, cold_alone, back_to_back, sparse = medians(*cases)
    cold_caches = max(cold_alone - warm_alone, 0)
    report("CPU per sparse call, less cold caches, to back to back", (sparse - cold_caches) / back_to_back, "under 1.3")


def test_two_streams(path, medians, report):
    with processes(path) as pool:
        one, two = medians(on(pool, calls_per_second, 1), on(pool, calls_per_second, 1, 2))
    report("two single-threaded streams to one", two / one, "over 1.85")


def test_eight_threads_on_two_cores(path, medians, report):
    with processes(path) as pool:
        ideal, crowded = medians(on(pool, calls_per_second, 2), on(pool, calls_per_second, 8))
    report("time on 8 threads to time on 2", ideal / crowded, "under 1.3")


def test_two_processes_on_two_cores(path, medians, report):
    with processes(path) as single, processes(path, 2) as pair:
        ideal, crowded = medians(on(single, calls_per_second, 2), lambda: sum(pair.map(calls_per_second, [2, 2])))
    report("time in two 2-thread processes to time in one", ideal / crowded, "under 1.3")
