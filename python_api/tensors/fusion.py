"""Functions of several operators that an eager call runs as one program, with one entry on the tape."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from ..engine.cache import RecentlyUsed
from ..engine.eager import DEFAULT_OPTIONS
from ..engine.ir import Net, Value, ports_of
from ..engine.ops import Op, Spec
from ..engine.training import Passes
from .data import TensorData
from .dispatch import Trace, Traced, leaked, recording, state
from .modes import enable_grad
from .tape import tracked

Function = TypeVar("Function", bound=Callable[..., Any])
CONSTANTS = frozenset((type(None), bool, int, float, str))

_programs: RecentlyUsed[Passes] = RecentlyUsed(512)


def fused(function: Function) -> Function:
    """For a function that changes no argument, reads no values, and returns one new tensor.

    It is recorded once for each set of shapes and constants. With arguments of other kinds it just runs.
    """

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if state.trace is not None:
            return function(*arguments, **keywords)
        key: list[Any] = [function, *keywords]
        inputs, edges, tracks = [], [], state.gradients
        for x in (*arguments, *keywords.values()):
            if isinstance(x, TensorData):
                if type(x._operand) is Traced:
                    raise leaked()
                inputs.append(x._values())
                edges.append(edge := x._edge if tracks else None)
                key += x._shape, x.dtype, edge is None
                wrap = x._wrap
            elif type(x) in CONSTANTS or isinstance(x, Op) or (isinstance(x, tuple) and set(map(type, x)) <= {int}):
                key += x, type(x)
            else:
                return function(*arguments, **keywords)
        if not inputs:
            return function(*arguments, **keywords)
        if (passes := _programs.get(signature := tuple(key))) is None:
            passes = _programs.put(signature, _recorded(function, arguments, keywords, edges))
        results = passes.forward_pass(inputs)
        if any(edges):
            results = tracked(function.__name__.lstrip("_"), passes, inputs, edges, results, len(inputs))
        return wrap(results[0])

    return cast(Function, call)


def _recorded(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], edges: Sequence[Any]
) -> Passes:
    trace, inputs = Trace({}, {}), []
    trace.training = True

    def stand_in(x: Any) -> Any:
        if not isinstance(x, TensorData):
            return x
        inputs.append(Traced(trace, Value(""), Spec(x._shape, x.dtype)))
        return x._wrap(inputs[-1])

    with recording(trace), enable_grad():
        result = function(*map(stand_in, arguments), **{name: stand_in(x) for name, x in keywords.items()})
        output = trace.traced(result._input()).value
    net = Net(ports_of([x.value for x in inputs]), ports_of([output]), tuple(trace.nodes))
    return Passes(net, [x.spec for x in inputs], [edge is not None for edge in edges], DEFAULT_OPTIONS)
