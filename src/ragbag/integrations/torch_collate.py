"""Teaches torch's stock DataLoader to batch ragbag's records. Importing it is all that it takes.

It relies on two private parts of torch: the table of collate functions, without which torch batches
records as it does any dict, and a constructor of shared memory, which saves one copy.
"""

from __future__ import annotations

import contextlib
import math
import operator
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ragbag.batch import buffers
from ragbag.batch.columns import Batch, ungrouped
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.batch.record import Record
from ragbag.batch.tensors import to_numpy, to_torch, why_not_numpy
from ragbag.errors import SchemaError, place
from ragbag.schema import Shape
from ragbag.schema.dtypes import DTYPES, DType, as_bits, is_supported, name_of

MAX_BYTES_BY_VALUE = 512 * 2**10
"""Up to this size a tensor leaves a worker faster through the pipe than in shared memory."""


def collate_records(records: Sequence[Record], *, collate_fn_map: Any = None) -> Batch:
    """Batch the records as they are now, so that edits made in a `collate_fn` are kept."""
    forms = getattr(records[0], "forms", {})
    batch = {} if get_worker_info() is None else _WorkerBatch()
    for name in records[0]:
        values = list(map(operator.itemgetter(name), records))
        form = forms.get(name)
        is_array = isinstance(values[0], np.ndarray | torch.Tensor)
        try:
            if isinstance(form, tuple) and is_array and values[0].ndim:
                batch[name] = _ragged(values, form).apply(to_torch)
            elif isinstance(form, list) and isinstance(values[0], list):
                batch[name] = _nested(values, *form).apply(to_torch)
            elif form is list and not is_array:
                batch[name] = values
            elif type(values[0]) is np.ndarray or _is_numpy_number(values[0]):
                batch[name] = _stack(values)
            else:
                batch[name] = default_collate(values)
        except ValueError as error:
            raise SchemaError(f"{place(field=name)}: cannot batch these values: {error}") from error
    return batch


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.generic) and is_supported(value.dtype)


def _stack(arrays: list[Any]) -> Any:
    """In a worker, a large batch is built where it must end up: in shared memory."""
    first = arrays[0]
    if first.nbytes * len(arrays) <= MAX_BYTES_BY_VALUE:
        return to_torch(np.array(arrays))
    shape = len(arrays), *first.shape
    dtype = np.result_type(*{array.dtype for array in arrays})
    if get_worker_info() is None:
        return to_torch(np.stack(arrays, out=buffers.empty(shape, dtype)))
    tensor = _shared_tensor(shape, dtype)
    np.stack(arrays, out=to_numpy(tensor))
    return tensor


def _shared_tensor(shape: tuple[int, ...], dtype: DType) -> Any:
    try:
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)  # type: ignore[no-untyped-call]
    except (AttributeError, TypeError):  # torch then copies the batch as it leaves the worker
        return to_torch(buffers.empty(shape, dtype))
    return to_torch(np.empty(0, dtype)).set_(storage).view(shape)


def _ragged(values: list[Any], shape: Shape) -> Ragged:
    arrays = [value if type(value) is np.ndarray else to_numpy(value) for value in values]
    if len(shape) == 1 and all(array.ndim == 1 for array in arrays):
        return Ragged.unchecked(
            np.concatenate(arrays), offsets_of(list(map(len, arrays))), None, shape
        )
    shapes = np.array([array.shape for array in arrays], np.int64)
    if shapes.shape[1] != len(shape):  # a collate_fn changed the rank
        return Ragged.from_arrays(arrays)
    kept = tuple(
        int(sizes[0]) if size is not None and (sizes == sizes[0]).all() else None
        for size, sizes in zip(shape, shapes.T, strict=True)
    )
    flat = np.concatenate(arrays, axis=None)
    return Ragged.unchecked(flat, offsets_of(shapes.prod(1)), shapes, kept)


def _nested(lists: list[list[Any]], form: Any, no_items: Any) -> Nested:
    items, offsets = ungrouped(lists)
    joined: Any
    if isinstance(form, list):
        joined = _nested(items, *form)
    elif form is None:
        joined = np.array(items) if items else no_items
    elif items:
        joined = _ragged(items, form)
    else:
        joined = Ragged(no_items, [0], np.empty((0, len(form))), record_shape=form)
    return Nested(joined, offsets)


class _WorkerBatch(dict[str, Any]):
    """A batch that pickles as a plain dict, with its small tensors sent by value."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        def pack(column: Any) -> Any:
            return column.apply(_pack) if isinstance(column, Ragged | Nested) else _pack(column)

        return dict, ([(name, pack(column)) for name, column in self.items()],)

    def __copy__(self) -> _WorkerBatch:
        return _WorkerBatch(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return pickle.loads(pickle.dumps(self))


class _ByValue:
    """Unpickles as the tensor that it wraps."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.array = to_numpy(tensor)

    def __reduce__(self) -> Any:
        array = self.array
        return _unpack, (as_bits(array).tobytes(), name_of(array.dtype), array.shape)


def _pack(value: Any) -> Any:
    is_on_host = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    if is_on_host and not why_not_numpy(value) and value.nbytes <= MAX_BYTES_BY_VALUE:
        return _ByValue(value)
    return value


def _unpack(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return to_torch(np.frombuffer(data, DTYPES[dtype]).reshape(shape).copy())


def _register() -> None:
    """Add `collate_records` to torch's table, and check that torch still consults that table."""
    probe = Record(values=np.zeros(1))
    probe.forms = {"values": (None,)}
    with contextlib.suppress(ImportError, TypeError):
        from torch.utils.data._utils.collate import default_collate_fn_map

        default_collate_fn_map[Record] = collate_records
        if isinstance(default_collate([probe])["values"], Ragged):
            return
    warnings.warn(
        f"ragbag cannot extend the default collate of torch {torch.__version__}, so torch's "
        "DataLoader batches records as it does any dict, and fails on fields that vary in shape. "
        f"Use rb.Loader, or give the DataLoader collate_fn={__name__}.collate_records.",
        stacklevel=2,
    )


_register()
