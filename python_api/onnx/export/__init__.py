"""Write a `Net` as standard ONNX."""

from typing import Any

from ...engine.ir import Net
from ...engine.options import Options
from ..loading import PRECISION_KEY
from .files import save_binary, save_text, to_proto
from .folding import optimized
from .halving import with_half_weights

__all__ = ["optimized", "prepared", "save_binary", "save_text", "to_proto"]


def prepared(net: Net, optimize: Any, options: Options) -> Net:
    """With the weights as they are to be written."""
    net = optimized(net, optimize)
    return with_half_weights(net) if options.io_dtype == "float16" or net.metadata.get(PRECISION_KEY) == "half" else net
