"""Turning batches of records into packed rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.columns import Batch, split_column
from ragbag.batch.pad import fill_boxes
from ragbag.batch.padding import Measured
from ragbag.batch.ragged import Ragged, measure_columns
from ragbag.errors import MisfitError, SchemaError, place
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.loader.kernels.packing import label_rows
from ragbag.loader.schedule import Rows
from ragbag.loader.sizes import Pack
from ragbag.schema.merge import unknown_field

INT32 = np.dtype(np.int32)


class GrownError(MisfitError):
    """A map gave records that are longer than those for which their batch was made."""

    def __init__(self, problem: str, row: int) -> None:
        cause = "A map has made it longer than it was when the epoch was planned."
        super().__init__(f"{problem} {cause} Cut it in the map.", row)


def pack_batches(batches: list[Batch], bounds: list[int], pack: Pack, rows: Rows) -> None:
    """Replace the chosen fields by their rows, and add the fields that describe those."""
    lead, count = pack.fields[0], len(rows.bounds) - 1
    edges = np.array(rows.edges)
    columns = {name: _measured(batches, name) for name in pack.fields}
    lengths = columns[lead].shapes[:, 0].copy()
    segments, positions = buffers.empty((2, count, pack.length), INT32)
    status, record = label_rows(
        address_of(lengths),
        address_of(rows.bounds),
        count,
        pack.length,
        address_of(segments),
        address_of(positions),
    )
    if status != OK:
        raise GrownError(f"{place(field=lead)}: it overflows its row.", record)

    row_in_batch = np.arange(count) - edges[:-1].repeat(np.diff(edges))
    added = {
        f"{lead}_segment": split_column(segments, rows.edges),
        f"{lead}_position": split_column(positions, rows.edges),
        f"{lead}_length": split_column(lengths, bounds),
        f"{lead}_row": split_column(row_in_batch.repeat(np.diff(rows.bounds)), bounds),
    }
    for name in added.keys() & batches[0].keys():
        raise SchemaError(
            f"{place(field=lead)}: packing adds {name!r}, which is already a field. "
            "Leave that field out with fields=, or rename it with ds.map()."
        )
    for name, fill in dict(zip(pack.fields, pack.fills, strict=True)).items():
        measured = columns[name]
        if (differs := measured.shapes[:, 0] != lengths).any():
            raise MisfitError(
                f"{place(field=name)}: its length is not that of {lead!r}, so they cannot share "
                "rows. Leave it out of rb.Pack.",
                int(differs.argmax()),
            )
        # The records of a row lie end to end already, so a row is padded as one longer record.
        measured.join_records(rows.bounds[:-1], rows.edges)
        measured.boxes[:, 0] = pack.length
        added[name] = fill_boxes(name, measured, measured.boxes.tolist(), fill)
    for name, parts in added.items():
        for batch, part in zip(batches, parts, strict=True):
            batch[name] = part


def _measured(batches: list[Batch], name: str) -> Measured:
    if name not in batches[0]:
        raise unknown_field(name, batches[0])
    columns: list[Any] = [batch.get(name) for batch in batches]
    fields = {isinstance(each, Ragged) and (each.dtype, each.record_shape) for each in columns}
    if len(fields) > 1 or False in fields or columns[0].field.varying_axes != (0,):
        raise SchemaError(
            f"{place(field=name)}: rb.Pack needs a Tensor of one dtype, whose first axis varies "
            "and no other. Declare its shape as (None, ...) in fields=."
        )
    return measure_columns(columns)
