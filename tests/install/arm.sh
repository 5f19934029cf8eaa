#!/bin/sh
# Runs tests on 64-bit Arm, emulated by qemu-user, with Debian's Python for arm64 and the wheels for
# aarch64. It needs Debian or Ubuntu with qemu-user and apt sources that carry arm64, but not root.
# Arguments go to pytest. Everything is kept in build/arm, so later runs start sooner.
set -eu
cd "$(dirname "$0")/../.."
work=${ARM_FOLDER:-$PWD/build/arm}
root=$work/root

if [ ! -x "$work/python" ]; then
    mkdir -p "$work/lists/partial" "$work/archives/partial" "$root"
    arm_apt() {
        apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 \
            -o Dir::State::Lists="$work/lists" -o Dir::State::status=/dev/null \
            -o Dir::Cache="$work" -o Debug::NoLocking=true "$@"
    }
    arm_apt update
    arm_apt install --download-only --no-install-recommends python3 libstdc++6
    for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

    version=$(readlink "$root/usr/bin/python3" | sed 's/^python//')
    platforms=$(for glibc in $(seq 17 34); do echo "--platform manylinux_2_${glibc}_aarch64"; done)
    # shellcheck disable=SC2086
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$work/packages" --no-compile \
        --python-version "$version" --platform manylinux2014_aarch64 $platforms \
        --only-binary :all: ".[images]" pytest pytest-timeout

    # Python takes this script for its own executable, so the processes that it starts are emulated.
    cat >"$work/python" <<END
#!/bin/sh
PYTHONHOME="$root/usr" exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$work/python" \\
    "$root/usr/bin/python3" "\$@"
END
    chmod +x "$work/python"
fi

[ $# -gt 0 ] || set -- tests/core tests/formats/test_golden.py tests/images
# LLVM reads /proc/cpuinfo, which describes the host, so the emulated CPU is named here. To compile
# as on Apple silicon, where LLVM lists no features, set ARM_CPU_NAME=apple-m1 ARM_CPU_FEATURES="".
export NUMBA_CPU_NAME="${ARM_CPU_NAME:-neoverse-n1}" NUMBA_CPU_FEATURES="${ARM_CPU_FEATURES-+crc}"
export PYTHONPATH="$PWD/src:$work/packages"
exec "$work/python" -m pytest --timeout 3600 -m "not large" "$@"
