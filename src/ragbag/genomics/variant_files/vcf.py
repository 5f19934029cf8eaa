"""A VCF or BCF file, which is cut into slices without an index.

The records are sorted, so the record after any offset says where in the genome that offset is,
and bisection finds where each contig begins.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ragbag.errors import CorruptFileError, import_extra, place
from ragbag.genomics.kernels import bcf_records as bcf
from ragbag.genomics.store.reference import Reference
from ragbag.genomics.variant_files.bgzf import DAMAGE, PLACE_BITS, BlockFile
from ragbag.genomics.variant_files.sites import Sites, Slice, out_of_order
from ragbag.genomics.variant_files.vcf_chunks import Chunk, MalformedError, VcfParser
from ragbag.genomics.variant_files.vcf_header import Header, read_header
from ragbag.schema.dtypes import Int64Array

PLAIN_EXPANSION = 32
WALKED_BYTES = 2**15
"""Bisection stops at this distance, and the records in between are read."""
MAX_SEARCHED_BYTES = 2**28
CHAINED_RECORDS = 4
"""Bytes are taken for the start of a BCF record if this many records follow one another there."""

_UNREADABLE: tuple[type[Exception], ...] = (ValueError, *DAMAGE)


class _Mark(NamedTuple):
    """A record that is the first at its position, and the record before it."""

    place: int
    contig: str | None
    """None at the end of the file."""

    position: int
    contig_before: str | None = None
    position_before: int = -1

    @property
    def after(self) -> str:
        return _name(self.contig_before, self.position_before)


def _name(contig: str | None, position: int) -> str:
    return "" if contig is None else f"{contig!r} position {position + 1}"


class VcfFile:
    """See `VariantFile` for what the methods do."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, [path]
        with self._readable():
            self._bytes = BlockFile(path)
        self.expansion = 1 if self._bytes.is_compressed else PLAIN_EXPANSION
        header = self._read_header()
        self._sample_count, self._header = len(header.samples), header._replace(samples=[])

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            raise CorruptFileError(
                f"{place(self.path)}: cannot read it as VCF or BCF ({error})."
            ) from error

    def _read_header(self) -> Header:
        with self._readable():
            return read_header(self._bytes)

    def read_samples(self) -> list[str]:
        return self._read_header().samples

    def lacking(self, contig: str) -> Int64Array:
        return np.zeros(0, np.int64)

    def _first_place(self) -> int | None:
        """The place of the first byte after the header, if there is one."""
        skipped = self._header.size
        with self._readable():
            for where, piece in self._bytes.read():
                if skipped < len(piece):
                    return where + skipped
                skipped -= len(piece)
        return None

    def _parser(self, begin: int, end: int | None, **options: Any) -> VcfParser:
        return VcfParser(self._header, self._sample_count, self._bytes.read(begin, end), **options)

    def _chunks(self, parser: VcfParser, after: str) -> Iterator[Chunk]:
        try:
            for chunk in parser.chunks():
                after = _name(chunk.contig(-1), chunk.sites.rows["position"][-1])
                yield chunk
        except MalformedError as error:
            where = f"after {after}" if after else "at its start"
            raise CorruptFileError(
                f"{place(self.path)}, {where}: a record is malformed or damaged."
            ) from error

    def read_sites(self) -> Iterator[Chunk]:
        """Every record, in the file's order and without genotypes."""
        if (begin := self._first_place()) is not None:
            yield from self._chunks(self._parser(begin, None), "")

    def read(self, part: Slice, columns: Int64Array | None, low: int, high: int) -> Iterator[Sites]:
        parser = self._parser(part.begin, part.end, columns=columns, positions=(low, high))
        previous = part.first
        for chunk in self._chunks(parser, part.detail):
            sites, positions = chunk.sites, chunk.sites.rows["position"]
            is_stray = np.array([name != part.contig for name in chunk.contigs])
            is_stray = is_stray[chunk.contig_numbers] | (np.diff(positions, prepend=previous) < 0)
            # The slice's range says who reads it, so a record past that would be read by nobody.
            if is_stray.any() or positions[-1] > part.last:
                row = is_stray.argmax() if is_stray.any() else len(positions) - 1
                raise out_of_order(
                    f"{place(self.path)}, {_name(chunk.contig(row), positions[row])}"
                )
            previous = positions[-1]
            start, stop = positions.searchsorted([low, high])
            sites.rows = sites.rows[start:stop]
            sites.sources = {0: f"{place(self.path)}, {part.contig!r}"}
            if start < stop:
                yield sites

    def first_reaching(self, contig: str, position: int) -> int:
        if not any(Path(f"{self.path}.{kind}").exists() for kind in ("csi", "tbi")):
            return -1
        pysam = import_extra("pysam", "genomics")
        with (
            contextlib.suppress(ValueError, OSError),  # without a usable index, all is read
            pysam.VariantFile(str(self.path), drop_samples=True) as file,
        ):
            records = file.fetch(contig, position, position + 1)
            return int(next((record.start for record in records), position))
        return -1

    def slices(self, size: int, reference: Reference, scratch: Path) -> list[Slice]:
        if not self._bytes.can_seek:
            with self._readable():
                self._bytes = self._bytes.copy_as_bgzf(scratch)
        begin = self._first_place()
        first = None if begin is None else next(self._marks(begin, None, "", most_sites=1), None)
        if first is None:
            return []
        probes, size = [first], size * self.expansion
        for offset in range(_offset(first) + size, self._bytes.size - size // 2, size):
            if (mark := self._probe(offset)) and mark.place > probes[-1].place:
                probes.append(mark)
        probes.append(_Mark(self._bytes.size << PLACE_BITS, None, -1))
        pairs = itertools.pairwise(probes)
        marks = [first, *itertools.chain.from_iterable(self._cuts(*pair) for pair in pairs)]

        slices, seen = [], set()
        for mark, following in itertools.pairwise(marks):
            if mark.contig == mark.contig_before:
                is_sorted = mark.position > mark.position_before
            else:
                is_sorted = mark.contig not in seen
            if not is_sorted:
                raise out_of_order(f"{place(self.path)}, {_name(mark.contig, mark.position)}")
            seen.add(mark.contig)
            span = mark.position, max(following.position_before, mark.position)
            share = 1 + (_offset(following) - _offset(mark)) // self.expansion
            where = mark.place, following.place
            slices.append(Slice(str(mark.contig), *span, *where, share, mark.after))
        return slices

    def _cuts(self, low: _Mark, high: _Mark) -> Iterator[_Mark]:
        """The start of each contig after `low`, and then `high`."""
        starts = list(self._contig_starts(low, high))
        yield from starts
        if not starts or starts[-1].place != high.place:
            yield high

    def _contig_starts(self, low: _Mark, high: _Mark) -> Iterator[_Mark]:
        if low.contig == high.contig:
            return
        distance = _offset(high) - _offset(low)
        middle = self._probe(_offset(low) + distance // 2) if distance > WALKED_BYTES else None
        if middle and low.place < middle.place < high.place:
            yield from self._contig_starts(low, middle)
            yield from self._contig_starts(middle, high)
            return
        *marks, end = self._marks(low.place, high.place, low.after, only_contigs=True)
        yield from marks[1:]
        if end.contig_before != high.contig:
            yield high._replace(
                contig_before=end.contig_before, position_before=end.position_before
            )

    def _marks(
        self, begin: int, end: int | None, after: str, *, only_contigs: bool = False, **options: Any
    ) -> Iterator[_Mark]:
        """The first record, each that starts a position or contig, and then the end if given."""
        parser = self._parser(begin, end, **options)
        before: tuple[str | None, int] = None, -1
        for chunk in self._chunks(parser, after):
            rows, positions = chunk.sites.rows, chunk.sites.rows["position"]
            is_new = np.diff(chunk.contig_numbers, prepend=0) != 0
            is_new[0] = chunk.contig(0) != before[0]
            if not only_contigs:
                is_new |= np.diff(positions, prepend=before[1]) != 0
            for row in np.flatnonzero(is_new).tolist():
                last = (chunk.contig(row - 1), int(positions[row - 1])) if row else before
                where = parser.place(int(rows["offset"][row]))
                yield _Mark(where, chunk.contig(row), int(positions[row]), *last)
            before = chunk.contig(-1), int(positions[-1])
        if end is not None:
            yield _Mark(end, None, -1, *before)

    def _probe(self, offset: int) -> _Mark | None:
        """A mark soon after this many bytes. Damage is left for whoever reads the slice to name."""
        with contextlib.suppress(CorruptFileError, *DAMAGE):
            block = self._bytes.block_after(offset)
            if block is not None and (begin := self._record_after(block)) is not None:
                marks = self._marks(begin, None, "", most_sites=2)
                return next(itertools.islice(marks, 1, None), None)
        return None

    def _record_after(self, block: int) -> int | None:
        data, starts, searched = bytearray(), [], 0
        for where, piece in self._bytes.read(block):
            starts.append((len(data), where))
            data += piece
            if len(data) >= 2 * searched:
                at = self._bcf_record_in(data) if self._header.is_bcf else data.find(b"\n") + 1
                if 0 < at < len(data):
                    start, where = max(each for each in starts if each[0] <= at)
                    return where + at - start
                if (searched := len(data)) > MAX_SEARCHED_BYTES:
                    break
        return None

    def _bcf_record_in(self, data: bytearray) -> int:
        """Where a record begins, or 0. After a wrong guess, the slice before would not parse."""
        count, found = self._sample_count.to_bytes(3, "little"), bcf.SAMPLE_COUNT_AT
        while (found := data.find(count, found + 1)) >= 0:
            at = start = found - bcf.SAMPLE_COUNT_AT
            for _ in range(CHAINED_RECORDS):
                if at + bcf.FIXED_BYTES >= len(data):
                    break
                shared, own, contig = struct.unpack_from("<3I", data, at)
                has_id = data[at + bcf.FIXED_BYTES] & 15 == bcf.CHARACTER
                has_count = data.startswith(count, at + bcf.SAMPLE_COUNT_AT)
                if not (has_id and has_count and contig in self._header.contigs):
                    break
                at += bcf.SIZES_BYTES + shared + own
            else:
                return start
        return 0


def _offset(mark: _Mark) -> int:
    return mark.place >> PLACE_BITS
