#!/bin/sh
# Runs the kernel tests on another processor, under qemu-user on x86-64 Linux. PYTHON chooses the interpreter.
#   tools/emulate.sh no-avx [pytest arguments]     the installed build, on a CPU without AVX
#   tools/emulate.sh aarch64 [pytest arguments]    the working tree, cross-compiled
# The second needs Debian's gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and micromamba to fetch a Python for Arm.
set -eu
cd "$(dirname "$0")/.."
python=$("${PYTHON:-python}" -c 'import sys; print(sys.executable)')

case "${1:-}" in
no-avx)
    emulated() { qemu-x86_64 -cpu Nehalem "$python" "$@"; }
    ;;
aarch64)
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/blockdnn-aarch64/$version
    [ -d "$prefix" ] || micromamba create -qy -p "$prefix" --platform linux-aarch64 -c conda-forge --no-pyc "python=$version"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cp -R LICENSE README.md pyproject.toml setup.py engine python_api pyx "$work"
    _PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so CPPFLAGS="-I$prefix/include/python$version" \
        CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
        "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work"
    "$python" -m pip install --quiet --target "$work/site" --only-binary :all: --platform linux_aarch64 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$work"/*.whl pytest
    export PYTHONPATH="$work/site"
    emulated() { qemu-aarch64 -L /usr/aarch64-linux-gnu "$prefix/bin/python" "$@"; }
    ;;
*)
    echo "usage: $0 no-avx|aarch64 [pytest arguments]" >&2
    exit 2
    ;;
esac
shift
# shellcheck disable=SC2046  # a list of files, without those that compare with PyTorch
[ $# -gt 0 ] || set -- $(grep -L against_torch tests/test_kernels*.py)

unset OPENBLAS_CORETYPE # a choice made for the host would crash NumPy here
export BLOCKDNN_TEST_SEEDS="${BLOCKDNN_TEST_SEEDS:-2}"
emulated -c 'from blockdnn.engine.cpu import isa; assert isa.AVAILABLE == ("portable",), isa.AVAILABLE'
emulated -m pytest -q -p no:cacheprovider "$@"
