"""`Blobs`: a column of values that are stored as bytes, as it is written."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.schema import Field, Json, Text
from ragbag.schema.dtypes import UINT8, Array
from ragbag.schema.fields import Nothing


@dataclasses.dataclass(frozen=True)
class Blobs:
    """The stored bytes of a Bytes, Text, Json or media field, with no object for each value."""

    field: Field
    data: Ragged
    """Of uint8."""

    valid: Array | None = None
    """False for each null. None if there are no nulls."""

    @classmethod
    def of(cls, field: Field, data: Any, offsets: Array, valid: Array | None = None) -> Blobs:
        return cls(
            field, Ragged.unchecked(np.frombuffer(data, UINT8), offsets, None, (None,)), valid
        )

    @classmethod
    def joined(cls, field: Field, parts: Sequence[Any], valid: Array | None = None) -> Blobs:
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        return cls.of(field, b"".join(parts), offsets_of(sizes), valid)

    @classmethod
    def nulls(cls, count: int) -> Blobs:
        """A column whose type is not known, as it has no value."""
        valid = np.zeros(count, bool) if count else None
        return cls.of(Nothing(), b"", np.zeros(count + 1, np.int64), valid)

    @property
    def nbytes(self) -> int:
        return int(self.data.values.nbytes + self.data.offsets.nbytes)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> Blobs:
        valid = None if self.valid is None or self.valid[rows].all() else self.valid[rows]
        return Blobs(self.field, self.data[rows], valid)

    def __iter__(self) -> Iterator[Any]:
        """The values as Python objects. Media stay encoded."""
        memory = self.data.values.data
        for row, (start, stop) in enumerate(itertools.pairwise(self.data.offsets.tolist())):
            if self.valid is not None and not self.valid[row]:
                yield None
            elif isinstance(self.field, Text | Json):
                text = str(memory[start:stop], "utf-8")
                yield json.loads(text) if isinstance(self.field, Json) else text
            else:
                yield bytes(memory[start:stop])
