"""Reading one record at a time, where setting up a gather would cost more than the read itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.gather import SCRATCH, SCRATCH_END, SCRATCH_START, Column, Gather, Layout
from ragbag.batch.record import Form, Record
from ragbag.kernels.memory import MEMORY, WORD, address_of
from ragbag.schema import List, Text

SCRATCH_BYTES = 2**19


def is_simple(layout: Layout) -> bool:
    """Whether each value is one span or a small array, which costs little to copy twice."""
    return all(
        not isinstance(column.field, List)
        and not column.needs_shapes
        and not (column.is_dense and column.fixed_bytes > buffers.SMALLEST_POOLED)
        for column in layout.columns
    )


class SingleGather(Gather):
    """A gather of one row of a simple layout, which one thread after another reuses."""

    __slots__ = ("_forms", "_makers", "_start", "index", "index_address")

    def __init__(self, layout: Layout, names: list[str]) -> None:
        super().__init__(layout, 1)
        self._scratch = np.empty(WORD + SCRATCH_BYTES, np.uint8)  # its own, as threads take turns
        self._start = self._words[SCRATCH_START] = address_of(self._scratch) + WORD
        self._words[SCRATCH], self._words[SCRATCH_END] = self._start, self._start + SCRATCH_BYTES
        index = np.zeros(1, np.int64)
        self.index, self.index_address = index.data, address_of(index)
        pairs = list(zip(names, layout.columns, strict=True))
        self._makers = [(name, self._maker(column)) for name, column in pairs]
        self._forms: dict[str, Form] = {
            name: column.shape if column.tensor else list
            for name, column in pairs
            if not column.is_dense
        }

    def _maker(self, column: Column) -> Callable[[], Any]:
        entries = self._entries[column.number]
        if column.is_dense:
            return lambda: entries[0].copy()
        span = entries[0].data
        if column.tensor is None:
            return functools.partial(_text if isinstance(column.field, Text) else _bytes, span)
        shape = tuple(-1 if size is None else size for size in column.shape)
        return functools.partial(_array, span, column.dtype, shape if len(shape) > 1 else None)

    def take_record(self) -> Record:
        """The row that was just put. The gather is then ready for the next."""
        record = Record()
        record.forms = self._forms
        for name, make in self._makers:
            record[name] = make()
        self._words[SCRATCH] = self._start
        if self.held:
            self.held.clear()
        return record


def _bytes(span: memoryview) -> bytes:
    return MEMORY[span[0] : span[0] + span[1]].tobytes()


def _text(span: memoryview) -> str:
    return str(MEMORY[span[0] : span[0] + span[1]], "utf-8")


def _array(span: memoryview, dtype: Any, shape: tuple[int, ...] | None) -> Any:
    values = buffers.copy(np.frombuffer(MEMORY[span[0] : span[0] + span[1]], dtype))
    return values.reshape(shape) if shape else values
