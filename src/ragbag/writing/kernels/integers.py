"""Reading Python's lists of ints, as tokenizers return them, with no Python loop."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ragbag.kernels.jit import gil_kernel
from ragbag.kernels.memory import I32, I64, call, operation, pointer, set_word, word_at
from ragbag.kernels.objects import OBJECT
from ragbag.kernels.status import OK

NOT_INT64 = 1
CHANGED = 2


@operation(1)
def _length(builder: Any, items: Any) -> Any:
    return call(builder, "PyList_Size", I64, pointer(builder, items))


@operation(2)
def _item(builder: Any, items: Any, index: Any) -> Any:
    item = call(builder, "PyList_GetItem", OBJECT, pointer(builder, items), index)
    return builder.ptrtoint(item, I64)


@operation(1)
def _type_of(builder: Any, value: Any) -> Any:
    kind = call(builder, "PyObject_Type", OBJECT, pointer(builder, value))
    call(builder, "Py_DecRef", ir.VoidType(), kind)
    return builder.ptrtoint(kind, I64)


@operation(2)
def _as_int64(builder: Any, number: Any, overflow: Any) -> Any:
    """The 32 bits at `overflow` are set to 0 if the int fits."""
    arguments = pointer(builder, number), pointer(builder, overflow, I32)
    return call(builder, "PyLong_AsLongLongAndOverflow", I64, *arguments)


@gil_kernel
def read_int_lists(
    lists: int, offsets: int, count: int, int_type: int, target: int, overflow: int
) -> int:
    """Copy `count` lists end to end, if they hold only ints of 64 bits and fit the offsets.

    `lists` and `int_type` are the `id` of a list of lists, which nothing else holds, and of `int`.
    `overflow` is the address of a word that is 0.
    """
    for row in range(count):
        items, start = _item(lists, row), word_at(offsets, row)
        length = word_at(offsets, row + 1) - start
        if _length(items) != length:  # by another thread, since it was measured
            return CHANGED
        for index in range(length):
            item = _item(items, index)
            if _type_of(item) != int_type:
                return NOT_INT64
            set_word(target, start + index, _as_int64(item, overflow))
            if word_at(overflow, 0):
                return NOT_INT64
    return OK
