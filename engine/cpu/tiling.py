"""How work is cut into tasks. Nothing here changes a result, so it may depend on the thread count."""

from functools import lru_cache
from typing import NamedTuple

from .isa import LANES, ceil_div

TASK_FLOATS = 16384  # of a kernel that is bound by memory: a few microseconds
LEAST_TASK_FLOPS = 300_000  # less is not worth handing to another core
TASKS_PER_LANE = 4  # so that a slow lane can be relieved


class Cut(NamedTuple):
    """A tensor as `rows` runs of `length` floats, spread over its `blocks`. Steps with equal cuts can form a chain."""

    blocks: int
    rows: int
    length: int

    @classmethod
    def of_planes(cls, planes: int) -> "Cut":
        """For steps that take a whole plane in each task, of whatever size."""
        return cls(0, planes, 0)

    @property
    def task_length(self) -> int:
        return even_share(self.length, TASK_FLOATS, LANES)

    @property
    def task_rows(self) -> int:
        return even_share(self.rows, TASK_FLOATS // (self.task_length + 32))


def wanted_tasks(lanes: int, flops: int) -> int:
    """A count that divides evenly among the lanes, unless the work is too small for that."""
    if lanes == 1:
        return 1
    worthwhile = flops // LEAST_TASK_FLOPS
    return max(worthwhile, 1) if worthwhile < lanes else lanes * min(worthwhile // lanes, TASKS_PER_LANE)


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal pieces of at most about `most`."""
    return min(ceil_div(total, ceil_div(total, max(most, multiple)) * multiple) * multiple, total)


@lru_cache(4096)
def balanced_share(total: int, about: int, lanes: int, copies: int = 1, multiple: int = 1) -> int:
    """The size near `about` for which the lanes finish soonest, if there are `copies` tasks for each piece."""
    pieces = ceil_div(total, max(about, multiple))
    if lanes == 1 or pieces * copies > 16 * lanes:
        return even_share(total, about, multiple)

    def finish(size: int) -> tuple[float, int]:
        return ceil_div(ceil_div(total, size) * copies, lanes) * size * (1 + 0.03 * about / size), abs(size - about)

    counts = range(max(pieces * 2 // 3, 1), pieces + lanes)
    return min({even_share(total, ceil_div(total, count), multiple) for count in counts}, key=finish)


def share_of_blocks(blocks: int, copies: int, tasks: int, lanes: int) -> int:
    """Channel blocks per task. Beyond one task a lane, shares are kept wide enough to reuse their inputs."""
    about = max(ceil_div(blocks * copies, tasks), min(ceil_div(blocks * copies, lanes), 12))
    return balanced_share(blocks, min(about, blocks), lanes, copies)
