"""The operators. Eager calls, tracing and ONNX all construct these; none restates them."""

from .backward import (
    Adjoint,
    BatchNormGradient,
    ChannelMoments,
    ConvWeightGradient,
    FilterVariance,
    MaxPoolGradient,
    UnaryGradient,
)
from .base import Op, Spec
from .control import If
from .conv import Conv, ConvTranspose
from .detection import NonMaxSuppression, RoiAlign
from .determinant import Determinant
from .elementwise import RELU, Binary, Cast, Unary, Where
from .indexing import Compress, Gather, GatherElements, GatherND, NonZero, OneHot, Scatter, Trilu
from .linear import Einsum, Linear, MatMul
from .movement import BlockShuffle, Concat, DepthToSpace, Expand, Slice, SpaceToDepth, Split, Tile, Transpose
from .norm import BatchNorm, GroupNorm, LayerNorm, LocalResponseNorm, Softmax, TrainingBatchNorm
from .pad import Pad
from .patches import Col2Im, MaxRoiPool
from .pool import AdaptivePool, AveragePool, GlobalPool, MaxPool, MaxPoolWithIndices
from .quantize import Dequantize, Quantize
from .recurrent import Recurrent
from .reduce import ArgReduce, CumSum, Reduce, TopK
from .resize import CropAndResize, Resize
from .sampling import AffineGrid, GridSample
from .shape import Flatten, Range, Reshape, Reshaping, ShapeOf, SizeOf, Squeeze, Unsqueeze
from .signal import FourierTransform, ReverseSequence, Spectrogram
from .tables import Tabulated
from .training import Clamp, Detach, Random
from .unique import Unique
from .update import ParameterUpdate, UpdateRule
from .window import Axis, Window

__all__ = [
    "RELU",
    "AdaptivePool",
    "Adjoint",
    "AffineGrid",
    "ArgReduce",
    "AveragePool",
    "Axis",
    "BatchNorm",
    "BatchNormGradient",
    "Binary",
    "BlockShuffle",
    "Cast",
    "ChannelMoments",
    "Clamp",
    "Col2Im",
    "Compress",
    "Concat",
    "Conv",
    "ConvTranspose",
    "ConvWeightGradient",
    "CropAndResize",
    "CumSum",
    "DepthToSpace",
    "Dequantize",
    "Detach",
    "Determinant",
    "Einsum",
    "Expand",
    "FilterVariance",
    "Flatten",
    "FourierTransform",
    "Gather",
    "GatherElements",
    "GatherND",
    "GlobalPool",
    "GridSample",
    "GroupNorm",
    "If",
    "LayerNorm",
    "Linear",
    "LocalResponseNorm",
    "MatMul",
    "MaxPool",
    "MaxPoolGradient",
    "MaxPoolWithIndices",
    "MaxRoiPool",
    "NonMaxSuppression",
    "NonZero",
    "OneHot",
    "Op",
    "Pad",
    "ParameterUpdate",
    "Quantize",
    "Random",
    "Range",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Reshaping",
    "Resize",
    "ReverseSequence",
    "RoiAlign",
    "Scatter",
    "ShapeOf",
    "SizeOf",
    "Slice",
    "Softmax",
    "SpaceToDepth",
    "Spec",
    "Spectrogram",
    "Split",
    "Squeeze",
    "Tabulated",
    "Tile",
    "TopK",
    "TrainingBatchNorm",
    "Transpose",
    "Trilu",
    "Unary",
    "UnaryGradient",
    "Unique",
    "Unsqueeze",
    "UpdateRule",
    "Where",
    "Window",
]
