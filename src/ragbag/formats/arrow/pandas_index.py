"""A named index of pandas whose values are evenly spaced.

pandas stores no column for such an index, but only a note of its range in the schema's metadata.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.formats.arrow.columns import ArrowColumn, Step
from ragbag.formats.arrow.contents import DATA, LENGTH, NODE_WORDS, SIZE, Contents
from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.notes import NOT_UNDERSTOOD
from ragbag.kernels.memory import WORD, address_of
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Int64Array

RANGE = "pandas range"
"""The `type_name` of its column."""

COLUMN = ArrowColumn(Tensor("int64"), (Step(levels.VALUES, 0, WORD),), RANGE)


class RangeIndex(NamedTuple):
    name: str
    numbers: range

    def values(self, first: int, count: int) -> Int64Array:
        return self.numbers.start + self.numbers.step * np.arange(first, first + count)


def range_index_of(schema: Any, rows: int) -> RangeIndex | None:
    """Like pandas, this ignores a range of another length, which is a note of some other table."""
    with contextlib.suppress(*NOT_UNDERSTOOD, OverflowError):
        (note,) = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        numbers = range(*np.array([note["start"], note["stop"], note["step"]], np.int64).tolist())
        if note["name"] is not None and str(note["name"]) not in schema.names:
            return RangeIndex(str(note["name"]), numbers) if len(numbers) == rows else None
    return None


def with_index(contents: Contents, index: RangeIndex | None, first: int = 0) -> Contents:
    """The contents, which begin at their file's record `first`, with the index as a column."""
    if index is None:
        return contents
    starts = offsets_of(contents.rows)
    values = index.values(first, int(starts[-1]))
    nodes = np.zeros((len(contents.rows), 1, NODE_WORDS), np.int64)
    nodes[:, 0, LENGTH], nodes[:, 0, SIZE] = contents.rows, WORD * contents.rows
    nodes[:, 0, DATA] = address_of(values) - address_of(contents.data) + WORD * starts[:-1]
    column = dataclasses.replace(COLUMN, first_node=contents.nodes.shape[1])
    return dataclasses.replace(
        contents,
        columns=contents.columns | {index.name: column},
        nodes=np.concatenate([contents.nodes, nodes], axis=1),
        viewed=[*contents.viewed, values],
    )
