"""What the reader asks of a format, for the files of one dataset.

Most formats are an `rb.Format`, which `spans.SpanBackend` serves. Arrow and TFRecord have kernels
of their own, and so each has its own Backend and Locator.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ragbag.batch.columns import Batch
from ragbag.batch.gather import Fault, Gather, Layout
from ragbag.errors import Error
from ragbag.progress import Progress
from ragbag.reader.decode import Reading, is_decoded_last, takes_views
from ragbag.schema import Field, Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.merge import Declared
from ragbag.source import Request
from ragbag.storage.files import File, Summary


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    fields: Declared | None = None
    raw: bool = False
    skip_corrupt: bool = False
    refuse_nulls: bool = True
    """Whether nulls that have no default are an error at once, and not only when they are read."""

    as_version_1: bool = False
    """Identify and place the files as loader states of version 1 did."""

    def replace(self, **changes: Any) -> ReadOptions:
        return dataclasses.replace(self, **changes)


class Found(NamedTuple):
    """The result of looking at a file."""

    summary: Summary
    loaded: Any = None
    """What `Backend.load` would give, if looking has made that already."""


class Part(NamedTuple):
    """Records that are loaded together: a whole file, or some row groups of Parquet."""

    records: int
    size: int
    """Its bytes once it is loaded."""

    is_converted: bool = False
    """Whether loading makes a decompressed or decoded copy."""


@dataclasses.dataclass
class Shard:
    """A part that is loaded, and ready for the format's kernel."""

    descriptor: Array
    """What the kernel needs to find a record in it."""

    data: Array
    """The mapped bytes."""

    held: Any
    """Whatever else the descriptor points into."""

    successor: Shard | None = dataclasses.field(default=None, init=False)
    """The same part, if it was loaded again while reads held this."""

    @property
    def size(self) -> int:
        return len(self.data)

    def extents(self, first: int, stop: int) -> list[tuple[int, int]]:
        """About where the wanted values of these records lie in `data`."""
        return []

    def distrust(self) -> None:
        """Forget which checksums have been found to match."""


Derive: TypeAlias = Callable[[Batch, Request, Iterator[tuple[Shard, int]]], Any]
"""Makes a column from the gathered ones, or from each requested record's shard and number in it."""


class Locator(abc.ABC):
    """Finds some fields in loaded shards, by running a format's kernel. It never changes."""

    reads_whole_records = False
    """Whether the kernel has just read all of a value when it puts it, as to check a CRC."""

    def __init__(
        self,
        readings: dict[str, Reading],
        derived: dict[str, Derive] | None = None,
        schema: Schema | None = None,
    ) -> None:
        """If fields are `derived`, `schema` says which columns the user gets, and as what."""
        self.readings, self.derived = readings, derived or {}
        self.schema = schema or {name: each.field for name, each in readings.items()}
        self.layout = Layout({name: each.gathered for name, each in readings.items()})
        self.decoders = {name: each.decode for name, each in readings.items() if each.decode}
        self.viewed_fields = {name for name, each in readings.items() if takes_views(each)}
        self.decoded_last = {name for name, field in self.schema.items() if is_decoded_last(field)}
        self.can_slice = not self.derived and all(
            isinstance(field, Tensor) and field.varying_axes == (0,) and not field.needs_shapes
            for each in readings.values()
            for field in (each.field, each.gathered)
        )

    def left_in_place(self, request: Request) -> set[str]:
        """The fields that need no copy, as they will be padded or decoded from where they lie."""
        if self.derived:  # padding must then wait for the finished columns
            return set()
        padded = set() if request.pad is False else self.layout.padded(request.pad)
        return padded - self.decoders.keys() | (set() if request.encoded else self.viewed_fields)

    @abc.abstractmethod
    def locate(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        """Put records into a gather, and return a status. The middle three are addresses."""

    @abc.abstractmethod
    def explain(self, status: int, fault: Fault, where: Place) -> Error:
        """The error for one of the format's own statuses."""

    @abc.abstractmethod
    def only(self, name: str) -> Locator:
        """A locator of one of these fields, for the same shards."""

    def ask_for_pages(  # noqa: B027
        self, gather: Gather, shards: int, indices: Int64Array, first: int, stop: int
    ) -> None:
        """Have the system start to read what `locate` will touch for `indices[first:stop]`."""

    def map_files(self, name: str, indices: Int64Array) -> Iterable[memoryview] | None:
        """The stored bytes of a derived field, if they can be had without reading them."""
        return None

    def is_raw(self, name: str) -> bool:
        """Whether a field is declared over bytes, so that only the user knows its dtype."""
        return False


class Place(NamedTuple):
    """A record that a kernel stopped at."""

    file: str
    record: int
    shard: Shard


class Backend(abc.ABC):
    """Knows one format, and what the files that were added so far hold."""

    may_start_early = True
    """Whether reading may begin before all files are looked at. Each must then be one part."""

    checks_lazily: ClassVar[bool] = False
    """Whether damage may show only when a record is read, though looking found none."""

    bad_values_are_damage: ClassVar[bool] = False
    """Whether types come from names alone, so that a value which does not fit one is damage."""

    starts_small = False
    """As in a Placement."""

    has_changed_since_version_1: ClassVar[bool] = False
    """Whether `ReadOptions.as_version_1` makes a difference."""

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        self.files, self.options = files, options

    @abc.abstractmethod
    def look(self, file: File, progress: Progress) -> Found:
        """Learn what a file holds, from the cache if that is known. Any thread may call this."""

    @abc.abstractmethod
    def add(self, file: File, summary: Summary) -> int:
        """Take the next file into account. Returns the place of its locator among `locators`."""

    @abc.abstractmethod
    def locators(self) -> list[Locator]:
        """Settle the fields. Files that store them in different dtypes have different locators."""

    @abc.abstractmethod
    def shard(self, loaded: Any, locator: Locator) -> Shard: ...

    @abc.abstractmethod
    def load(self, file: File, summary: Summary, part: int) -> Any:
        """Map or decode a part. Raises `file.changed()` unless it is as the summary says."""

    def parts(self, summary: Summary) -> list[Part]:
        return [Part(summary.count, summary.size, bool(summary.facts.get("compression")))]

    @abc.abstractmethod
    def is_quick(self, file: File) -> bool:
        """Whether `look` would answer with no scan and no download, as from the cache."""

    def is_settled(self) -> bool:
        """Whether no file still to be added can change the fields."""
        declared = self.options.fields
        return declared is not None and all(declared.values())

    def has_checksums(self, summary: Summary) -> bool:
        """Whether reading notices any damage, and the digest covers the whole content."""
        return False

    def skipped(self, file: File, summary: Summary) -> list[str]:
        """With on_corrupt="skip", the damaged places that looking left out."""
        return []

    def metadata(self, summary: Summary) -> dict[str, Any]:
        return dict(summary.facts.get("metadata", ()))

    def time_units(self) -> dict[str, str]:
        """The unit of each column of dates or times, such as "ms"."""
        return {}

    def describe(self, summary: Summary) -> dict[str, Any]:
        """What `ragbag info` says of a file, beside its name, size and count."""
        compression = summary.facts.get("compression")
        return {"checksums": self.has_checksums(summary), "compression": compression}

    def problems(self, file: File, summary: Summary, reading: Iterator[str]) -> list[str]:
        """Check a file afresh. `reading` reads all its records, and gives the errors."""
        return list(reading)

    def where(self, index: int, field: str | None) -> str | None:
        """A record's place, if the name of the file that was opened would not show it."""
        return None

    def suggestions(self) -> dict[str, list[Field]]:
        """For each field that is undeclared bytes, the declarations that would fit."""
        return {}
