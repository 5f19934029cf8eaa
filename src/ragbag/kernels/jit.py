"""The four decorators that make kernels and their steps. docs/kernels.md explains how to use them.

Inside a kernel every integer is an int64, addresses included: Numba turns a mix of signed and
unsigned into floats. Kernels allocate nothing and raise nothing; `status.py` says how they fail.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba

from ragbag.kernels import numba_public

Function = TypeVar("Function", bound=Callable[..., Any])

IS_CHECKED = bool(numba.config.DISABLE_JIT)
"""Whether kernels run as plain Python, with every load and store checked."""

KERNELS: list[Any] = []
"""Every kernel of the modules imported so far."""

_ARGUMENT_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}

_backend: ModuleType
if IS_CHECKED:
    from ragbag.kernels import checked as _backend
else:
    try:
        from ragbag.kernels import numba_private as _backend
    except (ImportError, AttributeError, TypeError):  # Numba's internals have moved
        _backend = numba_public


def kernel(function: Function) -> Function:
    """An entry point that Python calls, and that lets other threads run meanwhile."""
    return _entry_point(function, nogil=True)


def gil_kernel(function: Function) -> Function:
    """An entry point that keeps the GIL: it is brief, or it makes Python objects."""
    return _entry_point(function, nogil=False)


def inline(function: Function) -> Function:
    """A small step that kernels call, compiled into each caller."""
    return _step(function, is_inlined=True)


def helper(function: Function) -> Function:
    """A larger step that kernels call, compiled once for each kernel."""
    return _step(function, is_inlined=False)


def precompile(entry_point: Any) -> Path | None:
    """Compile a kernel for the types that it declares. Returns the folder that keeps it, if any."""
    parameters = inspect.signature(entry_point.__wrapped__, eval_str=True).parameters.values()
    argument_types = tuple(_ARGUMENT_TYPES[each.annotation] for each in parameters)
    folder: Path | None = _backend.precompile(entry_point, argument_types)
    return folder


def _entry_point(function: Function, *, nogil: bool) -> Function:
    KERNELS.append(made := _backend.make_kernel(function, nogil=nogil))
    return cast(Function, made)


def _step(function: Function, *, is_inlined: bool) -> Function:
    vars(function)["is_inlined"] = is_inlined
    return cast(Function, _backend.make_step(function))
