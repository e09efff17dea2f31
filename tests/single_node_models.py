"""ONNX models of one node, and their results in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def build_model(op_type, x, *constants, opset=21, output_index=0, **attributes):
    """Return a model of the input "x", shaped like `x`. A constant that is None is an omitted input."""
    names = ["" if array is None else f"constant{index}" for index, array in enumerate(constants)]
    outputs = [f"y{index}" for index in range(output_index + 1)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], outputs, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name=outputs[-1])],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in zip(names, constants) if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def run_in_onnxruntime(model, *inputs):
    """Return the first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs)})[0]
