"""The default thread count and the available memory, on made-up /proc and /sys trees."""

import os

import pytest

import blockdnn as bd
from blockdnn.engine import limits, memory, threads

V2 = {
    "proc/self/cgroup": "0::/pods/web\n",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
}
V1 = {  # as in Docker: the container's group is mounted as the top
    "proc/self/cgroup": "5:cpuset:/other\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n",
    "proc/self/mountinfo": (
        "37 36 0:33 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "38 36 0:34 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "39 36 0:35 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw\n"
    ),
}
POD, PODS = "sys/fs/cgroup/pods/web/", "sys/fs/cgroup/pods/"
HYPERTHREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 20},{cpu % 20 + 20}\n"
    for cpu in range(40)
}


def v1_quota(quota):
    folder = "sys/fs/cgroup/cpu,cpuacct/"
    return V1 | {folder + "cpu.cfs_quota_us": f"{quota}\n", folder + "cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this a fresh process on a machine with 40 CPUs and the given files."""

    def build(files, allowed=range(40), **variables):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 40)
    monkeypatch.setattr(threads, "_limit", None)
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(threads.runtime, "set_pool_threads", lambda _: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("BLOCKDNN_NUM_THREADS", raising=False)
    return build


def decision():
    return bd.get_num_threads(), threads.thread_limit_source()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2 | {POD + "cpu.max": "200000 100000\n"}, (2, "cgroup quota")),
        (V2 | {POD + "cpu.max": "50000 100000\n"}, (1, "cgroup quota")),
        (V2 | {POD + "cpu.max": "250000 100000\n"}, (2, "cgroup quota")),
        (V2 | {POD + "cpu.max": "max 100000\n", PODS + "cpu.max": "30000 10000\n"}, (3, "cgroup quota")),
        (V2 | {POD + "cpu.max": "800000 100000\n", PODS + "cpu.max": "400000 100000\n"}, (4, "cgroup quota")),
        (V2 | {POD + "cpu.max": "max 100000\n"}, (40, "physical cores")),
        (V2 | HYPERTHREADS | {POD + "cpu.max": "3000000 100000\n"}, (20, "physical cores")),
        (v1_quota(200000), (2, "cgroup quota")),
        (v1_quota(50000), (1, "cgroup quota")),
        (v1_quota(-1), (40, "physical cores")),
        ({}, (40, "physical cores")),
        (V2 | {POD + "cpu.max": "1 0", PODS + "cpu.max": "?"}, (40, "physical cores")),
        ({"proc/self/cgroup": "what\n", "proc/self/mountinfo": "- -\n"}, (40, "physical cores")),
    ],
)
def test_default_size(machine, files, expected):
    machine(files)
    assert decision() == expected


@pytest.mark.parametrize(
    ("allowed", "expected"), [([3, 4, 5], (3, "affinity mask")), ([0, 1, 20, 21], (2, "physical cores"))]
)
def test_affinity(machine, allowed, expected):
    machine(HYPERTHREADS, allowed)
    assert decision() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "5"}, (5, "OMP_NUM_THREADS")),
        ({"OMP_NUM_THREADS": " 4,2"}, (4, "OMP_NUM_THREADS")),
        ({"OMP_NUM_THREADS": "many", "BLOCKDNN_NUM_THREADS": "3"}, (3, "BLOCKDNN_NUM_THREADS")),
        ({"OMP_NUM_THREADS": "", "BLOCKDNN_NUM_THREADS": ""}, (2, "cgroup quota")),
    ],
)
def test_the_environment_overrides_detection_and_the_api_overrides_both(machine, variables, expected):
    machine(v1_quota(200000), **variables)
    assert decision() == expected
    bd.set_num_threads(7)
    assert decision() == (7, "set_num_threads()")


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "BLOCKDNN_NUM_THREADS"])
@pytest.mark.parametrize("value", ["0", "-2", "two", "1.5", "100000", ",", pytest.param("9" * 5000, id="long")])
def test_nonsense_in_the_environment_is_named(machine, name, value):
    machine({}, **{name: value})
    with pytest.raises(bd.Error, match=f"{name} must be a whole number"):
        bd.get_num_threads()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1_024_000),
        (V2 | {POD + "memory.max": "max", POD + "memory.current": "5"}, 1_024_000),
        (V2 | {POD + "memory.max": "9000000", POD + "memory.current": "5"}, 1_024_000),
        (V2 | {POD + "memory.max": "100", POD + "memory.current": "120"}, 0),
        (
            V2
            | {POD + "memory.max": "5000", POD + "memory.current": "100"}
            | {PODS + "memory.max": "1000", PODS + "memory.current": "900"}
            | {PODS + "memory.stat": "anon 500\nfile 400\nshmem 100\nactive_file 100\ninactive_file 200\n"},
            400,
        ),
        (
            V1
            | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000"}
            | {"sys/fs/cgroup/memory/memory.usage_in_bytes": "900"}
            | {"sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 50\ntotal_active_file 1\n"},
            151,
        ),
    ],
)
def test_available_memory(machine, files, expected):
    machine(files | {"proc/meminfo": "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable:    1000 kB\n"})
    assert limits.available_memory() == expected


V1_MEMORY = "sys/fs/cgroup/memory/memory."
FULL_V1 = V1 | {V1_MEMORY + "limit_in_bytes": "1000", V1_MEMORY + "usage_in_bytes": "900"}
FULL_V2 = V2 | {POD + "memory.max": "1000", POD + "memory.current": "900"}


@pytest.mark.parametrize(
    ("files", "swap_kilobytes", "expected"),
    [
        (FULL_V2 | {POD + "memory.stat": "slab_reclaimable 700\nslab_unreclaimable 50\n"}, 0, 800),
        (FULL_V1 | {V1_MEMORY + "kmem.usage_in_bytes": "700"}, 0, 800),
        ({}, 2, 1_024_000 + 2048),
        (FULL_V2 | {POD + "memory.swap.max": "max", POD + "memory.swap.current": "0"}, 2, 100 + 2048),
        (FULL_V2 | {PODS + "memory.swap.max": "500", PODS + "memory.swap.current": "200"}, 2, 100 + 300),
        (FULL_V1 | {V1_MEMORY + "memsw.limit_in_bytes": "1500", V1_MEMORY + "memsw.usage_in_bytes": "950"}, 2, 550),
    ],
)
def test_kernel_caches_and_swap_are_available(machine, files, swap_kilobytes, expected):
    machine(files | {"proc/meminfo": f"MemAvailable: 1000 kB\nSwapFree: {swap_kilobytes} kB\n"})
    assert limits.available_memory() == expected


def test_memory_check_can_be_turned_off(machine):
    machine(FULL_V2)
    with pytest.raises(MemoryError):
        memory.allocate(10**8)
    machine(FULL_V2, BLOCKDNN_MEMORY_CHECK="0")
    assert len(memory.allocate(10**8)) >= 10**8


def test_without_proc_all_physical_memory_counts(machine):
    machine({})
    assert limits.available_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
