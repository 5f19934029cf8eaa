"""The dtypes that ragbag stores, and conversions that never change a value silently."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ragbag.errors import BadValueError, SchemaError

Array: TypeAlias = npt.NDArray[Any]
Int64Array: TypeAlias = npt.NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]

NOT_NUMBERS = ("O", "S", "U", "T")
"""The kinds of dtype that hold objects or strings."""

UINT8, INT64 = np.dtype(np.uint8), np.dtype(np.int64)

_NUMPY_NAMES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

ITEMSIZES = {name: np.dtype(name).itemsize for name in _NUMPY_NAMES}
ITEMSIZES |= {"bfloat16": 2} | {f"float8_{bits}": 1 for bits in _FLOAT8S}

_NUMPY_DTYPES = {dtype: dtype for dtype in map(np.dtype, _NUMPY_NAMES)}


class _Dtypes(Mapping[str, DType]):
    """ml_dtypes can take longer to import than all the rest, so it waits until it is needed."""

    def __getitem__(self, name: str) -> DType:
        if name not in ITEMSIZES:
            raise KeyError(name)
        if name not in _NUMPY_NAMES:
            importlib.import_module("ml_dtypes")  # which teaches NumPy the names
        return np.dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(ITEMSIZES)

    def __len__(self) -> int:
        return len(ITEMSIZES)


DTYPES = _Dtypes()


def is_ml_dtype(dtype: DType) -> bool:
    """Whether NumPy knows it only through ml_dtypes."""
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(spec: Any) -> DType:
    """The supported, native-endian dtype that a name, a NumPy type or a torch dtype stands for."""
    if isinstance(spec, np.dtype) and spec in _NUMPY_DTYPES:  # a dtype's name is slow to get
        return _NUMPY_DTYPES[spec]
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in ITEMSIZES:
        return DTYPES[spec]
    try:
        if spec is not None:  # NumPy would take None for float64
            return DTYPES[np.dtype(spec).name]
    except (TypeError, KeyError, ValueError, SyntaxError):
        pass
    raise SchemaError(
        f"dtype {spec!r} is not supported. Use one of {', '.join(DTYPES)}; "
        "for strings use rb.Text() or rb.Bytes()."
    )


@functools.cache
def name_of(dtype: DType) -> str:
    """NumPy works a name out afresh each time, which takes microseconds."""
    return dtype.name


def is_supported(dtype: DType) -> bool:
    """Whether ragbag stores arrays of this dtype as they are."""
    return dtype.isnative and name_of(dtype) in ITEMSIZES


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "biu"


def common_dtype(first: DType, second: DType) -> DType:
    """The dtype that is likeliest to hold the values of both exactly."""
    common = np.promote_types(
        *(np.float32 if is_ml_dtype(each) else each for each in (first, second))
    )
    # NumPy joins uint64 and a signed type as floats, though few values need the top bit.
    return INT64 if is_integer(first) and is_integer(second) and common.kind == "f" else common


def _holds_all(narrow: DType, wide: DType) -> bool:
    """Whether every value converts exactly. NumPy's `can_cast` also allows int64 to float64."""
    rounds = narrow.kind in "iu" and narrow.itemsize == 8 and not is_integer(wide)
    is_plain = not (is_ml_dtype(narrow) or is_ml_dtype(wide))
    return is_plain and not rounds and narrow.kind in "biufc" and np.can_cast(narrow, wide)


def as_bits(array: Array) -> Array:
    """View ml_dtypes values as unsigned integers, which other libraries accept."""
    return array.view(f"uint{8 * array.itemsize}") if is_ml_dtype(array.dtype) else array


def convert(
    array: Array, dtype: DType, *, rounding: bool = False, empty: Callable[..., Array] = np.empty
) -> Array:
    """Convert exactly or, with `rounding`, to the nearest float. Overflow is always an error.

    A failure's `row` is the flat position of the first value that does not fit. `empty` gives the
    memory for a result that needs no check.
    """
    if array.dtype == dtype:
        return array
    if _holds_all(array.dtype, dtype) or _integers_fit(array, dtype):
        result = empty(array.shape, dtype)
        np.copyto(result, array, "unsafe")
        return result
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        wide = _widen(array)
        result = wide.astype(dtype)
        back = _widen(result)
        if rounding and not is_integer(dtype):
            wrong = (np.isfinite(wide) != np.isfinite(back)) | (np.isnan(wide) != np.isnan(back))
            if dtype.kind != "c":
                wrong |= wide.imag != 0
        else:
            # The way back catches lost precision; the direct comparison catches wrapping.
            wrong = (back.astype(wide.dtype) != wide) | (back != wide)
            wrong &= ~(np.isnan(wide) & np.isnan(back))
    if wrong.any():
        first = int(np.argmax(wrong))
        raise BadValueError(
            f"the {array.dtype} value {wide.flat[first]} does not fit {dtype} exactly. "
            "Declare a dtype that holds it, or convert it yourself with .astype().",
            first,
        )
    return result


def _integers_fit(array: Array, dtype: DType) -> bool:
    """Whether both are integers and the values are in range, which is quick to see."""
    if array.dtype.kind not in "iu" or dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(dtype)
    return limits.min <= int(array.min()) and int(array.max()) <= limits.max


def _widen(array: Array) -> Array:
    """The same values in a dtype that NumPy converts and compares with all the others."""
    return array.astype(np.float32) if is_ml_dtype(array.dtype) else array


def dtypes_that_fit(nbytes: int, elements: int | None = None) -> list[str]:
    """The dtypes of which `elements` values (or any whole number) take `nbytes`."""
    common = [*_NUMPY_NAMES, "bfloat16"]
    if elements is None:
        return [name for name in common if nbytes % ITEMSIZES[name] == 0]
    return [name for name in common if ITEMSIZES[name] * elements == nbytes]
