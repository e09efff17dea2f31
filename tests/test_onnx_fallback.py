"""The real ONNX Runtime behind `install()`: its tools, and the models that blockdnn refuses.

Each script runs in a process of its own, since `install` changes `sys.modules`.
"""

import subprocess
import sys

import pytest

PRELUDE = """
import pickle, sys
import numpy as np, onnx, pytest
import blockdnn as bd
from blockdnn.engine.errors import UnsupportedError

def build_model(graph):
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 2]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()

REFUSED = build_model("g (float[N, 2] x) => (float[N, 2] y) { y = ai.onnx.ml.Binarizer<threshold = 1.0>(x) }")
SUPPORTED = build_model("g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
X = np.float32([[0.5, 2]])
"""


def run_script(script, directory):
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("first_import", ["", "import onnxruntime.quantization"])
def test_refused_model_runs_on_onnx_runtime(tmp_path, first_import):
    script = f"""
{first_import}
with pytest.raises(UnsupportedError):
    bd.onnx.InferenceSession(REFUSED)
bd.onnx.install()
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf

assert ort.InferenceSession(SUPPORTED)._fallback is None
options = ort.SessionOptions()
options.intra_op_num_threads = 64
options.add_free_dimension_override_by_name("N", 1)
session = ort.InferenceSession(REFUSED, options)
assert session.get_inputs()[0].shape == [1, 2] and session.get_modelmeta().graph_name == "g"
for limit in (1, 2):
    with bd.threads(limit):
        assert session.run(None, {{"x": X}})[0].tolist() == [[0, 1]]
        assert session._fallback.get_session().get_session_options().intra_op_num_threads == limit
binding = session.io_binding()
binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
binding.bind_output("y")
pickle.loads(pickle.dumps(session)).run_with_iobinding(binding)
assert binding.copy_outputs_to_cpu()[0].tolist() == [[0, 1]]
with pytest.raises(InvalidArgument):
    session.run(None, {{"x": X.T}})
with pytest.raises(InvalidProtobuf, match="not an ONNX model"):
    ort.InferenceSession(b"junk")
with pytest.raises(UnsupportedError):
    bd.load(REFUSED)

def refuse_run(*arguments):
    raise UnsupportedError("y (MatMul): refused at planning")

session = ort.InferenceSession(SUPPORTED)
session._graph.run = refuse_run
session.disable_fallback()
with pytest.raises(UnsupportedError):
    session.run(None, {{"x": X}})
session.enable_fallback()
assert [session.run(None, {{"x": X}})[0].tolist() for _ in range(2)] == [[[6.5, 9]]] * 2

ort.install(fallback=False)
with pytest.raises(UnsupportedError):
    ort.InferenceSession(REFUSED)
"""
    at_load, at_run = (line for line in run_script(script, tmp_path).splitlines() if "on ONNX Runtime" in line)
    assert "ai.onnx.ml.Binarizer" in at_load and "MatMul" in at_run


def test_tools_work_after_install(tmp_path):
    script = """
bd.onnx.install(fallback=False)
import onnxruntime as ort
bd.load(SUPPORTED).save("saved.onnx")
assert ort.InferenceSession(SUPPORTED).run(None, {"x": X})[0].tolist() == [[6.5, 9]]
assert bd.onnx.installation.real_package._module is None

sys.modules["torch"] = None  # the tools import it if they can, which is slow
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import SessionOptions, quantize_matmul_4bits
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from onnxruntime.transformers.float16 import convert_float_to_float16
assert SessionOptions is ort.SessionOptions is bd.onnx.SessionOptions and ort.capi is bd.onnx.capi

class Reader(quantization.CalibrationDataReader):
    feeds = iter([{"x": X}])
    def get_next(self):
        return next(self.feeds, None)

model = onnx.load_from_string(SUPPORTED)
make_dim_param_fixed(model.graph, "N", 1)
onnx.save(model, "float.onnx")
quantization.quant_pre_process("float.onnx", "prepared.onnx", skip_symbolic_shape=True)
quantization.quantize_static("prepared.onnx", "int8.onnx", Reader())
onnx.save(convert_float_to_float16(model, keep_io_types=True), "half.onnx")
for path in ("int8.onnx", "half.onnx"):
    np.testing.assert_allclose(ort.InferenceSession(path).run(None, {"x": X})[0], [[6.5, 9]], atol=0.1)
"""
    assert "on ONNX Runtime" not in run_script(script, tmp_path)


def test_install_works_without_onnx_runtime(tmp_path):
    script = """
sys.modules["onnxruntime"] = None
bd.onnx.install()
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
with pytest.raises(state.NotImplemented, match="Binarizer"):
    InferenceSession(REFUSED)
with pytest.raises(ImportError):
    from onnxruntime import quantization
"""
    assert not run_script(script, tmp_path)
