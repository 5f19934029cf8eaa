"""Python lists, filled from spans or read as indices, with no Python loop."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import gil_kernel
from ragbag.kernels.memory import (
    I8,
    I32,
    I64,
    WORD,
    call,
    load_i64,
    operation,
    pointer,
    prefetch_range,
    set_word,
    word_at,
)

OBJECT = I8.as_pointer()
TYPE_POINTER = object.__basicsize__ - WORD  # it ends the header of every object
PREFETCH_VALUES = 8
PREFETCH_BYTES = 512


@operation(3)
def _new_object(context: Any, builder: Any, address: Any, size: Any, is_text: Any) -> Any:
    """A new `bytes` or `str`, or 0 with the Python error cleared."""
    data = pointer(builder, address)
    with builder.if_else(builder.icmp_signed("!=", is_text, I64(0))) as (text, binary):
        with text:
            strict = OBJECT(None)
            from_text = call(builder, "PyUnicode_DecodeUTF8", OBJECT, data, size, strict)
            text_block = builder.block
        with binary:
            from_binary = call(builder, "PyBytes_FromStringAndSize", OBJECT, data, size)
            binary_block = builder.block
    made = builder.phi(OBJECT)
    made.add_incoming(from_text, text_block)
    made.add_incoming(from_binary, binary_block)
    address = builder.ptrtoint(made, I64)
    with builder.if_then(builder.icmp_signed("==", address, I64(0))):
        call(builder, "PyErr_Clear", ir.VoidType())
    return address


@operation(3, types.void)
def _set_item(context: Any, builder: Any, items: Any, index: Any, item: Any) -> None:
    call(builder, "PyList_SetItem", I32, pointer(builder, items), index, pointer(builder, item))


@gil_kernel
def fill_list(items: int, spans: int, count: int, is_text: int) -> int:
    """Fill the list whose `id` is `items`. Returns how many objects could be made."""
    for entry in range(count):
        ahead = 2 * min(entry + PREFETCH_VALUES, count - 1)
        prefetch_range(word_at(spans, ahead), min(word_at(spans, ahead + 1), PREFETCH_BYTES))
        item = _new_object(word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1), is_text)
        if not item:
            return entry
        _set_item(items, entry, item)
    return count


@operation(1)
def _length(context: Any, builder: Any, items: Any) -> Any:
    return call(builder, "PyList_Size", I64, pointer(builder, items))


@operation(2)
def _item(context: Any, builder: Any, items: Any, index: Any) -> Any:
    item = call(builder, "PyList_GetItem", OBJECT, pointer(builder, items), index)
    return builder.ptrtoint(item, I64)


@operation(2)
def _value(context: Any, builder: Any, number: Any, spare: Any) -> Any:
    """An int as an int64, or -1 if it is too large. The word at `spare` is written over."""
    arguments = pointer(builder, number), pointer(builder, spare, I32)
    return call(builder, "PyLong_AsLongLongAndOverflow", I64, *arguments)


@gil_kernel
def read_indices(items: int, count: int, int_type: int, limit: int, target: int) -> bool:
    """Copy the list whose `id` is `items`, if it is `count` plain ints from 0 up to `limit`."""
    if _length(items) != count:  # another thread has changed it
        return False
    for entry in range(count):
        item = _item(items, entry)
        is_int = load_i64(item + TYPE_POINTER) == int_type
        index = _value(item, target + WORD * entry) if is_int else -1
        if not 0 <= index < limit:
            return False
        set_word(target, entry, index)
    return True
