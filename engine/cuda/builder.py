"""Collects the steps of a plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..cpu.plan import StepInfo
from ..ops import Spec
from ..ops.base import FLOAT32, Shape
from ..options import Options
from .expressions import Expression, NotFusable, formula_of
from .fused import FusedKernel
from .plan import GpuPlan, Step, Upload
from .replay import Replayer
from .runtime import Gpu

MOST_RESULTS = 8  # of one kernel

_uploads: "WeakValueDictionary[Hashable, Upload]" = WeakValueDictionary()  # shared by the plans that need them


class _Sums(Expression):
    """[group, term, channel]. Terms join until it is emitted, and then share one pass over memory."""

    def __init__(self, builder: "Builder", groups: int, channels: int) -> None:
        super().__init__(builder, (groups, 0, channels))
        self.terms: list[Expression] = []

    def admits(self, x: Expression, groups: int) -> bool:
        is_alike = (self.terms[0].shape, self.shape[0]) == (x.shape, groups)
        return self.slot is None and is_alike and self not in formula_of([x])[1]

    def joined(self, x: Expression) -> Expression:
        self.terms.append(x)
        self.shape = self.shape[0], len(self.terms), self.shape[2]
        return self.fixed({1: len(self.terms) - 1})

    def emit(self) -> Expression:
        return self.builder.summed(self.terms, self.shape[0])


class Builder:
    """A tensor is an `Expression` or, if its contents are known, any `Spec` with a value."""

    def __init__(self, gpu: Gpu, options: Options, inputs: Sequence[Any]) -> None:
        self.gpu, self.options, self.name = gpu, options, ""
        self._slots = 0
        self._steps: list[Step] = []
        self._infos: list[StepInfo] = []
        self._producers: dict[int, int] = {}
        self._constants: dict[int, Upload] = {}
        self._sums: _Sums | None = None
        self.inputs = [self._new(x) for x in inputs]

    def _new(self, like: Any) -> Expression:
        self._slots += 1
        return Expression(self, like.shape, like.dtype, self._slots - 1)

    def constant(self, array: np.ndarray, form: Hashable = None, arrange: Callable | None = None) -> Expression:
        """`array` on the GPU, or what `arrange` makes of it. Equal `form`s promise equal arrangements."""
        if (upload := _uploads.get(key := (self.gpu, id(array), form))) is None:
            upload = _uploads[key] = Upload(array, self.gpu.upload(arrange(array) if arrange else array))
        result = self._new(upload.array)
        self._constants[self._slots - 1] = upload
        return result

    def expression(self, x: Spec) -> Expression:
        if isinstance(x, Expression):
            return x
        assert x.value is not None
        return self.constant(x.value)

    def slot_of(self, x: Spec) -> int:
        """Where `x` is found, once any arithmetic that it waits for has been emitted."""
        x = self.expression(x)
        if x.slot is None:
            x.store_in(self.slot_of(x.emit()))
        assert x.slot is not None
        return x.slot

    def step(
        self,
        algorithm: str,
        run: Callable[..., Any],
        inputs: Sequence[Spec],
        results: Sequence[Spec],
        flops: int = 0,
        layout: str = "strided",
        capturable: bool = True,
    ) -> list[Expression]:
        """`run` takes arrays, which it leaves unchanged, and gives one or a tuple.

        It is `capturable` unless it exchanges data with the host or uses CuPy's own cuBLAS calls.
        """
        sources = tuple(map(self.slot_of, inputs))
        outputs = [self._new(spec) for spec in results]
        targets = tuple(map(self.slot_of, outputs))
        traffic, first = sum(x.nbytes for x in (*inputs, *results)), results[0]
        name = first.name if isinstance(first, Expression) else self.name
        parents = tuple(self._producers[slot] for slot in sources if slot in self._producers)
        self._producers.update(dict.fromkeys(targets, len(self._steps)))
        self._steps.append(Step(run, sources, targets, capturable))
        self._infos.append(StepInfo(name, algorithm, flops, traffic, 1, first.shape, layout, first.dtype, parents))
        return outputs

    def fused(self, results: Sequence[Expression]) -> list[Expression]:
        """One kernel for expressions of one shape."""
        formula, sources = formula_of(results)
        name = "window" if any(y.has_taps for y in results) else "elementwise"
        return self.step(name, FusedKernel(self.gpu, formula, results[0].shape), sources, results)

    def summed(self, terms: Sequence[Expression], groups: int = 1) -> Expression:
        """[group, term, channel], where the groups are the whole batch or each of its images."""
        (formula, sources), shape = formula_of(terms), terms[0].shape
        result = Spec((groups, len(terms), shape[1]), FLOAT32)
        return self.step("channel sums", FusedKernel(self.gpu, formula, shape, groups), sources, [result])[0]

    def channel_sums(self, x: Spec, axes: Shape) -> Expression:
        """Over all spatial axes, with or without the batch."""
        x, rank = self.expression(x), len(x.shape)
        if rank < 2 or tuple(axes) not in (tuple(range(2, rank)), (0, *range(2, rank))):
            raise NotFusable
        groups = 1 if 0 in axes else x.shape[0]
        if self._sums is None or not self._sums.admits(x, groups):
            self.end_sums()
            self._sums = _Sums(self, groups, x.shape[1])
        total = self._sums.joined(x)
        return total.fixed({0: 0}) if 0 in axes else total

    def end_sums(self) -> None:
        """Emit those that wait, so that they keep no large tensor alive."""
        if self._sums is not None:
            self.slot_of(self._sums)
        self._sums = None

    def finish(self, results: Sequence[Spec], saved: Sequence[bool]) -> GpuPlan:
        """Results of one shape that still wait, such as running statistics or an optimiser's, share kernels."""
        waiting: dict[Shape, list[Expression]] = {}
        for y in dict.fromkeys(results):
            if isinstance(y, Expression) and (y.template or y.source):
                waiting.setdefault(y.shape, []).append(y)
        for alike in waiting.values():
            for first in range(0, len(alike), MOST_RESULTS):
                group = alike[first : first + MOST_RESULTS]
                for y, stored in zip(group, self.fused(group)):
                    y.store_in(stored.slot)
        outputs = [self.slot_of(y) for y in results]
        self.gpu.stream.synchronize()  # calls on other streams must find the constants there
        replayed = len(self._steps) if all(step.capturable for step in self._steps) else 0
        copied = sum(y.nbytes for y, is_saved in zip(results, saved) if not is_saved)
        replayer = Replayer(self.gpu, replayed, saved, copied)
        return GpuPlan(self.gpu, self._steps, self._infos, self._constants, outputs, replayer)
