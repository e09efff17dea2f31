"""A forward and a backward program as one step of PyTorch's autograd."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ..engine.eager import Blocked, as_array
from ..engine.errors import UnsupportedError
from ..engine.threads import get_num_threads, threads
from .memory import blocked_bytes, packed, unpacked


def torch_threads() -> AbstractContextManager[None]:
    """A script that limits PyTorch's threads limits ours too."""
    return threads(min(get_num_threads(), torch.get_num_threads()))


class Differentiated(torch.autograd.Function):
    """Takes a segment with its passes and packed inputs, then the tensors that those came from.

    Whatever the backward pass reads is saved as a tensor, so PyTorch frees it, and checks it for changes.
    """

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        segment, passes, arrays = call
        results, saved = passes.forward(arrays)
        in_use = set(map(id, (*arrays, *saved)))
        outputs = tuple(unpacked(y, order, in_use) for y, order in zip(results, segment.output_orders))
        for index, values in zip(segment.statistics, results[len(outputs) :]):
            tensors[index].data.copy_(torch.from_numpy(as_array(values)))

        kept, ctx.layouts = [], []
        for position, x in zip(passes.saved, saved):
            if position < len(tensors):
                kept.append(tensors[position].clone() if position in segment.overwritten else tensors[position])
                ctx.layouts.append((segment.input_orders[position], None))
            else:
                kept.append(blocked_bytes(x) if isinstance(x, Blocked) else torch.from_numpy(x))
                ctx.layouts.append((None, (x.shape, x.axis) if isinstance(x, Blocked) else None))
        ctx.save_for_backward(*kept)
        ctx.segment, ctx.passes = segment, passes
        ctx.mark_non_differentiable(*(y for y, spec in zip(outputs, passes.differentiable) if spec is None))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "the blockdnn backend has no second derivatives; create_graph=True needs the plain module"
            )
        segment = ctx.segment
        saved = [
            packed(x, order) if blocking is None else Blocked(blocking[0], blocking[1], packed(x))
            for x, (order, blocking) in zip(ctx.saved_tensors, ctx.layouts)
        ]
        seeds = [None if dy is None else packed(dy, order) for dy, order in zip(gradients, segment.output_orders)]
        in_use = set(map(id, (*saved, *seeds)))
        with torch_threads():
            found = ctx.passes.backward(saved, seeds + [None] * len(segment.statistics))
            if any(dy is None for dy in gradients):  # optimisers skip a gradient of None, but not one of zeros
                reached = set().union(*(inputs for inputs, dy in zip(segment.sources, gradients) if dy is not None))
                found = [dx if index in reached else None for index, dx in enumerate(found)]
            pairs = zip(found, segment.input_orders)
            return None, *(None if dx is None else unpacked(dx, order, in_use) for dx, order in pairs)
