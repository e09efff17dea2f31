"""One graph under several threads, and what it costs in threads, CPU time and memory."""

import asyncio
import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pool_support import in_background, process_threads, run_python
from small_network import image, network, save_classifier, small_graph

import blockdnn as bd

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def three_threads():
    with process_threads(3):
        yield


def test_threads_with_different_shapes_get_the_serial_results():
    images = [image(side, batch) for side in range(5, 45, 4) for batch in (1, 3)]
    with bd.threads(1):
        expected = list(map(small_graph(), images))
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(small_graph(), images * 10))  # the first calls race too
    assert all(map(np.array_equal, results, expected * 10))


def test_tasks_on_the_pool_may_call_a_graph():
    graph, x = small_graph(), image(30)
    results = bd.Engine.dnn_computing.invoke_and_wait([lambda: graph(x)] * 7)
    assert all(np.array_equal(result, graph(x)) for result in results)


def test_submit_snapshots_its_input_and_can_be_awaited():
    graph, buffer = small_graph(), image(20)
    expected = [graph(image(20) + shift) for shift in range(40)]

    async def main():
        futures = []
        for shift in range(40):
            buffer[...] = image(20) + shift
            futures.append(asyncio.wrap_future(graph.submit(buffer)))
        return await asyncio.gather(*futures)

    assert all(map(np.array_equal, asyncio.run(main()), expected))


def test_release_during_calls_is_harmless():
    graph, x = small_graph(), image(30)
    expected = graph(x)
    with in_background(graph.release):
        assert all(np.array_equal(graph(x), expected) for _ in range(20))


def test_each_call_sees_one_whole_version_of_reloaded_weights():
    net, x = network(), image(12)
    graph = bd.compile(net)
    versions = [network(seed).state_dict() for seed in (1, 2)]
    expected = {bd.compile(network(seed))(x).tobytes() for seed in (0, 1, 2)}
    seen = set()
    with in_background(lambda: seen.add(graph(x).tobytes()), threads=2):
        for weights in itertools.islice(itertools.cycle(versions), 150):
            net.load_state_dict(weights)
            seen.add(graph(x).tobytes())
    assert len(seen) >= 2 and seen <= expected


def test_a_failed_load_changes_nothing():
    net, x = network(), image(12)
    graph = bd.compile(net)
    expected = graph(x)
    with pytest.raises(bd.Error):
        net.load_state_dict({**network(1).state_dict(), "7.bias": np.zeros(6)})
    graph.release()
    assert np.array_equal(graph(x), expected)


@pytest.mark.parametrize("used", [False, True])
def test_overwriting_the_file_does_not_affect_a_loaded_graph(tmp_path, used):
    path, x = tmp_path / "net.onnx", image(64)[..., :64]
    save_classifier(path)
    expected, graph = bd.load(path)(x), bd.load(path)
    if used:
        graph(x)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    graph.release()
    assert np.array_equal(graph(x), expected)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", [network, small_graph])
def test_graphs_and_modules_can_be_copied(make, duplicate, used):
    model, x = make(), image(12)
    if used:
        model(x)
    assert np.array_equal(duplicate(model)(x), model(x))


def test_pickles_load_under_another_isa(tmp_path):
    models, x = [network(), small_graph()], image(12)
    (tmp_path / "models").write_bytes(pickle.dumps([(model, x, np.asarray(model(x))) for model in models]))
    source = f"""
        import pickle, numpy as np
        for model, x, expected in pickle.load(open({str(tmp_path / "models")!r}, "rb")):
            np.testing.assert_allclose(np.asarray(model(x)), expected, atol=1e-4)
    """
    run_python(source, BLOCKDNN_ISA="portable")


@pytest.mark.parametrize("kind", ["module", "compiled", "loaded", "session"])
def test_pickles_of_a_released_version_open(kind):
    """The fixture is one small classifier in four forms, with an input and its scores. Never write it again."""
    saved = pickle.loads((Path(__file__).parent / "fixtures" / "released.pickle").read_bytes())
    model, x = saved[kind], saved["x"]
    y = model.run(None, {model.get_inputs()[0].name: x})[0] if kind == "session" else model(x)
    np.testing.assert_allclose(np.asarray(y), saved["y"], atol=1e-5)


@linux
def test_200_models_use_the_threads_of_one():
    source = """
        import os
        from pool_support import worker_ids
        from small_network import image, small_graph
        graphs, counts = [small_graph() for _ in range(200)], set()
        for graph in graphs:
            graph(image(40))
            counts.add(len(os.listdir("/proc/self/task")))
        print(len(counts), len(worker_ids()))
    """
    assert run_python(source, BLOCKDNN_NUM_THREADS="3") == "1 2"


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("scope", "variables"),
    [("threadpool_limits(1)", {}), ("bd.threads(1)", {}), ("nullcontext()", {"OMP_NUM_THREADS": "1"})],
)
def test_a_limit_of_one_leaves_all_work_to_the_caller(scope, variables, backend):
    """Stricter than 1.1 CPU-seconds a second, and independent of the machine's load."""
    source = f"""
        import time, blockdnn as bd
        from contextlib import nullcontext
        from threadpoolctl import threadpool_limits
        from small_network import image, small_graph
        graph, x = small_graph(backend={backend!r}), image(96)
        with {scope}:
            graph(x)
            time.sleep(0.3)  # OpenBLAS's threads spin for a while after they start
            process, thread = time.process_time(), time.thread_time()
            while time.thread_time() - thread < 0.2:
                graph(x)
            print((time.process_time() - process) / (time.thread_time() - thread))
    """
    assert float(run_python(source, **variables)) < 1.1


def test_workers_cost_little_between_calls_and_nothing_when_idle():
    source = """
        import time
        from small_network import image, small_graph
        graph, x = small_graph(), image(64)
        graph(x)
        def cpu_during_a_pause():
            start = time.process_time()
            time.sleep(0.1)
            return time.process_time() - start
        after_calls = sorted((graph(x), cpu_during_a_pause())[1] for _ in range(5))
        print(after_calls[2], min(cpu_during_a_pause() for _ in range(2)))
    """
    after_a_call, idle = map(float, run_python(source, BLOCKDNN_NUM_THREADS="2", OMP_NUM_THREADS="1").split())
    assert after_a_call < 0.002 and idle < 0.001


@linux
def test_one_huge_request_does_not_pin_its_memory():
    source = """
        import resource
        from pool_support import resident_megabytes
        from small_network import image, small_graph
        graph, small = small_graph(), image(32)
        graph(small)
        before = resident_megabytes()
        graph(image(1200))
        for _ in range(1000):
            graph(small)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before, resident_megabytes() - before)
    """
    peak, kept = map(float, run_python(source).split())
    assert peak > 100 and kept < 40


@linux
def test_a_short_soak():
    assert run_python("import soak; soak.main(2000)").endswith("ok")
