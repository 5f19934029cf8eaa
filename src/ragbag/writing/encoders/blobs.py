"""Encoders of the fields that are stored as bytes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, cast

import numpy as np

from ragbag.audio.encode import encode_sound
from ragbag.batch.blobs import Blobs
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.images.encode import encode_image, field_of_picture, is_picture
from ragbag.schema import Audio, Bytes, Field, Image, Text
from ragbag.schema.dtypes import UINT8
from ragbag.schema.fields import NULL_BYTES
from ragbag.schema.merge import widen
from ragbag.writing.encoders.base import ROW_BYTES, Encoder
from ragbag.writing.values import BYTES_TYPES

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_CONTAINERS = (dict, list, tuple)


class BytesEncoder(Encoder):
    def __init__(self, field: Field, *, declared: bool) -> None:
        super().__init__(field, declared=declared)
        self._parts: list[bytes] = []
        self._has_nulls = False

    def add(self, value: Any) -> int:
        data = self.encode(value)
        self._parts.append(data)
        return len(data) + ROW_BYTES

    def encode(self, value: Any) -> bytes:
        if isinstance(value, BYTES_TYPES):
            return bytes(value)
        if value is None:
            return self._null() if self.field.default is None else bytes(self.field.default)
        if (
            self.declared
            and isinstance(value, np.ndarray)
            and (value.dtype, value.ndim) == (UINT8, 1)
        ):
            return value.tobytes()
        raise self._wrong_type(type(value).__name__)

    def _null(self) -> bytes:
        self._has_nulls = True
        return NULL_BYTES

    def truncate(self, count: int) -> None:
        del self._parts[count:]

    def take(self) -> tuple[Any, Field]:
        parts, self._parts = self._parts, []
        valid = np.array([part is not NULL_BYTES for part in parts]) if self._has_nulls else None
        self._has_nulls = False
        return Blobs.joined(self.field, parts, None if np.all(valid) else valid), self.field

    def convert(self, column: Any) -> tuple[Any, Field]:
        if isinstance(column, Blobs) and self._is_encoded(column):
            return Blobs(self.field, column.data, column.valid), self.field
        is_array = isinstance(column, np.ndarray) and column.ndim == 1
        return self._convert_values(column.tolist() if is_array else column)

    def _is_encoded(self, column: Blobs) -> bool:
        """Whether its bytes are what this would make of its values."""
        keeps_nulls = self.field.default is None and isinstance(self.field, Bytes | Text)
        return type(column.field) is type(self.field) and (column.valid is None or keeps_nulls)

    def _convert_values(self, values: Any) -> tuple[Any, Field]:
        try:
            self._parts = list(map(self.encode, values))
        except SchemaError:
            return super().convert(values)  # to find the row
        return self.take()


class TextEncoder(BytesEncoder):
    def _convert_values(self, values: Any) -> tuple[Any, Field]:
        """ASCII text has a byte for each letter, so a whole column is encoded in one call."""
        try:
            if type(values) is list and (text := "".join(values)).isascii():
                offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
                return Blobs.of(self.field, text.encode(), offsets), self.field
            self._parts = list(map(str.encode, values))
        except (TypeError, UnicodeEncodeError):
            return super()._convert_values(values)
        return self.take()

    def add(self, value: Any) -> int:
        data = value.encode() if type(value) is str and value.isascii() else self.encode(value)
        self._parts.append(data)
        return len(data) + ROW_BYTES

    def encode(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.item()
        if not isinstance(value, str):
            if value is not None:
                raise self._wrong_type(type(value).__name__)
            if self.field.default is None:
                return self._null()
            value = self.field.default
        try:
            return str.encode(value)
        except UnicodeEncodeError as error:
            raise BadValueError(f"{error}. Clean the text, or store it as rb.Bytes().") from None


class JsonEncoder(BytesEncoder):
    def _convert_values(self, values: Any) -> tuple[Any, Field]:
        return super()._convert_values(_as_lists(values))

    def encode(self, value: Any) -> bytes:
        try:
            text = _to_json(value)
            _check_keys(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadValueError(
                f"it cannot be stored as JSON ({error}). Convert that part, or give it a field of "
                "its own."
            ) from None
        return text.encode()


class ImageEncoder(BytesEncoder):
    field: Image

    def convert(self, column: Any) -> tuple[Any, Field]:
        if isinstance(column, Blobs) and not self.declared:
            self.field = cast(Image, widen(self.field, column.field) or self.field)
        return super().convert(column)

    def _is_encoded(self, column: Blobs) -> bool:
        return not self.field.rewrites_files and super()._is_encoded(column)

    def encode(self, value: Any) -> bytes:
        if not self.declared and is_picture(value):
            self.field = cast(Image, widen(self.field, field_of_picture(value)) or self.field)
        return encode_image(self.field, _file_or_value(self._default() if value is None else value))


class AudioEncoder(BytesEncoder):
    field: Audio

    def encode(self, value: Any) -> bytes:
        return encode_sound(self.field, _file_or_value(self._default() if value is None else value))


def _file_or_value(value: Any) -> Any:
    """The bytes of a file that is given by its path or in any buffer."""
    if isinstance(value, os.PathLike):
        try:
            return Path(value).read_bytes()
        except OSError as error:
            raise BadValueError(f"{place(value)} cannot be read ({error.strerror}).") from None
    return bytes(value) if isinstance(value, BYTES_TYPES) else value


def _as_lists(column: Any) -> Any:
    """A column of numbers as Python's own lists and numbers."""
    if isinstance(column, Nested):
        return list(Nested(_as_lists(column.items), column.offsets))
    if isinstance(column, Ragged):
        return [row.tolist() for row in column]
    return column.tolist() if isinstance(column, np.ndarray) else column


def _check_keys(value: Any) -> None:
    """JSON would turn other keys into strings without a word."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError("keys must be strings")
        value = value.values()
    elif not isinstance(value, _CONTAINERS):
        return
    for item in value:
        if isinstance(item, _CONTAINERS):
            _check_keys(item)
