"""What every saved graph must satisfy."""

import numpy as np
import onnx
from onnx_support import assert_close, peer_session

import blockdnn as bd


def assert_round_trip(graph, *inputs, exact=True, **keywords):
    model = graph.to_proto(**keywords)
    onnx.checker.check_model(model, full_check=True)
    again = bd.load(model.SerializeToString())
    feed = dict(zip(again.input_names, inputs, strict=True))
    expected = graph(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert again.output_names == graph.output_names
    assert_close(peer_session(model).run(None, feed), expected)
    assert_close(again.run(feed).values(), expected)
    for got, wanted in zip(again.run(feed).values(), expected) if exact else ():
        np.testing.assert_array_equal(got, wanted, strict=True)
    return model
