"""A session's options, errors and values, each compared with ONNX Runtime by running the same test on it."""

import gc
import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx_support import assert_close, make_model, peer_session

import blockdnn as bd
import blockdnn.onnx as ort
from blockdnn.engine.errors import ShapeError

X = np.float32([[1, -2], [3, 4], [-5, 6]])
EXPECTED = X * np.float32([1, 2]) + 1


def build_model(ir_version=8):
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 17]>
        g (float[N, 2] x, float[2] w) => (float[] y, float[?, ?] z) <float[2] w = {{1, 2}}, float[2] b = {{1, 1}}>
        {{ t = Mul(x, w) y = Add(t, b) z = Transpose(x) }}""")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


MODEL = build_model().SerializeToString()


@pytest.fixture(params=[ort, onnxruntime], ids=["blockdnn", "onnxruntime"])
def engine(request):
    return request.param


@pytest.fixture
def errors(engine):
    return engine.capi.onnxruntime_pybind11_state


def describe_arguments(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_load_errors_have_the_capi_classes(engine, errors, tmp_path):
    unknown = make_model("y = Unknown(x)", x=X)[0].SerializeToString()
    cases = {tmp_path / "no.onnx": errors.NoSuchFile, b"junk": errors.InvalidProtobuf, unknown: errors.InvalidGraph}
    for source, expected in cases.items():
        with pytest.raises(expected):
            engine.InferenceSession(source)


def test_run_errors_have_the_capi_classes(engine, errors):
    session = engine.InferenceSession(MODEL)
    for names, feed in [(None, {"x": X, "other": X}), (None, {"x": X.T.copy()}), (["other"], {"x": X})]:
        with pytest.raises(errors.InvalidArgument) as caught:
            session.run(names, feed)
        assert not isinstance(caught.value, errors.Fail)
    with pytest.raises(ValueError, match="x"):
        session.run(None, {})
    model, feed = make_model("y = Add(x, x1)", x=(2,), x1=(3,))
    with pytest.raises(errors.Fail):
        engine.InferenceSession(model.SerializeToString()).run(None, feed)


def test_errors_keep_their_blockdnn_class_through_pickling():
    from blockdnn.onnx.capi.onnxruntime_pybind11_state import InvalidArgument

    with pytest.raises(ShapeError) as caught:
        ort.InferenceSession(MODEL).run(None, {"x": X.T})
    restored = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(restored, InvalidArgument) and isinstance(restored, ShapeError)
    assert str(restored) == str(caught.value)


def test_initializer_is_overridden_for_one_run(engine, errors):
    session, weight = engine.InferenceSession(MODEL), np.float32([5, 7])
    assert describe_arguments(session.get_inputs()) == [("x", "tensor(float)", ["N", 2])]
    assert describe_arguments(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
    for factor in (1, 2):
        assert_close(session.run(["y"], {"x": X, "w": weight * factor}), [X * weight * factor + 1])
    assert_close(session.run(["y"], {"x": X}), [EXPECTED])
    with pytest.raises(errors.InvalidArgument):
        engine.InferenceSession(build_model(ir_version=3).SerializeToString()).run(None, {"x": X, "w": weight})


def test_overridable_shape_operand_survives_pickling():
    model, feed = make_model("y = Reshape(x, sizes)", x=X, sizes=[2, 3])
    model.graph.input.append(onnx.helper.make_tensor_value_info("sizes", TensorProto.INT64, [2]))
    session = pickle.loads(pickle.dumps(ort.InferenceSession(model.SerializeToString())))
    assert session.run(None, feed)[0].shape == (2, 3)
    for sizes in ([6, 1], [1, 6]):
        assert session.run(None, feed | {"sizes": np.array(sizes)})[0].shape == tuple(sizes)


def test_add_initializer_replaces_a_weight(engine):
    options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(np.float32([5, 5]))
    options.add_initializer("b", value)
    options.add_initializer("unused", value)
    assert_close(engine.InferenceSession(MODEL, options).run(["y"], {"x": X}), [EXPECTED + 4])


def test_external_initializers_need_no_file(engine, errors):
    model, value = build_model(), engine.OrtValue.ortvalue_from_numpy(np.float32([5, 5]))
    options = engine.SessionOptions()
    options.add_external_initializers(["b"], [value])
    with pytest.raises(errors.Fail, match="external"):
        engine.InferenceSession(MODEL, options)
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([0, 0]), "b"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[1], "absent.bin")
    model.graph.initializer[1].ClearField("raw_data")
    assert_close(engine.InferenceSession(model.SerializeToString(), options).run(["y"], {"x": X}), [EXPECTED + 4])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_initializer", ("b", ort.OrtValue(np.zeros(3, np.float32))), r"must be float32 \(2,\)"),
        ("add_external_initializers", (["other"], [ort.OrtValue(X)]), "no initialisers"),
        ("add_session_config_entry", ("session.set_denormal_as_zero", "1"), "set_denormal_as_zero"),
        ("add_external_initializers_from_files_in_memory", (["a"], [b"1234"], [4]), "files_in_memory"),
    ],
)
def test_option_that_cannot_be_honoured_is_refused(method, arguments, message):
    getattr(options := ort.SessionOptions(), method)(*arguments)
    with pytest.raises(bd.Error, match=message):
        ort.InferenceSession(MODEL, options)


def test_output_shapes_are_inferred(engine):
    outputs = engine.InferenceSession(MODEL).get_outputs()
    assert describe_arguments(outputs) == [("y", "tensor(float)", ["N", 2]), ("z", "tensor(float)", [2, "N"])]
    model, _ = make_model("a = Conv(x, w) y = Reshape(a, sizes)", x=(1, 3, 8, 8), w=(16, 3, 3, 3), sizes=[-1, 16, 4])
    assert engine.InferenceSession(model.SerializeToString()).get_outputs()[0].shape == [None, 16, 4]


@pytest.mark.parametrize(("kind", "key"), [("name", "N"), ("denotation", "data_batch")])
def test_free_dimension_override_fixes_the_size(engine, errors, kind, key):
    getattr(options := engine.SessionOptions(), f"add_free_dimension_override_by_{kind}")(key, 3)
    session = engine.InferenceSession(MODEL, options)
    assert [argument.shape for argument in session.get_inputs() + session.get_outputs()] == [[3, 2], [3, 2], [2, 3]]
    assert_close(session.run(["y"], {"x": X}), [EXPECTED])
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": X[:2]})


def test_negative_thread_counts_mean_the_default(engine):
    options = engine.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = -1
    assert_close(engine.InferenceSession(MODEL, options).run(["y"], {"x": X}), [EXPECTED])


def test_terminate_fails_runs_until_it_is_cleared(engine, errors):
    session, options = engine.InferenceSession(MODEL), engine.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate flag"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_close(session.run(["y"], {"x": X}, options), [EXPECTED])


def test_terminate_fails_a_run_in_progress():
    options = ort.RunOptions()

    class TerminatingInput:
        def __array__(self, dtype=None, copy=None):
            options.terminate = True
            return X

    with pytest.raises(ort.capi.Fail, match="terminate flag"):
        ort.InferenceSession(MODEL).run(None, {"x": TerminatingInput()}, options)


def test_run_async_reports_results_and_errors():
    session, calls = ort.InferenceSession(MODEL), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *arguments: calls.put(arguments), "first")
    results, *rest = calls.get(timeout=60)
    assert_close(results, [EXPECTED])
    assert rest == ["first", ""]
    session.run_async(None, {"x": X.T}, lambda *arguments: calls.put(arguments), "second")
    results, user_data, message = calls.get(timeout=60)
    assert (results, user_data) == ([], "second") and "input 'x'" in message


def test_profile_has_runs_and_nodes(engine, tmp_path):
    options = engine.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = engine.InferenceSession(MODEL, options)
    session.run(["y"], {"x": X})
    session.run(None, {"x": X})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 2
    assert sum(event["cat"] == "Node" and "op_name" in event["args"] for event in events) >= 3
    assert session.end_profiling() == "" and session.get_profiling_start_time_ns() > 0
    assert_close(session.run(["y"], {"x": X}), [EXPECTED])
    session = engine.InferenceSession(MODEL, options)
    (first,) = (path for path in tmp_path.iterdir() if path.stat().st_size)
    first.unlink()
    del session
    gc.collect()
    assert json.loads(next(tmp_path.glob("trace_*.json")).read_text())


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC"])
def test_optimized_model_is_written(engine, tmp_path, level):
    options = engine.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = getattr(engine.GraphOptimizationLevel, level)
    engine.InferenceSession(MODEL, options)
    assert_close(peer_session(tmp_path / "optimized.onnx").run(None, {"x": X}), [EXPECTED, X.T])


def test_ort_values_describe_and_share_their_memory(engine):
    value = engine.OrtValue.ortvalue_from_numpy(array := X.copy())
    assert (value.element_type(), value.tensor_size_in_bytes()) == (TensorProto.FLOAT, 24)
    assert value.has_value() and not value.is_sparse_tensor() and not value.is_tensor_sequence()
    (result,) = engine.InferenceSession(MODEL).run_with_ort_values(["y"], {"x": value})
    assert_close([result.numpy()], [EXPECTED])
    assert ort.OrtValue.from_dlpack(array).data_ptr() == value.data_ptr() == array.ctypes.data
    halves = np.float16([1.5, -2]).view(np.uint16)
    assert engine.OrtValue.ortvalue_from_numpy_with_onnx_type(halves, TensorProto.FLOAT16).numpy().tolist() == [1.5, -2]


def test_binding_is_constructed_from_a_session_and_checks_names(engine):
    session = engine.InferenceSession(MODEL)
    binding = engine.IOBinding(session)
    with pytest.raises(RuntimeError, match="other"):
        binding.bind_cpu_input("other", X)
    binding.bind_output("y")
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [EXPECTED])


def test_private_names_that_clients_read_exist(engine, tmp_path):
    """optimum reads `_model_path`, and onnxtr imports functions from `_pybind_state`."""
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    assert engine.InferenceSession(path)._model_path == str(path)
    assert engine.capi._pybind_state.set_default_logger_severity is engine.set_default_logger_severity


def test_set_seed_seeds_the_generator(monkeypatch):
    monkeypatch.setattr(ort.settings, "random_seed", None)
    samples = []
    for seed in (1, 1, 2):
        ort.set_seed(seed)
        samples.append(bd.randn(4).numpy().tolist())
    assert samples[0] == samples[1] != samples[2]
