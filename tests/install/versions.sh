#!/bin/sh
# Runs the tests in fresh environments, whose Pythons micromamba fetches from conda-forge.
# Arguments choose among the environments below; TESTS holds further arguments for pytest.
#
#   oldest        The oldest Python, with the oldest dependencies that pyproject.toml allows
#   3.14, 3.15    That Python, with the newest dependencies that pyproject.toml allows
#   3.14t         The same on the free-threaded build, with the GIL kept off
#   newest        The newest Numba, torch and Lightning, even past the bounds in pyproject.toml
#
# Tests skip if they need a package that an environment lacks, such as TensorFlow or Ray.
set -eu
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

# Takes a version such as 3.14 or 3.14t. Its build's name ends in cp314 or cp314t.
create() {
    rm -rf "$work/env"
    build="*_cp$(echo "$1" | tr -d .)"
    [ "$1" != 3.11 ] || build="*_cpython"
    micromamba create --yes --quiet --prefix "$work/env" --channel conda-forge \
        pip "python=${1%t}.*=$build" ||
        { echo "micromamba could not install Python $1."; exit 1; }
}

install() {
    "$work/env/bin/python" -m pip install --quiet --only-binary :all: "$@"
}

install_extras_with_wheels() {
    install . pytest pytest-timeout
    for extra in images audio genomics; do
        install ".[$extra]" || echo "$environment: the $extra extra has no wheels, so its tests skip."
    done
}

[ $# -gt 0 ] || set -- oldest 3.14 3.14t 3.15 newest
failed=""
for environment in "$@"; do
    flags=""
    [ "${environment%[0-9]t}" = "$environment" ] || flags="-X gil=0"
    case $environment in
    oldest)
        create 3.11
        # Each `name>=1.2` among the dependencies and extras becomes `name==1.2.*`.
        sed -n '/^dependencies/,/^.project.scripts/p' pyproject.toml |
            grep -o '"[a-z0-9_]*>=[0-9.]*' | sed 's/"\(.*\)>=\(.*\)/\1==\2.*/' >"$work/oldest.txt"
        install --constraint "$work/oldest.txt" ".[images,audio,genomics,jax]" pytest pytest-timeout
        ;;
    newest)
        create 3.13
        install_extras_with_wheels
        install --upgrade numba torch lightning
        ;;
    *)
        create "$environment"
        install_extras_with_wheels
        ;;
    esac
    "$work/env/bin/python" -m pip freeze | grep -iE '^(numba|numpy|pyarrow|torch|lightning)=='
    # shellcheck disable=SC2086
    "$work/env/bin/python" $flags -m pytest --quiet -m "not large" ${TESTS:-} ||
        failed="$failed $environment"
done
[ -z "$failed" ] || { echo "Tests failed in:$failed"; exit 1; }
