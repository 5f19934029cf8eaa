"""The parts of a dataset's files: numbered end to end, and loaded while they are read."""

from __future__ import annotations

from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of, row_holding
from ragbag.errors import CorruptFileError, Error
from ragbag.kernels.memory import address_of
from ragbag.progress import Unseen
from ragbag.reader.backend import Backend, Locator, Part, Shard
from ragbag.reader.cold_reads import ColdReads
from ragbag.reader.page_hints import PageHints
from ragbag.reader.residency import Residency
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Placement
from ragbag.storage.files import File, Summary
from ragbag.storage.retry import with_fresh_copies
from ragbag.storage.watch import Watch

NOT_COUNTED = np.iinfo(np.int64).max


class PartToLoad(NamedTuple):
    """What it takes to load one part."""

    file: File
    summary: Summary
    number: int
    """Among its file's parts."""

    part: Part
    first_in_file: int
    locator: Locator


class Shards:
    """A part that lies ready in a local file stays mapped. The others are left to a Residency."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self._backend, self._capacity = backend, capacity
        self.entries: list[PartToLoad] = []
        self.records = 0
        self._table = np.full(2 * capacity + 2, NOT_COUNTED, np.int64)
        self._table[:2] = capacity, 0
        self.address = address_of(self._table)
        """Of the table that `kernels.shards.find_shard` searches."""

        self.starts = self._table[1 : capacity + 2]
        self._permanent: dict[int, Shard] = {}
        self._residency: Residency | None = None
        self._watch, self._next_check = Watch(), 0.0
        self._page_hints = PageHints()
        self.cold_reads = ColdReads()
        self._refetched: set[int] = set()

    def add(self, file: File, summary: Summary, loaded: Any, locator: Locator) -> None:
        """Add the next file's parts. `loaded` is what looking at it has left, if anything."""
        parts = self._backend.parts(summary)
        firsts = offsets_of([part.records for part in parts]).tolist() if parts[1:] else [0]
        for own_number, part in enumerate(parts):
            number, is_copied = len(self.entries), part.is_converted or file.is_remote
            self.entries.append(
                PartToLoad(file, summary, own_number, part, firsts[own_number], locator)
            )
            if part.records and loaded is not None and not is_copied:
                self._permanent[number] = self._ready(number, file, loaded)
            elif part.records:
                self._residency = self._residency or Residency(self._load)
                self._residency.add(number, part.size if is_copied else 0, is_remote=file.is_remote)
                if loaded is not None:
                    self._residency.offer(number, self._ready(number, file, loaded))
            self.starts[number + 1] = self.records + part.records
            self.records += part.records
            self.cold_reads.add(part.records, part.size)

    def _load(self, number: int) -> Shard:
        entry = self.entries[number]
        # Only checksums can tell that a file which was touched or copied over is still the same.
        is_checked = self._backend.has_checksums(entry.summary) and entry.summary.facts
        file = entry.file.refreshed() if is_checked else entry.file
        loaded = with_fresh_copies(file, self._backend.load, entry.summary, entry.number)
        return self._ready(number, file, loaded)

    def _ready(self, number: int, file: File, loaded: Any) -> Shard:
        entry = self.entries[number]
        shard = self._backend.shard(loaded, entry.locator)
        self._table[self._capacity + 2 + number] = address_of(shard.descriptor)
        if file.is_remote or entry.part.is_converted:
            self._watch.add_copy(number, shard.data)
        else:
            self._watch.add(number, file)
        return shard

    def get(self, number: int) -> Shard:
        """A part, loaded if need be. Its addresses last as long as the result does."""
        if number in self._permanent or self._residency is None:
            return self._permanent[number]
        return self._residency.get(number)

    def pin(self, indices: Int64Array) -> object:
        """Make these records safe to touch, for as long as the result lives."""
        if monotonic() > self._next_check:
            self._watch.check(self._may_go_on)
            self._next_check = monotonic() + self._watch.interval
        residency = self._residency
        return residency and (residency.all_held() or residency.pin(self._distinct(indices)))

    def _may_go_on(self, number: int) -> bool:
        """For a mapped file that was written to, or only touched, and has kept its size."""
        file, summary = self.entries[number][:2]
        if file.is_remote or self.entries[number].part.is_converted:
            return self.refetch(number)
        if not self._backend.has_checksums(summary):
            file.read(0, 0)  # which raises unless only its mode or its links have changed
            return True
        if shard := self._permanent.get(number) or (
            self._residency and self._residency.mapped(number)
        ):
            shard.distrust()
        try:
            found = self._backend.look(file.refreshed(), Unseen()).summary
        except CorruptFileError:  # its sound records still read, and the others say what is wrong
            return True
        except Error:
            return False
        return found.count == summary.count and (
            found.digest == summary.digest or not summary.facts
        )

    def refetch(self, number: int) -> bool:
        """After a copy has failed a checksum: make it anew, once. Says whether to read again."""
        entry = self.entries[number]
        if self._residency is None or not (entry.file.is_remote or entry.part.is_converted):
            return False
        entry.file.discard_copies()
        if number in self._refetched:
            return False
        self._residency.reload(number)
        self._refetched.add(number)
        return True

    @property
    def refetches(self) -> int:
        return len(self._refetched)

    @property
    def fit_at_once(self) -> bool:
        return self._residency is None or self._residency.fits

    def groups_that_fit(self, indices: Int64Array) -> Int64Array:
        """A group number for each record, such that each group's parts can be held together."""
        assert self._residency is not None
        numbers, inverse = np.unique(self.numbers_of(indices), return_inverse=True)
        groups: Int64Array = np.array(self._residency.groups(numbers.tolist()), np.int64)[inverse]
        return groups

    def numbers_of(self, indices: Int64Array) -> Int64Array:
        numbers: Int64Array = self.starts.searchsorted(indices, "right") - 1
        return numbers

    def _distinct(self, indices: Int64Array) -> list[int]:
        return sorted(set(self.numbers_of(indices).tolist()))

    def find(self, index: int) -> tuple[int, int]:
        """The number of a record's part, and its own number in its file."""
        number = row_holding(self.starts, index)
        return number, index - int(self.starts[number]) + self.entries[number].first_in_file

    def expect(self, indices: Int64Array) -> None:
        if self._residency:
            self._residency.expect(self._distinct(indices))
        if self._permanent and len(indices):
            self.cold_reads.expect(indices)
            self._page_hints.expect(indices, self.starts, self._permanent)

    def placement(self) -> Placement:
        sizes = np.array([entry.part.size for entry in self.entries], np.int64)
        room = self._residency.room if self._residency and self._residency.uses_cache else None
        starts_small = self._backend.starts_small
        return Placement(
            self.starts[: len(sizes) + 1].copy(), sizes, room, starts_small=starts_small
        )
