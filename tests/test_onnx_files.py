"""Model files as people have them."""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx_support import assert_close, load, make_model, noise, peer_session

import blockdnn as bd
from blockdnn.engine import errors
from blockdnn.onnx.tensors import ELEMENT_TYPES

X = noise(2, 3, 6, 7)


@pytest.fixture
def model():
    return make_model("c = Conv(x, w, b); y = Relu(c)", x=X, w=(16, 3, 3, 3), b=(16,))[0]


@pytest.fixture
def expected(model):
    return peer_session(model).run(None, {"x": X})


def save_in_two_files(model, folder):
    folder.mkdir(exist_ok=True)
    onnx.save(
        copy.deepcopy(model), folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0
    )
    return folder / "net.onnx"


def test_path_text_and_bytes_load_and_stay_independent(model, expected, tmp_path):
    path, data = tmp_path / "réseau 1.onnx", bytearray(model.SerializeToString())
    path.write_bytes(data)
    graphs = [bd.load(source) for source in (path, str(path), bytes(data), data, memoryview(data))]
    data[:] = bytes(len(data))
    path.write_bytes(data)
    for graph in graphs:
        assert_close([graph(X)], expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("code", ELEMENT_TYPES)
@pytest.mark.parametrize("raw", [False, True])
def test_every_element_type_in_both_encodings(code, raw):
    array = np.array([[0, 1, 100], [7, 0, 127]]).astype(ELEMENT_TYPES[code].dtype)
    model, _ = make_model("y = Identity(c)")
    model.graph.initializer.append(
        helper.make_tensor("c", code, array.shape, array.tobytes() if raw else array.ravel(), raw)
    )
    model.graph.output[0].type.tensor_type.elem_type = code
    np.testing.assert_array_equal(load(model)(), array, strict=True)


def test_half_precision_computes_in_float32_and_keeps_its_ports():
    model, feed = make_model(
        "s = Mul(x, w); h = Cast<to=10>(s); y = Div(h, w)", x=np.float16([300, 2]), w=np.float16(300)
    )
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    np.testing.assert_array_equal(load(model)(feed["x"]), feed["x"], strict=True)  # 300 * 300 overflows float16


def test_bfloat16_weights_are_widened():
    model, _ = make_model("y = Cast<to=1>(c)")
    model.graph.initializer.append(helper.make_tensor("c", TensorProto.BFLOAT16, [2], [1.5, -(2.0**100)]))
    assert load(model)().tolist() == [1.5, -(2.0**100)]


def test_declared_axes_are_open_and_output_shapes_only_hints(model, expected):
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [-1, 3, "?", "?"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 99]))
    assert_close([load(model)(X)], expected)
    with pytest.raises(errors.ShapeError, match="'x'"):
        load(model)(X[:, :2])


def test_constant_nodes_listed_initializers_and_any_node_order(model, expected):
    bias = model.graph.initializer.pop()
    model.graph.node.append(helper.make_node("Constant", [], ["b"], value=bias))
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [16, 3, 3, 3]))
    graph = load(model)
    assert [port.name for port in graph.net.inputs] == ["x"]
    assert {value.name for value in graph.net.constants()} == {"w", "b"}
    assert_close([graph(X)], expected)


def test_a_deep_graph_loads_runs_and_pickles():
    body = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(3001)))
    graph = load(make_model(f"y = Identity(v3001) {body} v0 = Identity(x)", x=(2,))[0])
    assert pickle.loads(pickle.dumps(graph))([1, 2]).tolist() == [-1, -2]


def test_metadata_and_port_order_survive_pickling():
    model, _ = make_model("y2 = Sub(x9, x1); y1 = Neg(x1)", x9=(2,), x1=(2,))
    helper.set_model_props(model, {"character": "a\n字\n "})
    graph = pickle.loads(pickle.dumps(load(model)))
    assert graph.net.metadata == {"character": "a\n字\n "}
    assert [port.name for port in graph.net.inputs + graph.net.outputs] == ["x9", "x1", "y2", "y1"]


def test_all_unsupported_operators_are_named_at_once():
    branch = "g () => (t) { t = Bernoulli(x) }"
    model, _ = make_model(
        f"a = Loop(x); b = my.Custom(a); c = Scan(b); y = If<then_branch={branch}, else_branch={branch}>(c)", x=(1,)
    )
    with pytest.raises(errors.UnsupportedError, match=r"Bernoulli, Loop, Scan, my\.Custom"):
        load(model)


def test_two_files_load_from_anywhere_and_from_the_hugging_face_cache(model, expected, tmp_path, monkeypatch):
    path = save_in_two_files(model, tmp_path / "blobs")
    monkeypatch.chdir(tmp_path)
    assert_close([bd.load("blobs/net.onnx")(X)], expected)
    (tmp_path / "link.onnx").symlink_to(path)
    assert_close([bd.load("link.onnx")(X)], expected)
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("net.onnx", "1a"), ("net.data", "2b")):
        path.with_name(name).rename(path.with_name(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_close([bd.load(snapshot / "net.onnx")(X)], expected)


def test_a_short_or_missing_data_file_is_named(model, tmp_path):
    path = save_in_two_files(model, tmp_path)
    with pytest.raises(errors.ModelError, match=r"net\.data.*by its path"):
        bd.load(path.read_bytes())
    (tmp_path / "net.data").write_bytes(b"short")
    with pytest.raises(errors.ModelError, match=r"net\.data is too short"):
        bd.load(path)
    (tmp_path / "net.data").unlink()
    with pytest.raises(errors.FileError, match=r"net\.data is missing"):
        bd.load(path)


@pytest.mark.parametrize("location", ["../outside", "sub/../../outside", "{folder}/outside", "net.data"])
def test_a_data_path_that_leaves_the_folder_is_refused(model, tmp_path, location):
    path = save_in_two_files(model, tmp_path / "model")
    path.with_name("net.data").rename(tmp_path / "outside")
    path.with_name("net.data").symlink_to(tmp_path / "outside")
    stored = onnx.load(path, load_external_data=False)
    stored.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    path.write_bytes(stored.SerializeToString())
    with pytest.raises(errors.ModelError, match="leaves the model's folder"):
        bd.load(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: torch.save({"w": torch.ones(2)}, path), "PyTorch checkpoint"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "PyTorch checkpoint"),
        (lambda path: safetensors.numpy.save_file({"w": X}, path), "safetensors"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "web page"),
        (lambda path: path.write_text("hello"), "not an ONNX model"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: None, "No such file"),
    ],
)
def test_other_files_are_told_apart(tmp_path, write, message):
    write(tmp_path / "model.onnx")
    with pytest.raises(bd.Error, match=rf"model\.onnx.*{message}"):
        bd.load(tmp_path / "model.onnx")


def test_weights_are_in_memory_once(tmp_path):
    model, _ = make_model("y = Add(x, w)", x=(1,))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2**21, np.float32), "w"))
    onnx.save(model, tmp_path / "net.onnx")
    tracemalloc.start()
    try:
        bd.load(tmp_path / "net.onnx")
        assert tracemalloc.get_traced_memory()[1] < 1.3 * 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("first", ["pass", "import onnx"])
def test_loading_shares_onnx_classes_without_importing_the_package(model, tmp_path, first):
    onnx.save(model, tmp_path / "net.onnx")
    script = f"""
import sys
{first}
before = "onnx" in sys.modules
import blockdnn
assert before or "google.protobuf" not in sys.modules
blockdnn.load("net.onnx")
assert ("onnx" in sys.modules) == before
import onnx
model = onnx.load("net.onnx")
assert onnx.numpy_helper.to_array(model.graph.initializer[1]).shape == (16,)
assert type(model) is onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto
blockdnn.load(model.SerializeToString())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_import_and_inference_write_no_file_and_open_no_socket(model, tmp_path):
    save_in_two_files(model, tmp_path)
    script = """
import os, sys
seen = []
def watch(event, arguments):
    if event.startswith("socket.") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        seen.append((event, arguments))
sys.addaudithook(watch)
import blockdnn, numpy
blockdnn.load("net.onnx")(numpy.ones((1, 3, 5, 5)))
assert not seen, seen
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, check=True)
