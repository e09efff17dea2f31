"""Routines over the kernels of pool_kernels.c, and fresh interpreters to try things in."""

import contextlib
import ctypes
import functools
import os
import shlex
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import threadpoolctl

from blockdnn._native.blockdnn_runtime import Routine

TESTS = Path(__file__).parent


@functools.cache
def kernels():
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    flags = ["-O1", "-shared", "-fPIC", *shlex.split(os.environ.get("CFLAGS", ""))]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        subprocess.run([*compiler, *flags, TESTS / "pool_kernels.c", "-o", library], check=True, env=environment)
        return ctypes.CDLL(library)


def step(kernel, parameter, tasks, scratch_bytes=0):
    address = ctypes.cast(getattr(kernels(), kernel), ctypes.c_void_p).value
    return address, struct.pack("q", parameter), tasks, scratch_bytes


def routine(*steps):
    """Base 0 is scratch, and bases 1 and 2 are slots 1 and 2."""
    return Routine(steps, [(-1, 0), (1, 0), (2, 0)])


def mixed(lanes, size=37, rounds=10):
    """The result of a chain of steps that each read what other tasks of the last one wrote."""
    chain = routine(*[step("mix", size, size, 8), step("mix", -size, size, 8)] * rounds)
    values = np.arange(size)
    chain.run([np.empty(64 * lanes, np.uint8), np.empty_like(values), values], 0, lanes)
    return values.tolist()


def described(lanes, tasks, microseconds=1000):
    """A record for each task; see `describe` in pool_kernels.c."""
    names = ["thread", "scratch", "previous", "last", "kernel_mode", "blocks_signals", "parameters", "null"]
    rows = np.zeros(tasks, [(name, np.int64) for name in names])
    routine(step("describe", microseconds, tasks, 8)).run([np.full(8 * lanes, -1), rows, None], 0, lanes)
    return rows


def run_python(source, **variables):
    """What a fresh interpreter prints. It must end by itself, with status 0 and nothing on stderr."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def worker_ids():
    """The ids of this process's compute workers. Linux only."""
    names = {int(task.name): _thread_name(task) for task in Path("/proc/self/task").iterdir()}
    return sorted(thread for thread, name in names.items() if name == "blockdnn")


def _thread_name(task):
    try:
        return (task / "comm").read_text().strip()
    except OSError:  # it has just ended
        return None


def resident_megabytes(process="self"):
    """Linux only."""
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def forked(check):
    """The exit status of a child that runs `check`: 0 if that returns true in time."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if check() else 1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(2)


@contextlib.contextmanager
def process_threads(count):
    """Sets the process's limit, and puts it back."""
    with threadpoolctl.threadpool_limits(count, user_api="blockdnn"):
        yield


@contextlib.contextmanager
def in_background(function, threads=1):
    """Calls `function` over and over on other threads, and passes on what it raises."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            function()

    with ThreadPoolExecutor(threads) as executor:
        loops = [executor.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            stop.set()
    for loop in loops:
        loop.result()
