"""The Python half of `kernels.gather`: it makes room, and turns columns into batch values."""

from __future__ import annotations

import threading
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch import allowance, buffers
from ragbag.batch.columns import Batch, grouped, split_batch, split_column, take_rows
from ragbag.batch.objects import Views, make_objects
from ragbag.batch.pad import PadArgument, is_chosen, pad_columns
from ragbag.batch.padding import Measured
from ragbag.batch.ragged import Ragged, offsets_of, runs
from ragbag.batch.slices import slice_spans
from ragbag.errors import BadValueError, LimitError
from ragbag.kernels import gather as kernels
from ragbag.kernels.memory import CACHE_LINE, WORD, address_of, load_word
from ragbag.kernels.output import should_stream
from ragbag.limits import MAX_BATCH_BYTES
from ragbag.schema import Field, List, Tensor, Text
from ragbag.schema.dtypes import INT64, UINT8, Array, Int64Array, dtypes_that_fit
from ragbag.schema.fields import NULL_BYTES, NULL_TEXT
from ragbag.schema.merge import default_needed

FIRST_SCRATCH_BYTES = 2**20
MAX_KEPT_SCRATCH_BYTES = 32 * 2**20
FIRST_LIST_ENTRIES = 256
MAX_EARLY_BYTES = 32 * 2**20
EARLY_MARGIN = 1.25
"""The room for copying early, as a multiple of what the last read suggests."""

OUT_OF_ROOM = (kernels.NO_SCRATCH, kernels.NO_ENTRIES)

# A table is indexed as plain words: through NumPy's records it takes five times as long.
HEADER_WORDS, COLUMN_WORDS = kernels.HEADER_BYTES // WORD, kernels.COLUMN_BYTES // WORD
_HEADER_NAMES, _COLUMN_NAMES = kernels.HEADER.names or (), kernels.COLUMN.names or ()
SCRATCH_START, SCRATCH, SCRATCH_END, COLUMNS, IS_MEASURING = map(
    _HEADER_NAMES.index, ("scratch_start", "scratch", "scratch_end", "columns", "is_measuring")
)
POSITION, COLUMN, FOUND, EXPECTED = map(
    _HEADER_NAMES.index, ("position", "column", "found", "expected")
)
ENTRIES, SHAPES, CAPACITY, USED, TOTAL, VALUES, OFFSETS = map(
    _COLUMN_NAMES.index, ("entries", "shapes", "capacity", "used", "total", "values", "offsets")
)
SLICES = _HEADER_NAMES.index("slices")
EARLY_BYTES, EARLY_COUNT, STREAMS = map(
    _COLUMN_NAMES.index, ("early_bytes", "early_count", "streams")
)

_this_thread = threading.local()


class Fault(NamedTuple):
    """Where and why a kernel stopped. What `found` and `expected` are depends on its status."""

    position: int
    field: str
    found: int
    expected: int


class Estimate:
    """How much of something reads have needed. One large read must not burden all small ones."""

    def __init__(self, least: int) -> None:
        self._least = self._most = least
        self._for_each_row = 0

    def for_rows(self, count: int) -> int:
        return min(self._most, self._least + self._for_each_row * count)

    def grow(self, needed: int, count: int) -> None:
        self._most = max(self._most, 2 * needed)
        self._for_each_row = max(self._for_each_row, 2 * needed // max(count, 1) + 1)
        self._least = self._least if count else self._most


class Column:
    """A field, or the items of a List field, as the kernels see it."""

    def __init__(self, field: Field, number: int, root: int, *, is_item: bool) -> None:
        self.field, self.number, self.root, self.is_item = field, number, root, is_item
        self.base = HEADER_WORDS + number * COLUMN_WORDS
        self.capacity = Estimate(FIRST_LIST_ENTRIES)
        self.last_bytes_per_row = 0.0
        self.tensor = field if isinstance(field, Tensor) else None
        self.shape: Any = self.tensor.shape if self.tensor else ()
        self.dtype = self.tensor.dtype if self.tensor else UINT8
        self.fixed_bytes = self.dtype.itemsize * (self.tensor.fixed_size if self.tensor else 1)
        # A small item is copied at once, as noting its span would cost as much.
        is_fixed = self.tensor is not None and not self.tensor.varying_axes
        self.is_dense = is_fixed and not is_item
        self.is_small_item = is_fixed and is_item and 0 < self.fixed_bytes <= CACHE_LINE
        self.needs_shapes = self.tensor is not None and self.tensor.needs_shapes
        self.template = np.array([kernels.VARIES if n is None else n for n in self.shape], INT64)
        self.default = _default_of(field)
        self.is_nullable = field.default is NULL_TEXT or field.default is NULL_BYTES

    def words(self) -> tuple[int, ...]:
        """As the kernels' COLUMN, with zeros for what each read sets."""
        is_fixed = self.tensor is not None and not (self.tensor.varying_axes and self.fixed_bytes)
        kind = kernels.LISTS if isinstance(self.field, List) else kernels.SPANS
        words = {
            "number": self.number,
            "kind": kernels.DENSE if self.is_dense or self.is_small_item else kind,
            "itemsize": self.dtype.itemsize,
            "width": self.fixed_bytes if is_fixed else kernels.VARIES,
            "unit": self.fixed_bytes,
            "rank": len(self.shape),
            "template": address_of(self.template),
        }
        if self.default is not None:
            self._default_shape = np.array(self.default.shape, INT64)
            words["default"], words["default_size"] = address_of(self.default), self.default.nbytes
            words["default_shape"] = address_of(self._default_shape)
        return tuple(words.get(name, 0) for name in _COLUMN_NAMES)


def _default_of(field: Field) -> Array | None:
    if field.default is None:
        return None
    if isinstance(field, Tensor):
        return field.default_array()
    data = field.default.encode() if isinstance(field, Text) else bytes(field.default)
    return np.frombuffer(data + b"\0", UINT8).copy()[:-1]  # an empty one has its own address too


class Layout:
    """The columns for some stored fields. Made once; any thread may then gather with it."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields, self.names = dict(fields), list(fields)
        self.columns: list[Column] = []
        self.roots: list[Column] = []
        for root, field in enumerate(fields.values()):
            self.roots.append(self._add(field, root, is_item=False))
            while isinstance(field, List):
                field = field.item
                self._add(field, root, is_item=True)
        self.dense = [column for column in self.columns if column.is_dense]
        self.spanned = [column for column in self.columns if not column.is_dense]
        self.scratch_size = Estimate(FIRST_SCRATCH_BYTES)
        self.table = np.zeros(HEADER_WORDS + COLUMN_WORDS * len(self.columns), INT64)
        self.table[COLUMNS] = len(self.columns)
        self.table[HEADER_WORDS:] = [word for column in self.columns for word in column.words()]

    def _add(self, field: Field, root: int, *, is_item: bool) -> Column:
        self.columns.append(Column(field, len(self.columns), root, is_item=is_item))
        return self.columns[-1]

    def padded(self, pad: PadArgument) -> set[str]:
        """The fields that are to be padded, and so are best left where they lie until then."""
        varying = (c for c in self.spanned if c.tensor and c.tensor.varying_axes and not c.is_item)
        names = () if pad is False else (self.names[column.root] for column in varying)
        return {name for name in names if is_chosen(name, pad)}

    @staticmethod
    def batches(columns: Batch, bounds: Sequence[int], pad: PadArgument) -> list[Batch]:
        """Cut what `Gather.finish` gave into batches, and pad them."""
        if pad is False:
            return split_batch(columns, bounds)
        parts = {
            name: column if isinstance(column, Measured) else split_column(column, bounds)
            for name, column in columns.items()
        }
        return pad_columns(parts, pad)


class Gather:
    """One read in progress. Format kernels take its `address` as their table.

    Finish it before this thread begins another: they share scratch space.
    """

    __slots__ = (
        "_count",
        "_early",
        "_entries",
        "_layout",
        "_scratch",
        "_shapes",
        "_words",
        "address",
        "held",
    )

    def __init__(self, layout: Layout, count: int) -> None:
        self._layout, self._count = layout, count
        self.held: list[object] = []  # whatever must stay alive until the spans have been copied
        table = layout.table.copy()
        self.address = address_of(table)
        self._words = words = table.data
        self._scratch, start = _scratch(layout.scratch_size.for_rows(count))
        words[SCRATCH_START] = words[SCRATCH] = start + WORD  # varints are read from their end
        words[SCRATCH_END] = start + len(self._scratch)
        self._entries: list[Any] = [None] * len(layout.columns)
        self._shapes: dict[int, Int64Array] = {}
        self._early: dict[int, Array] = {}
        for column in layout.dense:  # there may be thousands, so the pool is asked only if need be
            if count * column.fixed_bytes < buffers.SMALLEST_POOLED:
                out = np.empty((count, *column.shape), column.dtype)
            else:
                out = buffers.empty((count, *column.shape), column.dtype)
                words[column.base + STREAMS] = should_stream(out.nbytes)
            self._entries[column.number], words[column.base + ENTRIES] = out, address_of(out)
        for column in layout.spanned:
            capacity = column.capacity.for_rows(count) if column.is_item else count
            shape, dtype = (column.shape, column.dtype) if column.is_small_item else ((2,), INT64)
            self._entries[column.number] = entries = buffers.empty((capacity, *shape), dtype)
            words[column.base + ENTRIES] = address_of(entries)
            words[column.base + CAPACITY] = capacity
            words[column.base + USED] = 0 if column.is_item else count
            if column.needs_shapes:
                self._shapes[column.number] = shapes = buffers.empty(
                    (capacity, len(column.shape)), INT64
                )
                words[column.base + SHAPES] = address_of(shapes)

    @property
    def fault(self) -> Fault:
        """After a failed kernel call."""
        words, layout = self._words, self._layout
        field = layout.names[layout.columns[words[COLUMN]].root] if layout.columns else ""
        return Fault(words[POSITION], field, words[FOUND], words[EXPECTED])

    def ask_for_more_room(self, status: int) -> None:
        """After a status in OUT_OF_ROOM: the layout's later Gathers get what this one lacked."""
        layout, needed, is_scratch = self._layout, self._words[FOUND], status == kernels.NO_SCRATCH
        if needed * (1 if is_scratch else kernels.SPAN) > MAX_BATCH_BYTES:
            raise LimitError(f"this read needs more than the limit of {MAX_BATCH_BYTES} bytes.")
        lacking = layout.columns[self._words[COLUMN]].capacity
        (layout.scratch_size if is_scratch else lacking).grow(needed, self._count)

    def problem(self, status: int, *, is_raw: bool) -> str:
        """Word a status that all formats share. Only a field that `is_raw` could change dtype."""
        _, _, found, expected = self.fault
        field = self._layout.columns[self._words[COLUMN]].field
        if status == kernels.MISSING:
            return f"the value is missing (null). {default_needed(field)}"
        if status == kernels.WRONG_SHAPE:
            shape = tuple(load_word(found, axis) for axis in range(expected))
            return f"the shape {shape} does not fit {field}. Declare None for axes that vary."
        assert isinstance(field, Tensor)
        if expected == kernels.VARIES and not field.varying_axes:
            expected = field.fixed_size
        return _wrong_size(field, found, None if expected == kernels.VARIES else expected, is_raw)

    def copy_early(self, left: Container[str]) -> None:
        """Have arrays copied as they are put, while their record is still in the CPU's cache.

        Their room is a guess, and `finish` copies them again if it was a bad one. Fields that are
        named in `left` stay where they lie.
        """
        room = min(MAX_EARLY_BYTES, allowance.remaining())
        for column in self._layout.spanned:
            size = int(EARLY_MARGIN * column.last_bytes_per_row * self._count)
            is_wanted = self._layout.names[column.root] not in left
            if is_wanted and buffers.SMALLEST_POOLED <= size <= room:
                # A guess must not count as what the read needed, so `finish` charges for it.
                shape, room = (size // column.dtype.itemsize,), room - size
                values = buffers.empty(shape, column.dtype, is_scratch=True)
                self._early[column.number] = values
                self._set_values(column, values)
                self._words[column.base + EARLY_BYTES] = values.nbytes

    def _set_values(self, column: Column, values: Array) -> None:
        self._words[column.base + VALUES] = address_of(values)
        self._words[column.base + STREAMS] = should_stream(values.nbytes)

    def only_measure(self) -> None:
        """Promise to call `lengths`, and not `finish`."""
        self._words[IS_MEASURING] = 1

    def only_slice(self, slices: Int64Array) -> None:
        """Promise to call `sliced` with these, and not `finish`."""
        self._words[SLICES] = address_of(slices)

    def sliced(self, slices: Int64Array, wanted: Mapping[str, Any]) -> Batch:
        """Copy a stretch of each value. Every field is a Tensor whose first axis alone varies."""
        fields = ((self._layout.names[c.root], c.tensor, c.number) for c in self._layout.roots)
        return {
            name: slice_spans(field, self._entries[number], slices, wanted[name].dtype)
            for name, field, number in fields
            if field
        }

    @property
    def is_measuring(self) -> bool:
        return bool(self._words[IS_MEASURING])

    def blame(self, position: int) -> None:
        """For a fault that Python found, and not a kernel."""
        self._words[POSITION] = position

    def spans(self) -> Int64Array:
        """The first field's (address, bytes) in each row."""
        spans: Int64Array = self._entries[0]
        return spans

    def lengths(self) -> Int64Array:
        """The first field's varying axis, items or bytes in each row, without copying values."""
        column = self._layout.roots[0]
        if column.needs_shapes:
            return self._shapes[0][:, column.shape.index(None)].copy()
        lengths: Int64Array = self._entries[0][:, 1] // column.fixed_bytes
        return lengths

    def finish(self, left: Container[str] = (), bounds: Sequence[int] = ()) -> Batch:
        """Copy what is still only a span, and give each field's column.

        Varying Tensor fields that are named in `left` stay where they lie, to be padded from
        there before this thread gathers again. They come as a Measured of these `bounds`.
        Bytes fields that are named there come as Views, to be decoded as promptly.
        """
        layout, words = self._layout, self._words
        if not layout.spanned:
            return dict(zip(layout.names, self._entries, strict=True))
        made: list[Any] = self._entries.copy()
        is_copying = False
        for column in layout.spanned:
            if column.is_small_item:  # copied, as the room that was made may be far too large
                made[column.number] = buffers.copy(made[column.number][: words[column.base + USED]])
            elif column.tensor is not None and layout.names[column.root] in left:
                spans, shapes = made[column.number], self._shapes.get(column.number)
                made[column.number] = Measured(column.tensor, spans, shapes, bounds, self)
            elif column.tensor is not None:
                made[column.number] = self._make_array(column)
                is_copying = True
        if is_copying:
            kernels.gather_spans(self.address)
        for column in reversed(layout.spanned):  # items come before the lists that hold them
            if column.tensor is None:
                spans = self._entries[column.number][: words[column.base + USED]]
                if isinstance(column.field, List):
                    made[column.number] = _make_lists(spans, made[column.number + 1])
                elif layout.names[column.root] in left:
                    made[column.number] = Views(spans, self)
                else:
                    made[column.number] = self._make_objects(column, spans)
        return {layout.names[column.root]: made[column.number] for column in layout.roots}

    def _make_array(self, column: Column) -> Any:
        words, base = self._words, column.base
        count, size = words[base + USED], words[base + TOTAL] // column.dtype.itemsize
        column.last_bytes_per_row = words[base + TOTAL] / max(self._count, 1)
        early = self._early.get(column.number)
        # A batch must not keep alive a block that is far larger than itself.
        if early is not None and words[base + EARLY_COUNT] == count and 2 * size >= len(early):
            values, words[base + VALUES] = early[:size], 0
            allowance.charge(values.nbytes)
        else:
            values = buffers.empty((size,), column.dtype)
            self._set_values(column, values)
        if None not in column.shape:
            return values.reshape(count, *column.shape)
        offsets = np.empty(count + 1, INT64)
        words[base + OFFSETS] = address_of(offsets)
        shapes = self._shapes[column.number][:count] if column.needs_shapes else None
        return Ragged.unchecked(values, offsets, shapes, column.shape)

    def _make_objects(self, column: Column, spans: Int64Array) -> list[Any]:
        objects, entry = make_objects(spans, is_text=isinstance(column.field, Text))
        if entry is None:
            if column.is_nullable and column.default is not None:
                for row in np.flatnonzero(spans[:, 0] == address_of(column.default)).tolist():
                    objects[row] = None
            return objects
        while column.is_item:  # climb to the row that holds this item
            column = self._layout.columns[column.number - 1]
            first, count = self._entries[column.number][: self._words[column.base + USED]].T
            entry = int(np.argmax((first <= entry) & (entry < first + count)))
        raise BadValueError("the text is not UTF-8. Declare it as rb.Bytes().", entry, column.root)


def _make_lists(spans: Int64Array, items: Any) -> Any:
    first, counts = spans.T
    offsets = offsets_of(counts)
    if ((first != offsets[:-1]) & (counts > 0)).any():  # rows were not put in order
        items = take_rows(items, runs(first, counts))
    return grouped(items, offsets)


def _scratch(size: int) -> tuple[Array, int]:
    """This thread's scratch space and its address. No value stays there after a read."""
    kept: tuple[Array, int] | None = getattr(_this_thread, "scratch", None)
    if kept is None or len(kept[0]) < size:
        if size > MAX_KEPT_SCRATCH_BYTES:
            memory = buffers.empty((size,), UINT8)
            return memory, address_of(memory)
        memory = np.empty(size, UINT8)
        _this_thread.scratch = kept = memory, address_of(memory)
    return kept


def _wrong_size(field: Tensor, nbytes: int, elements: int | None, is_raw: bool) -> str:
    itemsize = field.dtype.itemsize
    if elements is None:
        needs = f"a multiple of {field.fixed_size * itemsize} bytes"
        whole = field.fixed_size and nbytes % field.fixed_size == 0
        fitting = dtypes_that_fit(nbytes // field.fixed_size) if whole else []
    else:
        needs = f"{elements * itemsize} bytes for its {elements} values"
        fitting = dtypes_that_fit(nbytes, elements)
    counted = f" ({nbytes // itemsize} {field.dtype} values)" if nbytes % itemsize == 0 else ""
    remedy = f"These dtypes would fit: {', '.join(fitting)}. Or c" if fitting and is_raw else "C"
    return (
        f"found {nbytes} bytes{counted}, but {field} needs {needs}. "
        f"{remedy}orrect the shape in fields=, with None for an axis that varies."
    )
