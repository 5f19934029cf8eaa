"""Loads, stores and copies at raw addresses. Callers check every bound first."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, overload

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from ragbag.kernels import checked
from ragbag.kernels.jit import IS_CHECKED, inline
from ragbag.schema.dtypes import Array, DType

WORD = 8
CACHE_LINE = 64

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))

# Every address, as words. Only ever index this: slicing one memoryview from several threads
# breaks it on free-threaded Python.
_WORDS = memoryview((ctypes.c_ubyte * (sys.maxsize // 2 + 1)).from_address(0)).cast("B").cast("q")
# NumPy's ABI puts an array's data pointer right after the object header.
_DATA_POINTER = object.__basicsize__


def _address_in_header(array: Array) -> int:
    return _WORDS[(id(array) + _DATA_POINTER) // WORD]


def _address_from_numpy(array: Array) -> int:
    return array.ctypes.data


def _choose_address_of() -> Callable[[Array], int]:
    """Reading the array's header is several times faster than asking NumPy, where it agrees."""
    if IS_CHECKED:
        return checked.address_of
    view = np.zeros(3, np.uint8)[1:]
    agrees = _address_in_header(view) == _address_from_numpy(view)
    return _address_in_header if agrees else _address_from_numpy


address_of = _choose_address_of()
"""Where an array's first element lies. Keep the array alive while a kernel may use the address.

Use no other way to find it, as this is how the checked mode learns of arrays.
"""


@contextlib.contextmanager
def lent_to_kernels(addresses: Array, sizes: Array) -> Iterator[None]:
    """Tell the checked mode of memory that is in no array, and that kernels may now write to."""
    arrays = []
    if IS_CHECKED:
        for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
            arrays.append(np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8))
            address_of(arrays[-1])
    yield


def view_at(address: int, size: int) -> Array:
    """The bytes at an address that a kernel noted, read-only. The view keeps nothing alive."""
    if IS_CHECKED:
        checked.check_access(address, size, False)
    if not size:
        return np.frombuffer(b"", np.uint8)
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def load_word(table: int, index: int) -> int:
    """`word_at`, for Python."""
    if IS_CHECKED:
        checked.check_access(table + WORD * index, WORD, False)
    return ctypes.c_int64.from_address(table + WORD * index).value


@overload
def operation(arity: int) -> Callable[[Any], Callable[..., int]]: ...
@overload
def operation(arity: int, result: Any) -> Callable[[Any], Callable[..., Any]]: ...
def operation(arity: int, result: Any = types.int64) -> Callable[[Any], Callable[..., Any]]:
    """Make an intrinsic of int64 arguments from `emit(builder, *arguments)`.

    The checked mode compiles `emit` by itself, with a check before each load and store.
    """

    def decorate(emit: Any) -> Any:
        if IS_CHECKED:
            return checked.make_operation(emit, arity)

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        return _intrinsic(result(*[types.int64] * arity), generate)

    return decorate


def _intrinsic(signature: Any, generate: Callable[..., Any]) -> Any:
    def typer(*_: Any) -> Any:
        return signature, generate

    # Numba reads the number of arguments from the typing function, whose first is a context.
    names = [f"argument_{number}" for number in range(1 + len(signature.args))]
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    vars(typer)["__signature__"] = inspect.Signature(parameters)
    return intrinsic(typer)


def declare_access(builder: Any, address: Any, size: Any, *, is_store: bool) -> None:
    """Tell the checked mode of memory that a called function is about to read or write."""
    if hasattr(builder, "check_access"):
        builder.check_access(address, size, is_store=is_store)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Any, address: Any, target: Any = I8) -> Any:
    return builder.inttoptr(address, target.as_pointer())


def pick(builder: Any, vector: Any, places: list[int]) -> Any:
    """A vector of those lanes of another."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(places))(places))


def spread(builder: Any, value: Any, like: Any) -> Any:
    """A vector of the same type as `like`, with the low bits of `value` in every lane."""
    lane = builder.trunc(value, like.type.element)
    return pick(builder, builder.insert_element(like, lane, I32(0)), [0] * like.type.count)


def byte_comparison(operator: str, width: int) -> Callable[[int, int], int]:
    """Make `compare(address, byte)`, which gives a bit for each of `width` unsigned bytes there."""

    def emit(builder: Any, address: Any, byte: Any) -> Any:
        loaded = builder.load(pointer(builder, address, ir.VectorType(I8, width)), align=1)
        holds = builder.icmp_unsigned(operator, loaded, spread(builder, byte, loaded))
        return builder.zext(builder.bitcast(holds, ir.IntType(width)), I64)

    return operation(2)(emit)


def _loader(bits: int, *, signed: bool) -> Callable[[int], int]:
    def emit(builder: Any, address: Any) -> Any:
        value = builder.load(pointer(builder, address, ir.IntType(bits)), align=1)
        return (builder.sext if signed else builder.zext)(value, I64)

    return operation(1)(emit)


def _storer(bits: int) -> Callable[[int, int], None]:
    def emit(builder: Any, address: Any, value: Any) -> None:
        kind = ir.IntType(bits)
        builder.store(builder.trunc(value, kind), pointer(builder, address, kind), align=1)

    return operation(2, types.void)(emit)


load_u8, load_u16, load_u32 = (_loader(bits, signed=False) for bits in (8, 16, 32))
load_i32, load_i64 = (_loader(bits, signed=True) for bits in (32, 64))
store_u8, store_u16, store_u32, store_i64 = (_storer(bits) for bits in (8, 16, 32, 64))


@operation(3, types.void)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    """`memcpy(target, source, size)`."""
    declare_access(builder, source, size, is_store=False)
    declare_access(builder, target, size, is_store=True)
    cgutils.raw_memcpy(builder, pointer(builder, target), pointer(builder, source), size, 1)


@operation(3, types.void)
def fill_bytes(builder: Any, target: Any, byte: Any, size: Any) -> None:
    """`memset(target, byte, size)`."""
    declare_access(builder, target, size, is_store=True)
    cgutils.memset(builder, pointer(builder, target), size, builder.trunc(byte, I8))


@operation(1, types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Harmless at any address."""
    for_reading, keep_close, is_data = I32(0), I32(3), I32(1)
    line = pointer(builder, address)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep_close, is_data)


@operation(2)
def shift_right(builder: Any, value: Any, count: Any) -> Any:
    """`value >> count`, filling with zeros."""
    return builder.lshr(value, count)


@operation(1)
def trailing_zeros(builder: Any, value: Any) -> Any:
    return builder.cttz(value, I1(0))


@operation(1)
def leading_zeros(builder: Any, value: Any) -> Any:
    return builder.ctlz(value, I1(0))


@operation(1)
def count_ones(builder: Any, value: Any) -> Any:
    return builder.ctpop(value)


@operation(1)
def high_bits(builder: Any, address: Any) -> Any:
    """The top bit of each of the 64 bytes at `address`, as one word."""
    line = ir.VectorType(I8, 64)
    loaded = builder.load(pointer(builder, address, line), align=1)
    return builder.bitcast(builder.icmp_signed("<", loaded, line(None)), I64)


@operation(2)
def word_at(builder: Any, table: Any, index: Any) -> Any:
    """`table[index]`. LLVM can vectorise loops over this, but not over sums of addresses."""
    return builder.load(builder.gep(pointer(builder, table, I64), [index]), align=1)


@operation(3, types.void)
def set_word(builder: Any, table: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(pointer(builder, table, I64), [index]), align=1)


@operation(3, types.void)
def set_int32(builder: Any, table: Any, index: Any, value: Any) -> None:
    """`set_word`, for a table of int32."""
    place = builder.gep(pointer(builder, table, I32), [index])
    builder.store(builder.trunc(value, I32), place, align=1)


@inline
def prefetch_range(address: int, size: int) -> None:
    line = address & -CACHE_LINE
    while line < address + size:
        prefetch(line)
        line += CACHE_LINE


@inline
def copy_value(target: int, source: int, size: int) -> None:
    """`copy_bytes`, without the call for the sizes that scalars have."""
    if size == 8:
        store_i64(target, load_i64(source))
    elif size == 4:
        store_u32(target, load_u32(source))
    else:
        copy_bytes(target, source, size)


@inline
def last_not_above(table: int, count: int, value: int) -> int:
    """Search `count` rising words, the first of which is not above `value`."""
    low = 0
    while count > 1:
        half = count >> 1
        low += half & ~((value - word_at(table, low + half)) >> 63)  # no branch to mispredict
        count -= half
    return low


def struct(*members: str) -> tuple[DType, Callable[[int], Any]]:
    """A C struct of int64 members: its dtype for Python, and `at(address)` for kernels."""
    dtype = np.dtype([(member, np.int64) for member in members], align=True)
    if IS_CHECKED:
        return dtype, checked.make_struct(members, word_at, set_word)
    record = from_dtype(dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(record))

    return dtype, _intrinsic(record(types.int64), generate)


def struct_row(layout: DType, **members: int) -> tuple[int, ...]:
    """Every member of a `struct` in its order, as a row for `np.array(rows, layout)`."""
    return tuple(members[name] for name in layout.names or ())


def word_number(layout: DType, member: str) -> int:
    """Where a member of a `struct` lies, for Python code that holds the struct as plain words."""
    return (layout.names or ()).index(member)
