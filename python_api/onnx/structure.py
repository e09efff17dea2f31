"""Checks and ordering that need only the names in ONNX graphs."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush

from ..engine.errors import ModelError, UnsupportedError
from .handlers import CONTRIBUTED, EXPERIMENTAL, HANDLERS
from .handlers.registry import Handler
from .proto import Message, text

STANDARD_DOMAINS = ("", "ai.onnx")
DOMAINS = dict.fromkeys(STANDARD_DOMAINS, HANDLERS | EXPERIMENTAL) | {"com.microsoft": CONTRIBUTED}
OWN_DOMAIN = "blockdnn"  # of the functions that saving writes
MOST_NODES = 1_000_000  # once functions are inlined
DEEPEST_NESTING = 48  # of functions and branches

FunctionKey = tuple[str, str, str]  # domain, name and overload


def called_function(node: Message) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def handler_of(node: Message) -> Handler | None:
    return DOMAINS.get(node.domain, {}).get(node.op_type)


def check_operators(graph: Message, functions: Mapping[FunctionKey, Message]) -> None:
    """Name every unsupported operator at once, and refuse functions that would expand without bound."""
    missing: set[str] = set()
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Sequence[Message], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ModelError(f"functions and branches are recursive, or nested more than {DEEPEST_NESTING} deep")
        total = len(nodes)
        for node in nodes:
            if (key := called_function(node)) in functions:
                if key not in sizes:
                    sizes[key] = count(functions[key].node, depth + 1)
                total += sizes[key]
            elif not handler_of(node):
                missing.add(("" if node.domain in STANDARD_DOMAINS else f"{text(node.domain)}.") + text(node.op_type))
            total += sum(count(branch.node, depth + 1) for branch in _branches(node))
        return total

    total = count(graph.node, 0)
    if missing:
        raise UnsupportedError(f"the model uses operators that are not supported: {', '.join(sorted(missing))}")
    if total > MOST_NODES:
        raise UnsupportedError(f"the model has {total} nodes, and at most {MOST_NODES} are supported")


def in_running_order(nodes: Sequence[Message]) -> list[Message]:
    """Sorted so that each node follows those it reads from, and otherwise as given."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"the value {name!r} is computed twice")
            producers[name] = index
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for index, node in enumerate(nodes):
        sources = {producers[name] for name in _names_read(node) if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    heapify(ready)
    while ready:
        ordered.append(nodes[index := heappop(ready)])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting) if count)
        raise ModelError(f"the graph has a cycle, on which {node_name(stuck)!r} ({text(stuck.op_type)}) depends")
    return ordered


def node_name(node: Message) -> str:
    return text(node.name or next(filter(None, node.output), ""))


def _branches(node: Message) -> list[Message]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _names_read(node: Message) -> Iterator[str]:
    """The node's inputs, and what its branches take from around them."""
    yield from node.input
    for branch in _branches(node):
        own = {name for inner in branch.node for name in inner.output} | {tensor.name for tensor in branch.initializer}
        yield from (name for inner in branch.node for name in _names_read(inner) if name not in own)
        yield from (output.name for output in branch.output if output.name not in own)
