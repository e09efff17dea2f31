"""Time an ONNX model on blockdnn and on whichever peers are installed."""

import argparse
from concurrent import futures
from typing import NamedTuple

import numpy as np

from .. import get_num_threads, load
from ..text import printable, table
from .arguments import add_timed_model, positive_int, random_inputs
from .peers import ENGINES, Inputs, installed_peers, shapes_of, timed_calls


class Measurement(NamedTuple):
    seconds: float  # the median call
    outputs: list[np.ndarray]


def configure(parser: argparse.ArgumentParser) -> None:
    add_timed_model(parser)
    parser.add_argument("--threads", type=positive_int, nargs="+", help="default: as many as `blockdnn info` shows")


def execute(arguments: argparse.Namespace) -> None:
    inputs = random_inputs(load(arguments.model).net.inputs, arguments.shape)
    print(printable(f"{arguments.model}: " + ", ".join(f"{name} {x.shape}" for name, x in inputs.items())), flush=True)
    rows, notes = [("engine", "threads", "ms", "time ratio", "difference")], []
    for threads in arguments.threads or [get_num_threads()]:
        job = str(arguments.model), inputs, threads, arguments.seconds
        results = {"blockdnn": _measure_alone("blockdnn", *job)}
        for peer in installed_peers():
            try:
                results[peer] = _measure_alone(peer, *job)
            except Exception as error:  # a peer may fail in any way
                notes.append(printable(f"{peer} could not run the model: {' '.join(str(error).split())}"))
        ours = results["blockdnn"]
        for engine, (seconds, outputs) in results.items():
            difference = "" if engine == "blockdnn" else _difference(ours.outputs, outputs)
            rows.append((engine, str(threads), f"{seconds * 1e3:.3f}", f"{seconds / ours.seconds:.2f}x", difference))
    if not installed_peers():
        notes.append("Install onnxruntime or openvino to compare with them.")
    print(table(rows), *dict.fromkeys(notes), sep="\n")


def _measure_alone(engine: str, path: str, inputs: Inputs, threads: int, seconds: float) -> Measurement:
    """Measure in a process that ends before the next starts, so that no engine's spinning threads slow another."""
    import multiprocessing  # kept out of the other commands

    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, engine, path, inputs, threads, seconds).result()


def _measure(engine: str, path: str, inputs: Inputs, threads: int, seconds: float) -> Measurement:
    run = ENGINES[engine](path, shapes_of(inputs), threads)
    outputs = [np.array(output) for output in run(inputs)]
    return Measurement(float(np.median([*timed_calls(lambda: run(inputs), seconds)])), outputs)


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
    """The largest difference, as a share of the largest value of its output."""
    if [y.shape for y in ours] != [y.shape for y in theirs]:
        return "other shapes"
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(ours, theirs) if a.size]
    return f"{np.max([0, *(np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs)]):.0e}"
