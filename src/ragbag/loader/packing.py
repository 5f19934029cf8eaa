"""Turning a batch of records into packed rows."""

from __future__ import annotations

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.kernels.memory import address_of
from ragbag.loader.kernels.packing import label_rows
from ragbag.loader.sizes import Pack
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import unknown_field

INT32 = np.dtype(np.int32)
GROWN = "A map has made it longer than it was when the epoch was planned. Cut it in the map."


def pack_batch(batch: Batch, pack: Pack, rows: Int64Array) -> Batch:
    """Pack the chosen fields. `rows` are the bounds of each row among the batch's records."""
    lead, count = pack.fields[0], len(rows) - 1
    columns = {name: _packable(batch, name) for name in pack.fields}
    lengths = np.ascontiguousarray(columns[lead].lengths, np.int64)
    segments, positions = (buffers.empty((count, pack.length), INT32) for _ in range(2))
    overflowing = label_rows(
        address_of(lengths),
        address_of(rows),
        count,
        pack.length,
        address_of(segments),
        address_of(positions),
    )
    if overflowing >= 0:
        raise BadValueError(f"{place(field=lead)}: it overflows its row. {GROWN}", overflowing)

    added = {
        f"{lead}_segment": segments,
        f"{lead}_position": positions,
        f"{lead}_length": lengths,
        f"{lead}_row": np.arange(count).repeat(rows[1:] - rows[:-1]),
    }
    for name in added.keys() & batch.keys():
        raise SchemaError(
            f"{place(field=lead)}: packing adds {name!r}, which is already a field. "
            "Leave that field out with fields=, or rename it with ds.map()."
        )
    for name, column in columns.items():
        if name != lead and (differs := column.lengths != lengths).any():
            raise BadValueError(
                f"{place(field=name)}: its length is not that of {lead!r}, so they cannot share "
                "rows. Leave it out of rb.Pack.",
                int(differs.argmax()),
            )
        # The records of a row lie end to end already, so a row is one longer record.
        joined = Ragged.unchecked(column.values, column.offsets[rows], None, column.record_shape)
        try:
            added[name] = joined.padded(pack.fill, shape=(pack.length, *column.record_shape[1:]))
        except BadValueError as error:
            raise SchemaError(f"{place(field=name)}: as the fill, {error}") from None
    return batch | added


def _packable(batch: Batch, name: str) -> Ragged:
    if name not in batch:
        raise unknown_field(name, batch)
    column = batch[name]
    if not isinstance(column, Ragged) or not all(column.record_shape[1:]):
        raise SchemaError(
            f"{place(field=name)}: rb.Pack needs a Tensor whose first axis varies, and no other."
        )
    return column
