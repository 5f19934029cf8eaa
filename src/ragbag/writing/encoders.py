"""One encoder for each field checks its values and collects them into a flat column.

A flat column is an array, a Ragged (of uint8 for bytes and text) or a Nested of those.
"""

from __future__ import annotations

import abc
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from ragbag.batch.flat import empty_lists
from ragbag.batch.nested import Nested, rows_of
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError, SchemaError
from ragbag.images.encode import encode_image, field_of_picture, is_picture
from ragbag.schema import Bytes, Field, Image, Json, List, Shape, Tensor, Text, Video
from ragbag.schema.dtypes import Array, convert
from ragbag.schema.fields import UNTYPED, can_be_empty
from ragbag.schema.merge import widen
from ragbag.writing.values import BYTES_TYPES, as_array, as_declared, field_of_value, is_empty_list

UINT8 = np.dtype(np.uint8)
ROW_BYTES = 8

# Python scalars that `struct` converts just as the rules ask, and far faster than NumPy.
_PACKERS: dict[tuple[type, str], Callable[[Any], bytes]] = {
    (int, "int64"): struct.Struct("<q").pack,
    (float, "float64"): struct.Struct("<d").pack,
    (bool, "bool"): struct.Struct("?").pack,
}
_DECLARED_PACKERS: dict[tuple[type, str], Callable[[Any], bytes]] = {
    **_PACKERS,
    (float, "float32"): struct.Struct("<f").pack,
    (int, "int32"): struct.Struct("<i").pack,
}


class Encoder(abc.ABC):
    def __init__(self, field: Field, *, declared: bool) -> None:
        self.field, self.declared = field, declared

    @abc.abstractmethod
    def add(self, value: Any) -> int:
        """Check and copy one value. Returns about how many bytes it takes."""

    @abc.abstractmethod
    def truncate(self, count: int) -> None:
        """Forget all but the first `count` values."""

    @abc.abstractmethod
    def take(self) -> tuple[Any, Field]:
        """The values added since the last call, and the narrowest field that they allow."""

    def convert(self, column: Any) -> tuple[Any, Field]:
        """`take` for a whole column. The result may share memory with it."""
        for row, value in enumerate(rows_of(column)):
            try:
                self.add(value)
            except SchemaError as error:
                raise BadValueError(str(error), row) from None
        return self.take()

    def _default(self) -> Any:
        if self.field.default is None:
            raise BadValueError("the value is missing. Give it, or declare the field a default=.")
        return self.field.default

    def _wrong_type(self, found: object) -> BadValueError:
        source = "declared" if self.declared else "earlier records have"
        return BadValueError(
            f"{source} {self.field}, but found {found}. Convert the value, or declare the type "
            "that you want in fields=."
        )


class TensorEncoder(Encoder):
    field: Tensor

    def __init__(self, field: Tensor, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._dtype = field.dtype
        self._parts: list[bytes] = []
        self._shapes: list[tuple[int, ...]] = []
        self._last_shape: tuple[int, ...] | None = None
        packers = (_DECLARED_PACKERS if declared else _PACKERS) if not field.shape else {}
        self._packers = {
            kind: pack for (kind, name), pack in packers.items() if name == field.dtype.name
        }
        if not field.shape:
            self._packers[field.dtype.type] = np.generic.tobytes

    def add(self, value: Any) -> int:
        if type(value) is not np.ndarray or value.dtype is not self._dtype:
            if pack := self._packers.get(type(value)):
                try:
                    self._parts.append(pack(value))
                    return ROW_BYTES
                except (struct.error, OverflowError):
                    pass  # the general way says what is wrong
            value = self._as_array(value)
        shape = value.shape
        if shape != self._last_shape:
            self._check_shape(shape)
            self._last_shape = shape
        data = value.tobytes()
        self._parts.append(data)
        if shape:
            self._shapes.append(shape)
        return len(data)

    def _as_array(self, value: Any) -> Array:
        field = self.field
        if value is None:
            self._default()
            return field.default_array()
        if is_empty_list(value) and field.shape:
            shape = [size or 0 for size in field.shape]
            return np.empty(
                shape if self.declared and can_be_empty(field) else [0, *shape[1:]], field.dtype
            )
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
        del self._parts[count:], self._shapes[count:]

    def take(self) -> tuple[Any, Field]:
        field, count = self.field, len(self._parts)
        values = np.frombuffer(b"".join(self._parts), field.dtype)
        shapes, self._parts, self._shapes = self._shapes, [], []
        if not field.varying_axes and set(shapes) <= {field.shape}:
            return values.reshape(count, *field.shape), field  # type: ignore[arg-type]
        sizes = np.array(shapes, np.int64).reshape(count, len(field.shape))
        field = _widened_by(field, sizes)
        return Ragged.unchecked(values, offsets_of(sizes.prod(1)), sizes, field.shape), field

    def convert(self, column: Any) -> tuple[Any, Field]:
        if isinstance(column, Ragged):
            return self._convert_ragged(column.apply(to_numpy))
        if not hasattr(column, "dtype") or getattr(column.dtype, "kind", "") == "O":
            return super().convert(column)
        array = as_array(column)
        self._check_shape(array.shape[1:])
        try:
            array = np.ascontiguousarray(self._as_array(array))
        except BadValueError as error:
            error.row //= max(array[0].size, 1)
            raise
        return array, _widened_by(self.field, np.array([array.shape[1:]]))

    def _convert_ragged(self, column: Ragged) -> tuple[Any, Field]:
        shapes, field = column.measure()[0], self.field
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
            return values.reshape(len(column), *field.shape), field  # type: ignore[arg-type]
        return Ragged.unchecked(
            values, np.ascontiguousarray(column.offsets), shapes, field.shape
        ), field


def _widened_by(field: Tensor, shapes: Array) -> Tensor:
    pairs = zip(field.shape, shapes.T, strict=True)
    shape = tuple(
        size if size is not None and (seen == size).all() else None for size, seen in pairs
    )
    return field if shape == field.shape else field.replace(shape=shape)


class BytesEncoder(Encoder):
    def __init__(self, field: Field, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._parts: list[bytes] = []

    def add(self, value: Any) -> int:
        data = self.encode(value)
        self._parts.append(data)
        return len(data) + ROW_BYTES

    def encode(self, value: Any) -> bytes:
        if isinstance(value, BYTES_TYPES):
            return bytes(value)
        if value is None:
            return bytes(self._default())
        if (
            self.declared
            and isinstance(value, np.ndarray)
            and (value.dtype, value.ndim) == (UINT8, 1)
        ):
            return value.tobytes()
        raise self._wrong_type(type(value).__name__)

    def truncate(self, count: int) -> None:
        del self._parts[count:]

    def take(self) -> tuple[Any, Field]:
        parts, self._parts = self._parts, []
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        return Ragged.unchecked(
            np.frombuffer(b"".join(parts), UINT8), offsets, None, (None,)
        ), self.field

    def convert(self, column: Any) -> tuple[Any, Field]:
        values = column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column
        try:
            self._parts = list(map(self.encode, values))
        except SchemaError:
            return super().convert(values)  # to find the row
        return self.take()


class TextEncoder(BytesEncoder):
    def encode(self, value: Any) -> bytes:
        if not isinstance(value, str):
            if value is not None:
                raise self._wrong_type(type(value).__name__)
            value = self._default()
        try:
            return str.encode(value)
        except UnicodeEncodeError as error:
            raise BadValueError(f"{error}. Clean the text, or store it as rb.Bytes().") from None


class JsonEncoder(BytesEncoder):
    def encode(self, value: Any) -> bytes:
        try:
            text = json.dumps(value, separators=(",", ":"))
            _check_keys(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadValueError(
                f"it cannot be stored as JSON ({error}). Give each array a field of its own."
            ) from None
        return text.encode()


class ImageEncoder(BytesEncoder):
    field: Image

    def encode(self, value: Any) -> bytes:
        if not self.declared and is_picture(value):
            self.field = cast(Image, widen(self.field, field_of_picture(value)) or self.field)
        return encode_image(self.field, self._default() if value is None else value)


def _check_keys(value: Any) -> None:
    """JSON would turn other keys into strings without a word."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("keys must be strings")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Mapping | list | tuple):
                _check_keys(item)


class ListEncoder(Encoder):
    field: List

    def __init__(self, field: List, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._items = make_encoder(field.item, declared=declared)
        self._counts: list[int] = []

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
        self._items.truncate(sum(self._counts))

    def take(self) -> tuple[Any, Field]:
        offsets, self._counts = offsets_of(self._counts), []
        items, item = self._items.take()
        return Nested(items, offsets), self.field.replace(item=item)

    def convert(self, column: Any) -> tuple[Any, Field]:
        if not isinstance(column, Nested):
            return super().convert(column)
        offsets = convert(np.ascontiguousarray(to_numpy(column.offsets)), np.dtype(np.int64))
        Ragged(np.broadcast_to(UINT8.type(0), len(column.items)), offsets)  # checks the offsets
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


class UntypedEncoder(Encoder):
    """Counts empty lists until a value shows the type, and then hands over to its encoder."""

    def __init__(self, field: Field, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._empty_lists = 0
        self._typed: Encoder | None = None

    def add(self, value: Any) -> int:
        if self._typed is None:
            if is_empty_list(value):
                self._empty_lists += 1
                return ROW_BYTES
            if value is None:
                self._default()
            found = field_of_value(value)
            field = widen(UNTYPED, found)
            if field is None:
                raise self._wrong_type(found)
            self._typed = make_encoder(field, declared=False)
            for _ in range(self._empty_lists):
                self._typed.add([])
        return self._typed.add(value)

    def truncate(self, count: int) -> None:
        if self._typed is not None:
            self._typed.truncate(count)
        self._empty_lists = min(count, self._empty_lists)

    def take(self) -> tuple[Any, Field]:
        if self._typed is not None:
            return self._typed.take()
        count, self._empty_lists = self._empty_lists, 0
        return empty_lists(UNTYPED, count), UNTYPED


def make_encoder(field: Field, *, declared: bool) -> Encoder:
    if field == UNTYPED:
        return UntypedEncoder(field, declared=declared)
    if isinstance(field, Tensor):
        return TensorEncoder(field, declared=declared)
    if isinstance(field, List):
        return (VideoEncoder if isinstance(field, Video) else ListEncoder)(field, declared=declared)
    kinds: dict[type[Field], type[BytesEncoder]] = {
        Bytes: BytesEncoder,
        Text: TextEncoder,
        Json: JsonEncoder,
        Image: ImageEncoder,
    }
    return kinds[type(field)](field, declared=declared)
