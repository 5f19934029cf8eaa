"""The checked mode, which NUMBA_DISABLE_JIT=1 turns on: kernels run as plain Python.

`address_of` notes each array that it is asked about, and every load and store must lie in one that
is still alive. Integers are NumPy's int64, so that they wrap as they do in compiled code.

An intrinsic has no Python form. Each is compiled by itself from the code that emits it, with a call
to `check_access` before every load and store, and is then called like any function.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir

from ragbag.kernels.cpu import target_cpu
from ragbag.schema.dtypes import Array

_INT64, _OBJECT = ir.IntType(64), ir.IntType(8).as_pointer()
_LINE_BITS = 6


FAULTS: list[str] = []
"""Every access that was refused, for tests to check, as a caller may have caught the error."""


class _Region(NamedTuple):
    start: int
    end: int
    is_writable: bool
    owner: weakref.ref[Array]

    def allows(self, address: int, size: int, is_store: int) -> bool:
        is_inside = self.start <= address <= address + size <= self.end
        return is_inside and (self.is_writable or not is_store) and self.owner() is not None


_regions: dict[int, _Region] = {}
_last_region_of_line: dict[int, _Region] = {}
"""Spares most accesses a search."""


def address_of(array: Array) -> int:
    """Kernels may then use the whole array that this one is a view of, while that one lives."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    key = id(owner)
    if key not in _regions:
        start, end = np.lib.array_utils.byte_bounds(owner)
        watcher = weakref.ref(owner, functools.partial(_regions.pop, key))
        _regions[key] = _Region(start, end, owner.flags.writeable, watcher)
    return array.ctypes.data


def check_access(address: int, size: int, is_store: int) -> None:
    """Raise IndexError unless these bytes lie in one living array, which a store may change."""
    line = address >> _LINE_BITS
    region = _last_region_of_line.get(line)
    if not size or (region and region.allows(address, size, is_store)):
        return
    regions = list(_regions.copy().values())  # other threads and the collector change it
    for region in reversed(regions):
        if region.allows(address, size, is_store):
            _last_region_of_line[line] = region
            return
    FAULTS.append(message := _explain(address, size, is_store, regions))
    raise IndexError(message)


def _explain(address: int, size: int, is_store: int, regions: list[_Region]) -> str:
    access = f"a kernel {'stores' if is_store else 'loads'} {size} bytes at {address:#x}"
    if any(region.allows(address, size, False) for region in regions):
        return f"{access}, which lie in a read-only array."
    problem = f"{access}, which lie in no living array that was given to address_of."
    nearest = min(regions, key=lambda r: max(r.start - address, address - r.end), default=None)
    if nearest is None or (array := nearest.owner()) is None:
        return problem
    return (
        f"{problem} That is byte {address - nearest.start} of the nearest one, which has "
        f"{nearest.end - nearest.start} bytes, dtype {array.dtype} and shape {array.shape}."
    )


def make_kernel(function: Callable[..., Any], *, nogil: bool) -> Any:
    @functools.wraps(function)
    def kernel(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return _for_python(function(*map(_for_kernel, arguments)))

    return kernel


def make_step(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def step(*arguments: Any) -> Any:
        return _for_kernel(function(*map(_for_kernel, arguments)))

    return step


def _for_kernel(value: Any) -> Any:
    kind = type(value)
    if kind is np.int64:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(kind, map(_for_kernel, value))
    if kind is int or isinstance(value, np.integer):
        return np.int64(ctypes.c_int64(int(value)).value)
    return bool(value) if kind is np.bool_ else value


def _for_python(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_for_python, value))
    return value.item() if isinstance(value, np.generic) else value


def make_struct(
    members: Sequence[str], load: Callable[..., int], store: Callable[..., None]
) -> Callable[[int], Any]:
    """A class whose instances read and write their members at the address that they are given."""

    class Struct:
        __slots__ = ("_address",)

        def __init__(self, address: int) -> None:
            self._address = address

        def __repr__(self) -> str:
            return repr({member: int(getattr(self, member)) for member in members})

    def accessor(number: int) -> property:
        return property(
            lambda struct: load(struct._address, number),
            lambda struct, value: store(struct._address, number, value),
        )

    for number, member in enumerate(members):
        setattr(Struct, member, accessor(number))
    return Struct


def make_operation(emit: Callable[..., Any], arity: int) -> Callable[..., Any]:
    compiled = functools.cache(lambda: _compile_operation(emit, arity))

    def operation(*arguments: Any) -> Any:
        return np.int64(compiled()(*map(int, arguments)))

    return operation


def _compile_operation(emit: Callable[..., Any], arity: int) -> Any:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_INT64, [_INT64] * arity), "operation")
    builder = _CheckingBuilder(function.append_basic_block())
    result = emit(builder, *function.args)
    builder.ret(_INT64(0) if result is None else builder.zext(result, _INT64))

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu = target_cpu()
    machine = binding.Target.from_triple(cpu.triple).create_target_machine(
        cpu.name, cpu.features, opt=1, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    # A PYFUNCTYPE keeps the GIL, and raises the exception that a failed check has left set.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
    compiled: Any = prototype(engine.get_function_address(function.name))
    compiled.engine = engine  # it owns the machine code
    return compiled


class _CheckingBuilder(ir.IRBuilder):  # type: ignore[misc]
    def load(self, pointer: Any, *arguments: Any, **options: Any) -> Any:
        self._check_pointer(pointer, options.get("typ") or pointer.type.pointee, is_store=False)
        return super().load(pointer, *arguments, **options)

    def store(self, value: Any, pointer: Any, *arguments: Any, **options: Any) -> Any:
        self._check_pointer(pointer, value.type, is_store=True)
        return super().store(value, pointer, *arguments, **options)

    def check_access(self, address: Any, size: Any, *, is_store: bool) -> None:
        """Emit a call to the Python function of this name, and a return if that raises."""
        call_python = self._python_api("PyObject_CallFunction", _OBJECT, _OBJECT, _OBJECT)
        callee = _INT64(id(check_access)).inttoptr(_OBJECT)
        formats = _INT64(ctypes.addressof(_THREE_INT64S)).inttoptr(_OBJECT)
        result = self.call(call_python, [callee, formats, address, size, _INT64(int(is_store))])
        with self.if_then(self.icmp_unsigned("==", result, _OBJECT(None))):
            self.ret(_INT64(0))
        self.call(self._python_api("Py_DecRef", ir.VoidType(), _OBJECT), [result])

    def _python_api(self, name: str, result: Any, *parameters: Any) -> Any:
        kind = ir.FunctionType(result, parameters, var_arg=name == "PyObject_CallFunction")
        return self.module.globals.get(name) or ir.Function(self.module, kind, name)

    def _check_pointer(self, pointer: Any, kind: Any, *, is_store: bool) -> None:
        origin = pointer
        while getattr(origin, "opname", None) in ("getelementptr", "bitcast"):
            origin = origin.operands[0]
        if not isinstance(origin, ir.AllocaInstr | ir.GlobalVariable):  # the operation's own
            size = _INT64(-(-_bits_in(kind) // 8))
            self.check_access(self.ptrtoint(pointer, _INT64), size, is_store=is_store)


_THREE_INT64S = ctypes.create_string_buffer(b"LLL")


def _bits_in(kind: Any) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count) * _bits_in(kind.element)
    if isinstance(kind, ir.IntType):
        return int(kind.width)
    return 8 * int(kind.get_abi_size(binding.create_target_data("")))
