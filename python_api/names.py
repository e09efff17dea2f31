"""Names that differ from all earlier ones."""


class UniqueNames:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}  # for each name, the last suffix that was tried

    def __contains__(self, name: str) -> bool:
        return name in self._counts

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, name: str) -> str:
        """`name`, or if that is taken the first free one of name_1, name_2 and so on."""
        unique = name
        while unique in self._counts:
            self._counts[name] += 1
            unique = f"{name}_{self._counts[name]}"
        self._counts[unique] = 0
        return unique
