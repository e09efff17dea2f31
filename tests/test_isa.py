"""The kernel tests again, on each build that this machine can run besides the default one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockdnn.engine.cpu import isa

KERNEL_TESTS = [*map(str, sorted(Path(__file__).parent.glob("test_kernels*.py")))]


def run_with(name, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"BLOCKDNN_ISA": name}, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", [name for name in isa.REQUIREMENTS if name != isa.NAME])
def test_other_build(name):
    if name not in isa.AVAILABLE:
        pytest.skip(f"this CPU cannot run {name}")
    assert run_with(name, "-c", "import blockdnn.engine.cpu.isa as i; print(i.kernels.__name__)").stdout.endswith(
        f"{name}\n"
    )
    result = run_with(name, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *KERNEL_TESTS)
    assert result.returncode == 0, result.stdout


def test_unknown_build_is_named():
    assert "BLOCKDNN_ISA is 'avx1024'" in run_with("avx1024", "-c", "import blockdnn").stderr
