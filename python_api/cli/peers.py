"""blockdnn and its peers behind one interface, for timing.

Each engine is imported only when it is started, and this file imports nothing else of blockdnn, so a new
process can run it alone to measure a cold start.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec

import numpy as np

Inputs = Mapping[str, np.ndarray]
Run = Callable[[Inputs], list[np.ndarray]]
Shapes = Mapping[str, tuple[int, ...]] | None  # of the inputs; None if they change from call to call


def start_blockdnn(path: str, shapes: Shapes, threads: int) -> Run:
    import blockdnn

    blockdnn.set_num_threads(threads)
    graph = blockdnn.load(path)
    return lambda inputs: list(graph.run(inputs).values())


def start_onnxruntime(path: str, shapes: Shapes, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def start_openvino(path: str, shapes: Shapes, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # its import then fails: no usage reports
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).values())


ENGINES = {"blockdnn": start_blockdnn, "onnxruntime": start_onnxruntime, "openvino": start_openvino}


def installed_peers() -> list[str]:
    return [name for name in ENGINES if name != "blockdnn" and find_spec(name)]


def shapes_of(inputs: Inputs) -> Shapes:
    return {name: array.shape for name, array in inputs.items()}


def timed_calls(call: Callable[[], object], seconds: float) -> Iterator[float]:
    """The duration of each call that starts within `seconds`, and of three at least."""
    calls, deadline = 0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or calls < 3:
        call()
        yield time.perf_counter() - start
        calls += 1
