"""`Ragged`: a batch of arrays whose shapes differ."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.padding import Measured, check_sound, not_a_ragged
from ragbag.batch.tensors import as_tensor, is_tensor, load_torch, to_numpy, to_torch
from ragbag.errors import SchemaError, UsageError
from ragbag.kernels.gather import SPAN
from ragbag.kernels.memory import address_of
from ragbag.kernels.ragged import join_spans, note_spans, restart_offsets
from ragbag.schema import Shape, Tensor
from ragbag.schema.dtypes import INT64, Array, Int64Array, as_dtype, convert, is_supported
from ragbag.schema.fields import shared_tensor


class Ragged:
    """Arrays of one dtype and rank, end to end. Its parts are NumPy, torch or JAX arrays.

    Args:
        values: a 1-D array that holds each record in C order.
        offsets: where each record starts in `values`, and then where the last one ends.
        shapes: `(records, axes)`, the shape of each record. Needed if several axes vary.
        record_shape: has None for each axis that varies. It is `(None,)` by default, or follows
            from `shapes` if those are given.

    Examples:
        >>> ragged = rb.Ragged([1, 2, 3], [0, 2, 3])
        >>> ragged[0], ragged.lengths
        (array([1, 2]), array([2, 1]))
    """

    __slots__ = ("_shapes", "offsets", "record_shape", "values")

    values: Any
    offsets: Any
    record_shape: Shape
    _shapes: Any

    def __init__(
        self, values: Any, offsets: Any, shapes: Any = None, *, record_shape: Shape | None = None
    ) -> None:
        if isinstance(values, np.ma.MaskedArray):
            raise SchemaError("a Ragged would lose the mask of these values. Fill them first.")
        self.values = to_numpy(values)
        self.values = self.values.astype(as_dtype(self.values.dtype), copy=False)
        self.offsets = convert(to_numpy(offsets), np.dtype(np.int64))
        self._shapes = None if shapes is None else convert(to_numpy(shapes), np.dtype(np.int64))
        if record_shape is None:
            record_shape = (None,) if shapes is None else _common_shape(self._shapes)
        self.record_shape = tuple(record_shape)
        self.measure()
        if is_tensor(values):
            moved = self.to(values.device)
            self.values, self.offsets, self._shapes = values, moved.offsets, moved._shapes

    @classmethod
    def unchecked(cls, values: Any, offsets: Any, shapes: Any, record_shape: Shape) -> Ragged:
        """Assemble parts that are known to agree. `shapes` may be None if sizes imply them."""
        self = object.__new__(cls)
        self.values = values
        self.offsets = offsets
        self._shapes = shapes
        self.record_shape = record_shape
        return self

    @classmethod
    def from_arrays(cls, arrays: Iterable[Any], record_shape: Shape | None = None) -> Ragged:
        """Join arrays into a Ragged.

        Args:
            arrays: one for each record, all of one dtype and rank.
            record_shape: has None for each axis that varies. By default, those that differ do.

        Examples:
            >>> rb.Ragged.from_arrays([np.ones((2, 3)), np.ones((5, 3))]).record_shape
            (None, 3)
        """
        items = [item if type(item) is np.ndarray else to_numpy(item) for item in arrays]
        kinds = {(item.dtype, item.ndim) for item in items}
        if len(kinds) != 1 or items[0].ndim == 0:
            met = ", ".join(sorted(f"{rank}-d {dtype}" for dtype, rank in kinds)) or "no arrays"
            raise SchemaError(f"a Ragged needs arrays of one dtype and rank above 0; got {met}.")
        offsets = offsets_of([item.size for item in items])
        values = np.concatenate(items, axis=None)
        return cls(values, offsets, [item.shape for item in items], record_shape=record_shape)

    @property
    def field(self) -> Tensor:
        """The `rb.Tensor` that describes each record."""
        return shared_tensor(self.values.dtype, self.record_shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def shapes(self) -> Any:
        """`(n, ndim)`: the shape of each record."""
        if self._shapes is not None:
            return self._shapes
        lengths = self.lengths
        if len(self.record_shape) == 1:
            return lengths[:, None]
        sizes = [lengths if size is None else lengths * 0 + size for size in self.record_shape]
        library = load_torch() if is_tensor(lengths) else lengths.__array_namespace__()
        return library.stack(sizes, 1)

    @property
    def lengths(self) -> Any:
        """`(n,)`: the size of the one varying axis."""
        axis = self._varying_axis("lengths")
        if self._shapes is not None:
            return self._shapes[:, axis] + 0  # a contiguous copy, in any array library
        sizes = self.offsets[1:] - self.offsets[:-1]
        fixed = math.prod(size for size in self.record_shape if size is not None)
        return sizes if fixed == 1 else sizes // fixed

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        values, spans = self.values, itertools.pairwise(self.offsets.tolist())
        if len(self.record_shape) == 1:
            return iter([values[start:stop] for start, stop in spans])
        shaped = zip(spans, self.shapes.tolist(), strict=True)
        return iter([values[start:stop].reshape(shape) for (start, stop), shape in shaped])

    def __getitem__(self, key: Any) -> Any:
        """One record's array or, for a slice, mask or list of indices, a Ragged of those."""
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            return self.rows(start, max(start, stop))
        if isinstance(key, slice) or np.ndim(key):
            return self._take(np.arange(len(self))[key])
        row = range(len(self))[operator.index(key)]
        flat = self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]
        if self._shapes is not None:
            return flat.reshape(self._shapes[row].tolist())
        if len(self.record_shape) == 1:
            return flat
        return flat.reshape([-1 if size is None else size for size in self.record_shape])

    def rows(self, start: int, stop: int) -> Ragged:
        """The records from `start` to `stop`, sharing their values with this one."""
        offsets = self.offsets[start : stop + 1]
        first = int(offsets[0])
        shapes = None if self._shapes is None else self._shapes[start:stop]
        values = self.values[first : int(offsets[-1])]
        return Ragged.unchecked(values, offsets - first, shapes, self.record_shape)

    def _take(self, rows: Int64Array) -> Ragged:
        bounds = to_numpy(self.offsets)
        starts, sizes = bounds[rows], bounds[rows + 1] - bounds[rows]
        offsets = offsets_of(sizes)
        is_usual = type(self.values) is np.ndarray and self.offsets.dtype == INT64
        if is_usual and is_supported(self.dtype):  # whole records are copied, not each element
            measured = measure_columns([self])
            spans, values = measured.spans[rows], buffers.empty((int(offsets[-1]),), self.dtype)
            join_spans(address_of(spans), len(spans), address_of(values))
        else:
            values = self.values[runs(starts, sizes)]
        shapes = None if self._shapes is None else self._shapes[rows]
        return Ragged.unchecked(values, self._like(offsets), shapes, self.record_shape)

    def padded(self, fill: Any = 0, *, shape: Sequence[int] | None = None) -> Any:
        """One dense array, with each record at the start of its own row.

        Args:
            fill: the number that follows each record.
            shape: the shape of each row, to which larger records are cut. By default it is the
                smallest that holds every record.

        Examples:
            >>> rb.Ragged([1, 2, 3], [0, 2, 3]).padded(-1).tolist()
            [[1, 2], [3, -1]]
        """
        measured = measure_columns([self])
        box = measured.boxes[0].tolist() if shape is None else list(shape)
        if shape is None and getattr(self.values, "requires_grad", False):
            dense = self.values.new_full((len(self), *box), fill)
            return dense.masked_scatter(self.mask(), self.values)
        if not self.field.fits(tuple(box)) or min(box) < 0:
            raise UsageError(f"the shape {tuple(box)} does not fit records of {self.record_shape}.")
        return self._like(measured.padded([box], fill)[0])

    def box(self) -> tuple[int, ...]:
        """The smallest shape that holds every record."""
        shapes = to_numpy(self.shapes)
        return tuple(
            int(shapes[:, axis].max(initial=0)) if size is None else size
            for axis, size in enumerate(self.record_shape)
        )

    def mask(self) -> Any:
        """True where `padded()` holds real values. Fixed axes have size 1, so it broadcasts.

        Examples:
            >>> rb.Ragged([1, 2, 3], [0, 2, 3]).mask().tolist()
            [[True, True], [True, False]]
        """
        shapes, box = to_numpy(self.shapes), self.box()
        mask = np.ones((len(self),) + (1,) * len(box), bool)
        for axis in self.field.varying_axes:
            inside = np.arange(box[axis]) < shapes[:, axis, None]
            extents = [size if other == axis else 1 for other, size in enumerate(box)]
            mask = mask & inside.reshape(len(self), *extents)
        return self._like(mask)

    def apply(self, function: Callable[[Any], Any]) -> Ragged:
        """A Ragged with the same records in another array library, or on another device.

        Args:
            function: converts one array. It is called for the values, offsets and shapes.

        Examples:
            >>> import torch
            >>> rb.Ragged([1, 2, 3], [0, 2, 3]).apply(torch.from_numpy).offsets
            tensor([0, 2, 3])
        """
        shapes = None if self._shapes is None else function(self._shapes)
        values, offsets = function(self.values), function(self.offsets)
        return Ragged.unchecked(values, offsets, shapes, self.record_shape)

    def with_values(self, values: Any) -> Ragged:
        """The same records with other values.

        Args:
            values: a 1-D array that is as long as `self.values`, of any dtype.

        Examples:
            >>> ragged = rb.Ragged([1, 2, 3], [0, 2, 3])
            >>> ragged.with_values(ragged.values * 10)[0]
            array([10, 20])
        """
        if tuple(values.shape) != tuple(self.values.shape):
            raise SchemaError(f"expected {len(self.values)} values, found shape {values.shape}.")
        return Ragged.unchecked(values, self.offsets, self._shapes, self.record_shape)

    def to(self, *target: Any, **options: Any) -> Ragged:
        """As torch tensors, moved like `torch.Tensor.to`. A dtype applies to the values alone.

        Args:
            target: a device, a dtype or both.
            options: those of `torch.Tensor.to`, such as `non_blocking`.

        Examples:
            >>> rb.Ragged([1, 2, 3], [0, 2, 3]).to("cpu")[0]
            tensor([1, 2])
        """
        tensors = self._as_torch()
        values = tensors.values.to(*target, **options)
        non_blocking = options.get("non_blocking", False)
        offsets, shapes = (
            None if part is None else part.to(values.device, non_blocking=non_blocking)
            for part in (tensors.offsets, tensors._shapes)
        )
        return Ragged.unchecked(values, offsets, shapes, self.record_shape)

    def pin_memory(self) -> Ragged:
        """As torch tensors in pinned memory. torch's DataLoader calls this for `pin_memory=True`.

        Examples:
            >>> import torch
            >>> ragged = rb.Ragged([1, 2, 3], [0, 2, 3])
            >>> if torch.cuda.is_available():
            ...     ragged = ragged.pin_memory().to("cuda", non_blocking=True)
        """
        return self._as_torch().apply(lambda part: part.pin_memory())

    def to_jagged(self) -> Any:
        """A torch jagged tensor. The varying axis moves first, as torch needs.

        Examples:
            >>> rb.Ragged([1, 2, 3], [0, 2, 3]).to_jagged().unbind()
            (tensor([1, 2]), tensor([3]))
        """
        torch, tensors = load_torch(), self._as_torch()
        axis = self._varying_axis("to_jagged()")
        fixed = [size for size in self.record_shape if size is not None]
        lengths = tensors.lengths
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        if axis == 0 or not len(self):
            steps = tensors.values.reshape(int(offsets[-1]), *fixed)
        else:
            steps = torch.cat([record.movedim(axis, 0) for record in tensors])
        return torch.nested.nested_tensor_from_jagged(steps, offsets, max_seqlen=self.box()[axis])

    def measure(self) -> Int64Array:
        """The shapes of NumPy parts. Raises unless the parts agree: kernels rely on that."""
        return measure_columns([self]).shapes

    def _as_torch(self) -> Ragged:
        return self.apply(as_tensor)

    def _like(self, array: Array) -> Any:
        """Bring a NumPy result to the library and device of the values."""
        if isinstance(self.values, np.ndarray):
            return array
        if is_tensor(self.values):
            return to_torch(array).to(self.values.device)
        return self.values.__array_namespace__().asarray(array, device=self.values.device)

    def _varying_axis(self, purpose: str) -> int:
        if self.record_shape.count(None) != 1:
            raise UsageError(
                f"{purpose} needs one varying axis, but records have the shape "
                f"{self.record_shape}. Use .shapes, .padded() or .mask()."
            )
        return self.record_shape.index(None)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "a Ragged is not one array. Use .padded() with .lengths, .values with .offsets, "
            "or pad=True in the Loader."
        )

    def __repr__(self) -> str:
        return f"Ragged({len(self)} records, {self.values.dtype}, {self.record_shape})"


def measure_columns(columns: Sequence[Ragged]) -> Measured:
    """One field's Ragged in each of some batches. Raises unless the parts of each agree."""
    columns = [
        each if type(each.values) is np.ndarray else each.apply(to_numpy) for each in columns
    ]
    field = columns[0].field
    forms = {(each.values.ndim, each.offsets.ndim, each.offsets.dtype) for each in columns}
    if forms != {(1, 1, INT64)} or not all(len(each.offsets) for each in columns):
        raise not_a_ragged("values and offsets must be 1-D, with n+1 int64 offsets")
    given = {column._shapes is not None for column in columns}
    if not field.varying_axes or (field.needs_shapes and False in given):
        raise not_a_ragged("record_shape needs a None, and shapes if sizes do not imply them")

    bounds, rank = [0, *itertools.accumulate(map(len, columns))], len(field.shape)
    spans, held = np.empty((bounds[-1], 2), INT64), []
    shapes = np.empty((bounds[-1], rank), INT64) if True in given else None
    for column, start in zip(columns, bounds, strict=False):
        values = np.ascontiguousarray(column.values, field.dtype)  # in native byte order
        offsets = np.ascontiguousarray(column.offsets)
        count, target = len(offsets) - 1, address_of(spans) + SPAN * start
        given_values = address_of(values), len(values), values.itemsize
        check_sound(note_spans(*given_values, address_of(offsets), count, target), field)
        held.append(values)
        if shapes is not None:
            if column.shapes.shape != (count, rank):
                raise not_a_ragged(f"shapes must be ({count}, {rank})")
            shapes[start : start + count] = column.shapes
    return Measured(field, spans, shapes, bounds, held)


def split_ragged(column: Ragged, bounds: Sequence[int]) -> list[Ragged]:
    """`column.rows` between each pair of neighbouring `bounds`, with few calls for each."""
    offsets, pairs = column.offsets, itertools.pairwise(bounds)
    if len(bounds) <= 2 or type(offsets) is not np.ndarray or offsets.dtype != INT64:
        return [column.rows(start, stop) for start, stop in pairs]
    offsets, edges = np.ascontiguousarray(offsets), np.array(bounds, INT64)
    cuts, restarted = offsets[edges].tolist(), np.empty(len(offsets) + len(edges), INT64)
    restart_offsets(address_of(offsets), address_of(edges), len(edges) - 1, address_of(restarted))
    values, shapes = column.values, column._shapes
    return [
        Ragged.unchecked(
            values[cuts[part] : cuts[part + 1]],
            restarted[start + part : stop + part + 1],
            None if shapes is None else shapes[start:stop],
            column.record_shape,
        )
        for part, (start, stop) in enumerate(pairs)
    ]


def offsets_of(sizes: Sequence[int] | Int64Array) -> Int64Array:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def row_holding(offsets: Int64Array, item: int) -> int:
    return int(offsets.searchsorted(item, "right")) - 1


def runs(starts: Int64Array, counts: Int64Array) -> Int64Array:
    """The ranges of `counts` numbers from each of `starts`, end to end."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def _common_shape(shapes: Int64Array) -> Shape:
    """None for the axes that differ; if none does, for the first."""
    if shapes.ndim != 2:
        raise SchemaError(f"shapes must be (n, ndim), not {shapes.shape}.")
    common = [int(sizes[0]) if len(set(sizes.tolist())) == 1 else None for sizes in shapes.T]
    return tuple(common) if None in common else (None, *common[1:])
