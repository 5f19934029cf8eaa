"""What a format must do to find fields in its files."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from ragbag.batch.columns import Batch, split_batch, split_column
from ragbag.batch.gather import Gather, Layout
from ragbag.batch.pad import PadArgument, is_chosen, pad_columns
from ragbag.batch.padding import Measured
from ragbag.batch.single import SingleGather, is_simple
from ragbag.errors import Error
from ragbag.formats.decode import Reading
from ragbag.formats.shard import Shard
from ragbag.schema import List, Tensor
from ragbag.storage.files import File


class Plan(abc.ABC):
    """How to find some fields in a source's files. It never changes once made."""

    def __init__(self, readings: dict[str, Reading]) -> None:
        self.readings = readings
        self.names = list(readings)
        self.raw_fields: set[str] = set()
        """Those that are declared over bytes, whose dtype only the user knows."""
        self.schema = {name: reading.field for name, reading in readings.items()}
        self.is_random = any(field.is_random for field in self.schema.values())
        self.layout = Layout([reading.gathered for reading in readings.values()])
        self.decoders = [(n, r.decode) for n, r in enumerate(readings.values()) if r.decode]
        self._ragged = [
            (number, name)
            for number, (name, each) in enumerate(readings.items())
            if isinstance(each.gathered, Tensor) and each.gathered.varying_axes and not each.decode
        ]
        is_quick = not self.decoders and is_simple(self.layout)
        self.single_gathers: list[SingleGather] | None = [] if is_quick else None

    def finish(self, gather: Gather, bounds: Sequence[int], pad: PadArgument) -> list[Any]:
        """Each field's column. One that is to be padded is left where it lies, to spare a copy."""
        if pad is False:
            return gather.finish()
        return gather.finish({n for n, name in self._ragged if is_chosen(name, pad)}, bounds)

    def batches(self, columns: list[Any], bounds: Sequence[int], pad: PadArgument) -> list[Batch]:
        """From what `finish` gave."""
        if pad is False:
            return split_batch(dict(zip(self.names, columns, strict=True)), bounds)
        parts = [c if isinstance(c, Measured) else split_column(c, bounds) for c in columns]
        return pad_columns(dict(zip(self.names, parts, strict=True)), pad)

    @abc.abstractmethod
    def run(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        """Call the format's kernel, and return its status. The middle three are addresses."""

    @abc.abstractmethod
    def explain(self, status: int, gather: Gather, file: File, shard: Shard, record: int) -> Error:
        """The error for one of the format's own statuses."""


def is_measured_by_spans(reading: Reading) -> bool:
    field, gathered = reading.field.delivered, reading.gathered
    if not isinstance(field, Tensor):
        return isinstance(gathered, List) or reading.decode is None
    if isinstance(gathered, List):
        return field.varying_axes == (0,)
    return isinstance(gathered, Tensor) and len(field.varying_axes) == 1
