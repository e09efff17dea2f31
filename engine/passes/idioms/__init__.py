"""Replace exporters' spellings of several nodes by single operators.

A rule applies only where the result is the same, to rounding, for every input shape.
"""

from ... import ops
from ...ir import Net
from . import activations, branches, gates, layers, transposes
from .rewriter import Rewriter, Rule

RULES: dict[type[ops.Op], list[Rule]] = {
    ops.Unary: [transposes.sink],
    ops.Binary: [
        transposes.sink,
        activations.simpler_binary,
        activations.gated,
        layers.layer_norm,
        layers.trailing_affine,
        branches.merged,
        gates.with_shortcut,
    ],
    ops.MatMul: [layers.linear],
    ops.Conv: [layers.leading_pad],
    ops.AveragePool: [layers.leading_pad],
    ops.GlobalPool: [gates.pooled_first],
    ops.Reshape: [layers.group_norm],
    ops.Transpose: [transposes.merge],
    ops.Concat: [transposes.sink],
    ops.Pad: [transposes.sink_through_pad],
    ops.Reduce: [transposes.sink_through_reduce],
}
# In a walk of their own, since they would hide the parts of the idioms above.
LAST_RULES: dict[type[ops.Op], list[Rule]] = {ops.Binary: [activations.scalar_arithmetic]}


def rewrite_idioms(net: Net) -> Net:
    """`net` has its constants folded, and their present values count. Nodes that fall out of use stay in."""
    return Rewriter(LAST_RULES).rewrite(Rewriter(RULES).rewrite(net))
