"""How ragbag's kernels are compiled and cached.

Inside a kernel every integer is an int64, addresses included: Numba turns a mix of signed and
unsigned into floats. Kernels allocate nothing and raise nothing; they return a status.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_announced = threading.Event()


def kernel(function: Function) -> Function:
    """An entry point that Python calls, and that lets other threads run meanwhile."""
    return _compile(function, nogil=True)


def gil_kernel(function: Function) -> Function:
    """An entry point that keeps the GIL: it is brief, or it makes Python objects."""
    return _compile(function, nogil=False)


def inline(function: Function) -> Function:
    """A small step that kernels call, compiled into each caller."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def helper(function: Function) -> Function:
    """A larger step that kernels call."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def _compile(function: Function, *, nogil: bool) -> Function:
    dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: each process compiles for itself
        dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's `cache=True`, but it sees edits to the helpers in other files too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        folders = Path(__file__).parent, Path(function.__code__.co_filename).parent
        self._cache_file._source_stamp = [_stamp(folder) for folder in folders]

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class first imports everything that compiling needs, which takes longer than
        # all the rest of start-up. Loading a kernel that allocates nothing needs none of it.
        compiled = self._load_overload(signature, context)
        if compiled is None and not _announced.is_set():
            _announced.set()
            print("ragbag: compiling kernels; later runs will reuse them.", file=sys.stderr)
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk only costs the next run some time
            super().save_overload(signature, compiled)


@functools.cache
def _stamp(folder: Path) -> list[tuple[str, int, int]]:
    found = ((path.name, path.stat()) for path in sorted(folder.glob("*.py")))
    return [(name, stat.st_mtime_ns, stat.st_size) for name, stat in found]
