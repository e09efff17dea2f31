"""Modules that hold other modules."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from .module import Module


class _Container(Module):
    """As in PyTorch, an entry may be None."""

    _slots: frozenset[str] = frozenset()  # the names of the entries that were ever None, other than numbers

    def _is_slot(self, name: str) -> bool:
        return name.isdigit() or name in self._slots

    def _get_entries(self) -> dict[str, Any]:
        items = vars(self).items()
        return {name: x for name, x in items if isinstance(x, Module) or (x is None and self._is_slot(name))}

    def add_module(self, name: str, module: Module | None) -> None:
        super().add_module(name, module)
        if module is None and not self._is_slot(name):
            self._slots |= {name}


class _Ordered(_Container):
    """Children that are reached by position."""

    def __len__(self) -> int:
        return len(self._get_entries())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._get_entries().values())

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self._get_entries())[index], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        position = len(self)
        for module in list(modules):
            while str(position) in vars(self):  # a slice keeps its numbers, which may be in the way
                position += 1
            self.add_module(str(position), module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        self._renumber(modules)
        return self

    def pop(self, index: int) -> Module:
        module = list(self)[index]
        del self[index]
        return module

    def _renumber(self, modules: list[Module]) -> None:
        for name in self._get_entries():
            delattr(self, name)
        self.extend(modules)


class Sequential(_Ordered):
    """Modules that run one after another, given one by one or as a dict from their names."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._get_entries().items())[index]))
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = input if module is None else module(input)
        return input


class ModuleList(_Ordered):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]


class ModuleDict(_Container):
    def __init__(self, modules: Any = None) -> None:
        self.update(modules or {})

    def __getitem__(self, key: str) -> Module:
        return self._get_entries()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._get_entries())

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_entries())

    def keys(self) -> KeysView[str]:
        return self._get_entries().keys()

    def values(self) -> ValuesView[Module]:
        return self._get_entries().values()

    def items(self) -> ItemsView[str, Module]:
        return self._get_entries().items()

    def pop(self, key: str) -> Module:
        module = self[key]
        delattr(self, key)
        return module

    def update(self, modules: Any) -> None:
        for key, module in dict(modules).items():
            self[key] = module
