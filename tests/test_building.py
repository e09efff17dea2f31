"""Recording graphs: scopes, nodes, open axes, options and devices."""

import cProfile
import pickle
import pstats
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_support import assert_close, noise

import blockdnn as bd
from blockdnn import nn
from blockdnn.engine import ops
from blockdnn.nn import functional as F


def names(nodes):
    return [node.name for node in nodes]


def test_the_default_graph_is_eager_and_comes_back():
    default = bd.get_default_graph()
    assert default.eager and default.add_node("relu", [[-1.0, 1.0]]).tolist() == [0, 1] and not default.nodes
    with pytest.raises(KeyError), bd.Graph() as graph:
        assert bd.get_default_graph() is graph and not graph.eager
        with default:
            assert (bd.ones(1) + 1).item() == 2
        raise KeyError
    assert bd.get_default_graph() is default
    with pytest.raises(RuntimeError, match=r"bd\.Graph"):
        bd.input("x", (1,))
    bd.set_default_graph(graph)
    try:
        graph.output(-bd.input("x", (1,)))
    finally:
        bd.set_default_graph(default)
    assert graph([2]) == -2 and bd.get_default_graph() is default


def test_threads_never_see_each_others_scopes():
    turn = threading.Barrier(2, timeout=10)

    def build(factor):
        with bd.device(seed=factor), bd.Graph() as graph:
            x = bd.input("x", (None,))
            for _ in range(5):
                turn.wait()
                assert bd.get_default_graph() is graph
                x = x * factor
            graph.output(x)
        return graph([1]).item(), len(graph.nodes), {node.device.seed for node in graph.nodes}

    with bd.Graph() as own, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, (2, 3))) == [(32, 5, {2}), (243, 5, {3})]
    assert not own.nodes


def test_nested_graphs_merge():
    with bd.Graph() as outer:
        x = bd.input("x", (2,)).relu()
        with bd.Graph() as middle, bd.Graph() as inner:
            inner.output(y := x.relu() + bd.input("b", (2,)))
            with pytest.raises(ValueError, match="no node 'relu'"):
                inner.get_node("relu")
        outer.output(y.relu())
    assert names(outer.nodes) == ["relu", "relu_1", "add", "relu_2"] and inner.root is middle.root is outer
    assert [names(node.children) for node in outer.nodes] == [["relu_1"], ["add"], ["relu_2"], []]
    assert inner([-1, 2], [-5, 1]).tolist() == [-5, 3] and outer([-1, 2], [-5, 1]).tolist() == [0, 3]


def test_clashing_or_failed_graphs_do_not_merge():
    with bd.Graph() as outer:
        x = outer.add_node("neg", [bd.input("x", (2,))], name="same")
        with pytest.raises(ValueError, match="both have the name 'same'"), bd.Graph() as inner:
            inner.add_node("neg", [x], name="same")
        with pytest.raises(KeyError), bd.Graph():
            y = x + 1
            raise KeyError
        assert bd.get_default_graph() is outer and names(outer.nodes) == ["same"]
        with pytest.raises(RuntimeError, match="holds no values"):
            y + 1


def test_a_graph_grows_after_a_call_and_pickles():
    conv = nn.Conv2d(3, 4, 3)
    with bd.Graph() as graph:
        graph.output(y := conv(bd.input("x", (None, 3, None, None))))
    first = graph(x := noise(1, 3, 5, 5))
    with graph:
        graph.output(-y)
    assert graph.output_names == ["output", "output_1"] and list(map(id, graph.parameters())) == [
        id(conv.weight),
        id(conv.bias),
    ]
    copy = pickle.loads(pickle.dumps(graph))
    assert_close(copy(x), [first, -first])
    assert names(copy.get_node("conv2d").children) == ["neg"]
    with pytest.raises(RuntimeError, match="can be added to"), copy:
        pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: nn.Conv2d(4, 4, 3)(x), "channels"),
        (lambda g, x: x + np.ones((2, 1, 1)), r"\(\?, 3, \?, \?\) and \(2, 1, 1\) do not broadcast"),
        (lambda g, x: x if x.shape[2] > 5 else -x, "open axis"),
        (lambda g, x: range(x.size(0)), "open axis"),
        (lambda g, x: x.sum().item(), "values"),
        (lambda g, x: g.add_node("Convolve", [x]), "no operator 'Convolve'"),
        (lambda g, x: g.add_node("Conv", [x]), "cannot take 1 inputs"),
        (lambda g, x: g.add_node(ops.Softmax, [x], dim=1), "no attribute 'dim'; it has axis, log"),
        (lambda g, x: g.add_node("neg", [x], output=bd.Variable([1])), "cannot take values of shape"),
        (lambda g, x: g.add_node("neg", [x], after=["nothing"]), "no node 'nothing'"),
        (lambda g, x: bd.input("x", (1,)), "already has the name"),
        (lambda g, x: bd.input("y", (1.5,)), "must list sizes"),
        (lambda g, x: g.output(x=x), "already has an input or output"),
    ],
)
def test_a_mistake_is_raised_where_it_is_made(mistake, message):
    with bd.Graph() as graph:
        x = bd.input("x", (None, 3, None, None))
        with pytest.raises(bd.Error, match=message):
            mistake(graph, x)


def shuffled(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w).chunk(2, 1)[1]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (shuffled, "(?, 2, ?, ?)"),
        (lambda x: x[:1, 1:], "(?, 3, ?, ?)"),
        (lambda x: x + np.ones((6, 1)), "(?, 4, 6, ?)"),
        (lambda x: bd.cat([x, x], 1), "(?, 8, ?, ?)"),
        (lambda x: F.adaptive_avg_pool2d(x, 2).flatten(1), "(?, 16)"),
        (lambda x: F.linear(x[..., :5].flatten(1), np.ones((2, 120))), "(?, 2)"),
        (lambda x: x.var(0) / x.size(3), "(4, ?, ?)"),
        (lambda x: bd.zeros(x.size(0), 3, x.size(3) - 1), "(?, 3, ?)"),
        (lambda x: x.mean((2, 3), True).expand_as(x), "(?, 4, ?, ?)"),
    ],
)
def test_open_axes_hold_for_every_size(function, shape):
    with bd.Graph() as graph:
        graph.output(y := function(bd.input("x", (None, 4, -1, "width"))))
    assert str(y.shape) == shape
    for x in (noise(2, 4, 6, 5), noise(3, 4, 6, 9)):
        assert_close([graph(x)], [function(bd.tensor(x)).numpy()])


def test_operators_whose_shapes_depend_on_data():
    with bd.Graph(eager=True) as graph:
        graph.output(y := graph.add_node("NonZero", [bd.input("x", value=[0, 5, 6])]) + 1)
        with pytest.raises(ValueError, match="needs a value"):
            bd.input("other", (1,))
    assert y.tolist() == [[2, 3]] and graph([1, 0, 0]).tolist() == [[1]]


def test_work_grows_in_proportion_to_the_nodes(tmp_path):
    def calls(count):
        with cProfile.Profile() as profile:
            with bd.Graph() as graph:
                x = bd.input("x", (None, 8))
                for _ in range(count // 2):
                    with bd.Graph():
                        x = (x + 1).tanh()
                graph.output(x)
            graph.build((1, 8)).save(tmp_path / "deep.onnx")
            assert len(graph.summary()) == len(bd.load(tmp_path / "deep.onnx").nodes) == count
        return pstats.Stats(profile).total_calls

    calls(2)  # imports
    assert calls(3000) < 11 * calls(300)


def test_options_come_from_keywords_then_the_device_then_the_environment(monkeypatch):
    monkeypatch.setenv("BLOCKDNN_GRAPH_OPTIONS", "backend=reference, fuse=false")
    assert (bd.Graph().options.fuse, bd.Graph().alignment, bd.Graph(fuse=True).options.fuse) == (False, 1, True)
    with bd.device(engine="native"), bd.device(seed=1):
        assert bd.Graph().alignment > 1 and bd.Graph(backend="reference").alignment == 1
    for keywords in ({"fuse": "no"}, {"alignment": 4}, {"backend": "fast"}, {"colour": 1}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            bd.Graph(**keywords)
    monkeypatch.setenv("BLOCKDNN_GRAPH_OPTIONS", "fuse")
    with pytest.raises(ValueError, match="BLOCKDNN_GRAPH_OPTIONS"):
        bd.Graph()


def test_a_device_is_chosen_as_in_a_pytorch_script():
    device = bd.device("cpu")
    assert device == bd.Device("cpu") and device.type == "cpu" and bd.__version__ == bd.info()["version"]
    assert nn.Linear(2, 3).to(device)(bd.ones(2, device=device).to(device)).shape == (3,)
    with device, device as entered:
        assert bd.current_device() == entered == device


def test_devices():
    assert bd.Device("cuda:1") == bd.Device("CUDA", 1) and str(bd.Device("cuda")) == "cuda:0"
    for arguments in (["tpu"], ["cpu", 1], ["cuda", -1], ["cpu", 0, "fast"], ["cpu", 0, None, "seed"]):
        with pytest.raises(ValueError):
            bd.Device(*arguments)
    bd.set_default_device(bd.Device(seed=5))
    try:
        first = bd.rand(2).tolist()
        with bd.device(seed=5):
            assert bd.rand(2).tolist() == first
            second = bd.rand(2).tolist()
        assert bd.rand(2).tolist() == second and bd.current_device().seed == 5
    finally:
        bd.set_default_device("cpu")


@pytest.mark.parametrize("channel_count", [840, 3840])
def test_shape_error_hides_only_dynamic_sizes(channel_count):
    with bd.Graph(), pytest.raises(bd.Error, match=rf"\(\?, {channel_count}, \?, \?\)"):
        nn.Conv2d(3, 8, 1)(bd.input("x", (None, channel_count, None, None)))
