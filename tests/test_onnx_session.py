"""`blockdnn.onnx` in the place of the `onnxruntime` module."""

import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import assert_close, make_model, noise, peer_session

import blockdnn as bd
import blockdnn.onnx as ort

FEED = {"x": noise(2, 3, 4, 5), "x1": np.arange(2)}


@pytest.fixture
def path(tmp_path):
    model, _ = make_model("y = Relu(x); y1 = Cast<to=11>(x1)", **FEED)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [-1, 3, "?", "width"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 3, "?", "width"]))
    model.graph.output[1].CopyFrom(helper.make_tensor_value_info("y1", TensorProto.DOUBLE, [2]))
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "about", 3
    model.graph.doc_string = "the graph"
    onnx.save(model, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_descriptions_match_onnx_runtime(path):
    ours, peer = ort.InferenceSession(path), peer_session(path)
    for a, b in zip(ours.get_inputs() + ours.get_outputs(), peer.get_inputs() + peer.get_outputs(), strict=True):
        assert (a.name, a.type, a.shape) == (b.name, b.type, b.shape)
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(peer.get_modelmeta(), name)


@pytest.mark.parametrize("names", [None, [], ["y1"], ["y1", "y", "y1"]])
def test_run_gives_a_list_in_the_order_asked_for(path, names):
    results = ort.InferenceSession(path.read_bytes()).run(names, FEED, ort.RunOptions())
    assert isinstance(results, list)
    assert_close(results, peer_session(path).run(names, FEED))


@pytest.mark.parametrize(
    ("names", "feed", "message"), [(["z"], FEED, "z"), ("y", FEED, "list"), (None, {"x": 1}, "x1")]
)
def test_wrong_names_are_refused(path, names, feed, message):
    with pytest.raises(bd.Error, match=message):
        ort.InferenceSession(path).run(names, feed)


def test_thread_cap_holds_for_that_session_alone(path):
    seen = []

    class Spy:
        def __array__(self, dtype=None, copy=None):
            seen.append(bd.get_num_threads())
            return FEED["x"]

    options, sessions = ort.SessionOptions(), []
    for options.intra_op_num_threads in (1, 0, 64):
        sessions.append(ort.InferenceSession(path, options))
    limit = bd.get_num_threads()
    for session, expected in zip(sessions, (1, limit, limit)):
        session.run(None, FEED | {"x": Spy()})
        assert seen.pop() == expected
    assert bd.get_num_threads() == limit


def test_other_providers_warn_and_fall_back(path):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(path, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    session.set_providers(["CPUExecutionProvider"])
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]
    assert ort.get_device() == "CPU"


class PicklableSession(ort.InferenceSession):
    """Pickled as its path, the way insightface does it."""

    def __init__(self, model_path, **options):
        super().__init__(model_path, **options)
        self.model_path = model_path

    def __getstate__(self):
        return self.model_path

    def __setstate__(self, model_path):
        self.__init__(model_path)


@pytest.mark.parametrize("kind", [ort.InferenceSession, PicklableSession])
def test_sessions_and_subclasses_pickle(path, kind):
    session = pickle.loads(pickle.dumps(kind(path, providers=["CPUExecutionProvider"], provider_options=[{}])))
    assert_close(session.run(None, FEED), peer_session(path).run(None, FEED))


def test_io_binding_reads_and_fills_the_callers_memory(path):
    session, x, y = ort.InferenceSession(path), FEED["x"], np.empty_like(FEED["x"])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("x1", FEED["x1"])
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("y1")
    session.run_with_iobinding(binding)
    assert_close([y, binding.copy_outputs_to_cpu()[1]], session.run(None, FEED))
    binding.bind_output("y", "cpu", 0, np.float32, (3,), y.ctypes.data)
    with pytest.raises(bd.Error, match="was bound as"):
        session.run_with_iobinding(binding)


def test_external_data_directory_overrides_the_models_own(tmp_path):
    for directory, number in ((tmp_path, 2), (tmp_path / "other", 3)):
        directory.mkdir(exist_ok=True)
        model, feed = make_model("y = Mul(x, w)", x=np.ones(4, np.float32), w=np.full(4, number, np.float32))
        onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    options, path = ort.SessionOptions(), tmp_path / "model.onnx"
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path / "other"))
    for source in (path, path.read_bytes()):
        assert ort.InferenceSession(source, options).run(None, feed)[0].tolist() == [3] * 4


def test_output_that_is_listed_twice_keeps_both_positions():
    model, feed = make_model("y = Relu(x) y1 = Neg(x)", x=noise(3))
    model.graph.output.insert(0, model.graph.output[1])
    expected = [-feed["x"], feed["x"].clip(0), -feed["x"]]
    assert_close(ort.InferenceSession(model.SerializeToString()).run(None, feed), expected)
    assert_close([y.numpy() for y in bd.load(model).train()(feed["x"])], expected)


def test_only_install_redirects_the_import():
    script = """
import importlib.util, sys
import blockdnn.onnx
assert "onnxruntime" not in sys.modules
blockdnn.onnx.install()
import onnxruntime.backend
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
assert InferenceSession is blockdnn.onnx.InferenceSession and importlib.util.find_spec("onnxruntime")
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_rapidocr_reads_a_page():
    example = Path(__file__).parents[1] / "examples" / "rapidocr_page.py"
    output = subprocess.run([sys.executable, example], check=True, capture_output=True, text=True).stdout
    assert tuple(output.splitlines()[2:]) == runpy.run_path(example)["LINES"]
