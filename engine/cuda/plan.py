"""A finished plan: steps over numbered slots, launched one by one or replayed as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..cpu.plan import StepInfo
from ..ops.base import Array
from ..resident import DeviceArray
from .replay import Replayer, give_up_recordings
from .runtime import Gpu


class Step(NamedTuple):
    run: Callable[..., Any]
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    capturable: bool


@dataclass(eq=False)
class Upload:
    source: np.ndarray  # held so that its id stays its own
    array: Array


class GpuPlan:
    """The inputs take the first slots. Intermediates come from CuPy's pool and return to it after their last use."""

    def __init__(
        self,
        gpu: Gpu,
        steps: list[Step],
        infos: list[StepInfo],
        constants: dict[int, Upload],
        outputs: list[int],
        replayer: Replayer,
    ) -> None:
        self.gpu, self.steps = gpu, infos
        self._steps, self._constants, self._outputs = steps, constants, outputs
        last_use = {slot: index for index, step in enumerate(steps) for slot in (*step.sources, *step.targets)}
        self._dead: list[list[int]] = [[] for _ in steps]
        for slot in last_use.keys() - outputs:
            self._dead[last_use[slot]].append(slot)
        self._replayer = replayer

    def run(
        self, inputs: Sequence[DeviceArray], replay: bool = False, seconds: np.ndarray | None = None
    ) -> list[DeviceArray]:
        """The results may be views of inputs or constants. Each step's time is added to `seconds`."""
        try:
            if replay and seconds is None and (results := self._replayer.run(self._launch, inputs)):
                return results
            return [DeviceArray(self.gpu, y) for y in self._launch([x.array for x in inputs], seconds)]
        except MemoryError:
            if not give_up_recordings(self.gpu):
                raise
        return self.run(inputs, False, seconds)

    def _launch(self, inputs: Sequence[Array], seconds: np.ndarray | None = None) -> list[Array]:
        slots = dict(enumerate(inputs)) | {slot: upload.array for slot, upload in self._constants.items()}
        for index, (step, dead) in enumerate(zip(self._steps, self._dead)):
            operands = [slots[slot] for slot in step.sources]
            if seconds is None:
                results = step.run(*operands)
            else:
                results, elapsed = self.gpu.timed(partial(step.run, *operands))
                seconds[index] += elapsed
            slots.update(zip(step.targets, results if isinstance(results, tuple) else (results,)))
            for slot in dead:
                del slots[slot]
        return [slots[slot] for slot in self._outputs]
