"""Arrays to and from torch, bit for bit. torch is imported only when a tensor is wanted."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from ragbag.errors import BadValueError, SchemaError, import_extra
from ragbag.schema.dtypes import DTYPES, Array, DType, as_bits, is_ml_dtype


@functools.cache
def load_torch() -> Any:
    return import_extra("torch", "torch")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_can_share(column: Any) -> bool:
    """Whether this is an array that `torch.from_numpy` takes as it is."""
    if type(column) is not np.ndarray or not column.flags.carray:
        return False
    return column.dtype.kind in "biufc" and not is_ml_dtype(column.dtype)


def to_torch(array: Array) -> Any:
    """A tensor that shares the array's memory, where torch can."""
    torch = load_torch()
    if not array.flags.carray:  # torch takes neither read-only arrays nor negative strides
        array = np.array(array, order="C")
    if not is_ml_dtype(array.dtype):
        return torch.from_numpy(array)
    if not hasattr(torch, array.dtype.name):
        raise SchemaError(
            f"torch has no {array.dtype}. Declare the field as float32 to convert it."
        )
    return torch.from_numpy(as_bits(array)).view(getattr(torch, array.dtype.name))


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> DType | None:
    return DTYPES.get(str(torch_dtype).removeprefix("torch."))


def why_not_numpy(tensor: Any) -> str | None:
    """What keeps a tensor from being a NumPy array, with the remedy. None if nothing does."""
    if tensor.is_nested:
        cause, remedy = "is nested", "Pass its parts as a list, with .unbind()"
    elif tensor.layout != load_torch().strided:
        cause, remedy = f"has the layout {tensor.layout}", "Convert it with .to_dense()"
    elif tensor.is_meta:
        cause, remedy = "is on the meta device", "Pass one that has values"
    elif tensor.is_quantized:
        cause, remedy = f"is {tensor.dtype}", "Convert it with .dequantize() or .int_repr()"
    elif _numpy_dtype(tensor.dtype) is None:
        cause = f"is {tensor.dtype}, which ragbag does not hold"
        remedy = "Convert it with .to(), or keep its bits with .view(torch.uint8)"
    else:
        return None
    return f"the torch tensor {cause}. {remedy}."


def to_numpy(value: Any) -> Array:
    """A NumPy array of the same dtype from a tensor on any device, or from anything array-like."""
    if isinstance(value, np.ndarray) or not is_tensor(value):
        return np.asarray(value)
    if obstacle := why_not_numpy(value):
        raise BadValueError(obstacle)
    dtype = np.dtype(_numpy_dtype(value.dtype))
    if is_ml_dtype(dtype):
        value = value.detach().view(getattr(load_torch(), f"uint{8 * dtype.itemsize}"))
    array: Array = value.numpy(force=True).view(dtype)
    return array


def as_tensor(value: Any) -> Any:
    return value if is_tensor(value) else to_torch(np.asarray(value))
