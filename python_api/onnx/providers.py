"""ONNX Runtime's execution providers. Only the CPU's is available."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"

ProviderOptions = dict[str, dict[str, str]]


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """The CPU provider needs no library."""


def select_providers(
    providers: Sequence[Any] | None, provider_options: Sequence[Mapping[Any, Any]] | None
) -> ProviderOptions:
    """Those that can be used, with their options as strings."""
    requested = [providers] if isinstance(providers, str) else list(providers or ())
    selected: ProviderOptions = {}
    for provider, options in zip(requested, [*(provider_options or ()), *[{}] * len(requested)]):
        name, options = (provider, options) if isinstance(provider, str) else provider
        if name == CPU_PROVIDER:
            selected[name] = {str(key): str(value) for key, value in (options or {}).items()}
        else:
            warnings.warn(f"provider {name!r} is not available; blockdnn runs the model on the CPU", stacklevel=3)
    return selected or {CPU_PROVIDER: {}}
