"""The gradient rules that only loaded graphs reach, against finite differences in float64."""

import numpy as np
import pytest

from blockdnn.engine import ops
from blockdnn.engine.autodiff import gradient_net
from blockdnn.engine.evaluate import evaluate
from blockdnn.engine.ir import Net, Node, Port, Value, constant
from blockdnn.engine.ops.elementwise import UNARY
from blockdnn.engine.ops.reduce import REDUCTIONS
from blockdnn.engine.options import Options
from blockdnn.engine.program import Program

IMAGE, STEP = (2, 4, 5, 6), 1e-6
SAME_UPPER, SAME_LOWER = (ops.Window((2, 3), padding_mode=mode) for mode in ("same_upper", "same_lower"))
FUNCTIONS = [kind for kind, function in UNARY.items() if "f" in function.types and not function.boolean]
# A tuple is the shape of a float input, a list a constant, and an array a float input as it is.
CASES = [
    *(
        (ops.Unary(kind, 0.4, 0.7), np.linspace(-0.93, 0.91, 12) + 2 * (kind in ("log", "sqrt", "acosh")))
        for kind in FUNCTIONS
    ),
    *((ops.Reduce(kind, keepdims=False), IMAGE, [0, -1]) for kind in REDUCTIONS),
    (ops.Reduce("prod"), np.array([[0.0, 2, 3], [0, 0, 4], [1, 2, 3]]), [1]),
    (ops.Reduce("sum", noop_with_empty_axes=True), (2, 3)),
    *((ops.Binary(kind), (3, 1, 2), (4, 1)) for kind in ("pow", "fmod", "mod", "div", "prelu")),
    (ops.Conv(SAME_UPPER, 2), IMAGE, (6, 2, 4, 2), (6,)),
    (ops.Conv(ops.Window((3, 2), (1, 2), ((0, 2), (3, 1)))), IMAGE, (3, 4, 2, 3)),
    (ops.ConvTranspose(SAME_LOWER), IMAGE, (4, 2, 3, 4), (2,)),
    (ops.ConvTranspose(ops.Window((2, 2)), output_shape=(12, 11)), IMAGE, (4, 2, 3, 3)),
    (ops.ConvTranspose(ops.Window((1, 2), (3, 1), ((1, 2), (0, 0))), 1, (2, 1)), IMAGE, (4, 2, 2, 2), (2,)),
    (ops.MaxPool((2, 3), SAME_UPPER), IMAGE),
    (ops.AveragePool((2, 4), SAME_LOWER), IMAGE),
    (ops.BatchNorm(), IMAGE, (4,), (4,), (4,), (4,)),
    (ops.Slice(), IMAGE, [-1, 1], [-9, 4], [3, 1], [-2, 1]),
    (ops.Pad("wrap"), IMAGE, [1, -1, 2, 3], None, [2, 3]),
    (ops.Resize("cubic"), IMAGE, None, [2, 6, 3, 9]),
    (ops.DepthToSpace(2), IMAGE),
    (ops.CumSum(exclusive=True), IMAGE, [2]),
    (ops.Trilu(), IMAGE, [1]),
    (ops.Gather(-2), IMAGE, [[0, -1], [4, 2]]),
    (ops.GatherND(), IMAGE, [[0, 1], [0, 1], [1, 3]]),
    (ops.Scatter(1, "add"), (2, 3), [[0, 0], [2, 1]], (2, 2)),
    (ops.Scatter(), (3, 2), [[2], [0]], (2, 2)),
    (ops.Transpose(), IMAGE),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].label)
def test_gradient_predicts_a_small_change(case):
    (op, *operands), random = case, np.random.default_rng(0)
    arrays = [
        random.uniform(0.3, 1.5, x) if isinstance(x, tuple) else x if x is None else np.array(x) for x in operands
    ]
    values = [None if x is None else Value("x") if x.dtype.kind == "f" else constant(x) for x in arrays]
    free = [index for index, value in enumerate(values) if value and value.storage is None]
    node = Node(op, tuple(values), (Value("y"),), "")
    net = Net(tuple(Port("x", values[index]) for index in free), (Port("y", node.outputs[0]),), (node,))
    dy = random.standard_normal(evaluate(op, arrays)[0].shape)
    backward = gradient_net(net, [ops.Spec(arrays[index].shape, dy.dtype) for index in free], [True] * len(free))
    gradients = Program(backward, Options(backend="reference")).run([*(arrays[index] for index in free), dy])
    for index, gradient in zip(free, gradients, strict=True):
        change = random.standard_normal(gradient.shape) * STEP
        moved = ([*arrays[:index], arrays[index] + side, *arrays[index + 1 :]] for side in (change, -change))
        above, below = (evaluate(op, inputs)[0] for inputs in moved)
        assert np.sum(gradient * change) == pytest.approx(np.sum(dy * (above - below)) / 2, rel=1e-5, abs=1e-13)
