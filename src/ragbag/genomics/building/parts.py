"""Builds one part of a cohort into a file of its own, which a later run can take as it is."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from ragbag.genomics.building.alleles import list_alleles
from ragbag.genomics.building.boundaries import NO_CLAIMS, Boundary
from ragbag.genomics.building.planning import Contig, Stretch
from ragbag.genomics.building.scanning import Scan
from ragbag.genomics.building.selection import is_kept
from ragbag.genomics.building.settings import Settings
from ragbag.genomics.kernels import sites as flags
from ragbag.genomics.store.encoding import Entries, encode
from ragbag.genomics.store.page_files import FIELD, VERSION, PageFile, PageWriter
from ragbag.genomics.store.reference import Reference, open_reference
from ragbag.genomics.store.report import Report
from ragbag.genomics.variant_files.sites import Sites, Slice, VariantFile, merge
from ragbag.schema.dtypes import Int64Array

KIND = "part"


class BuildTask(NamedTuple):
    stretches: list[Stretch]
    claims: Int64Array = NO_CLAIMS
    """The calls of earlier parts that reach into the first stretch: see `Boundary.claims`."""


@dataclasses.dataclass
class PartBuilder:
    """What all parts of a build share. It pickles, for workers on other machines."""

    files: list[VariantFile]
    contigs: dict[int, Contig]
    settings: Settings
    store: Path
    checksum: str
    """The checksum of the reference, which `store` already holds."""

    folder: Path

    def __post_init__(self) -> None:
        stats = [
            [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in f.files] for f in self.files
        ]
        self._versions = [repr(each) for each in stats]
        facts = repr((VERSION, self.settings, self.checksum))
        self._digest = hashlib.sha256(facts.encode()).digest()

    def path(self, task: BuildTask) -> Path:
        """Named by all that it depends on, so that a part of some other build is never taken."""
        digest = hashlib.sha256(self._digest + task.claims.tobytes())
        for stretch in task.stretches:
            slices = [(self._versions[number], each) for number, each in stretch.slices]
            digest.update(repr((stretch.contig, stretch.low, stretch.high, slices)).encode())
            kept = self.contigs[stretch.contig].kept
            digest.update(b"all" if kept is None else kept.tobytes())
        return self.folder / f"{digest.hexdigest()[:32]}.arrow"

    def __call__(self, task: BuildTask) -> None:
        reference, report, described = open_reference(self.store, self.checksum), Report(), []
        haplotypes = 2 * len(self.settings.samples)
        with PageWriter(self.path(task)) as out:
            for number, stretch in enumerate(task.stretches):
                present = len(self.settings.samples) - len(self.contigs[stretch.contig].absent)
                claims = NO_CLAIMS if number else task.claims
                scan, index = Scan(self.settings, stretch.contig, present, claims, report), []
                for block in encode(self._entries(stretch, reference, scan, report), haplotypes):
                    out.add(block.data.tobytes())
                    index.append((block.start, block.reach))
                for array in scan.boundary():
                    out.add(isal_zlib.compress(array.astype("<i4").tobytes(), 1))
                described.append(index)
            out.describe(KIND, blocks=described, report=dataclasses.asdict(report))

    def _entries(
        self, stretch: Stretch, reference: Reference, scan: Scan, report: Report
    ) -> Iterator[Entries]:
        kept = self.contigs[stretch.contig].kept
        for sites in merge(self._streams(stretch)):
            if kept is not None:
                sites = sites.take(is_kept(sites, kept))
            if len(sites.rows):
                self._leave_out(sites, report)
                yield scan.entries(sites, list_alleles(sites, reference, stretch.contig))

    def _streams(self, stretch: Stretch) -> list[Iterator[Sites]]:
        """As few sorted streams as hold the slices, so that few files are open at once."""
        columns = self.contigs[stretch.contig].columns

        def read(source: int, file: int, part: Slice) -> Iterator[Sites]:
            for sites in self.files[file].read(part, columns[file], stretch.low, stretch.high):
                sites.rows["source"], sites.sources = source, {source: sites.sources[0]}
                yield sites

        streams: list[list[Iterator[Sites]]] = []
        ends: list[int] = []
        slices = [(source, file, part) for source, (file, part) in enumerate(stretch.slices)]
        for source, file, part in sorted(slices, key=lambda each: each[2].first):
            number = next((n for n, end in enumerate(ends) if end < part.first), len(ends))
            if number == len(ends):
                streams.append([])
                ends.append(0)
            streams[number].append(read(source, file, part))
            ends[number] = part.last
        return [itertools.chain.from_iterable(stream) for stream in streams]

    def _leave_out(self, sites: Sites, report: Report) -> None:
        """A record that is left out keeps its row, as it counts among those at its position."""
        own = sites.rows["flags"]
        fails = own & flags.FAILS_FILTER != 0
        is_filtered = fails & self.settings.pass_only
        is_empty = (own & flags.NO_GENOTYPES != 0) & ~is_filtered
        own[is_filtered | is_empty] |= flags.LEFT_OUT
        report.records += len(own)
        report.filtered += int(is_filtered.sum())
        report.without_genotypes += int(is_empty.sum())
        report.not_passing += int((fails & ~is_filtered & ~is_empty).sum())
        report.extra_copies += int(sites.rows["extra_copies"][~is_filtered].sum())
        report.swapped += int(np.count_nonzero(own & flags.SWAPPED))


class BuiltPart:
    """A finished part: for each stretch, its blocks and then the arrays of its Boundary."""

    def __init__(self, path: Path) -> None:
        self._file = PageFile(path, KIND)
        self.report = Report(**self._file.description["report"])
        self._indexes = self._file.description["blocks"]
        sizes = [len(index) + len(Boundary._fields) for index in self._indexes]
        self._firsts = [0, *itertools.accumulate(sizes)]

    def blocks(self, stretch: int) -> Iterator[tuple[int, int, bytes]]:
        for number, (start, reach) in enumerate(self._indexes[stretch], self._firsts[stretch]):
            yield start, reach, self._file.records[number][FIELD]

    def boundary(self, stretch: int) -> Boundary:
        stop = self._firsts[stretch + 1]
        pages = self._file.records[stop - len(Boundary._fields) : stop][FIELD]
        arrays = (
            np.frombuffer(isal_zlib.decompress(page), "<i4").astype(np.int64) for page in pages
        )
        claims, first_carried, first_called, stretches = arrays
        return Boundary(
            claims.reshape(-1, 3), first_carried, first_called, stretches.reshape(-1, 3)
        )
