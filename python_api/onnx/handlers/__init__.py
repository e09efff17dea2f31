"""One function per ONNX operator, named after it, that spells it in the engine's operators."""

from . import (  # noqa: F401
    arithmetic,
    attention,
    classes,
    fused,
    fused_attention,
    layers,
    legacy,
    norms,
    patches,
    quantized,
    quantized_weights,
    recurrent,
    signal,
    tensors,
)
from .registry import CONTRIBUTED, EXPERIMENTAL, HANDLERS

__all__ = ["CONTRIBUTED", "EXPERIMENTAL", "HANDLERS"]
