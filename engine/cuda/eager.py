"""Operators run one at a time on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cache import RecentlyUsed
from ..eager import as_array, single_node, values_of
from ..errors import Error
from ..evaluate import located
from ..ir import Node
from ..ops import Op
from ..options import Options
from ..resident import DeviceArray, uploaded
from .plan import GpuPlan
from .planner import make_plan, reference, with_engine
from .runtime import gpu_named

_plans: RecentlyUsed[GpuPlan] = RecentlyUsed(2048)


def apply(op: Op, operands: Sequence[Any], name: str, options: Options) -> list[DeviceArray]:
    """On the device of `options`. Parameters are inputs like any other, so the plan outlasts their versions."""
    gpu = gpu_named(options.device)
    key: list[Any] = [gpu, op, options]
    statics, data = {}, {}
    for index, x in enumerate(operands):
        if x is None:
            key.append(None)
        elif index in op.static_inputs:
            statics[index] = array = np.array(as_array(x))
            key.append((array.shape, array.dtype, array.tobytes()))
        else:
            data[index] = x = values_of(x)
            key += x.shape, x.dtype
    with gpu.active():
        arrays = uploaded(gpu, list(data.values()))
        if op.data_dependent:
            given = statics | {index: x.array for index, x in zip(data, arrays)}
            try:
                return [DeviceArray(gpu, y) for y in reference(gpu, op, list(map(given.get, range(len(operands)))))]
            except Error as error:
                raise located(error, Node(op, (), (), name)) from None
        if (plan := _plans.get(signature := tuple(key))) is None:
            net = single_node(op, len(operands), statics, data, name)
            plan = _plans.put(signature, make_plan(gpu, net, arrays, with_engine(options)))
        return plan.run(arrays)
