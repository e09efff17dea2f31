"""A session's profile, in the Chrome trace format that ONNX Runtime writes."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from ..engine.locks import ForkSafeLock
from ..engine.program import Program
from ..writing import replacing

MAX_EVENT_COUNT = 1_000_000


class Profiler:
    def __init__(self, file_prefix: str) -> None:
        timestamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self.file_name = f"{file_prefix}_{timestamp}.json"
        self.start_time_ns = time.time_ns()
        self._path = Path(self.file_name).absolute()
        self._origin, self._process_id = time.perf_counter(), os.getpid()
        self._events: list[dict[str, Any]] = []
        self._lock = ForkSafeLock()

    @contextmanager
    def record_event(self, name: str, program: Program | None = None, provider: str = "") -> Iterator[None]:
        """Time the block and each step of `program`. Blocks are serialised, since a program has one set of timers."""
        with self._lock:
            if program:
                program.reset_times()
            start = time.perf_counter()
            yield
            end = time.perf_counter()
            steps = program.get_times() if program else []
            step_start = max(start, end - sum(step.seconds for step in steps))  # planning comes first
            for step in steps:
                arguments = {"op_name": step.algorithm, "provider": provider}
                self._add_event("Node", f"{step.name}_kernel_time", step_start, step.seconds, arguments)
                step_start += step.seconds
            self._add_event("Session", name, start, end - start, {})

    def _add_event(self, category: str, name: str, start: float, seconds: float, arguments: dict[str, str]) -> None:
        if len(self._events) < MAX_EVENT_COUNT:
            origin = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id()}
            times = {"dur": round(seconds * 1e6), "ts": round((start - self._origin) * 1e6)}
            self._events.append(origin | times | {"ph": "X", "name": name, "args": arguments})

    def write_file(self) -> None:
        if os.getpid() == self._process_id:  # a forked child must not overwrite its parent's profile
            with replacing(self._path) as stream:
                stream.write(json.dumps(list(self._events)).encode())
