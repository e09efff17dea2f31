"""The bridge to PyTorch. Only its submodules import torch."""

from typing import Any

from ..graph import Graph


def from_torch(module: Any, example: Any, **options: Any) -> Graph:
    """A copy of a torch module as a graph in eval mode. `example` is an input, or a tuple of them.

    It takes the options of `load`.
    """
    from .conversion import convert

    return convert(module, example, options)
