"""Derives the graph of a graph's gradients, for known input shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .errors import Error
from .evaluate import located
from .ir import Net, Node, SavedPort, Value, ports_of
from .ops import BatchNorm, Cast, Detach, If, Spec
from .passes.constants import prune
from .passes.expansions import Expansion, find_expansions, is_worth_folding
from .passes.rematerialize import fuse_activation_gradients
from .terms import Formula, Term


class Derivative(NamedTuple):
    forward: Net  # the inputs -> the outputs, then the further values that `backward` reads
    backward: Net  # the saved values, then the gradient of each differentiable output -> the gradients of `reached`
    saved: list[int]  # positions among the inputs and outputs of `forward`, counted together
    differentiable: list[Spec | None]  # for each output its spec, if it depends on a wanted input
    reached: list[int]  # the wanted inputs that have a gradient


def gradient_net(net: Net, specs: Sequence[Spec], wanted: Sequence[bool]) -> Net:
    """The inputs of `net`, then a gradient for each of its outputs -> the gradient of each wanted input."""
    formula, inputs, outputs = _replayed(net, specs)
    sources = [x for x, is_wanted in zip(inputs, wanted) if is_wanted]
    seeds = [formula.input(f"{port.name} gradient", _unknown(y)) for port, y in zip(net.outputs, outputs)]
    found = formula.gradients(dict(zip(outputs, seeds)), sources)
    return _net(formula, 0, [*inputs, *seeds], [dx or x.full(0) for x, dx in zip(sources, found)])


def differentiate(net: Net, specs: Sequence[Spec], wanted: Sequence[bool], folds_norms: bool = False) -> Derivative:
    """A forward and a backward graph. Only what the wanted gradients need is saved or computed."""
    formula, inputs, outputs = _replayed(net, specs, folds_norms)
    sources = [x if is_wanted else None for x, is_wanted in zip(inputs, wanted)]
    active, first = formula.dependents(sources), len(formula.steps)
    seeds = {y: formula.input("gradient", _unknown(y)) for y in outputs if y in active}
    found = formula.gradients(seeds, sources)
    nodes = tuple(step.node for step in formula.steps[:first])
    backward = fuse_activation_gradients(_net(formula, first, list(seeds.values()), [dx for dx in found if dx]), nodes)

    made = {port.value for port in backward.inputs} | {value for node in backward.nodes for value in node.outputs}
    read = (value for node in backward.nodes for value in node.inputs)
    saved = list(dict.fromkeys(value for value in read if value and value not in made and value.storage is None))
    ends = [x.symbol for x in (*inputs, *outputs)]
    present = set(ends)
    further = [value for value in saved if value not in present]
    results = *ports_of(ends[len(inputs) :]), *(SavedPort(value.name, value) for value in further)
    ends += further
    positions = {value: index for index, value in reversed(list(enumerate(ends)))}
    return Derivative(
        prune(Net(ports_of(ends[: len(inputs)]), results, nodes, net.name)),
        replace(backward, inputs=ports_of(saved) + backward.inputs),
        [positions[value] for value in saved],
        [_unknown(y) if y in active else None for y in outputs],
        [index for index, dx in enumerate(found) if dx],
    )


def _replayed(net: Net, specs: Sequence[Spec], folds_norms: bool = False) -> tuple[Formula, list[Term], list[Term]]:
    formula = Formula()
    inputs = [formula.input(port.name, spec) for port, spec in zip(net.inputs, specs)]
    outputs = _replay(formula, net, inputs, folds_norms)
    formula.name, formula.device = "", None
    seen: set[Term] = set()
    for index, y in enumerate(outputs):
        if y in seen:  # each output has a gradient of its own
            outputs[index] = y.apply(Cast(y.dtype))
        seen.add(y)
    return formula, inputs, outputs


def _replay(formula: Formula, net: Net, inputs: Sequence[Term], folds_norms: bool = False) -> list[Term]:
    """An input may be a value with storage, which then no longer counts as a constant."""
    known: dict[Value | None, Any] = {None: None}
    known.update(zip((port.value for port in net.inputs), inputs))
    for value in net.constants():
        if value.storage and value not in known:
            known[value] = Term(formula, value, Spec.of(value.storage.array))
    candidates, expansions = find_expansions(net) if folds_norms else {}, {}
    for node in net.nodes:
        op, operands, formula.name = node.op, [known[value] for value in node.inputs], node.name
        formula.device = node.device
        results: Sequence[Term]
        try:
            if isinstance(op, Detach):
                results = [operands[0].alias()]
            elif isinstance(op, Cast) and op.dtype == operands[0].dtype:
                results = operands
            elif isinstance(op, If) and operands[0].value is not None:
                results = _replay(formula, op.branch(operands[0]), operands[1:])
            elif node in candidates and (expansion := _expansion(candidates[node][0], known)):
                expansions[candidates[node][1]], results = expansion, expansion.moments
            elif isinstance(op, BatchNorm) and node in expansions:
                results = [expansions[node].normalized(op.epsilon, *operands[1:3])]
            else:
                results = formula.apply(op, operands)
        except Error as error:
            raise located(error, node) from None
        known.update(zip(node.outputs, results))
    return [known[port.value] for port in net.outputs]


def _expansion(conv: Node, known: Mapping[Value | None, Term]) -> Expansion | None:
    operands = [known[value] for value in conv.inputs]
    return Expansion(*operands) if is_worth_folding(conv.op, *operands[:2]) else None


def _unknown(spec: Spec) -> Spec:
    return Spec(spec.shape, spec.dtype)


def _net(formula: Formula, first: int, inputs: Sequence[Term], outputs: Sequence[Term]) -> Net:
    nodes = tuple(step.node for step in formula.steps[first:])
    return prune(Net(ports_of([x.symbol for x in inputs]), ports_of([y.symbol for y in outputs]), nodes, "backward"))
