"""A bounded cache that several threads can use without a lock."""

from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")
_clock = count()


class RecentlyUsed(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._filled = 0  # places; races may skew it until the next eviction
        self._entries: dict[Hashable, list] = {}  # [time of last use, value, places]

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry[0] = next(_clock)
        return entry[1]

    def put(self, key: Hashable, value: T, places: int = 1) -> T:
        """A large value counts as several `places`. The latest one stays, however large."""
        replaced = self._entries.get(key)
        self._entries[key] = [next(_clock), value, places]
        self._filled += places - (replaced[2] if replaced else 0)
        if self._filled > self._capacity:  # an eighth goes at once, which keeps this rare
            oldest = sorted(self._entries.copy().items(), key=lambda item: item[1][0])
            filled = sum(entry[2] for _, entry in oldest)
            for stale, entry in oldest[:-1]:
                if filled <= self._capacity - self._capacity // 8:
                    break
                self._entries.pop(stale, None)
                filled -= entry[2]
            self._filled = filled
        return value
