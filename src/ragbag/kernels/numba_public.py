"""Compiling and caching through Numba's public API alone. It compiles slowly, and runs as fast."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.extending import register_jitable

from ragbag.kernels.fingerprint import Fingerprints, toolchain

OPTIONS = {"error_model": "numpy"}  # a division by zero raises nothing


def make_kernel(function: Callable[..., Any], *, nogil: bool) -> Any:
    return functools.update_wrapper(_Kernel(function, nogil), function)


def make_step(function: Any) -> Any:
    return register_jitable(forceinline=function.is_inlined, **OPTIONS)(function)


def precompile(kernel: _Kernel, argument_types: tuple[Any, ...]) -> Path | None:
    return kernel.compile(argument_types)


class _Kernel:
    """Makes its dispatcher at the first call, when all the steps that it names are defined."""

    def __init__(self, function: Any, nogil: bool) -> None:
        self._function, self._options = function, {"nogil": nogil, **OPTIONS}
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is None:
            self.compile(tuple(map(numba.typeof, arguments)))
        return self._dispatcher(*arguments)

    def compile(self, argument_types: tuple[Any, ...]) -> Path | None:
        """Returns the folder that keeps the result, if any does."""
        warn_of_fallback()
        cached: Any = None
        try:
            cached = numba.njit(cache=True, **self._options)(self._named_by_digest())
            cached.compile(argument_types)
        except Exception:  # the cache is damaged or cannot be written; any other error will recur
            with contextlib.suppress(Exception):
                if not cached.signatures:
                    cached.recompile()  # this drops the damaged entries
            self._dispatcher = numba.njit(**self._options)(self._function)
            return None
        self._dispatcher = cached
        return Path(cached.stats.cache_path)

    def _named_by_digest(self) -> FunctionType:
        """Numba's cache sees changes to one file only, but it keeps each name in its own files."""
        function = self._function
        digest = Fingerprints().digest((function, self._options, make_step, toolchain()))
        renamed = FunctionType(
            function.__code__, function.__globals__, None, None, function.__closure__
        )
        renamed.__qualname__ = f"{function.__name__}_{digest[:32]}"
        return renamed


@functools.cache
def warn_of_fallback() -> None:
    warnings.warn(
        f"ragbag does not know the internals of Numba {numba.__version__}, so compiling kernels "
        "takes several times longer. They give the same results. Upgrade ragbag to mend this.",
        RuntimeWarning,
        stacklevel=1,
    )
