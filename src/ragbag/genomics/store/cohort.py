"""A cohort on disk: its blocks of calls, their index, and its copy of the reference."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import offsets_of, runs
from ragbag.errors import CorruptFileError, Error, NotFoundError, place
from ragbag.genomics.inputs.arguments import PathLike
from ragbag.genomics.inputs.limits import CONTIG_SHIFT, MAX_POSITION
from ragbag.genomics.inputs.ranges import equal_runs
from ragbag.genomics.kernels import block_search as kernels
from ragbag.genomics.kernels.block_layout import DAMAGED, LAYOUT, read_headers
from ragbag.genomics.kernels.calls import ABSENT, CALL
from ragbag.genomics.store.page_files import FIELD, PageFile, PageWriter, require
from ragbag.genomics.store.reference import Reference, open_reference
from ragbag.genomics.store.report import Report
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import Array, Int64Array

FILE = "variants.arrow"
KIND = "variants"
TABLE_DTYPE = "<u4"
FIRST_ROOM = 32
"""The calls for each haplotype that the first search makes room for. Later ones go by the last."""

_LETTERS = np.frombuffer(b"ACGTN", np.uint8)


class Coverage(NamedTuple):
    """Where a store knows its people's variants. Contigs and samples go by their numbers."""

    contigs: list[int]
    """Those for which the variant files had any record."""

    absent: dict[int, Int64Array]
    """For a contig such as chrY, the samples that have no copy of it."""

    ranges: dict[int, Int64Array] | None
    """The regions that it was built for, merged; None if it was built for all."""


class StoreWriter(PageWriter):
    """Writes the blocks, their index, the haploid stretches and the description, in that order."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE)
        self._index: list[tuple[int, int, int]] = []
        self._stretches = [np.zeros((0, 4), np.int64)]
        self._digest = hashlib.sha256()

    def add(self, page: bytes) -> None:
        self._digest.update(page)
        super().add(page)

    def add_block(self, contig: int, start: int, reach: int, data: bytes) -> None:
        self._index.append((contig, start, reach))
        self.add(data)

    def add_stretches(self, contig: int, stretches: Int64Array) -> None:
        self._stretches.append(np.insert(stretches, 0, contig, axis=1))

    def finish(
        self, samples: list[str], reference: Reference, coverage: Coverage, report: Report
    ) -> None:
        self.add(np.array(self._index, TABLE_DTYPE).tobytes())
        self.add(np.concatenate(self._stretches).astype(TABLE_DTYPE).tobytes())
        absent = [[contig, own.tolist()] for contig, own in coverage.absent.items()]
        ranges = [[contig, own.tolist()] for contig, own in (coverage.ranges or {}).items()]
        self._digest.update(repr((samples, reference.checksum, absent)).encode())
        self.describe(
            KIND,
            samples=samples,
            reference=reference.checksum,
            sha256=self._digest.hexdigest(),
            report=dataclasses.asdict(report),
            contigs=coverage.contigs,
            absent=absent,
            regions=None if coverage.ranges is None else ranges,
        )


class Store:
    """An open store. It pickles as its path."""

    def __init__(self, path: PathLike, expected: str | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / FILE).is_file():
            raise NotFoundError(
                f"{place(path)}: there is no genome store here. Make one with rb.genomics.build."
            )
        self._file = file = PageFile(self.path / FILE, KIND)
        self._room = FIRST_ROOM
        with file.checking():
            self.samples: list[str] = list(file.description["samples"])
            require({*map(type, self.samples)} == {str}, "bad sample names")
            self.checksum = str(file.description["sha256"])
            self.report = Report(**file.description["report"])
            self.reference = open_reference(self.path, file.description["reference"])
            self._read_index(self._table(-3, 3))
            self._read_stretches(self._table(-2, 4))
            self._read_coverage(file.description)
        if expected not in (None, self.checksum):
            raise Error(f"{place(path)}: the store was rebuilt since it was opened. Open it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self.checksum)

    def _table(self, record: int, columns: int) -> Int64Array:
        table = np.frombuffer(self._file.records[record][FIELD], TABLE_DTYPE)
        return table.reshape(-1, columns).T.astype(np.int64, order="C")

    def _read_index(self, index: Int64Array) -> None:
        """Make the tables that `block_search.SEARCH` describes."""
        contigs, self._starts, self._reaches = index
        require(len(contigs) == len(self._file.spans) - 2, "blocks are missing")
        self.rows = self.reference.rows.copy()
        """For each contig, a kernel's row with the contig's own members filled in."""
        self._layouts = np.zeros(len(contigs), LAYOUT)
        self._earlier_reaches, self._keys = np.zeros((2, len(contigs)), np.int64)
        self._group_reaches = self._reaches.copy()
        for level in range(1, len(contigs).bit_length()):
            firsts = np.arange(0, len(contigs), 2**level)
            self._group_reaches[firsts] = np.maximum.reduceat(self._reaches, firsts)
        for first, stop in equal_runs(contigs):
            row = self.rows[contigs[first]]
            is_sorted = (np.diff(self._starts[first:stop]) >= 0).all()
            require(is_sorted and not row["block_count"], "the index is out of order")
            row["first_block"], row["block_count"] = first, stop - first
            self._earlier_reaches[first + 1 : stop] = np.maximum.accumulate(
                self._reaches[first : stop - 1]
            )
            self._keys[first:stop] = (first << CONTIG_SHIFT) + self._earlier_reaches[first:stop]

    def _read_stretches(self, stretches: Int64Array) -> None:
        contigs, samples, starts, ends = stretches
        require((samples < len(self.samples)).all() and (starts <= ends).all(), "bad ploidy")
        keys = self._ploidy_keys(self.rows[contigs], samples, np.stack([starts, ends]))
        order = keys[0].argsort(kind="stable")
        self._stretch_keys, self._stretches = keys[:, order], np.stack([starts, ends])[:, order]
        require((np.diff(self._stretch_keys.T.ravel()) >= 0).all(), "bad ploidy")

    def _read_coverage(self, description: dict[str, Any]) -> None:
        # Version 1 has none of these, and shows only on which contigs somebody has a call.
        contigs = description.get("contigs", np.flatnonzero(self.rows["block_count"]).tolist())
        absent = {int(c): np.array(own, np.int64) for c, own in description.get("absent", ())}
        ranges = description.get("regions")
        if ranges is not None:
            ranges = {int(c): np.array(own, np.int64).reshape(-1, 2) for c, own in ranges}
            require(all(0 <= contig < len(self.rows) for contig in ranges), "bad regions")
        self.coverage = Coverage([int(contig) for contig in contigs], absent, ranges)
        keys = [contig * len(self.samples) + own.ravel() for contig, own in absent.items()]
        self._absent_keys = np.sort(np.concatenate([np.zeros(0, np.int64), *keys]))

    def _ploidy_keys(self, rows: Array, samples: Int64Array, positions: Int64Array) -> Int64Array:
        """Numbers that sort by sample, then contig, then position."""
        inside = positions.clip(rows["origin"], rows["contig_end"])
        keys: Int64Array = samples * self.reference.size + rows["offset"] + inside
        return keys

    def with_blocks(self, rows: Array) -> Array:
        """Tell each row where its blocks are. It may move a little afterwards."""
        keys = (rows["first_block"] << CONTIG_SHIFT) + (rows["anchor"] - rows["left"]).clip(0)
        near = self._keys.searchsorted(keys, "right") - 1
        rows["near_block"] = np.where(rows["block_count"], near, 0)
        return rows

    def find_calls(self, rows: Array, copies: int) -> tuple[Array, Int64Array]:
        """The calls near each row's window, and where each haplotype's begin."""
        tables = (
            self._starts,
            self._reaches,
            self._earlier_reaches,
            self._group_reaches,
            self._layouts,
            self._file.wanted,
        )
        search = np.array([*map(address_of, tables), address_of(_LETTERS), 0])
        bounds = np.zeros(len(rows) * copies + 1, np.int64)
        room = self._room * len(bounds)
        while True:
            calls = buffers.empty((room,), CALL)
            status = kernels.find_calls(
                address_of(search),
                address_of(rows),
                len(rows),
                copies,
                address_of(calls),
                room,
                address_of(bounds),
            )
            if status == OK:
                count = int(bounds[-1])
                self._room = max(FIRST_ROOM, 2 * count // len(bounds))
                return calls[:count], bounds
            if status == DAMAGED:
                raise self._damaged(search[-1])
            self._load_wanted()
            room *= 4 if status == kernels.FULL else 1

    def _load_wanted(self) -> None:
        blocks = self._file.load_wanted()
        layouts = np.zeros(len(blocks), LAYOUT)
        layouts["base"], layouts["limit"] = self._file.spans[blocks].T
        status, number = read_headers(address_of(layouts), len(blocks), 2 * len(self.samples))
        if status != OK:
            raise self._damaged(blocks[number])
        # `base` goes last: other threads take it to mean that the rest is there.
        for member in reversed(LAYOUT.names or ()):
            self._layouts[member][blocks] = layouts[member]

    def _damaged(self, block: int) -> CorruptFileError:
        return CorruptFileError(
            f"{place(self._file.path, int(block))}: this block of calls is damaged. "
            "Copy the store again, or build it again."
        )

    def is_haploid(self, rows: Array, starts: Int64Array, ends: Int64Array) -> Array:
        """Whether each row's sample has only one copy anywhere in that row's range."""
        found: Array = self._stretches_in(rows, rows["haplotype"] // 2, starts, ends)[1] > 0
        return found

    def _stretches_in(
        self, rows: Array, samples: Int64Array, starts: Int64Array, ends: Int64Array
    ) -> tuple[Int64Array, Int64Array]:
        """The first of the haploid stretches that touch each range, and their number."""
        low, high = self._ploidy_keys(rows, samples, np.stack([starts, ends]))
        first = self._stretch_keys[1].searchsorted(low, "right")
        return first, np.maximum(self._stretch_keys[0].searchsorted(high) - first, 0)

    def lacks_contig(self, contigs: Array, samples: Int64Array) -> Array:
        """Whether each sample has no copy at all of its contig."""
        keys, known = contigs.astype(np.int64) * len(self.samples) + samples, self._absent_keys
        found: Array = known.searchsorted(keys, "right") > known.searchsorted(keys)
        return found

    def add_absences(
        self,
        rows: Array,
        copies: int,
        found: tuple[Array, Int64Array],
        *,
        lacks_contig: Array,
        marks_haploid: bool,
    ) -> tuple[Array, Int64Array]:
        """Add a call for each stretch in which a haplotype does not exist."""
        calls, bounds = found
        rows = np.repeat(rows, copies)
        haplotypes = rows["haplotype"] + np.arange(len(rows)) % copies
        owners = np.repeat(np.arange(len(rows)), np.diff(bounds))
        # Deletions bring at most their own length of reference into a window.
        slack = np.bincount(owners, calls["end"] - calls["start"], len(rows)).astype(np.int64)
        low = rows["anchor"] - rows["left"] - slack
        first, counts = self._stretches_in(
            rows, haplotypes // 2, low, low + rows["length"] + 2 * slack
        )
        counts *= haplotypes % 2 * marks_haploid
        lacking = np.flatnonzero(np.repeat(lacks_contig, copies))
        whole = np.stack([np.zeros_like(lacking), rows["contig_end"][lacking]])
        added = np.zeros(counts.sum() + len(lacking), CALL)
        added["start"], added["end"] = np.hstack([self._stretches[:, runs(first, counts)], whole])
        added["position"], added["kind"] = added["start"], ABSENT
        calls = np.concatenate([added, calls])
        owners = np.concatenate([np.repeat(np.arange(len(rows)), counts), lacking, owners])
        order = (owners * 2 * MAX_POSITION + calls["position"]).argsort(kind="stable")
        return calls[order], offsets_of(np.bincount(owners, minlength=len(rows)))
