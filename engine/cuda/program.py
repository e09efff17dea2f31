"""A graph made runnable on one GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import eager, ops, storage
from ..ir import Net, Value
from ..ops import Spec
from ..options import Options
from ..passes.constants import fold_constants, prune
from ..passes.idioms import folding, rewrite_idioms
from ..passes.idioms.rewriter import Rewriter, Rule
from ..program import Program
from ..resident import placed, uploaded
from .eager import apply
from .planner import make_plan, with_engine
from .runtime import gpu_named

FOLDS: dict[type[ops.Op], list[Rule]] = {ops.BatchNorm: [folding.batch_norm], ops.Binary: [folding.bias]}


class GpuProgram(Program):
    def __init__(self, net: Net, options: Options) -> None:
        """`options` name the device."""
        self._gpu = gpu_named(options.device)
        super().__init__(net, with_engine(options))

    def run(self, inputs: Sequence[Any], stay_blocked: bool = False) -> list[Any]:
        """The results are on the GPU."""
        gpu, version = self._gpu, self._version
        if version is None or version.epoch != storage.epoch:
            version = self._current_version()
        with gpu.active():
            plan = version.plans.get(signature := _signature(inputs)) or self._plan(version, inputs, signature)
            arrays: list[Any] = uploaded(gpu, inputs)
            outputs = plan.run(arrays, self._keeps_arena) if self._times is None else self._run_timed(plan, arrays)
            if not self._keeps_arena:
                gpu.free_idle()
        if version.rest is None:
            return outputs
        outputs = eager.interpret(version.rest, outputs, self.options, apply)
        return [placed(eager.values_of(y), gpu.name) for y in outputs]

    def plan_for(self, specs: Sequence[Spec]) -> Any:
        with self._gpu.active():
            return self._plan(self._current_version(), specs, _signature(specs))

    def release(self) -> None:
        self._version = None
        with self._gpu.active():
            self._gpu.free_idle()

    def _rewritten(self, net: Net, values: dict[Value, np.ndarray]) -> Net:
        return Rewriter(FOLDS).rewrite(prune(rewrite_idioms(fold_constants(net, values))))

    def _make_plan(self, net: Net, inputs: Sequence[Any], signature: tuple) -> Any:
        return make_plan(self._gpu, net, inputs, self.options)


def _signature(inputs: Sequence[Any]) -> tuple:
    return tuple([(x.shape, x.dtype) for x in inputs])
