"""Encoders of the fields that are stored as bytes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from ragbag.audio.encode import encode_sound
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.images.encode import encode_image, field_of_picture, is_picture
from ragbag.schema import Audio, Field, Image
from ragbag.schema.dtypes import UINT8
from ragbag.schema.merge import widen
from ragbag.writing.encoders.base import ROW_BYTES, Encoder
from ragbag.writing.values import BYTES_TYPES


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
        return _end_to_end(b"".join(parts), parts), self.field

    def convert(self, column: Any) -> tuple[Any, Field]:
        values = _listed(column)
        try:
            self._parts = list(map(self.encode, values))
        except SchemaError:
            return super().convert(values)  # to find the row
        return self.take()


class TextEncoder(BytesEncoder):
    def convert(self, column: Any) -> tuple[Any, Field]:
        """ASCII text has a byte for each letter, so a whole column is encoded in one call."""
        values = _listed(column)
        try:
            if type(values) is list and (text := "".join(values)).isascii():
                return _end_to_end(text.encode(), values), self.field
            self._parts = list(map(str.encode, values))
        except (TypeError, UnicodeEncodeError):
            return super().convert(values)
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


def _listed(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column


def _end_to_end(data: bytes, parts: list[Any]) -> Ragged:
    offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
    return Ragged.unchecked(np.frombuffer(data, UINT8), offsets, None, (None,))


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
