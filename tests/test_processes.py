"""Forks, worker processes, signals and the interpreter's exit."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import joblib
import numpy as np
import pytest
from pool_support import described, forked, in_background, mixed, process_threads, run_python, worker_ids
from small_network import image, small_graph

import blockdnn as bd
from blockdnn import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def three_threads():
    with process_threads(3):
        yield


def test_a_child_forked_during_calls_computes_on_its_own_threads():
    graph, x = small_graph(), image(40)
    expected = graph(x)

    def disturb():
        graph.submit(x).result()
        graph.release()
        bd.Engine.dnn_computing.invoke_and_wait([lambda: graph(x)] * 2)
        graph(x)

    def in_child():
        results = [graph(x), graph.submit(x).result(), small_graph()(x)]
        assert len(set(described(3, 30)["thread"])) > 1
        assert sys.platform != "linux" or 1 <= len(worker_ids()) <= 2
        return all(np.array_equal(result, expected) for result in results)

    with in_background(disturb, threads=2):
        assert [forked(in_child) for _ in range(15)] == [0] * 15


def test_a_forked_child_exits_normally_and_finds_its_own_default():
    source = """
        import os, sys, threading, blockdnn as bd
        from small_network import image, small_graph
        graph, x = small_graph(), image(40)
        expected = graph(x)
        threading.Thread(target=lambda: [graph(x) for _ in range(10**9)], daemon=True).start()
        if os.fork() == 0:
            os.environ["BLOCKDNN_NUM_THREADS"] = "3"
            print(bd.get_num_threads(), (graph(x) == expected).all())
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), bd.get_num_threads())
    """
    assert run_python(source, BLOCKDNN_NUM_THREADS="2").splitlines() == ["3 True", "7 2"]


def test_tasks_on_the_pool_may_fork():
    barrier, turn, expected = threading.Barrier(3, timeout=20), threading.Lock(), mixed(1)

    def task():
        barrier.wait()
        with turn:  # filelock, which PyTorch imports, refuses two forks at once
            return forked(lambda: mixed(3) == expected)

    assert bd.Engine.dnn_computing.invoke_and_wait([task] * 3) == [0, 0, 0]


def test_a_child_that_returns_into_its_parents_call_gets_an_error():
    printed = run_python("""
        import os, signal
        from pool_support import described, mixed
        signal.signal(signal.SIGALRM, lambda *_: os.fork())
        expected = mixed(1)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            described(2, 600)
        except ChildProcessError:
            print(mixed(2) == expected)
        else:
            print(os.wait()[1])
    """)
    assert printed.split() == ["True", "0"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    graph, images = small_graph(), [image(side) for side in (8, 21, 40, 33)]
    expected = list(map(graph, images))
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert all(map(np.array_equal, pool.map_async(graph, images).get(60), expected))


def test_joblib_limits_its_workers(monkeypatch):
    monkeypatch.delenv("BLOCKDNN_NUM_THREADS", raising=False)
    graph, x = small_graph(), image(21)
    calls = [joblib.delayed(graph)(x), joblib.delayed(bd.get_num_threads)()]
    with joblib.parallel_config("loky", n_jobs=2, inner_max_num_threads=1):
        result, threads = joblib.Parallel()(calls)
    assert np.array_equal(result, graph(x)) and threads == 1


@pytest.mark.parametrize(
    "work",
    [
        "forever(lambda: graph(x))",
        "forever(lambda: bd.Engine.dnn_computing.invoke_and_wait([lambda: graph(x), int, int]))",
        "forever(lambda: graph.submit(x))",
        "futures = [graph.submit(image(200)) for _ in range(20)]",
    ],
)
def test_the_interpreter_exits_cleanly_with_work_under_way(work):
    source = f"""
        import atexit, threading, time
        atexit.register(lambda: print(bd.Engine.dnn_computing.invoke_and_wait([int, str, bool])))
        import blockdnn as bd
        from small_network import image, small_graph
        graph, x = small_graph(), image(40)
        graph(x)
        def forever(call):
            def repeat():
                while True:
                    call()
            for _ in range(2):
                threading.Thread(target=repeat, daemon=True).start()
            time.sleep(0.05)
        {work}
    """
    assert run_python(source, BLOCKDNN_NUM_THREADS="3") == "[0, '', False]"


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_ends_a_long_call_and_the_next_is_right(threads):
    layer = nn.Conv2d(64, 64, 7, padding=3)
    graph = bd.compile(nn.Sequential(*[layer, nn.ReLU()] * 60).eval())
    small, large = np.ones((1, 64, 6, 6), np.float32), np.ones((1, 64, 400, 400), np.float32)  # 3.9 TFLOP
    expected, sent = graph(small), []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(0.4, interrupt)
    with bd.threads(threads), pytest.raises(KeyboardInterrupt):
        timer.start()
        graph(large)
    assert time.monotonic() - sent[0] < 0.5
    assert np.array_equal(graph(small), expected)
