"""The lengths of a field's values in files, found with as little reading as its type allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.audio.decode import lengths_of_sounds
from ragbag.errors import BadValueError
from ragbag.kernels.memory import view_at
from ragbag.reader.backend import Locator
from ragbag.reader.decode import is_measured_by_spans
from ragbag.reader.file_reader import FileReader
from ragbag.schema import Audio, Bytes, List, Text
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Request, lengths_in

PASS_BYTES = 4 * 2**20
"""How much is touched at a time in a pass over many records."""


def measure(reader: FileReader, name: str, indices: Int64Array) -> Int64Array:
    if name not in reader.schema:
        raise unknown_field(name, reader.schema)
    records = len(reader)  # first, as a locator is made only for the files that have been counted
    step = 1 + PASS_BYTES * records // (1 + sum(each.size for each in reader.list.summaries))
    lengths = np.empty(len(indices), np.int64)
    for start in range(0, len(indices), step):
        part, found = indices[start : start + step], lengths[start : start + step]
        for locator, rows in reader.pieces(part):
            found[rows] = _measure_piece(reader, locator, name, part[rows])
    return lengths


def _measure_piece(
    reader: FileReader, locator: Locator, name: str, indices: Int64Array
) -> Int64Array:
    if name not in locator.derived and is_measured_by_spans(locator.readings[name]):
        return reader.gather(reader.only(locator, name), indices, measuring=True).lengths()
    if isinstance(field := reader.schema[name], Audio):
        try:
            return lengths_of_sounds(field, _stored_files(reader, locator, name, indices))
        except BadValueError as error:
            raise reader.bad_value(error, Request.for_batch(indices), name) from None
    if not isinstance(field, List) and type(field) not in (Bytes, Text):
        return lengths_in(reader.read(Request.for_batch(indices))[0], name)
    column = reader.stored_values(name, indices)
    if isinstance(field, Bytes | Text):  # as for stored ones: in bytes, and a null has none
        column = [each.encode() if isinstance(each, str) else each or b"" for each in column]
    return np.fromiter(map(len, column), np.int64)


def _stored_files(
    reader: FileReader, locator: Locator, name: str, indices: Int64Array
) -> Iterator[Any]:
    """Each record's bytes where they lie, so that looking at a header reads no more."""
    if name not in locator.derived:
        gather = reader.gather(reader.only(locator, name), indices)
        yield from (view_at(address, size).data for address, size in gather.spans().tolist())
    elif (mapped := locator.map_files(name, indices)) is not None:
        yield from mapped
    else:
        yield from reader.stored_values(name, indices)
