"""A cohort on disk: its blocks of calls, their index, and its copy of the reference."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import offsets_of, runs
from ragbag.errors import CorruptFileError, Error, NotFoundError, place
from ragbag.genomics.inputs.arguments import PathLike
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels import blocks as kernels
from ragbag.genomics.kernels.calls import ABSENT, CALL
from ragbag.genomics.kernels.layout import LAYOUT, read_headers
from ragbag.genomics.store.blocks import Block
from ragbag.genomics.store.pages import FIELD, PageFile, PageWriter, equal_runs, require
from ragbag.genomics.store.reference import Reference, open_reference
from ragbag.genomics.store.report import Report
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

FILE = "variants.arrow"
KIND = "variants"
TABLE_DTYPE = "<u4"
FIRST_ROOM = 32
"""Calls for each haplotype that a search makes room for, until it learns better."""

_LETTERS = np.frombuffer(b"ACGTN", np.uint8)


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

    def add_block(self, contig: int, block: Block) -> None:
        self._index.append((contig, block.start, block.reach))
        self.add(block.data)

    def add_stretches(self, contig: int, stretches: Int64Array) -> None:
        self._stretches.append(np.insert(stretches, 0, contig, axis=1))

    def finish(self, samples: list[str], reference: Reference, report: Report) -> None:
        self.add(np.array(self._index, TABLE_DTYPE).tobytes())
        self.add(np.concatenate(self._stretches).astype(TABLE_DTYPE).tobytes())
        self._digest.update(repr((samples, reference.checksum)).encode())
        self.describe(
            KIND,
            samples=samples,
            reference=reference.checksum,
            sha256=self._digest.hexdigest(),
            report=dataclasses.asdict(report),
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
        if expected not in (None, self.checksum):
            raise Error(f"{place(path)}: the store was rebuilt since it was opened. Open it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self.checksum)

    def _table(self, record: int, columns: int) -> Int64Array:
        table = np.frombuffer(self._file.records[record][FIELD], TABLE_DTYPE)
        return table.reshape(-1, columns).T.astype(np.int64, order="C")

    def _read_index(self, index: Int64Array) -> None:
        contigs, self._starts, self._reaches = index
        require(len(contigs) == len(self._file.spans) - 2, "blocks are missing")
        self.rows = self.reference.rows.copy()
        """For each contig, a kernel's row with the contig's own members filled in."""
        self._layouts = np.zeros(len(contigs), LAYOUT)
        self._horizons, self._keys = np.zeros((2, len(contigs)), np.int64)
        self._peaks = self._reaches.copy()
        for level in range(1, len(contigs).bit_length()):
            firsts = np.arange(0, len(contigs), 2**level)
            self._peaks[firsts] = np.maximum.reduceat(self._reaches, firsts)
        for first, stop in equal_runs(contigs):
            row = self.rows[contigs[first]]
            is_sorted = (np.diff(self._starts[first:stop]) >= 0).all()
            require(is_sorted and not row["block_count"], "the index is out of order")
            row["first_block"], row["block_count"] = first, stop - first
            self._horizons[first + 1 : stop] = np.maximum.accumulate(
                self._reaches[first : stop - 1]
            )
            self._keys[first:stop] = (first << 32) + self._horizons[first:stop]

    def _read_stretches(self, stretches: Int64Array) -> None:
        contigs, samples, starts, ends = stretches
        require((samples < len(self.samples)).all() and (starts <= ends).all(), "bad ploidy")
        keys = self._ploidy_keys(self.rows[contigs], samples, np.stack([starts, ends]))
        order = keys[0].argsort(kind="stable")
        self._stretch_keys, self._stretches = keys[:, order], np.stack([starts, ends])[:, order]
        require((np.diff(self._stretch_keys.T.ravel()) >= 0).all(), "bad ploidy")

    def _ploidy_keys(self, rows: Array, samples: Int64Array, positions: Int64Array) -> Int64Array:
        """Numbers that sort by sample, then contig, then position."""
        inside = positions.clip(rows["origin"], rows["contig_end"])
        keys: Int64Array = samples * self.reference.size + rows["offset"] + inside
        return keys

    def locate(self, rows: Array) -> Array:
        """Tell each row where its blocks are. It may move a little afterwards."""
        keys = (rows["first_block"] << 32) + (rows["anchor"] - rows["left"]).clip(0)
        near = self._keys.searchsorted(keys, "right") - 1
        rows["near_block"] = np.where(rows["block_count"], near, 0)
        return rows

    def find_calls(self, rows: Array, copies: int, length: int) -> tuple[Array, Int64Array]:
        """The calls near each row's window, and where each haplotype's begin."""
        tables = (
            self._starts,
            self._reaches,
            self._horizons,
            self._peaks,
            self._layouts,
            self._file.wanted,
        )
        search = np.array([*map(address_of, tables), address_of(_LETTERS), length, 0])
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
            if status == kernels.DONE:
                count = int(bounds[-1])
                self._room = max(FIRST_ROOM, 2 * count // len(bounds))
                return calls[:count], bounds
            if status == kernels.DAMAGED:
                raise self._damaged(search[-1])
            self._load_wanted()
            room *= 4 if status == kernels.OUT_OF_ROOM else 1

    def _load_wanted(self) -> None:
        blocks = self._file.load_wanted()
        layouts = np.zeros(len(blocks), LAYOUT)
        layouts["base"], layouts["limit"] = self._file.spans[blocks].T
        sound = read_headers(address_of(layouts), len(blocks), 2 * len(self.samples))
        if sound < len(blocks):
            raise self._damaged(blocks[sound])
        # `base` goes last: other threads take it to mean that the rest is there.
        for member in reversed(LAYOUT.names or ()):
            self._layouts[member][blocks] = layouts[member]

    def _damaged(self, block: int) -> CorruptFileError:
        return CorruptFileError(
            f"{place(self._file.path, int(block))}: this block of calls is damaged. "
            "Copy the store again, or build it again."
        )

    def is_haploid(self, rows: Array, positions: Int64Array) -> Array:
        """Whether each row's sample has one copy at that row's position."""
        keys = self._ploidy_keys(rows, rows["haplotype"] // 2, positions)
        starts, ends = self._stretch_keys
        inside: Array = starts.searchsorted(keys, "right") > ends.searchsorted(keys, "right")
        return inside

    def add_absences(
        self, rows: Array, copies: int, length: int, calls: Array, bounds: Int64Array
    ) -> tuple[Array, Int64Array]:
        """Add a call for each stretch in which a second haplotype does not exist."""
        rows = np.repeat(rows, copies)
        haplotypes = rows["haplotype"] + np.arange(len(rows)) % copies
        owners = np.repeat(np.arange(len(rows)), np.diff(bounds))
        # Deletions bring at most their own length of reference into a window.
        slack = np.bincount(owners, calls["end"] - calls["start"], len(rows)).astype(np.int64)
        low = rows["anchor"] - rows["left"] - slack
        low, high = self._ploidy_keys(
            rows, haplotypes // 2, np.stack([low, low + length + 2 * slack])
        )
        starts, ends = self._stretch_keys
        first = ends.searchsorted(low, "right")
        counts = np.maximum(starts.searchsorted(high) - first, 0) * (haplotypes % 2)
        added = np.zeros(counts.sum(), CALL)
        added["start"], added["end"] = self._stretches[:, runs(first, counts)]
        added["position"], added["kind"] = added["start"], ABSENT
        calls = np.concatenate([added, calls])
        owners = np.concatenate([np.repeat(np.arange(len(rows)), counts), owners])
        order = (owners * 2 * MAX_POSITION + calls["position"]).argsort(kind="stable")
        return calls[order], bounds + offsets_of(counts)
