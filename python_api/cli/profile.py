"""Show the time, algorithm and throughput of each step of an ONNX model."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import get_num_threads, load, threads
from ..engine.program import StepTime
from ..text import table
from ..writing import open_output
from .arguments import add_threads, add_timed_model, random_inputs
from .peers import timed_calls


def configure(parser: argparse.ArgumentParser) -> None:
    add_timed_model(parser)
    add_threads(parser)
    parser.add_argument("--trace", type=Path, metavar="OUT.json", help="also write the steps as a Chrome trace")


def execute(arguments: argparse.Namespace) -> None:
    with threads(arguments.threads or get_num_threads()):
        graph = load(arguments.model)
        inputs = random_inputs(graph.net.inputs, arguments.shape)
        graph.run(inputs)  # plans, and packs the weights
        graph.reset_times()
        calls = list(timed_calls(lambda: graph.run(inputs), arguments.seconds))
        steps = [step for step in graph.get_times() if step.calls]
        print(step_table(steps))
        print(f"{sum(calls) / len(calls) * 1e3:.3f} ms a call; calls: {len(calls)}, threads: {get_num_threads()}")
    if arguments.trace:
        with open_output(arguments.trace) as stream:
            stream.write(json.dumps(chrome_trace(steps)).encode())


def step_table(steps: Sequence[StepTime]) -> str:
    """A row for each step, then one for each algorithm, slowest first, and the total."""
    total = sum(map(_seconds, steps))

    def row(name: str, algorithm: str, group: Sequence[StepTime]) -> tuple[object, ...]:
        seconds = sum(map(_seconds, group))
        amounts = sum(step.flops for step in group), sum(step.bytes for step in group)
        rates = (f"{amount / seconds / 1e9:.1f}" if amount and seconds else "" for amount in amounts)
        share = f"{seconds / total:.1%}" if total else ""
        return name, algorithm, f"{seconds * 1e3:.3f}", share, *rates, sum(step.tasks for step in group)

    by_algorithm: dict[str, list[StepTime]] = {}
    for step in steps:
        by_algorithm.setdefault(step.algorithm, []).append(step)
    groups = sorted(by_algorithm.values(), key=lambda group: -sum(map(_seconds, group)))
    header = ("step", "algorithm", "ms", "share", "GFLOP/s", "GB/s", "tasks")
    rows = [header, *(row(step.name, step.algorithm, [step]) for step in steps), ("",) * len(header)]
    rows += [row(f"{len(group)} of {len(steps)} steps", group[0].algorithm, group) for group in groups]
    return table([*rows, row("total", "", steps)], text_columns=2)


def chrome_trace(steps: Sequence[StepTime]) -> dict[str, Any]:
    """The mean call, with its steps end to end. Times are in microseconds."""
    events, start = [], 0.0
    for step in steps:
        duration = _seconds(step) * 1e6
        details = {"algorithm": step.algorithm, "flops": step.flops, "bytes": step.bytes, "tasks": step.tasks}
        place = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": duration}
        events.append({"name": step.name, "cat": step.algorithm, **place, "args": details})
        start += duration
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _seconds(step: StepTime) -> float:
    return step.seconds / step.calls
