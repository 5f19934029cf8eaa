"""Python lists, filled from spans with no Python loop."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import gil_kernel, inline, kernel
from ragbag.kernels.memory import (
    I8,
    I32,
    I64,
    call,
    copy_bytes,
    declare_access,
    operation,
    pointer,
    prefetch_range,
    set_word,
    word_at,
)
from ragbag.kernels.status import OK

NOT_MADE = 1  # text is not UTF-8, or memory has run out
OBJECT = I8.as_pointer()
PREFETCH_VALUES = 8
PREFETCH_BYTES = 512


@operation(3)
def _new_object(builder: Any, address: Any, size: Any, is_text: Any) -> Any:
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
    return address_or_clear(builder, made)


def address_or_clear(builder: Any, made: Any) -> Any:
    address = builder.ptrtoint(made, I64)
    with builder.if_then(builder.icmp_signed("==", address, I64(0))):
        call(builder, "PyErr_Clear", ir.VoidType())
    return address


@operation(3, types.void)
def set_item(builder: Any, items: Any, index: Any, item: Any) -> None:
    call(builder, "PyList_SetItem", I32, pointer(builder, items), index, pointer(builder, item))


@gil_kernel
def fill_list(items: int, spans: int, count: int, is_text: int) -> tuple[int, int]:
    """Fill the list whose `id` is `items`, and give the number of objects that were made."""
    for entry in range(count):
        prefetch_value(spans, entry, count)
        item = _new_object(word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1), is_text)
        if not item:
            return NOT_MADE, entry
        set_item(items, entry, item)
    return OK, count


@operation(1)
def _new_blank(builder: Any, size: Any) -> Any:
    """A new `bytes` whose content is still to be written, or 0 with the Python error cleared."""
    made = call(builder, "PyBytes_FromStringAndSize", OBJECT, OBJECT(None), size)
    return address_or_clear(builder, made)


@operation(1)
def _content_of(builder: Any, item: Any) -> Any:
    return builder.ptrtoint(call(builder, "PyBytes_AsString", OBJECT, pointer(builder, item)), I64)


@gil_kernel
def fill_list_with_blanks(items: int, spans: int, count: int, contents: int) -> int:
    """Like `fill_list` for bytes, but only note in `contents` where each value must be copied."""
    for entry in range(count):
        item = _new_blank(word_at(spans, 2 * entry + 1))
        if not item:
            return NOT_MADE
        set_word(contents, entry, _content_of(item))
        set_item(items, entry, item)
    return OK


@kernel
def copy_contents(contents: int, spans: int, count: int) -> None:
    """Nothing else can see the blanks yet, so they are filled without the GIL."""
    for entry in range(count):
        prefetch_value(spans, entry, count)
        copy_bytes(
            word_at(contents, entry), word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1)
        )


@inline
def prefetch_value(spans: int, entry: int, count: int) -> None:
    ahead = 2 * min(entry + PREFETCH_VALUES, count - 1)
    prefetch_range(word_at(spans, ahead), min(word_at(spans, ahead + 1), PREFETCH_BYTES))
