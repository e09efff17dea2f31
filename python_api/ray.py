"""Callable classes for Ray Data's `map_batches`, which makes one of each per worker. Needs the `ray` extra."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from . import Graph, compile, load, nn, set_num_threads
from .engine.errors import ArgumentError, FileError, ShapeError
from .text import printable

Batch = Mapping[str, np.ndarray]


class Predictor:
    """Adds a model's outputs to each batch, as columns under their names.

    `model` is what `bd.load` takes, a graph or a module; the last two are put in eval mode. `columns` names the
    column for each input, by default that of the input's name. `options` go to `bd.load` or `bd.compile`.
    """

    def __init__(self, model: Any, columns: str | Sequence[str] | None = None, **options: Any) -> None:
        _use_assigned_cpus()
        if not isinstance(model, Graph):
            model = (compile if isinstance(model, nn.Module) else load)(model, **options)
        elif options:
            raise ArgumentError(f"a graph has its options already, so it cannot take {', '.join(options)}")
        self.graph: Graph = model.eval()
        self.columns = [columns] if isinstance(columns, str) else list(columns or self.graph.input_names)

    def __call__(self, batch: Batch) -> Batch:
        inputs = [_column(batch, name) for name in self.columns]
        # Ray holds arrays of several shapes as objects.
        if any(column.dtype == object for column in inputs) or self._takes_single_rows():
            rows = [self._run([np.asarray(item)[None] for item in row]) for row in zip(*inputs)]
            outputs = [_joined(parts) for parts in zip(*rows)]
        else:
            outputs = self._run(inputs)
        return _extended(batch, dict(zip(self.graph.output_names, outputs)))

    def _takes_single_rows(self) -> bool:
        return all(port.shape and port.shape[0] == 1 for port in self.graph._input_ports(len(self.columns)))

    def _run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = self.graph(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        for name, output in zip(self.graph.output_names, outputs):
            if output.shape[:1] != inputs[0].shape[:1]:
                raise ShapeError(f"output {name!r} must have the batch's {len(inputs[0])} rows, got {output.shape}")
        return outputs


class ImageClassifier:
    """Adds `label`, `probability` and `error` for the image files whose paths are in `column`.

    A file that cannot be read gets an empty label, NaN and the reason; the others have an empty `error`.
    `model` and `options` are those of `vision.Classifier`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, column: str = "path", **options: Any) -> None:
        from . import vision  # another extra

        _use_assigned_cpus()
        self.classifier, self.column = vision.Classifier(model or vision.DEFAULT_MODEL, **options), column

    def __call__(self, batch: Batch) -> Batch:
        # Fixed types and no nulls, so that every batch has the same Parquet schema.
        paths = _column(batch, self.column)
        labels, errors = np.full((2, len(paths)), "", object)
        probabilities = np.full(len(paths), np.nan, np.float32)
        for row, path in enumerate(paths):
            try:
                [(labels[row], probabilities[row])] = self.classifier.top(os.fsdecode(path), 1)
            except FileError as error:
                errors[row] = printable(str(error))
        return _extended(batch, {"label": labels, "probability": probabilities, "error": errors})


def _use_assigned_cpus() -> None:
    """Ray's own limit is OMP_NUM_THREADS, which it leaves alone where a worker inherits one."""
    if ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id():
        set_num_threads(max(int(context.get_assigned_resources().get("CPU", 1)), 1))


def _column(batch: Batch, name: str) -> np.ndarray:
    if name not in batch:
        raise ArgumentError(f"the batch has no column {name!r}, only {', '.join(map(repr, batch))}")
    return np.asarray(batch[name])


def _extended(batch: Batch, results: Batch) -> Batch:
    if taken := [name for name in results if name in batch]:
        raise ArgumentError(f"the results would replace the column {taken[0]!r}: rename it with rename_columns")
    return {**batch, **results}


def _joined(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Batches of one row as a column."""
    if len({row.shape for row in rows}) == 1:
        return np.concatenate(rows)
    return np.fromiter((row[0] for row in rows), object)
