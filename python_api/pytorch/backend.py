"""The backend of `torch.compile(module, backend="blockdnn")`, which PyTorch finds by its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ..engine.errors import ArgumentError
from ..engine.options import Options
from .partition import Partitioner


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `load`. A `mode` is a hint to PyTorch's own compiler, and changes nothing here."""
    if options and options.keys() & {"input_formats", "output_formats"}:
        raise ArgumentError("the backend takes no formats, since a torch tensor carries its own memory layout")
    if options and "io_dtype" in options:
        raise ArgumentError("the backend takes no io_dtype, since the module decides its tensors' types")
    return GraphModule(module, Partitioner(module, Options.from_keywords(options or {})).partitioned()).forward
