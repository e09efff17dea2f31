#!/bin/sh
# Builds the native modules with a sanitizer, in a temporary folder, and runs tests on them. Needs Linux and GCC.
#   tools/sanitize.sh address [pytest arguments]    AddressSanitizer and UBSan; by default over kernels and pool
#   tools/sanitize.sh thread [pytest arguments]     ThreadSanitizer; by default over the pool
set -eu
cd "$(dirname "$0")/.."
python=$("${PYTHON:-python}" -c 'import sys; print(sys.executable)')

case "${1:-}" in
address)
    flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
    # The C++ runtime must be there from the start for modules that throw, such as PyTorch's.
    preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
    tests="tests/test_kernels*.py tests/test_arrays.py tests/test_planning.py tests/test_pool.py tests/test_threads.py"
    ;;
thread)
    flags="-fsanitize=thread -Wno-tsan" # the fences only order wake-ups; no data depends on them
    preload=$(gcc -print-file-name=libtsan.so)
    tests="tests/test_pool.py tests/test_threads.py"
    ;;
*)
    echo "usage: $0 address|thread [pytest arguments]" >&2
    exit 2
    ;;
esac
shift
# shellcheck disable=SC2086  # a list of patterns
[ $# -gt 0 ] || set -- $tests

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A wrapper, since these flags must come after setup.py's. It also builds the kernels of the pool's tests.
printf '#!/bin/sh\nexec gcc "$@" -O1 -g1 -fno-omit-frame-pointer %s\n' "$flags" >"$work/cc"
chmod +x "$work/cc"
export CC="$work/cc"
mkdir "$work/source"
cp -R LICENSE README.md pyproject.toml setup.py engine python_api pyx "$work/source"
"$python" -m pip install --quiet --no-deps --target "$work/site" "$work/source"

export PYTHONPATH="$work/site" PYTHONMALLOC=malloc OPENBLAS_NUM_THREADS=1
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1
# The wide address randomisation of newer kernels collides with shadow memory. Some containers cannot turn it off.
if setarch -R true 2>/dev/null; then launch="setarch -R env"; else launch="env"; fi
$launch LD_PRELOAD="$preload" "$python" -m pytest --capture=sys -p no:cacheprovider "$@"
