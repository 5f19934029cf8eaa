"""Compiling and caching through Numba's internals, which makes the first run several times shorter.

Every private name of Numba's that ragbag relies on is in this file. Importing it fails if one has
gone, and `jit.py` then uses `numba_public.py`.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import caching, codegen, compiler, cpu, registry, serialize
from numba.core.typing import templates
from numba.extending import lower_builtin

from ragbag.kernels import numba_public
from ragbag.kernels.cache import CachedKernel
from ragbag.kernels.fingerprint import Fingerprints, toolchain

# Kernels allocate nothing, so they need none of Numba's runtime.
_OPTIONS = {**numba_public.OPTIONS, "_nrt": False, "no_cfunc_wrapper": True}

# Setting or overriding a name that has gone would do nothing, so each is looked up once here.
operator.attrgetter(*_OPTIONS)(cpu.CPUTargetOptions)
operator.attrgetter("_optimize_final_module", "_finalize_final_module")(codegen.JITCodeLibrary)
operator.attrgetter("_reduce", "_rebuild")(compiler.CompileResult)
operator.attrgetter("_cache.load_overload", "_cache.save_overload")(numba.njit(lambda: None))
_dumps = serialize.dumps

_steps: list[_Step] = []


def make_kernel(function: Callable[..., Any], *, nogil: bool) -> Any:
    dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function, nogil)
    return dispatcher


def make_step(function: Callable[..., Any]) -> Any:
    _steps.append(_Step(function))
    return function


def precompile(dispatcher: Any, argument_types: tuple[Any, ...]) -> Path | None:
    dispatcher.compile(argument_types)
    entry: CachedKernel | None = dispatcher._cache.entry
    return entry.folder if entry else None


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """Numba asks this for a kernel before it compiles one, and holds its compiler's lock."""

    def __init__(self, function: Callable[..., Any], nogil: bool) -> None:
        self._function, self._nogil = function, nogil
        self.entry: CachedKernel | None = None

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache first imports everything that compiling needs, which takes longer than
        # all the rest of start-up. Loading a kernel that allocates nothing needs none of it.
        fingerprints, self.entry = Fingerprints(), None
        with contextlib.suppress(Exception):  # whatever goes wrong here only costs a compilation
            compiling = _OPTIONS, self._nogil, _compile_step, _declare_step, toolchain()
            digest = fingerprints.digest((self._function, str(signature), compiling))
            self.entry = CachedKernel(self._function, digest)
            if content := self.entry.load():
                return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        _announce_compiling()
        for step in _steps.copy():
            step.prepare(fingerprints)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            # Dynamic globals are addresses that hold in this process alone.
            if self.entry and not compiled.library.has_dynamic_globals:
                self.entry.save(_dumps(compiled._reduce()))


@functools.cache
def _announce_compiling() -> None:
    print("ragbag: compiling kernels; later runs will reuse them.", file=sys.stderr)


class _Step:
    """A function that kernels call. Numba hears of it only when a kernel must be compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled = functools.cache(functools.partial(_compile_step, function))
        self._is_declared = False
        self._digest: str | None = None

    def prepare(self, fingerprints: Fingerprints) -> None:
        if not self._is_declared:
            self._is_declared = True
            if _can_compile_steps():
                _declare_step(self._function, self._compiled)
            else:
                numba_public.make_step(self._function)
        # A constant may have changed since this step was compiled for another kernel. The old
        # code must not be saved under the new digest.
        earlier, self._digest = self._digest, None
        with contextlib.suppress(Exception):
            self._digest = fingerprints.digest(self._function)
        if self._digest is None or self._digest != earlier:
            self._compiled.cache_clear()


@functools.cache
def _can_compile_steps() -> bool:
    """Try a small step, since a private function can keep its name and change its meaning."""

    def double(value: int) -> int:
        return 2 * value

    double.is_inlined = True  # type: ignore[attr-defined]
    try:
        _declare_step(double, functools.partial(_compile_step, double))
        works = bool(numba.njit(**_OPTIONS)(lambda value: double(value) + 1)(20) == 41)
    except Exception:
        works = False
    if not works:
        numba_public.warn_of_fallback()
    return works


def _declare_step(function: Callable[..., Any], compiled: Callable[[Any], Any]) -> None:
    """Like Numba's `register_jitable`, but only the finished kernel is optimised.

    Numba would optimise each step and make machine code of it, and then again inside each of its
    callers.
    """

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


def _compile_step(function: Any, argument_types: tuple[Any, ...]) -> Any:
    flags, target = compiler.Flags(), registry.cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    library = _LinkOnlyLibrary(target.codegen(), function.__name__)
    library.attribute = "alwaysinline" if function.is_inlined else "noinline"
    return compiler.compile_extra(
        target.typing_context, target, function, argument_types, None, flags, {}, library
    )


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
