"""Checking what a Format's `index` gave, and storing it as a table of words and a Summary."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.errors import CorruptFileError, UsageError, place
from ragbag.kernels.crc import checksum, sampled_digest
from ragbag.kernels.memory import WORD
from ragbag.reader.format import Index, Spans, Strided
from ragbag.reader.index_cache import Emit
from ragbag.reader.kernels.spans import NO_VALUE
from ragbag.schema import List, Tensor
from ragbag.schema.dtypes import Array
from ragbag.schema.merge import check_names
from ragbag.schema.notation import format_field
from ragbag.storage.files import Summary

STEP_RECORDS = 2**20
REMEDY = "Fetch or write the file again."


def store_index(index: Index, data: Array, file: str, emit: Emit) -> Summary:
    """In the summary's "places", each field's tables are given by their offsets among the words."""
    check_names(index.places)
    counts = {
        each.count if isinstance(each, Strided) else len(each.starts)
        for each in index.places.values()
    }
    if len(counts) > 1:
        raise UsageError(f"{place(file)}: its format gave fields of {sorted(counts)} records.")
    writer = _Writer(data, file, emit)
    places = {name: writer.add(name, each) for name, each in index.places.items()}
    columns = {
        name: [format_field(each.field), index.type_names.get(name, "")]
        for name, each in index.places.items()
    }
    facts = {
        "columns": json.dumps(columns),
        "places": places,
        "nulls": writer.nulls,
        "metadata": index.metadata,
        "skipped": list(index.skipped),
    }
    digest = index.digest or f"{sampled_digest(data)}:{writer.crc}"
    return Summary(int(max(counts, default=0)), digest, len(data), facts)


class _Writer:
    def __init__(self, data: Array, file: str, emit: Emit) -> None:
        self._data, self._file, self._emit = data, file, emit
        self._size = self.crc = 0
        self.nulls: dict[str, list[int]] = {}

    def add(self, name: str, places: Spans | Strided) -> dict[str, Any]:
        if isinstance(places.field.storage, List):
            raise UsageError(f"{place(self._file, field=name)}: a format cannot index a List.")
        facts: dict[str, Any] = {}
        limit = len(self._data)
        if places.data is not None:
            start = self._size
            for piece in places.data if isinstance(places.data, Iterator) else [places.data]:
                self._write(piece if isinstance(piece, np.ndarray) else np.frombuffer(piece, "u1"))
            facts["data"] = [start, limit := self._size - start]
            self._write(np.zeros(-limit % WORD, np.uint8))
        if isinstance(places, Strided):
            return facts | self._strided(name, places, limit)
        return facts | self._spans(name, places, limit)

    def _strided(self, name: str, places: Strided, limit: int) -> dict[str, int]:
        field = places.field
        if not isinstance(field, Tensor) or field.varying_axes:
            raise UsageError(f"{place(self._file, field=name)}: Strided needs one fixed shape.")
        size, start = field.fixed_size * field.dtype.itemsize, int(places.start)
        stride = size if places.stride is None else int(places.stride)
        end = start + (int(places.count) - 1) * stride + size
        if places.count and not (start >= 0 and stride >= 0 and size <= end <= limit):
            raise self._outside(name, max(0, (limit - size - start) // max(stride, 1) + 1))
        return {"start": start, "stride": stride, "size": size} if places.count else {}

    def _spans(self, name: str, places: Spans, limit: int) -> dict[str, int]:
        all_starts = np.asarray(places.starts)
        all_sizes, facts = np.broadcast_to(places.sizes, all_starts.shape), {"spans": self._size}
        for first in range(0, len(all_starts), STEP_RECORDS):
            step = slice(first, first + STEP_RECORDS)
            table = np.stack(
                [all_starts[step], all_sizes[step]], 1, dtype=np.int64, casting="unsafe"
            )
            starts, sizes = table.T
            is_missing = sizes == NO_VALUE
            is_outside = ((starts < 0) | (sizes < 0) | (sizes > limit - starts)) & ~is_missing
            if is_outside.any():
                raise self._outside(name, first + int(is_outside.argmax()))
            if is_missing.any():
                self.nulls.setdefault(name, [0])[0] += int(is_missing.sum())
            self._write(table)
        if places.shapes is not None:
            shapes = np.ascontiguousarray(places.shapes, np.int64)
            if shapes.ndim != 2 or len(shapes) != len(all_starts):
                raise UsageError(f"{place(self._file, field=name)}: shapes needs a row a record.")
            facts |= {"shapes": self._write(shapes), "rank": shapes.shape[1]}
        return facts

    def _write(self, array: Array) -> int:
        """Returns where it starts."""
        data = array.reshape(-1).view(np.uint8)
        self._emit(data.data)
        self._size, self.crc = self._size + len(data), checksum(data, self.crc)
        return self._size - len(data)

    def _outside(self, name: str, record: int) -> CorruptFileError:
        where = place(self._file, record, name)
        return CorruptFileError(f"{where}: its value lies outside the file. {REMEDY}")
