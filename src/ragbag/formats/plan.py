"""What a format must do to find fields in its files."""

from __future__ import annotations

import abc

from ragbag.batch.gather import Gather, Layout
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
        self.layout = Layout({name: each.gathered for name, each in readings.items()})
        self.decoders = {name: each.decode for name, each in readings.items() if each.decode}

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
