"""A digest of everything that Numba compiles into a function, and of nothing else.

Numba freezes each global that a function names. So the digest covers the function's bytecode and
the values of those globals, and in turn every function among them, whichever module holds it.
File paths, line numbers, comments and other code in the same files play no part.
"""

from __future__ import annotations

import enum
import hashlib
import pickle
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

from ragbag.kernels.cpu import target_cpu

_COMPILERS = {"numba", "llvmlite"}
_LIBRARIES = {"numpy", *_COMPILERS, *sys.stdlib_module_names}
"""Their versions are in the digest, so their functions and classes are described by name."""
_SETTINGS = (
    "OPT",
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "ENABLE_AVX",
    "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
)
_PLAIN = {int, float, complex, bool, str, bytes, range, type(None)}


def toolchain() -> tuple[object, ...]:
    """What else decides the machine code: versions, the processor and Numba's settings."""
    versions = numba.__version__, llvmlite.__version__, np.__version__
    python = sys.implementation.cache_tag, sys.abiflags
    settings = [repr(getattr(numba.config, name, None)) for name in _SETTINGS]
    return *versions, *python, *target_cpu(), *settings


class Fingerprints:
    """Digests values as they are now. Each function is visited once, so make a new one later."""

    def __init__(self) -> None:
        self._visited: dict[object, str] = {}

    def digest(self, value: object) -> str:
        """Raises `pickle.PicklingError` if the value holds something that cannot be described."""
        return hashlib.sha256(self._describe(value).encode()).hexdigest()

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if isinstance(value, FunctionType | type):
            return self._visit(value)
        if isinstance(value, tuple | list):
            return f"{self._visit(kind)}({','.join(map(self._describe, value))})"
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self._describe, value)))}}}"
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        if isinstance(value, CodeType):
            code = value.co_code, value.co_exceptiontable, value.co_argcount
            return self._describe((*code, value.co_consts, value.co_names, value.co_varnames))
        if isinstance(value, np.ndarray | np.generic):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, MethodType):
            owner = None if _is_library(value) else value.__self__
            return self._describe((value.__func__, owner))
        if isinstance(value, enum.Enum):
            return self._describe((kind, value.name, value.value))
        if hasattr(value, "__wrapped__"):  # an intrinsic, a kernel, or a function that is memoised
            return self._describe((kind, value.__wrapped__))
        if isinstance(value, np.dtype) or _package(kind.__module__) in _COMPILERS:
            return str(value)  # the text of a Numba or LLVM type gives its whole layout
        try:
            return self._describe((kind, pickle.dumps(value)))
        except (TypeError, AttributeError) as error:
            raise pickle.PicklingError(error) from error

    def _visit(self, value: Any) -> str:
        if value not in self._visited:
            # The name stands in for the digest wherever the value refers back to itself.
            self._visited[value] = name = f"{value.__module__}.{value.__qualname__}"
            if not _is_library(value):
                parts = _class_parts(value) if isinstance(value, type) else _function_parts(value)
                self._visited[value] = self.digest((name, parts))
        return self._visited[value]


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_library(value: Any) -> bool:
    return _package(value.__module__ or "") in _LIBRARIES


def _function_parts(function: FunctionType) -> tuple[object, ...]:
    code = function.__code__
    names = sorted(_names_in(code))
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    used = [*zip(code.co_freevars, cells, strict=True), *_named(function.__globals__, names)]
    # Bytecode keeps the names of globals and of attributes in one list, so each name is looked up
    # in every module that the function can reach. `used` grows during this loop.
    modules: list[ModuleType] = []
    for _, value in used:
        if isinstance(value, ModuleType) and value not in modules:
            modules.append(value)
            members = _named(vars(value), names)
            if _package(value.__name__) in _LIBRARIES:
                members = [(name, member) for name, member in members if type(member) in _PLAIN]
            used += members
    defaults = function.__defaults__, function.__kwdefaults__
    return code, used, defaults, _without_dunders(vars(function))


def _class_parts(kind: type) -> tuple[object, ...]:
    if issubclass(kind, enum.Enum):
        return tuple((member.name, member.value) for member in kind)
    if hasattr(kind, "_fields"):  # a NamedTuple
        return kind._fields, getattr(kind, "_field_defaults", None)
    return kind.__bases__, _without_dunders(vars(kind))


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return set(code.co_names).union(*inner)


def _named(namespace: Mapping[str, object], names: list[str]) -> list[tuple[str, object]]:
    return [(name, namespace[name]) for name in names if name in namespace]


def _without_dunders(namespace: Mapping[str, object]) -> list[tuple[str, object]]:
    """Python's own entries are left out, as they hold paths, line numbers and caches."""
    names = [name for name in namespace if not name.startswith(("__", "_abc_"))]
    return _named(namespace, sorted(names))
