"""Encoders of arrays and scalars."""

from __future__ import annotations

import io
import itertools
import math
from typing import Any

import numpy as np

from ragbag.batch.blobs import Blobs
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError
from ragbag.reader.decode import decoder
from ragbag.schema import Field, Shape, Tensor
from ragbag.schema.dtypes import Array
from ragbag.schema.fields import can_be_empty
from ragbag.schema.media import Media
from ragbag.schema.merge import widen
from ragbag.source import Request
from ragbag.writing.encoders.base import ROW_BYTES, Encoder, RunningTotal
from ragbag.writing.values import as_array, as_declared, is_empty_list, python_ints, python_numbers

MAX_REMEMBERED_SHAPES = 10_000
MAX_KEPT_BYTES = 64 * 2**20


class TensorEncoder(Encoder):
    field: Tensor

    def __init__(self, field: Tensor, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._dtype = field.dtype
        # Fresh memory is slow, so two buffers take turns: one is filled while the other is lent.
        self._data, self._lent = io.BytesIO(), io.BytesIO()
        self._shapes: list[tuple[int, ...]] = []
        self._elements = RunningTotal(math.prod)
        self._good_shapes: set[tuple[int, ...]] = set()

    def add(self, value: Any) -> int:
        if type(value) is not np.ndarray or value.dtype is not self._dtype:
            value = self._as_array(value)
        shape = value.shape
        if shape not in self._good_shapes:
            self._check_shape(shape)
            self._good_shapes.add(shape)
        self._shapes.append(shape)
        try:
            return self._data.write(value)
        except ValueError:  # it is not contiguous
            return self._data.write(value.tobytes())

    def _as_array(self, value: Any) -> Array:
        field = self.field
        if value is None:
            self._default()
            return field.default_array()
        if is_empty_list(value) and field.shape:
            shape = [size or 0 for size in field.shape]
            if not (self.declared and can_be_empty(field)):
                shape[0] = 0
            return np.empty(shape, field.dtype)
        if self.declared:
            return as_declared(value, field)
        array = as_array(value)
        if array.dtype != field.dtype:
            raise self._wrong_type(f"dtype {array.dtype}")
        return array

    def _check_shape(self, shape: Shape) -> None:
        if not (self.field.fits(shape) if self.declared else len(shape) == len(self.field.shape)):
            raise self._wrong_type(f"shape {shape}")

    def truncate(self, count: int) -> None:
        del self._shapes[count:]
        self._data.seek(self._elements.of(self._shapes) * self._dtype.itemsize)

    def take(self) -> tuple[Any, Field]:
        field, count, size = self.field, len(self._shapes), self._data.tell()
        values = np.frombuffer(self._data.getbuffer()[:size], field.dtype)
        lent = self._data if size <= MAX_KEPT_BYTES else io.BytesIO()
        self._data, self._lent = _rewound(self._lent), lent
        shapes, self._shapes = self._shapes, []
        if len(self._good_shapes) > MAX_REMEMBERED_SHAPES:
            self._good_shapes.clear()
        if not field.varying_axes and set(shapes) <= {field.shape}:
            return values.reshape(count, *field.shape), field
        sizes = np.fromiter(itertools.chain.from_iterable(shapes), np.int64)
        sizes = sizes.reshape(count, len(field.shape))
        field = _widened_by(field, sizes)
        return Ragged.unchecked(values, offsets_of(sizes.prod(1)), sizes, field.shape), field

    def convert(self, column: Any) -> tuple[Any, Field]:
        if type(column) is list and (joined := self._joined(column)) is not None:
            column = joined
        if isinstance(column, Blobs) and isinstance(column.field, Media) and column.valid is None:
            column = _decoded(column)  # a transform has left these alone, but changed earlier ones
        if isinstance(column, Ragged):
            return self._convert_ragged(column.apply(to_numpy))
        if not hasattr(column, "dtype") or getattr(column.dtype, "kind", "") == "O":
            return super().convert(column)
        is_ready = type(column) is np.ndarray and column.dtype is self._dtype
        array = column if is_ready else as_array(column)
        self._check_shape(array.shape[1:])
        try:
            array = np.ascontiguousarray(array if is_ready else self._as_array(array))
        except BadValueError as error:
            error.row //= max(array[0].size, 1)
            raise
        if self.declared or array.shape[1:] == self.field.shape:
            return array, self.field
        return array, _widened_by(self.field, np.array([array.shape[1:]]))

    def _joined(self, rows: list[Any]) -> Any:
        """Python's own numbers, or flat lists of them, as one column. None for anything else."""
        if not self.field.shape:
            return python_numbers(rows, self._dtype, declared=self.declared)
        if len(self.field.shape) > 1 or set(map(type, rows)) != {list}:
            return None
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        takes_ints = self.declared or self._dtype == np.int64
        values = python_ints(rows, offsets) if takes_ints else None
        if values is None:
            numbers = list(itertools.chain.from_iterable(rows))
            values = python_numbers(numbers, self._dtype, declared=self.declared)
        if values is None:
            return None
        if (np.diff(offsets) == offsets[1]).all():
            return values.reshape(len(rows), -1)
        return Ragged.unchecked(values, offsets, None, (None,))

    def _convert_ragged(self, column: Ragged) -> tuple[Any, Field]:
        shapes, field = column.measure(), self.field
        if len(column.record_shape) != len(field.shape):
            raise self._wrong_type(column.field)
        if not self.declared:
            field = widen(field, column.field) or field  # type: ignore[assignment]
        for axis, size in enumerate(field.shape):
            if size is not None and (wrong := shapes[:, axis] != size).any():
                error = self._wrong_type(f"shape {tuple(shapes[wrong.argmax()].tolist())}")
                raise BadValueError(str(error), int(wrong.argmax()))
        try:
            values = np.ascontiguousarray(self._as_array(column.values))
        except BadValueError as error:
            error.row = row_holding(column.offsets, error.row)
            raise
        if not field.varying_axes:
            return values.reshape(len(column), *field.shape), field
        offsets = np.ascontiguousarray(column.offsets)
        return Ragged.unchecked(values, offsets, shapes, field.shape), field


class ScalarEncoder(TensorEncoder):
    """Scalars cannot change, so they wait as they are and NumPy converts them all at once."""

    def __init__(self, field: Tensor, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        dtype = field.dtype
        self._scalars: list[Any] = []
        self._numpy_type = dtype.type
        # Python's own scalars need no closer look while they lie within these bounds.
        self._python_type: type | None = None
        self._low = self._high = 0.0
        if dtype.kind in "iu" and (declared or dtype == np.int64):
            self._python_type, self._low, self._high = int, np.iinfo(dtype).min, np.iinfo(dtype).max
        elif dtype == np.float64 or (declared and dtype in (np.float16, np.float32)):
            self._python_type, self._high = float, float(np.finfo(dtype).max)
            self._low = -self._high
        elif dtype.kind == "b":
            self._python_type, self._high = bool, 1

    def add(self, value: Any) -> int:
        kind = type(value)
        if kind is not self._numpy_type and not (
            kind is self._python_type and self._low <= value <= self._high
        ):
            if kind is not np.ndarray or value.dtype is not self._dtype or value.ndim:
                value = self._as_array(value)
                self._check_shape(value.shape)
            value = value[()]
        self._scalars.append(value)
        return ROW_BYTES

    def truncate(self, count: int) -> None:
        del self._scalars[count:]

    def take(self) -> tuple[Any, Field]:
        scalars, self._scalars = self._scalars, []
        return np.fromiter(scalars, self._dtype, len(scalars)), self.field


def _decoded(files: Blobs) -> Any:
    decode = decoder(files.field, files.field.storage)
    assert decode is not None
    return decode(list(files), Request.for_batch(np.arange(len(files))))


def _rewound(buffer: io.BytesIO) -> io.BytesIO:
    """The buffer, to be written over; or a new one if an array still views it."""
    try:
        buffer.write(b"")
    except BufferError:
        return io.BytesIO()
    buffer.seek(0)
    return buffer


def _widened_by(field: Tensor, shapes: Array) -> Tensor:
    """The field with None for each axis in which one of these shapes differs from it."""
    pairs = zip(field.shape, shapes.T, strict=True)
    shape = tuple(
        size if size is not None and (seen == size).all() else None for size, seen in pairs
    )
    return field if shape == field.shape else field.replace(shape=shape)
