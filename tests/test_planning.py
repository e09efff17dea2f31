"""What a graph builds, when, and how much it keeps."""

import gc
import itertools
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from graph_support import Sketch

import blockdnn as bd
from blockdnn.engine import eager, memory, ops, program, storage
from blockdnn.engine.cpu import builder
from blockdnn.engine.cpu.checksum import Watcher
from blockdnn.engine.locks import ForkSafeLock


def steps_of(s, y, threads=1):
    graph = s.graph(y)
    graph.reset_times()
    with bd.threads(threads):
        graph(*s.inputs.values())
    return graph.get_times()


def test_plans_are_made_once_per_shape(monkeypatch):
    shapes, make_plan = [], program.make_plan
    monkeypatch.setattr(
        program, "make_plan", lambda net, xs, *rest: shapes.append(xs[0].shape) or make_plan(net, xs, *rest)
    )
    s = Sketch(0)
    graph = s.graph(s.conv(s.input(s.random(1, 3, 8, 8)), 4, 3))
    assert not shapes
    for size in (8, 8, 9, 8, 9):
        graph(s.random(1, 3, size, size))
    assert shapes == [(1, 3, 8, 8), (1, 3, 9, 9)]
    graph.release()
    graph(s.random(1, 3, 8, 8))
    assert len(shapes) == 3


def test_residual_block_is_one_step_per_convolution():
    s = Sketch(0)
    x = s.add(ops.RELU, s.conv(s.input(s.random(1, 3, 32, 32)), 32, 3))
    y = s.add(ops.BatchNorm(), s.conv(x, 32, 3), *abs(s.random(4, 32)))
    steps = steps_of(s, s.add(ops.RELU, s.add(ops.Binary("add"), y, x)))
    assert [step.algorithm.split()[0] for step in steps] == ["stem", "winograd", "to"]
    assert steps[1].flops == 2 * 32 * 32 * 9 * 32 * 32
    assert all(step.calls == 1 and step.seconds > 0 for step in steps)


def test_inverted_residual_and_concatenation_make_no_copies():
    s = Sketch(0)
    x = s.conv(s.input(s.random(1, 3, 40, 40)), 16, 3)
    y = s.conv(s.add(ops.RELU, s.conv(s.add(ops.RELU, s.conv(x, 96, 1)), 96, 3, groups=96)), 16, 1)
    steps = steps_of(s, s.add(ops.Concat(1), x, y))
    assert [step.algorithm for step in steps] == ["stem", "1x1 + depthwise 3x3 + 1x1", "to plain"]


def test_fusion_and_layout_can_be_turned_off():
    s = Sketch(0)
    y = s.conv(s.add(ops.RELU, s.conv(s.blocked_input(1, 16, 9, 9), 16, 1)), 16, 1)
    assert "clip" not in s.check(y)
    assert "clip" in s.check(y, fuse=False)
    s.check(y, layout_transform=False)
    plan = s.graph(y, layout_transform=False)._program.plan_for([ops.Spec((1, 16, 9, 9), np.dtype(np.float32))])
    assert [step.algorithm for step in plan.steps].count("to plain") == 3


def test_watcher_sees_every_word_and_their_order():
    arrays = [np.zeros(size, np.float32) for size in (0, 3, 70_001)]
    watcher = Watcher(arrays)
    digests = {watcher.digest(), watcher.digest()}
    for array, index in [(1, 2), *((2, index) for index in (0, 1, 32, 64, 65_536, 70_000))]:
        arrays[array][index] = -0.0
        digests.add(watcher.digest())
        arrays[array][index] = 0
    assert len(digests) == 8


@pytest.mark.parametrize(("filters", "kernel", "groups"), [(512, 3, 1), (2048, 1, 1), (512, 5, 512)])
def test_small_maps_are_cut_for_many_cores(filters, kernel, groups):
    s = Sketch(0)
    y = s.conv(s.blocked_input(1, 512, 7, 7), filters, kernel, groups=groups)
    tasks = max(steps_of(s, y, threads=16), key=lambda step: step.flops).tasks
    assert tasks >= (16 if groups == 1 else 4)


def test_a_write_reaches_the_next_call_and_leaves_the_source_alone():
    s = Sketch(0)
    x = s.random(1, 3, 8, 8)
    graph = s.graph(s.conv(s.input(x), 4, 3, bias=False))
    nodes, before = graph.net.nodes, graph(x)
    (weight,) = graph.net.constants()
    storage.write({weight.storage: 2 * weight.storage.array})
    np.testing.assert_array_equal(graph(x), 2 * before)
    assert graph.net.nodes is nodes


def test_packings_are_shared_between_shapes_and_go_with_the_graph():
    gc.collect()
    s, existing = Sketch(0), len(builder._derived)
    graph = s.graph(s.conv(s.blocked_input(1, 32, 8, 8), 32, 1))
    graph(s.random(1, 32, 8, 8))
    count = len(builder._derived)
    for size in range(1, 50):
        graph(s.random(1, 32, size, 3))
    assert len(builder._derived) == count > existing
    del graph
    gc.collect()
    assert len(builder._derived) == existing


def test_deep_graph_needs_no_recursion():
    s = Sketch(0)
    y = s.blocked_input(1, 8, 2, 2)
    for _ in range(1500):
        y = s.add(ops.Binary("add"), s.add(ops.Unary("tanh"), s.conv(y, 8, 1)), y)
    graph = s.graph(y)
    assert np.isfinite(graph(*s.inputs.values())).all()


def small_detector(s):
    y = s.add(ops.RELU, s.conv(s.input(s.random(1, 3, 24, 24)), 16, 3))
    y = s.add(ops.MaxPool((3, 3), ops.Window((2, 2), (), ((1, 1), (1, 1)))), y)
    z = s.conv(s.conv(s.conv(y, 32, 3), 32, 3, groups=32), 16, 1)
    return s.add(ops.Resize("linear"), s.add(ops.Concat(1), y, z), np.array([1, 1, 2, 2], np.float32))


@pytest.fixture
def bytes_held(monkeypatch):
    """Tells how much is held in mapped pages, arrays and Python objects that were made during the test."""
    blocks, allocate = [], memory.allocate

    def recorded(*arguments, **options):
        block = allocate(*arguments, **options)
        blocks.append((weakref.ref(block if isinstance(block.base, memoryview) else block.base), len(block)))
        return block

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + sum(size for alive, size in blocks if alive() is not None)

    monkeypatch.setattr(memory, "allocate", recorded)
    memory.free_idle()
    tracemalloc.start()
    yield held
    tracemalloc.stop()


def test_many_image_sizes_add_little_memory(bytes_held):
    graph = (s := Sketch(0)).graph(small_detector(s))
    sizes = itertools.product(range(64, 24, -2), repeat=2)
    totals = []
    for _ in range(2):
        for size in itertools.islice(sizes, 150):
            graph(np.zeros((1, 3, *size), np.float32))
        totals.append(bytes_held())
    assert totals[1] - totals[0] < 150 * 10_000  # 20 MB for 2,000 sizes


def test_eager_results_of_many_sizes_share_their_memory(bytes_held):
    for length in np.geomspace(2**20, 2**15, 60).astype(int).tolist():  # from 4 MB down
        eager.apply(ops.RELU, [np.zeros(length, np.float32)])
    assert bytes_held() < 12 << 20


def test_tables_of_long_signals_do_not_pile_up(bytes_held):
    for length in range(200_000, 200_030):  # 5 MB of tables each
        eager.apply(ops.MaxPool((3,)), [np.zeros((1, 1, length), np.float32)])
    assert bytes_held() < 100 << 20


def run_interrupted(graph, x, calls):
    """As if Ctrl-C came after so many function calls. False if the graph finished first."""
    count = itertools.count()

    def interrupt(frame, *_):
        in_finalizer = frame.f_code.co_filename == weakref.__file__  # whose exceptions Python drops
        if not in_finalizer and not frame.f_code.co_name.startswith("<") and next(count) == calls:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(interrupt)
    try:
        graph(x)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_interrupted_planning_leaves_the_graph_usable():
    graph = (s := Sketch(0)).graph(small_detector(s))
    (x,) = s.inputs.values()
    expected = graph(x)
    for calls in itertools.count(0, 11):
        graph.release()
        if not run_interrupted(graph, x, calls):
            break
        np.testing.assert_array_equal(graph(x), expected)
    assert calls > 300


@pytest.mark.parametrize("calls", range(4))
def test_interruption_leaves_no_lock_held(calls):
    def locked(lock):
        with lock:
            (lambda: None)()

    run_interrupted(locked, lock := ForkSafeLock(), calls)
    (other := threading.Thread(target=locked, args=[lock], daemon=True)).start()
    other.join(10)
    assert not other.is_alive()


def test_one_huge_request_does_not_keep_its_arena(bytes_held):
    for nbytes in [1000] * 600 + [300 << 20]:
        memory.give_back(memory.borrow(nbytes), nbytes)
    assert bytes_held() < 1 << 20


def test_a_loop_with_large_needs_stops_allocating(bytes_held, monkeypatch):
    def step():
        saved = [memory.lease(megabytes << 20) for megabytes in (40, 100, 100, 100, 60)]
        for nbytes in [300 << 20] + [1000] * 30:
            memory.give_back(memory.borrow(nbytes), nbytes)
        del saved
        memory.lease(1 << 20)

    step(), step()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "allocate", lambda *_, **__: pytest.fail("it took fresh pages"))
        step(), step()
    for _ in range(5000):  # the loop is over
        memory.lease(1 << 20)
        memory.give_back(memory.borrow(1000), 1000)
    assert bytes_held() < 4 << 20
