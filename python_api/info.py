"""What blockdnn uses on this machine."""

from typing import Any

from .cuda import device_count
from .engine.cpu import isa
from .engine.threads import get_num_threads, thread_limit_source


def info() -> dict[str, Any]:
    """The version, the instruction set in use and those available, the thread limit and its source, and the devices."""
    from importlib.metadata import version  # slow to import

    return {
        "version": version("blockdnn"),
        "isa": isa.NAME,
        "available_isas": list(isa.AVAILABLE),
        "threads": get_num_threads(),
        "threads_from": thread_limit_source(),
        "devices": ["cpu", *(f"cuda:{index}" for index in range(device_count()))],
    }
