"""What the machine and the container grant this process. A file that is missing or garbled sets no limit."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def allowed_cpus() -> list[int]:
    """The logical CPUs in the calling thread's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> list[int]:
    """One allowed CPU from each physical core."""
    cores: dict[str | int, int] = {}
    for cpu in allowed_cpus():
        siblings = _read(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, cpu)
    return list(cores.values())


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the tightest enclosing cgroup grants."""
    quotas = []
    for group in _cgroups("cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0 and period > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def available_memory() -> int:
    """The bytes that can still be had from both the machine and the cgroups. Caches and free swap count."""
    machine = _table(ROOT / "proc/meminfo")
    ram, swap = [_get_machine_memory(machine)], [machine.get("SwapFree:", 0) * 1024]
    combined: list[int] = []  # version 1 limits the sum of both
    for group in _cgroups("memory"):
        counts = _table(group / "memory.stat")
        reclaimable = sum(counts.get(key, 0) for key in ("active_file", "inactive_file", "slab_reclaimable"))
        ram += _read_headroom(group / "memory.max", group / "memory.current", reclaimable)
        swap += _read_headroom(group / "memory.swap.max", group / "memory.swap.current")
        # Version 1 does not say how much of its kernel memory is reclaimable. Where there is much, it is cache.
        reclaimable = counts.get("total_active_file", 0) + counts.get("total_inactive_file", 0)
        reclaimable += sum(_numbers(group / "memory.kmem.usage_in_bytes"))
        for limits, prefix in ((ram, "memory"), (combined, "memory.memsw")):
            limits += _read_headroom(
                group / f"{prefix}.limit_in_bytes", group / f"{prefix}.usage_in_bytes", reclaimable
            )
    return min([min(ram) + min(swap), *combined])


def _read_headroom(limit_path: Path, usage_path: Path, reclaimable: int = 0) -> list[int]:
    """Return the bytes that are left under a limit, or nothing if there is no limit."""
    match _numbers(limit_path, usage_path):
        case [limit, usage]:
            return [max(limit - usage + reclaimable, 0)]
    return []


def _get_machine_memory(meminfo: dict[str, int]) -> int:
    if (kilobytes := meminfo.get("MemAvailable:")) is not None:
        return kilobytes * 1024
    pages = os.sysconf("SC_PHYS_PAGES")
    return pages * os.sysconf("SC_PAGE_SIZE") if pages > 0 else sys.maxsize


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors, in both cgroup versions."""
    paths = {}  # by file system type
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", path]:
                paths["cgroup2"] = PurePosixPath(path)
            case [_, controllers, path] if controller in controllers.split(","):
                paths["cgroup"] = PurePosixPath(path)
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", kind, _, options] if kind in paths:
                if kind == "cgroup2" or controller in options.split(","):
                    # A container often has its own group mounted as the top, under another name.
                    inner = paths[kind].relative_to(top) if paths[kind].is_relative_to(top) else PurePosixPath()
                    yield from (ROOT / mount.lstrip("/") / folder for folder in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The words of the files, if all are whole numbers: "max" and -1 stand for no limit."""
    words = [word for path in paths for word in _read(path).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
