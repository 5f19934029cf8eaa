"""The contract between datasets and whatever supplies their records.

An `Origin` holds records: files, or genomes that are rebuilt. Every other source is a view, which
maps its indices to those of other sources. What must reach an origin through any chain of views is
written once, over `Source.route`.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.columns import Batch, split_batch
from ragbag.batch.gather import Gather, Layout
from ragbag.batch.nested import Nested
from ragbag.batch.pad import PadArgument, pad_batches
from ragbag.batch.ragged import Ragged
from ragbag.errors import SchemaError, place
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array


@dataclasses.dataclass(slots=True)
class Request:
    """Several batches to read at once, which spreads the cost of each Python call."""

    indices: Int64Array
    """Contiguous, writable and within range."""

    bounds: Sequence[int]
    """Batch `b` is `indices[bounds[b]:bounds[b + 1]]`."""

    seed: int = 0
    epoch: int = 0
    positions: Sequence[int] = (0,)
    """Where each batch stands in its epoch. No two batches of one epoch share a position."""

    encoded: bool = False
    """Leave images as the bytes that are stored, for copying."""

    pad: PadArgument = False
    """How to pad the batches. Files pad values straight from where they lie."""

    slices: Int64Array | None = None
    """For a source that `can_slice`: the start and stop of what is wanted of each record's first
    axis. What lies past a record's end is zero."""

    branch: tuple[int, ...] = ()
    """Which side of each zip is asked, so that maps on different sides draw different numbers."""

    used: frozenset[str] | None = None
    """Set when one map reads from another: the fields that its function is sure to use.

    Any field may then come as a `Deferred`. `encoded` only asks that those keep their files.
    """

    @classmethod
    def for_batch(cls, indices: Int64Array) -> Request:
        return cls(indices, (0, len(indices)))

    def replace(self, **changes: Any) -> Request:
        return dataclasses.replace(self, **changes)

    def rng(self, batch: int, stream: int) -> np.random.Generator:
        """Randomness for one batch. Each consumer of a request uses its own `stream`."""
        key = (stream, self.epoch, self.positions[batch], *(self.branch if stream else ()))
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def split_and_pad(self, records: Batch) -> list[Batch]:
        """The requested batches, from all of their records in one."""
        return pad_batches(split_batch(records, self.bounds), self.pad)


@dataclasses.dataclass(frozen=True)
class Placement:
    """How records lie in files, for orders that must keep reads together."""

    starts: Int64Array
    """The first record of each file, then the number of records."""

    sizes: Int64Array
    """The bytes that each file takes on local disk."""

    room: int | None
    """The cache's limit if files must pass through it; None if they are read where they lie."""

    samples: int = 1
    """In a mix, a stretch of records stands for a file. This many of them show all its files."""

    starts_small: bool = False
    """Whether an epoch's first windows are to be small, as pieces of files are quick to load."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is true of a source as a whole. A view passes these on, but for those that it changes.

    Facts that take time to work out are functions.
    """

    fingerprint: Callable[[], str]
    """Tells this data from other data, wherever its files lie and whichever fields are read."""

    placement: Callable[[], Placement | None] = lambda: None
    metadata: Callable[[], dict[str, Any]] = dict
    """What the writer noted about the data."""

    guessed_fields: Callable[[], Collection[str]] = tuple
    """The fields whose type is only judged from a sample of what a map returns."""

    meanings: Callable[[], Mapping[str, str | list[str] | int]] = dict
    """What a field's numbers stand for: a unit of time, the classes' names, or a sound's rate."""

    count_up_to: Callable[[int], int] | None = None
    """While `len` would wait for more files to be indexed: `min(wanted, len)`, with less wait."""

    skipped: Sequence[str] = ()
    """A message for each damaged place that was left out."""

    is_random: bool = False
    """Whether `read` uses the request's seed."""

    has_map: bool = False
    """Whether a user's function has a say in the records."""

    streams: int = 0
    """How many of a request's streams of random numbers are taken by maps."""

    spans_records: bool = False
    """Whether a record may hold parts of several stored ones, of which `route` names only one."""

    is_sample: bool = False
    """Whether a mix holds only some of its datasets' records, and later epochs go on to others."""

    origins: int = 1
    """How many origins a read may have to ask, each at a fixed cost."""

    can_slice: bool = False
    """Whether `read` follows a request's `slices`, and touches little but those."""

    layout: Layout | None = None
    """Set if records are just what their origins' `locate` puts into a Gather of this layout."""

    files: Sequence[Any] = ()
    """The FileSources behind the records, for tools that look at the files themselves."""

    def replace(self, **changes: Any) -> Facts:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Change:
    """How to rebuild a source. Each view passes on what it can of this."""

    names: Sequence[str] | None = None
    """Only these fields are needed. The result has them, and others only if it cannot avoid it."""

    is_brief: bool = False
    """The result serves only a few reads, so files had better stay open as they are."""

    epoch: int = 0
    """Give the records that a Loader reads in this epoch, in which each mix has moved on."""

    mixes: Callable[[Any], Source] | None = None
    """Gives what takes the place of each mix, as after a change of weights."""

    as_version_1: bool = False
    """Files get the fingerprint and placement that loader states of version 1 knew them by."""

    def replace(self, **changes: Any) -> Change:
        return dataclasses.replace(self, **changes)

    def keeping_records(self) -> Change:
        """What is passed on by a view that depends on which record stands where."""
        return self.replace(epoch=0, mixes=None)


class Route(NamedTuple):
    """Some of the records that were asked for, as their origin numbers them."""

    origin: Origin
    indices: Int64Array
    rows: Int64Array | None
    """Where they stand among those that were asked for. None if they are all of them, in order."""


class Source(abc.ABC):
    """Numbered records. Any thread may read at any time, and a pickled copy reads the same."""

    @property
    @abc.abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abc.abstractmethod
    def facts(self) -> Facts: ...

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, request: Request) -> list[Batch]:
        """The requested batches, in memory that nothing else holds."""

    @abc.abstractmethod
    def route(self, indices: Int64Array) -> Iterable[Route]:
        """The origins that these records come from."""

    @abc.abstractmethod
    def expect(self, indices: Int64Array) -> None:
        """A hint that these records will be read soon. It must not block."""

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        """The size of a field's one varying axis in each record. Files answer without copying."""
        return lengths_in(self.read(Request.for_batch(indices))[0], name)

    def rebuilt(self, change: Change) -> Source:
        """The source with that change made beneath it. Itself, if nothing is to change."""
        return self

    def as_parts(self) -> Sequence[Source]:
        """The sources that make this one when they are put end to end."""
        return [self]


class Origin(Source):
    """A source that holds its own records."""

    def route(self, indices: Int64Array) -> Iterable[Route]:
        return [Route(self, indices, None)]

    def where(self, index: int, field: str | None = None) -> str:
        """Name a record's place for an error message."""
        return place(record=index, field=field)

    def expect(self, indices: Int64Array) -> None:
        """Only files have a use for the hint."""

    def locate(self, gather: Gather, indices: Int64Array, rows: Int64Array | None) -> bool:
        """Put records into those rows, if the facts have a layout. False if room ran out."""
        raise NotImplementedError


def lengths_in(batch: Batch, name: str) -> Int64Array:
    column = batch[name]
    if not isinstance(column, Ragged | Nested):
        raise SchemaError(f"{place(field=name)}: it has no varying axis to measure.")
    lengths: Int64Array = column.lengths
    return lengths


def where(source: Source, index: int, field: str | None = None) -> str:
    """Name a record's place for an error message, through any views."""
    routes = list(source.route(np.array([index])))
    origin, indices, _ = next((each for each in routes if field in each.origin.schema), routes[0])
    return origin.where(int(indices[0]), field)


def count_up_to(source: Source, wanted: int) -> int:
    """`min(wanted, len(source))`, which files can answer before all of them are indexed."""
    early = source.facts.count_up_to
    return early(wanted) if early else min(wanted, len(source))


def is_counted(source: Source) -> bool:
    """Whether `len` and the placement are known without indexing more files."""
    return source.facts.count_up_to is None
