"""Chooses the build of the kernels, and reads the cache sizes that tiling depends on."""

import importlib
import os
from pathlib import Path
from typing import Any

from ..._native.blockdnn_runtime import cpu_features
from ..errors import ArgumentError

REQUIREMENTS = {"avx512": {"avx512", "avx2"}, "avx2": {"avx2"}, "portable": set()}  # best first

AVAILABLE = tuple(name for name, features in REQUIREMENTS.items() if features <= cpu_features())
NAME = os.environ.get("BLOCKDNN_ISA") or AVAILABLE[0]
if NAME not in AVAILABLE:
    raise ArgumentError(f"BLOCKDNN_ISA is {NAME!r}, but this machine can run only {', '.join(AVAILABLE)}")

kernels: Any = importlib.import_module(f"blockdnn._native.kernels_{NAME}")
LANES: int = kernels.lanes
TILE_ROWS: int = kernels.tile_rows
VNNI: bool = kernels.has_vnni
VECTOR_BYTES = 4 * LANES


def _cache_bytes(index: int, usual_kilobytes: int) -> int:
    path = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    try:
        return 1024 * int(path.read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return 1024 * usual_kilobytes


L2_BYTES = min(max(_cache_bytes(2, 1024), 256 << 10), 2 << 20)  # larger ones are shared between cores
# Skylake's kind. It loses a seventh of its speed on weights from L2, and more on data from beyond.
SMALL_CACHES = LANES == 16 and _cache_bytes(0, 48) <= 32 << 10


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def blocks_of(channels: int) -> int:
    return -(-channels // LANES)


def strip_width(blocks: int) -> int:
    """The blocks that a product over many pixels takes at a time."""
    return kernels.first_strip_width(blocks)
