#!/bin/sh
# Runs the tests on the oldest Python with the oldest dependencies that pyproject.toml allows, and
# on the newest of both. Tests that need torch, TensorFlow or Ray skip here.
set -eu
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

run() {
    python=$1
    shift
    "$python" -m venv --clear "$work/env"
    "$work/env/bin/pip" install --quiet ".[images,audio,genomics,jax]" pytest pytest-timeout "$@"
    "$work/env/bin/python" -m pytest --quiet -m "not large"
}

# Each `name>=1.2` among the dependencies and extras becomes `name==1.2.*`.
sed -n '/^dependencies/,/^.project.scripts/p' pyproject.toml | grep -o '"[a-z0-9_]*>=[0-9.]*"' |
    sed 's/"\(.*\)>=\(.*\)"/\1==\2.*/' >"$work/oldest.txt"
run "${OLDEST_PYTHON:-python3.11}" --constraint "$work/oldest.txt"
run "${NEWEST_PYTHON:-python3.13}"
