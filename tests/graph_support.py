"""Builds small graphs from engine operators and holds the native result against the float64 reference."""

import numpy as np

import blockdnn as bd
from blockdnn.engine import memory, ops
from blockdnn.engine.evaluate import evaluate
from blockdnn.engine.ir import Net, Node, Port, Value, constant


class Sketch:
    """A graph under construction, with the float64 result of every value."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.exact = [], {}, {None: None}

    def random(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, value):
        return self.exact[value].shape

    def input(self, array):
        value = self._known(Value(f"x{len(self.inputs)}"), array)
        self.inputs[value] = array
        return value

    def blocked_input(self, *shape):
        """An input as a layer finds it in the middle of a network."""
        return self.add(ops.MaxPool((1,) * (len(shape) - 2)), self.input(self.random(*shape)))

    def add(self, op, *operands):
        values = [x if x is None or isinstance(x, Value) else self._known(constant(np.array(x)), x) for x in operands]
        results = [self._known(Value("y"), y) for y in evaluate(op, [self.exact[value] for value in values])]
        self.nodes.append(Node(op, tuple(values), tuple(results), f"node{len(self.nodes)}"))
        return results[0] if len(results) == 1 else results

    def conv(self, x, filters, kernel, stride=1, groups=1, dilation=1, bias=True):
        shape, rank = self.shape(x), len(self.shape(x)) - 2
        pad = kernel // 2 * dilation
        depth = shape[1] // groups * kernel**rank
        weight = self.random(filters, shape[1] // groups, *(kernel,) * rank, scale=depth**-0.5)
        window = ops.Window((stride,) * rank, (dilation,) * rank, ((pad, pad),) * rank)
        return self.add(ops.Conv(window, groups), x, weight, self.random(filters) if bias else None)

    def graph(self, *outputs, **options):
        inputs = tuple(Port(value.name, value, array.dtype) for value, array in self.inputs.items())
        ports = tuple(Port(f"y{index}", value) for index, value in enumerate(outputs))
        return bd.Graph.from_net(Net(inputs, ports, tuple(self.nodes)), **options)

    def check(self, *outputs, tolerance=2e-5, **options):
        """Close to float64, and the same bits on any thread count. Returns the algorithms that ran."""
        graph, results = self.graph(*outputs, **options), []
        graph.reset_times()
        for threads in (1, 2, 3):
            poison_scratch()
            with bd.threads(threads):
                results.append(list(graph.run({x.name: array for x, array in self.inputs.items()}).values()))
        for value, first, *others in zip(outputs, *results):
            exact = self.exact[value]
            assert first.shape == exact.shape
            scale = np.abs(exact[np.isfinite(exact)]).max(initial=1e-3)
            np.testing.assert_allclose(first, exact, rtol=0, atol=tolerance * scale)
            for other in others:
                np.testing.assert_array_equal(other, first)
        return {step.algorithm for step in graph.get_times()}

    def _known(self, value, array):
        array = np.asarray(array)
        self.exact[value] = array.astype(np.float64) if array.dtype == np.float32 else array
        return value


def poison_scratch():
    """So that a read of anything a call has not written shows as NaN."""
    memory.free_idle()
    arena = memory.borrow(4 << 20)
    arena.memory[:] = 0xFF
    memory.give_back(arena, arena.size)


def assert_native(algorithms):
    assert not [algorithm for algorithm in algorithms if "NumPy" in algorithm]
