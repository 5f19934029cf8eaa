#!/bin/sh
# Installs a built wheel, and then the last commit by its git URL, as a newcomer would: outside the
# checkout, with no extras, and with only ready-made wheels so that no compiler is involved.
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export RAGBAG_CACHE="$work/cache"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
for source in dist/ragbag-*.whl "git+file://$checkout"; do
    env/bin/pip install --quiet --only-binary :all: --no-binary ragbag "$source"
    (cd "$(mktemp -d "$work/run-XXXX")" && "$work/env/bin/python" "$checkout/tests/install/newcomer.py")
    env/bin/pip uninstall --quiet --yes ragbag
done
