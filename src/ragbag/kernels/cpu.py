"""The processor that kernels are compiled for: this one, unless Numba's settings name another."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numba
from llvmlite import binding


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str
    """Such as "+sse4.2,-avx512f". Features that the name implies may be left out."""


@functools.cache
def target_cpu() -> Cpu:
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return Cpu(
        binding.get_process_triple(),
        binding.get_host_cpu_name() if name is None else name,
        _host_features() if features is None else features,
    )


def _host_features() -> str:
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on Apple silicon
        return ""
    if not numba.config.ENABLE_AVX:
        features.update({name: False for name in features if name.startswith("avx")})
    return str(features.flatten())
