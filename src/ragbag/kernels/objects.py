"""Python lists, filled from spans with no Python loop."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import gil_kernel
from ragbag.kernels.memory import (
    I8,
    I32,
    I64,
    call,
    declare_access,
    operation,
    pointer,
    prefetch_range,
    word_at,
)
from ragbag.kernels.status import OK

NOT_MADE = 1  # text is not UTF-8, or memory has run out
OBJECT = I8.as_pointer()
PREFETCH_VALUES = 8
PREFETCH_BYTES = 512


@operation(3)
def _new_object(context: Any, builder: Any, address: Any, size: Any, is_text: Any) -> Any:
    """A new `bytes` or `str`, or 0 with the Python error cleared."""
    declare_access(builder, address, size, is_store=False)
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
def fill_list(items: int, spans: int, count: int, is_text: int) -> tuple[int, int]:
    """Fill the list whose `id` is `items`, and give the number of objects that were made."""
    for entry in range(count):
        ahead = 2 * min(entry + PREFETCH_VALUES, count - 1)
        prefetch_range(word_at(spans, ahead), min(word_at(spans, ahead + 1), PREFETCH_BYTES))
        item = _new_object(word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1), is_text)
        if not item:
            return NOT_MADE, entry
        _set_item(items, entry, item)
    return OK, count
