"""Measure one engine in this fresh process and print the figures as JSON.

new_process.py PEERS_FILE ENGINE MODEL THREADS HEIGHT WIDTH CALLS
"""

import json
import resource
import runpy
import sys
import time
from pathlib import Path

import numpy as np


def peak_megabytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, ru_maxrss starts from the peak of the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main(peers_file, engine, model, *numbers):
    threads, height, width, calls = map(int, numbers)
    peers = runpy.run_path(peers_file)  # not imported, which would import blockdnn for every engine
    inputs = {"x": np.random.default_rng(0).random((1, 3, height, width), np.float32)}
    start = time.perf_counter()
    run = peers["ENGINES"][engine](model, peers["shapes_of"](inputs), threads)
    times = []
    for _ in range(calls):
        finite = np.isfinite(run(inputs)[0].sum())
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    print(json.dumps({"first": times[0], "fastest": min(times), "peak": peak_megabytes(), "finite": bool(finite)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
