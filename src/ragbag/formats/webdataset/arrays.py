"""Members that are .npy files, for a field that is declared as a Tensor."""

from __future__ import annotations

import functools
import io
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.errors import BadValueError, for_each_row
from ragbag.formats.npy import array_in
from ragbag.reader.decode import Reading
from ragbag.schema import Bytes, Tensor
from ragbag.schema.dtypes import UINT8, Array, convert, is_supported
from ragbag.source import Request


def npy_reading(field: Tensor) -> Reading:
    default = None
    if field.default is not None:
        np.save(file := io.BytesIO(), field.default_array())
        default = file.getvalue()
    return Reading(field, Bytes(default=default), functools.partial(_parse_arrays, field))


def _parse_arrays(field: Tensor, files: list[bytes], request: Request) -> Any:
    arrays = list(for_each_row(functools.partial(_parse_array, field), files))
    if not field.varying_axes:
        return np.array(arrays, field.dtype).reshape(len(arrays), *field.shape)
    blank = np.zeros([size or 0 for size in field.shape], field.dtype)
    return Ragged.from_arrays(arrays or [blank], field.shape)[: len(arrays)]


def _parse_array(field: Tensor, file: bytes) -> Array:
    array = array_in(np.frombuffer(file, UINT8))
    dtype, sizes = array.dtype.newbyteorder("="), zip(field.shape, array.shape, strict=False)
    fits = array.ndim == len(field.shape) and all(size in (None, own) for size, own in sizes)
    if not (fits and is_supported(dtype)):
        raise BadValueError(
            f"it holds {dtype} of shape {array.shape}, which is not {field}. Declare None for "
            "axes that vary, or rb.Bytes()."
        )
    return convert(array.astype(dtype, copy=False), field.dtype)
