"""The Python half of `kernels.ragged`: measuring ragged values, and making them dense.

It takes one field of many batches at once, since a small batch costs less than a Python call does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ragbag.batch import buffers
from ragbag.errors import SchemaError
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import WORD, address_of
from ragbag.kernels.ragged import ALL_SOUND, measure, pad_values
from ragbag.schema.dtypes import INT64, Array, Int64Array, convert

if TYPE_CHECKING:
    from ragbag.batch.ragged import Ragged


class Measured:
    """Ragged columns of NumPy parts and of one field. Raises unless the parts of each agree."""

    def __init__(self, columns: Sequence[Ragged]) -> None:
        self.field = field = columns[0].field
        self._values = [column.values for column in columns]
        offsets = [np.ascontiguousarray(column.offsets) for column in columns]
        counts, rank = [len(each) - 1 for each in offsets], len(field.shape)
        forms = {(v.ndim, o.ndim, o.dtype) for v, o in zip(self._values, offsets, strict=True)}
        if forms != {(1, 1, INT64)} or min(counts) < 0:
            raise _unsound("values and offsets must be 1-D, with n+1 int64 offsets")
        given = {column._shapes is not None for column in columns}
        if not field.varying_axes or (field.needs_shapes and False in given):
            raise _unsound("record_shape needs a None, and shapes if sizes do not imply them")

        self.bounds = [0, *itertools.accumulate(counts)]
        """The first record of each column, then the number of records."""
        self.shapes = np.empty((self.bounds[-1], rank), INT64)
        self.boxes = np.empty((len(columns), rank), INT64)
        """For each column, the smallest shape that holds its records."""
        if True in given:
            for column, start, count in zip(columns, self.bounds, counts, strict=False):
                if column.shapes.shape != (count, rank):
                    raise _unsound(f"shapes must be ({count}, {rank})")
                self.shapes[start : start + count] = column.shapes
        template = [VARIES if size is None else size for size in field.shape]
        sizes = [*map(len, self._values)]
        _held, places = _tables([*map(address_of, offsets)], sizes, self.bounds, template)
        offset_table, size_table, bound_table, template_table = places
        unsound = measure(
            offset_table,
            size_table,
            bound_table,
            len(columns),
            template_table,
            rank,
            address_of(self.shapes),
            int(True in given),
            address_of(self.boxes),
        )
        if unsound != ALL_SOUND:
            raise _unsound(
                "offsets must run from 0 to the number of values, and the size and shape of "
                f"record {unsound} must agree, and fit {field.shape}"
            )

    def join_records(self, starts: Int64Array, bounds: list[int]) -> None:
        """Take the records from each of `starts` on as one, along a first axis that alone varies.

        `bounds` gives the first joined record of each column.
        """
        joined = self.shapes[starts]
        joined[:, 0] = np.add.reduceat(self.shapes[:, 0], starts)
        self.shapes, self.bounds = joined, bounds

    def padded(self, boxes: list[list[int]], fill: Any) -> list[Array]:
        """One dense array for each column, with its records cut or filled to that column's box."""
        dtype, row_axis, fill_row = self._values[0].dtype, self.field.varying_axes[-1], None
        shapes = [
            (stop - start, *box)
            for (start, stop), box in zip(itertools.pairwise(self.bounds), boxes, strict=True)
        ]
        ends = [*itertools.accumulate(map(math.prod, shapes))]
        dense = buffers.empty(shapes[0] if len(shapes) == 1 else (ends[-1],), dtype)
        if type(fill) is not int or fill:
            filler = convert(np.asarray(fill), dtype, rounding=isinstance(fill, float))
            if dense.size and any(filler.tobytes()):
                fill_row = np.full(max(box[row_axis:] for box in boxes), filler)
        values = [*map(np.ascontiguousarray, self._values)]
        _held, places = _tables(
            [*map(address_of, values)], [*map(len, values)], self.bounds, [*itertools.chain(*boxes)]
        )
        value_table, size_table, bound_table, box_table = places
        pad_values(
            address_of(dense),
            value_table,
            size_table,
            bound_table,
            len(boxes),
            address_of(self.shapes),
            box_table,
            len(self.field.shape),
            row_axis,
            dtype.itemsize,
            0 if fill_row is None else address_of(fill_row),
        )
        if len(shapes) == 1:
            return [dense]
        spans = zip([0, *ends], ends, shapes, strict=False)
        return [dense[start:stop].reshape(shape) for start, stop, shape in spans]


def _tables(*tables: list[int]) -> tuple[Int64Array, list[int]]:
    """Lists of words in one array, which the caller must hold, and the address of each."""
    words = np.array([*itertools.chain(*tables)], INT64)
    sizes = [WORD * len(table) for table in tables[:-1]]
    return words, [*itertools.accumulate(sizes, initial=address_of(words))]


def _unsound(problem: str) -> SchemaError:
    return SchemaError(f"these parts do not make a Ragged: {problem}.")
