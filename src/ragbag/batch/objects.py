"""Making a list of `bytes` or `str` from spans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.batch import allowance
from ragbag.kernels import objects as kernels
from ragbag.kernels import texts as text_kernels
from ragbag.kernels.memory import address_of, lent_to_kernels, view_at
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import Int64Array

LARGE_LIST_BYTES, LARGE_VALUE_BYTES = 2**18, 2**11
LARGE_TEXT_BYTES = 2**8
LARGEST_HEAP_BLOCK = 2**25 - 2**16
"""Just under the most that glibc will learn to serve from its heap."""


class Views(Sequence[memoryview]):
    """Values of bytes where they lie, for a decoder that has no need of a copy."""

    def __init__(self, spans: Int64Array, owner: object) -> None:
        """`owner` keeps their memory alive, and so they must not outlive this sequence."""
        self.spans, self._owner = spans, owner

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, row: Any) -> Any:
        return view_at(*self.spans[row].tolist()).data


def make_objects(spans: Int64Array, *, is_text: bool) -> tuple[list[Any], int | None]:
    """The list and, if a text is not UTF-8, its place. Each span is an address and a size."""
    count, total = len(spans), int(spans[:, 1].sum())
    allowance.charge(total)
    objects, is_large = [None] * count, total >= LARGE_LIST_BYTES
    if is_large:
        _keep_freed_memory()
    if is_large and is_text and total >= LARGE_TEXT_BYTES * count:
        return objects, _fill_with_long_texts(objects, spans)
    if is_large and not is_text and total >= LARGE_VALUE_BYTES * count:
        contents = np.empty(count, np.int64)
        if kernels.fill_list_with_blanks(
            id(objects), address_of(spans), count, address_of(contents)
        ):
            raise MemoryError
        with lent_to_kernels(contents, spans[:, 1]):
            kernels.copy_contents(address_of(contents), address_of(spans), count)
        return objects, None
    status, entry = kernels.fill_list(id(objects), address_of(spans), count, int(is_text))
    if status != OK and not is_text:
        raise MemoryError
    return objects, None if status == OK else entry


def _fill_with_long_texts(objects: list[Any], spans: Int64Array) -> int | None:
    """Other threads can run for most of this. Gives the place of a text that is not UTF-8."""
    count, texts = len(spans), np.empty(len(spans), text_kernels.TEXT)
    text_kernels.measure_texts(address_of(spans), count, address_of(texts))
    if text_kernels.fill_list_with_blank_texts(id(objects), count, address_of(texts)) != OK:
        raise MemoryError
    with lent_to_kernels(texts["content"], texts["characters"] * texts["width"]):
        status, entry = text_kernels.decode_texts(address_of(spans), count, address_of(texts))
    return None if status == OK else entry


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from giving each freed batch back to the system, only to fault it in again.

    It keeps twice the largest block that it has seen freed (see M_MMAP_THRESHOLD in mallopt(3)).
    This block is never touched, so it costs no memory, and it changes no setting of the user's.
    """
    np.empty(LARGEST_HEAP_BLOCK, np.uint8)
