"""The operators' own test cases, on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import test_layers
import test_onnx_conformance as conformance
import test_operator_gradients
import torch
from against_torch import assert_close, assert_layers_train_alike, evaluate, noise, twins

import blockdnn as bd
from blockdnn.engine import eager, ops
from blockdnn.engine.autodiff import gradient_net
from blockdnn.engine.cuda import replay
from blockdnn.engine.ir import Net, Node, Port, Value, constant
from blockdnn.engine.options import Options
from blockdnn.engine.program import Program

pytestmark = pytest.mark.filterwarnings("error:no CUDA graph")


@pytest.fixture(autouse=True)
def replay_every_plan(monkeypatch):
    monkeypatch.setattr(replay, "LEAST_STEPS", 1)


CONVOLUTIONS = [
    ("Conv2d(6, 4, 1)", (2, 6, 5, 7)),
    ("Conv2d(6, 4, 1, 2, bias=False)", (2, 6, 5, 7)),
    ("Conv2d(3, 5, (3, 2), (2, 1), (1, 2), (1, 2))", (2, 3, 21, 17)),
    ("Conv2d(3, 5, 4, padding='same')", (1, 3, 6, 7)),
    ("Conv2d(6, 6, 3, 2, 1, groups=6)", (3, 6, 37, 33)),
    ("Conv2d(6, 9, 3, groups=3)", (2, 6, 5, 7)),
    ("Conv2d(1, 1, 1)", (1, 1, 1, 1)),
    ("Conv1d(4, 6, 5, 3, 2)", (2, 4, 19)),
    ("ConvTranspose2d(6, 4, 3, 2, 1, 1)", (2, 6, 5, 7)),
    ("ConvTranspose2d(6, 4, (2, 3), (3, 1), groups=2, dilation=2)", (2, 6, 5, 7)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("limit", [None, 0.005, 0])
@pytest.mark.parametrize(("source", "shape"), CONVOLUTIONS)
def test_convolution_and_its_gradients(engine, source, shape, limit):
    ours, theirs = twins(lambda library: evaluate(f"nn.{source}", library))
    graph = bd.compile(ours, backend=engine, workspace_mb_limit=limit)
    x = torch.tensor(noise(*shape), requires_grad=True)
    y = theirs(x)
    y.backward(dy := torch.tensor(noise(*y.shape, seed=1)))
    assert_close(graph.forward(x), y)
    assert_close(graph.backward(dy), x.grad)
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert_close(graph.eval()(x), y)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("source", "shape"), test_layers.LAYERS)
def test_layer(cupy, source, shape):
    with bd.device("cuda", engine="cupy"):
        ours, theirs = twins(lambda library: evaluate(f"nn.{source}", library))
        assert_layers_train_alike(ours, theirs, x := noise(*shape))
        graph, expected = bd.compile(ours).eval(), theirs.eval()(torch.tensor(x))
    for _ in range(2):  # the second is a replay
        assert_close(graph(x), expected)


@pytest.mark.parametrize("source", test_layers.FUNCTIONS)
def test_function(cupy, source):
    x = noise(*test_layers.IMAGE)
    assert_close(evaluate(source, bd, x=bd.tensor(x, device="cuda")), evaluate(source, torch, x=torch.tensor(x)))


@pytest.mark.parametrize("operator", sorted(conformance.HANDLERS))
def test_onnx_node_tests(cupy, operator):
    for case in conformance.cases_by_operator()[operator]:
        if not conformance.exclusion(case):
            twice = replace(case, data_sets=[*case.data_sets[:1]] * 2)  # the second is a replay
            for backend in ("native", "reference"):
                conformance.check(twice, backend=backend, device="cuda")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_gradient_rules_agree_with_the_cpu(cupy, backend):
    for op, *operands in test_operator_gradients.CASES:
        random = np.random.default_rng(0)
        arrays = [random.uniform(0.3, 1.5, x) if isinstance(x, tuple) else x for x in operands]
        values = [
            Value("x") if isinstance(x, np.ndarray) else None if x is None else constant(np.array(x)) for x in arrays
        ]
        inputs = {value: x.astype(np.float32) for value, x in zip(values, arrays) if isinstance(x, np.ndarray)}
        node = Node(op, tuple(values), (Value("y"),), "")
        net = Net(tuple(Port("x", value) for value in inputs), (Port("y", node.outputs[0]),), (node,))
        given = list(inputs.values())
        dy = noise(*Program(net, Options()).run(given)[0].shape)
        backward = gradient_net(net, [ops.Spec(x.shape, x.dtype) for x in given], [True] * len(given))
        expected = Program(backward, Options(backend="reference")).run([*given, dy])
        assert_close(Program(backward, Options(backend=backend, device="cuda")).run([*given, dy]), expected)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min", "mean"])
def test_integers_scatter_with_repeats(cupy, reduction):
    operands = np.arange(1, 7).reshape(2, 3), np.array([[0, 0, -3, 2], [1, 2, 1, 1]]), np.arange(8).reshape(2, 4) - 2
    (y,) = eager.apply(op := ops.Scatter(1, reduction), operands, options=Options(device="cuda"))
    assert_close(y.numpy(), op.reference(np, *operands))


def test_nan_passes_through_activations_and_pooling(cupy):
    x = np.array([[[[np.nan, 1, -np.inf, -np.inf], [-2, 3, -np.inf, -np.inf]]]], np.float32)
    y = bd.nn.functional.max_pool2d(bd.tensor(x, device="cuda"), 2)
    np.testing.assert_array_equal(y.numpy().ravel(), [np.nan, -np.inf])
    np.testing.assert_array_equal(y.relu().numpy().ravel(), [np.nan, 0])
