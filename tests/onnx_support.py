"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import blockdnn as bd


def noise(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def as_array(data):
    """Python floats become float32, and a tuple stands for noise of that shape."""
    if isinstance(data, tuple):
        return noise(*data)
    array = np.asarray(data)
    return array.astype(np.float32) if array.dtype == np.float64 and not isinstance(data, np.ndarray) else array


def arrays(operands):
    return {
        name: noise(*data, seed=seed) if isinstance(data, tuple) else as_array(data)
        for seed, (name, data) in enumerate(operands.items())
    }


def make_model(body, opset=20, **operands):
    """Nodes in ONNX's text syntax, and the feed for them.

    Operands whose names begin with x are inputs with open axes, and the rest constants. Values whose names begin
    with y are the outputs.
    """
    nodes = onnx.parser.parse_graph(f"graph1 () => () {{ {body.replace(';', ' ')} }}").node
    values = arrays(operands)
    feed = {name: array for name, array in values.items() if name.startswith("x")}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    outputs = [
        helper.make_empty_tensor_value_info(name) for node in nodes for name in node.output if name.startswith("y")
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in values.items() if name not in feed]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), feed


def load(model, **options):
    return bd.load(model.SerializeToString(), **options)


def run(body, opset=20, **operands):
    model, feed = make_model(body, opset, **operands)
    return load(model)(*feed.values())


def peer_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        source.SerializeToString() if isinstance(source, onnx.ModelProto) else source, options
    )


def assert_close(results, expected, tolerance=1e-4):
    """Floats within `tolerance` of the largest expected value; everything else exactly."""
    for got, wanted in zip(results, expected, strict=True):
        margin = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=margin, strict=True)


def assert_matches_peer(model, feed, tolerance=1e-4):
    expected = peer_session(model).run(None, feed)
    for backend in ("reference", "native"):
        assert_close(load(model, backend=backend).run(feed).values(), expected, tolerance)
