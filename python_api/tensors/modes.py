"""Whether this thread records gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .dispatch import state


@contextmanager
def _gradients(enabled: bool) -> Iterator[None]:
    outer, state.gradients = state.gradients, enabled
    try:
        yield
    finally:
        state.gradients = outer


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """A `with` block or a decorator, within which nothing is recorded."""
    return _gradients(False) if function is None else _gradients(False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    return _gradients(True) if function is None else _gradients(True)(function)


def is_grad_enabled() -> bool:
    return state.gradients


class set_grad_enabled:
    """Takes effect at once. As a `with` block, it restores the earlier mode at its end."""

    def __init__(self, mode: bool) -> None:
        self._outer, state.gradients = state.gradients, bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        state.gradients = self._outer


inference_mode = no_grad
