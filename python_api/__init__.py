"""Fast convolutional networks on the CPU, on exactly the threads they are given."""

from .engine.errors import Error
from .engine.threads import Engine, get_num_threads, set_num_threads, threads
from .graph import Graph
from .onnx import load

__all__ = ["Engine", "Error", "Graph", "get_num_threads", "load", "set_num_threads", "threads"]
