"""Numbering records across files, and keeping those files mapped while they are read."""

from __future__ import annotations

import dataclasses
import hashlib
import threading
from collections.abc import Sequence
from functools import cached_property
from time import monotonic
from typing import Any, ClassVar, Self

import numpy as np

from ragbag.batch.gather import Gather
from ragbag.batch.ragged import row_holding
from ragbag.errors import CorruptFileError, Error, place
from ragbag.formats.page_hints import PageHints
from ragbag.formats.residency import Residency
from ragbag.formats.shard import Shard
from ragbag.kernels.memory import address_of
from ragbag.progress import Progress
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import Declared
from ragbag.source import Origin, Placement
from ragbag.storage.files import File, Summary
from ragbag.storage.mapping import most_mapped_files
from ragbag.storage.watch import Watch

NOT_COUNTED = np.iinfo(np.int64).max
NOTHING = np.zeros(0, np.uint8)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    fields: Declared | None = None
    raw: bool = False
    skip_corrupt: bool = False


class FileSet(Origin):
    """Files of one format, which a subclass adds in order.

    A file that is remote, compressed or one of very many is added as a Summary, and loaded later.
    """

    format: ClassVar[str]

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        self.files, self.options = list(files), options
        self.shards: list[Shard] = []
        self.skipped: list[str] = []
        """With on_corrupt="skip", a message for each damaged stretch."""
        self._table = np.full(2 * len(files) + 2, NOT_COUNTED, np.int64)
        self._table[:2] = len(files), 0
        self._table_address = address_of(self._table)
        self._starts = self._table[1 : len(files) + 2]
        self._count = 0
        self._adding = threading.RLock()
        self._sizes: list[int] = []
        self._residency: Residency | None = None
        self._watch, self._next_check = Watch(), 0.0
        self._page_hints = PageHints(self.extents)

    @classmethod
    def summarise(cls, file: File, options: ReadOptions, progress: Progress) -> Summary | None:
        """Look at a file, for formats whose files can be added without being loaded."""
        return None

    def load(self, number: int, file: File) -> Shard:
        """Make a file ready afresh. A format that adds summaries does so for its own plan."""
        return type(self)([file], self.options).shards[0]

    def extents(self, shard: Shard, first: int, stop: int) -> list[tuple[int, int]]:
        """About where these records' wanted values lie in a shard's data."""
        return [(len(shard.data) * first // shard.count, len(shard.data) * stop // shard.count)]

    def add_more(self, *, everything: bool) -> None:
        """For formats that can start before all their files have been added."""
        raise NotImplementedError

    def add_all(self) -> None:
        if len(self.shards) < len(self.files):
            with self._adding:
                self.add_more(everything=True)

    def must_wait(self, file: File) -> bool:
        """Whether even a plain file is to be loaded only when it is read."""
        return file.is_remote or len(self.files) > most_mapped_files()

    def add(self, shard: Shard) -> None:
        """Add the next file."""
        self._point_to(len(self.shards), self.files[len(self.shards)], shard)
        self._append(shard, len(shard.data))

    def add_summary(self, summary: Summary, *, is_converted: bool) -> None:
        """Add the next file, which `load` will be asked for when it is needed."""
        number = len(self.shards)
        self._residency = self._residency or Residency(self._load)
        is_cached = is_converted or self.files[number].is_remote
        if self.files[number].is_remote:  # a copy sent to another machine need not fetch it
            self.files[number] = self.files[number].replace(summary=summary)
        self._residency.add(number, summary.size if is_cached else 0)
        self._next_check = 0.0
        self._append(Shard(summary.count, summary.digest, NOTHING, NOTHING), summary.size)

    def _append(self, shard: Shard, size: int) -> None:
        self._sizes.append(size)
        self._starts[len(self.shards) + 1] = self._count + shard.count
        self.shards.append(shard)
        self._count += shard.count

    def _point_to(self, number: int, file: File, shard: Shard) -> None:
        self._table[len(self.files) + 2 + number] = address_of(shard.descriptor)
        if not file.is_remote:
            self._watch.add(number, file)

    def _load(self, number: int) -> Shard:
        file, known = self.files[number].refreshed(), self.shards[number]
        shard = self.load(number, file)
        if shard.count != known.count:
            raise CorruptFileError(
                f"{place(file.name)} has {shard.count} records, but was said to have "
                f"{known.count}. It changed or was cut short: fetch it, and open the data again."
            )
        if shard.digest != known.digest:
            raise file.changed()
        self._point_to(number, file, shard)
        return shard

    def shard(self, number: int) -> Shard:
        """A file, loaded if need be. Its addresses last as long as the result does."""
        shard = self.shards[number]
        return self._residency.get(number) if self._residency and shard.data is NOTHING else shard

    @property
    def metadata(self) -> dict[str, Any]:
        notes = {id(file.metadata): file.metadata or {} for file in self.files}
        return {key: value for each in notes.values() for key, value in each.items()}

    def __len__(self) -> int:
        if len(self.shards) < len(self.files):
            self.add_all()
        return self._count

    def count_up_to(self, wanted: int) -> int:
        while self._count < wanted and len(self.shards) < len(self.files):
            with self._adding:
                self.add_more(everything=False)
        return min(wanted, self._count)

    def _prepare(self, gather: Gather, indices: Int64Array) -> None:
        """Make sure that the files of these records are mapped, and safe to touch."""
        now = monotonic()
        if now > self._next_check:
            self._watch.check(self._may_go_on)
            self._next_check = monotonic() + self._watch.interval
        if residency := self._residency:
            residency.last_used = now
            gather.held.append(residency.everything or residency.pin(self._files_of(indices)))

    def _may_go_on(self, number: int) -> bool:
        """For a file that was written to, or only touched, and has kept its size."""
        known = self.shards[number]
        mapped = self._residency.mapped(number) if self._residency else None
        has_checksums = (mapped or known).distrust()
        try:
            shard = self.load(number, self.files[number].refreshed())
        except CorruptFileError:  # its sound records still read, and the others say what is wrong
            return has_checksums
        except Error:
            return False
        return (shard.count, shard.digest) == (known.count, known.digest)

    def _files_of(self, indices: Int64Array) -> list[int]:
        return sorted(set((self._starts.searchsorted(indices, "right") - 1).tolist()))

    def expect(self, indices: Int64Array) -> None:
        if self._residency:
            self._residency.expect(self._files_of(indices))
        self._page_hints.expect(indices, self._starts, self.shards)

    def _find(self, index: int) -> tuple[int, int]:
        """The number of a record's file, and its number in that file."""
        number = row_holding(self._starts, index)
        return number, index - int(self._starts[number])

    def where(self, index: int, field: str | None = None) -> str:
        number, record = self._find(index)
        return place(self.files[number].name, record, field)

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        self.add_all()
        digests = "".join(f"{shard.count}:{shard.digest};" for shard in self.shards)
        return hashlib.sha256(digests.encode()).hexdigest()

    def placement(self) -> Placement | None:
        self.add_all()
        room = self._residency.room if self._residency and self._residency.uses_cache else None
        return Placement(self._starts.copy(), np.array(self._sizes, np.int64), room)

    def describe(self) -> list[dict[str, Any]]:
        """Facts about each file, as plain JSON."""
        self.add_all()
        return [
            {"file": file.name, "format": self.format, "records": shard.count, "bytes": file.size}
            for file, shard in zip(self.files, self.shards, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._reopen, (self.files, self.options, self.fingerprint())

    @classmethod
    def _reopen(cls, files: list[File], options: ReadOptions, fingerprint: str) -> Self:
        source = cls([file.refreshed() for file in files], options)
        if source.fingerprint() != fingerprint:
            others = " or a file after it" if len(files) > 1 else ""
            raise Error(
                f"{place(files[0].name)}{others} changed since it was opened. Open it again."
            )
        return source
