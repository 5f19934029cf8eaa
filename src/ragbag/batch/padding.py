"""The Python half of `kernels.ragged`: measuring ragged values, and making them dense.

A box is the shape to which every record of a batch is padded. One field of many batches is taken
at once, since a small batch costs less than a Python call does. `pad.py` chooses the boxes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.errors import SchemaError
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import WORD, address_of
from ragbag.kernels.output import should_stream
from ragbag.kernels.ragged import measure, pad_values
from ragbag.kernels.status import OK
from ragbag.schema import Tensor
from ragbag.schema.dtypes import INT64, Array, DType, Int64Array, convert


class Measured:
    """Where one field's values lie in some batches, and their shapes."""

    def __init__(
        self,
        field: Tensor,
        spans: Int64Array,
        shapes: Int64Array | None,
        bounds: Sequence[int],
        held: object,
    ) -> None:
        """`held` keeps the values alive. `shapes` may be None if sizes imply them."""
        self.field, self.spans, self._held = field, spans, held
        self.bounds = bounds
        """The first record of each batch, then the number of records."""

        rank = len(field.shape)
        self.shapes = np.empty((len(spans), rank), INT64) if shapes is None else shapes
        self.boxes = np.empty((len(bounds) - 1, rank), INT64)
        """For each batch, the smallest shape that holds its records."""

        template = [VARIES if size is None else size for size in field.shape]
        _words, (bound_table, template_table) = _tables(bounds, template)
        outcome = measure(
            address_of(spans),
            field.dtype.itemsize,
            bound_table,
            len(self.boxes),
            template_table,
            rank,
            address_of(self.shapes),
            int(shapes is not None),
            address_of(self.boxes),
        )
        check_sound(outcome, field)

    def join_records(self, starts: Int64Array, bounds: list[int]) -> None:
        """Take the records from each of `starts` on as one, along a first axis that alone varies.

        They must lie end to end. `bounds` gives the first joined record of each batch.
        """
        shapes, spans = self.shapes[starts], self.spans[starts]
        shapes[:, 0] = np.add.reduceat(self.shapes[:, 0], starts)
        spans[:, 1] = np.add.reduceat(self.spans[:, 1], starts)
        self.shapes, self.spans, self.bounds = shapes, spans, bounds

    def padded(self, boxes: list[list[int]], fill: Any, *, is_left: bool = False) -> list[Array]:
        """One dense array for each batch, with its records cut or filled to that batch's box."""
        dtype, row_axis, fill_row = self.field.dtype, self.field.varying_axes[-1], None
        batches = zip(itertools.pairwise(self.bounds), boxes, strict=True)
        dense = _empty_arrays([(stop - start, *box) for (start, stop), box in batches], dtype)
        if type(fill) is not int or fill:
            filler = convert(np.asarray(fill), dtype, rounding=isinstance(fill, float))
            if any(filler.tobytes()) and any(array.size for array in dense):
                fill_row = np.full(max(box[row_axis:] for box in boxes), filler)
        _words, (targets, bound_table, box_table) = _tables(
            [*map(address_of, dense)], self.bounds, [*itertools.chain(*boxes)]
        )
        pad_values(
            targets,
            address_of(self.spans),
            bound_table,
            len(boxes),
            address_of(self.shapes),
            box_table,
            len(self.field.shape),
            row_axis,
            dtype.itemsize,
            0 if fill_row is None else address_of(fill_row),
            is_left,
            should_stream(sum([array.nbytes for array in dense])),
        )
        return dense


def _empty_arrays(shapes: list[tuple[int, ...]], dtype: DType) -> list[Array]:
    """Parts of one array, as the unpadded batches of one read are."""
    if len(shapes) == 1:
        return [buffers.empty(shapes[0], dtype)]
    ends = [*itertools.accumulate(map(math.prod, shapes))]
    whole = buffers.empty((ends[-1],), dtype)
    parts = zip([0, *ends], ends, shapes, strict=False)
    return [whole[start:stop].reshape(shape) for start, stop, shape in parts]


def check_sound(outcome: tuple[int, int], field: Tensor) -> None:
    """Raise if a kernel has named a record whose size, offsets or shape disagree."""
    status, record = outcome
    if status != OK:
        raise not_a_ragged(
            "offsets must run from 0 to the number of values, and the size and shape of "
            f"record {record} must agree, and fit {field.shape}"
        )


def _tables(*tables: Sequence[int]) -> tuple[Int64Array, list[int]]:
    """Lists of words in one array, which the caller must hold, and the address of each."""
    words = np.array([*itertools.chain(*tables)], INT64)
    sizes = [WORD * len(table) for table in tables[:-1]]
    return words, [*itertools.accumulate(sizes, initial=address_of(words))]


def not_a_ragged(problem: str) -> SchemaError:
    return SchemaError(f"these parts do not make a Ragged: {problem}.")
