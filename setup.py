"""The native modules and the mapping from source folders to packages. Metadata is in pyproject.toml."""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# One kernel source, compiled once per row. `blockdnn.engine.cpu.isa` picks among them at run time.
ISA_FLAGS = {"portable": []}
if os.environ.get("_PYTHON_HOST_PLATFORM", platform.machine()).endswith(("x86_64", "amd64")):  # set to cross-compile
    ISA_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
    ISA_FLAGS["avx512"] = [*ISA_FLAGS["avx2"], "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

FLAGS = [
    "-O3",
    "-g0",
    "-fno-wrapv",  # Python's own flags turn wrapping on, which hinders loop optimisation
    "-fno-math-errno",
    "-ffp-contract=off",  # only v_fma fuses, so every code path rounds alike
    "--param=max-completely-peel-times=32",  # tiles stay in registers only if their loops unroll completely
    "--param=max-completely-peeled-insns=3000",
    "--param=max-peel-branches=300",
    "-Wno-unused-command-line-argument",  # Clang has no use for those three
    "-Wno-psabi",
    "-Wno-enum-compare",  # Cython's constants are anonymous enums
    "-Wno-maybe-uninitialized",  # GCC cannot tell that one loop over a tile fills what the next reads
    "-Wno-unknown-warning-option",  # and Clang does not know that warning
]
FOLDERS = {"blockdnn": "python_api", "blockdnn.engine": "engine", "blockdnn._native": "pyx"}


def extension(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"blockdnn._native.{name}",
        [f"pyx/{name}.pyx"],
        include_dirs=["pyx"],
        depends=[str(header) for header in Path("pyx").glob("*.h")],
        # Register tiles are inline functions over constant bounds: they must always be inlined.
        define_macros=[("CYTHON_INLINE", "inline __attribute__((always_inline, unused))")],
        extra_compile_args=FLAGS + flags,
    )


packages = {
    ".".join((package, *init.parent.relative_to(folder).parts)): str(init.parent)
    for package, folder in FOLDERS.items()
    for init in Path(folder).rglob("__init__.py")
}
modules = [extension(f"kernels_{isa}", flags) for isa, flags in ISA_FLAGS.items()]
setup(
    packages=list(packages),
    package_dir=FOLDERS,
    package_data={"": ["py.typed", "*.pyi", "data/*"]},
    include_package_data=False,
    ext_modules=cythonize(
        [*modules, extension("blockdnn_runtime", [])],
        include_path=["pyx"],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "freethreading_compatible": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
