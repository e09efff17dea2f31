"""Compares an ONNX model with ONNX Runtime, and with itself across thread counts, saving and pickling."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import blockdnn as bd

from .common import (
    RELATIVE_TOLERANCE,
    THREAD_COUNTS,
    InvalidCaseError,
    MismatchError,
    assert_close,
    require,
)


def create_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 4, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def create_saved_session(saved_model):
    try:
        return create_session(saved_model)
    except Exception as error:
        raise MismatchError("onnxruntime refuses the saved file", str(error)[:200]) from None


def run_session(session, feed):
    names = list(dict.fromkeys(output.name for output in session.get_outputs()))
    return dict(zip(names, session.run(names, feed)))


def compute_reference(model, feeds):
    """For each feed: ONNX Runtime's outputs, and each output's tolerance given its sensitivity to input noise."""
    noise, references = np.random.default_rng(0), []
    try:
        session = create_session(model)
        for feed in feeds:
            expected = run_session(session, feed)
            perturbed = run_session(
                session,
                {name: np.asarray(x + 2e-6 * noise.standard_normal(x.shape), np.float32) for name, x in feed.items()},
            )
            require(all(np.isfinite(y).all() for y in expected.values()))
            references.append(
                (
                    expected,
                    {
                        name: RELATIVE_TOLERANCE * max(np.abs(y).max(), 0.05) + 20 * np.abs(y - perturbed[name]).max()
                        for name, y in expected.items()
                    },
                )
            )
    except Exception as error:
        raise InvalidCaseError(str(error)[:200]) from None
    return references


def run_graph(graph, feed, thread_count=1):
    with bd.threads(thread_count):
        return graph.run(feed)


def reload_graph(graph):
    with tempfile.TemporaryDirectory() as directory:
        graph.save(path := Path(directory) / "saved.onnx")
        return bd.load(path), onnx.load(path)


def check_inference(model, feeds):
    references, graph = compute_reference(model, feeds), bd.load(model.SerializeToString())
    original_feeds, results = copy.deepcopy(feeds), []
    for index, (feed, (expected, tolerances)) in enumerate(zip(feeds, references)):
        results.append(actual := run_graph(graph, feed))
        assert_close("onnxruntime", actual, expected, tolerances)
        for thread_count in THREAD_COUNTS[index :: len(feeds)]:
            run_graph(graph, {name: np.full_like(x, np.nan) for name, x in feed.items()}, thread_count)
            threaded = run_graph(graph, feed, thread_count)
            assert_close("threads or stale NaN", threaded, expected, tolerances)
            assert_close("thread bit equality", threaded, actual)
    for feed, original, actual in zip(feeds, original_feeds, results):
        assert_close("input modified", feed, original)
        arrays = [*actual.values(), *feed.values()]
        if any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index]):
            raise MismatchError("aliased outputs", "two outputs, or an output and an input, share memory")
    reloaded, saved_model = reload_graph(graph)
    assert_close("save/load", run_graph(reloaded, feeds[0]), *references[0])
    assert_close("save/load bit equality", run_graph(reloaded, feeds[0]), results[0])
    assert_close("saved file in onnxruntime", run_session(create_saved_session(saved_model), feeds[0]), *references[0])
    with tempfile.TemporaryDirectory() as directory:
        graph.save(path := Path(directory) / "optimized.onnx", optimize=True)
        assert_close("optimized save", run_graph(bd.load(path), feeds[-1]), *references[-1])
    assert_close("pickle", run_graph(pickle.loads(pickle.dumps(graph)), feeds[-1]), results[-1])
