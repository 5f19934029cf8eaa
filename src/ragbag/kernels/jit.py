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
from numba import types
from numba.core import caching, codegen, compiler, registry
from numba.core.typing import templates
from numba.extending import lower_builtin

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
    return _subroutine(function, "alwaysinline")


def helper(function: Function) -> Function:
    """A larger step that kernels call, compiled once for each kernel."""
    return _subroutine(function, "noinline")


def _compile(function: Function, *, nogil: bool) -> Function:
    dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: each process compiles for itself
        dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def _subroutine(function: Function, attribute: str) -> Function:
    """Like Numba's `register_jitable`, but only the finished kernel is optimised.

    Numba would optimise each step and make machine code of it, and then again inside each of its
    callers, which makes the first run several times longer.
    """

    @functools.cache
    def compiled(argument_types: tuple[Any, ...]) -> Any:
        flags, target = compiler.Flags(), registry.cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model = False, "numpy"
        library = _LinkOnlyLibrary(target.codegen(), function.__name__)
        library.attribute = attribute
        return compiler.compile_extra(
            target.typing_context, target, function, argument_types, None, flags, {}, library
        )

    class Typing(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return compiled(tuple(map(types.unliteral, arguments))).signature

    templates.infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal_no_propagate(builder, result.fndesc, signature, arguments)[1]

    return function


class _LinkOnlyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    attribute: str

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.linkage == "" and not function.is_declaration:
                function.attributes.add(self.attribute)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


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
