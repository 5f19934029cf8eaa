"""Encoders of lists, and the choice of encoder, which they make for their items too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import ungrouped
from ragbag.batch.flat import empty_lists
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError
from ragbag.schema import Audio, Bytes, Field, Image, Json, List, Tensor, Text, Video
from ragbag.schema.dtypes import convert
from ragbag.schema.fields import UNTYPED, Nothing
from ragbag.schema.merge import widen
from ragbag.writing.encoders.base import ROW_BYTES, Encoder, RunningTotal
from ragbag.writing.encoders.blobs import (
    AudioEncoder,
    BytesEncoder,
    ImageEncoder,
    JsonEncoder,
    TextEncoder,
)
from ragbag.writing.encoders.tensors import ScalarEncoder, TensorEncoder
from ragbag.writing.values import BYTES_TYPES, field_of_value, is_empty_list


class ListEncoder(Encoder):
    field: List

    def __init__(self, field: List, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._items = make_encoder(field.item, declared=declared)
        self._counts: list[int] = []
        self._item_count = RunningTotal(int)

    def add(self, value: Any) -> int:
        if value is None:
            value = self._default()
        if (
            isinstance(value, (str, Mapping, *BYTES_TYPES))
            or not hasattr(value, "__iter__")
            or getattr(value, "ndim", 1) == 0
        ):
            raise self._wrong_type(type(value).__name__)
        sizes = list(map(self._items.add, value))
        self._counts.append(len(sizes))
        return sum(sizes) + ROW_BYTES

    def truncate(self, count: int) -> None:
        del self._counts[count:]
        self._items.truncate(self._item_count.of(self._counts))

    def take(self) -> tuple[Any, Field]:
        offsets, self._counts = offsets_of(self._counts), []
        items, item = self._items.take()
        return Nested(items, offsets), self.field.replace(item=item)

    def convert(self, column: Any) -> tuple[Any, Field]:
        if type(column) is list and set(map(type, column)) == {list}:
            column = Nested(*ungrouped(column))
        if not isinstance(column, Nested):
            return super().convert(column)
        offsets = convert(np.ascontiguousarray(to_numpy(column.offsets)), np.dtype(np.int64))
        Ragged(np.broadcast_to(np.uint8(0), len(column.items)), offsets)  # checks the offsets
        try:
            items, item = self._items.convert(column.items)
        except BadValueError as error:
            error.row = row_holding(offsets, error.row)
            raise
        return Nested(items, offsets), self.field.replace(item=item)


class VideoEncoder(ListEncoder):
    field: Video

    def add(self, value: Any) -> int:
        size = super().add(value)
        if self.field.frames not in (None, self._counts[-1]):
            raise self._wrong_type(f"{self._counts[-1]} frames")
        return size

    def convert(self, column: Any) -> tuple[Any, Field]:
        return Encoder.convert(self, column)  # record by record, so that the frames are counted


class UntypedEncoder(Encoder):
    """Counts empty lists, or None, until a value shows the type. Its encoder then takes over."""

    def __init__(self, field: Field, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._blank: list[Any] | None = [] if field == UNTYPED else None
        self._blanks = 0
        self._typed: Encoder | None = None
        self._is_settled = False

    def _is_blank(self, value: Any) -> bool:
        return value is None if self._blank is None else is_empty_list(value)

    def add(self, value: Any) -> int:
        if self._typed is None:
            if self._is_blank(value):
                self._blanks += 1
                return ROW_BYTES
            self._typed = make_encoder(self._field_for(value), declared=False)
            for _ in range(self._blanks):
                self._typed.add(self._blank)
        return self._typed.add(value)

    def _field_for(self, value: Any) -> Field:
        if value is None:
            self._default()
        found = field_of_value(value)
        if self._blank is not None and found == Json() and not isinstance(value, Mapping):
            found = List(found)
        field = widen(self.field, found)
        if field is None and self._blank is None:
            raise BadValueError(
                f"earlier records have None, which {found} cannot hold. Declare the field in "
                "fields=, with a default= or as rb.Json()."
            )
        if field is None:
            raise self._wrong_type(found)
        return field

    def convert(self, column: Any) -> tuple[Any, Field]:
        if self._typed is None and isinstance(column, Blobs) and column.field != Nothing():
            field = widen(self.field, column.field)
            self._typed = make_encoder(field, declared=False) if field else None
        if self._typed is None:
            return super().convert(column)
        converted = self._typed.convert(column)
        self._is_settled = True
        return converted

    def truncate(self, count: int) -> None:
        if count <= self._blanks and not self._is_settled:
            self._typed = None  # only a value that is now forgotten gave the type
        if self._typed is not None:
            self._typed.truncate(count)
        self._blanks = min(count, self._blanks)

    def take(self) -> tuple[Any, Field]:
        if self._typed is not None:
            self._is_settled = True
            return self._typed.take()
        count, self._blanks = self._blanks, 0
        column = Blobs.nulls(count) if self._blank is None else empty_lists(UNTYPED, count)
        return column, self.field


def make_encoder(field: Field, *, declared: bool) -> Encoder:
    if field in (UNTYPED, Nothing()):
        return UntypedEncoder(field, declared=declared)
    if isinstance(field, Tensor):
        return (TensorEncoder if field.shape else ScalarEncoder)(field, declared=declared)
    if isinstance(field, List):
        return (VideoEncoder if isinstance(field, Video) else ListEncoder)(field, declared=declared)
    kinds: dict[type[Field], type[BytesEncoder]] = {
        Bytes: BytesEncoder,
        Text: TextEncoder,
        Json: JsonEncoder,
        Image: ImageEncoder,
        Audio: AudioEncoder,
    }
    return kinds[type(field)](field, declared=declared)
