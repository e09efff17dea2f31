#!/bin/sh
# Installs the last commit as a user would, each way in a clean venv outside the checkout, and classifies a photo.
#   tools/check_packages.sh [sdist] [wheel] [git]    all three by default
# PYTHON and CC choose the interpreter and the compiler. KEEP names a new folder in which the venvs and logs stay.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
unset PYTHONPATH
[ $# -gt 0 ] || set -- sdist wheel git
if [ -n "${KEEP:-}" ]; then
    mkdir "$KEEP" && cd "$KEEP"
else
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
fi

logged() {
    "$@" >>"$route.log" 2>&1 || { cat "$route.log" >&2; exit 1; }
}

make_sdist() {
    [ ! -d dist ] || return 0
    git clone --quiet "$checkout" source
    "$python" -m venv builder
    logged builder/bin/pip install build
    logged builder/bin/python -m build --sdist --outdir dist source
    rm -rf source
}

for route; do
    case $route in
    sdist)
        make_sdist
        package=$(ls dist/*.tar.gz)[vision]
        ;;
    wheel)
        make_sdist
        logged builder/bin/pip wheel --verbose --no-cache-dir --no-deps --wheel-dir dist dist/*.tar.gz
        bytes=$(wc -c <"$(ls dist/*.whl)")
        echo "wheel: $bytes bytes"
        [ "$bytes" -lt 5000000 ]
        package=$(ls dist/*.whl)[vision]
        ;;
    git)
        package="blockdnn[vision] @ git+file://$checkout"
        ;;
    *)
        echo "usage: $0 [sdist] [wheel] [git]" >&2
        exit 2
        ;;
    esac
    "$python" -m venv "$route"
    logged "$route/bin/pip" install --verbose --no-cache-dir "$package"
    "$route/bin/python" - <<'END'
from importlib.metadata import files
from importlib.util import find_spec

assert not find_spec("torch") and not find_spec("cupy")
names = {str(file) for file in files("blockdnn")}
typed = {"blockdnn/py.typed", *(name.split(".")[0] + ".pyi" for name in names if name.endswith(".so"))}
assert typed <= names, f"the package lacks {typed - names}"
END
    "$route/bin/blockdnn" classify | grep '%  espresso$'
    echo "$route: passed, with $(grep -c 'warning:' "$route.log") build warnings"
done
