"""float16 at a graph's ports and in its files."""

import numpy as np
import onnx
import pytest
from onnx_support import assert_close, load, make_model, noise, peer_session

import blockdnn as bd
from blockdnn import nn

X = noise(2, 3, 8, 8).astype(np.float16)


def network():
    bd.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 5)).eval()


def port_types(model):
    return [info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize("formats", ["nchw", "nhwc"])
def test_outputs_are_the_float32_results_rounded(formats):
    x = X if formats == "nchw" else X.transpose(0, 2, 3, 1)
    expected = bd.compile(network(), input_formats=formats)(x.astype(np.float32)).astype(np.float16)
    graph = bd.compile(network(), io_dtype="float16", input_formats=formats)
    np.testing.assert_array_equal(graph(x), expected, strict=True)


def test_other_types_and_weights_beyond_float16_are_left_alone():
    body = "a = Conv(x, vast); y = Conv(a, tiny); y2 = ArgMax(y)"
    model = make_model(body, x=(2, 3, 8, 8), vast=noise(4, 3, 1, 1) * 1e6, tiny=noise(4, 4, 1, 1) * 1e-6)[0]
    graph = load(model, io_dtype="float16")
    assert [y.dtype for y in graph(X)] == [np.float16, np.int64]
    assert_close(bd.load(graph.to_proto())(X), graph(X), 1e-3)


@pytest.mark.parametrize("optimize", [None, True])
def test_a_saved_file_has_half_the_size(optimize):
    graph, full = bd.compile(network(), io_dtype="float16"), bd.compile(network())
    model, whole = (each.to_proto(optimize, shapes=X.shape) for each in (graph, full))
    onnx.checker.check_model(model, full_check=True)
    assert port_types(model) == [onnx.TensorProto.FLOAT16] * 2 and model.ByteSize() < 0.56 * whole.ByteSize()
    again = bd.load(model)
    assert_close([again(X)], [graph(X)], 3e-3)
    assert_close([again(X)], peer_session(model).run(None, {again.input_names[0]: X}), 1e-3)


def test_a_graph_with_variables_keeps_them_in_float32():
    with bd.Graph(io_dtype="float16"):
        total = bd.Variable([0.0], "half_files_total")
        x = bd.input("x", (1,))
        step = bd.function([x], total + x, updates={total: total + x})
    assert [step([value]).tolist() for value in (4096, 1)] == [[4096], [4096]]
    assert total.numpy().tolist() == [4097]


def test_dump_takes_both_options(tmp_path):
    with bd.Graph() as graph:
        graph.output(y := network()(bd.input("x", X.shape)))
    paths = {name: tmp_path / f"{name}.onnx" for name in ("full", "ports", "half")}
    bd.dump(y, paths["full"])
    bd.dump(y, paths["ports"], io_dtype="float16")
    bd.dump(y, paths["half"], precision="half")
    for name, dtype, precision in [("full", "f4", "full"), ("ports", "f2", "full"), ("half", "f4", "half")]:
        again = bd.load(paths[name])
        assert again.options.precision == precision
        assert name == "full" or paths[name].stat().st_size < 0.56 * paths["full"].stat().st_size
        assert_close([again(X)], [graph(X).astype(dtype)], 5e-3)
    assert bd.load(paths["half"], precision="full").options.precision == "full"
    for option in ("io_dtype", "precision"):
        with pytest.raises(bd.Error, match=f"{option} must be one of"):
            bd.dump(y, paths["full"], **{option: "int4"})


def test_training_stays_in_float32():
    results = []
    for io_dtype in ("float32", "float16"):
        graph = bd.compile(net := network().train(), io_dtype=io_dtype)
        graph(X.astype(np.float32)).sum().backward()
        results.append(net[0].weight.grad.numpy())
    np.testing.assert_array_equal(*results, strict=True)
