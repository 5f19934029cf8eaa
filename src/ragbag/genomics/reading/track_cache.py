"""Decodes the part of a BigWig file that some windows can reach, once, into the cache.

An entry is its pages (see `kernels/tracks.py`), a line of padding, and a TRACK_PAGE for each.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import runs
from ragbag.cpus import usable_cpus
from ragbag.genomics.inputs.bigwig import BLOCK, BigWig, open_bigwig
from ragbag.genomics.inputs.limits import CONTIG_SHIFT
from ragbag.genomics.inputs.ranges import equal_runs, overlaps
from ragbag.genomics.kernels import tracks as kernels
from ragbag.genomics.kernels.intervals import FLOAT
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.kernels.tracks import PAGE, PAGE_BITS, TRACK_PAGE
from ragbag.kernels.memory import WORD, address_of
from ragbag.progress import Progress
from ragbag.schema.dtypes import UINT8, Array, Int64Array
from ragbag.storage.cache import Entry, cached, load
from ragbag.storage.location import LocalLocation
from ragbag.storage.mapping import drop_pages
from ragbag.workers import WorkerPool

KIND, VERSION = "track", 1
GROUP_BITS = PAGE_BITS + 4
"""Bases that are decoded at a time."""
LEAST_SHARED_BYTES = 4 * 2**20
"""Smaller files are decoded in less time than it takes to start worker processes."""


class Cover:
    """The ranges that are decoded, and the pages that they lie in."""

    def __init__(self, ranges: dict[int, Int64Array]) -> None:
        self.pieces = {contig: _cut_at_pages(own) for contig, own in sorted(ranges.items())}
        keys = [(c << CONTIG_SHIFT) + (own[:, 0] >> PAGE_BITS) for c, own in self.pieces.items()]
        self._keys = np.unique(np.concatenate(keys))
        self.page_count = len(self._keys)
        facts = [np.append(own, [contig, -1]).tobytes() for contig, own in self.pieces.items()]
        self.digest = hashlib.sha256(b"".join(facts)).hexdigest()

    def page_shifts(self, contigs: Array, starts: Int64Array) -> Int64Array:
        """For each window, what to add to a page's number on the contig to find it in an entry."""
        pages = starts.clip(0) >> PAGE_BITS
        keys = (contigs.astype(np.int64) << CONTIG_SHIFT) + pages
        shifts: Int64Array = self._keys.searchsorted(keys) - pages
        return shifts


def _cut_at_pages(ranges: Int64Array) -> Int64Array:
    starts, ends = ranges.T
    counts = (ends - 1 >> PAGE_BITS) - (starts >> PAGE_BITS) + 1
    bases = runs(starts >> PAGE_BITS, counts) << PAGE_BITS
    low = np.maximum(bases, starts.repeat(counts))
    high = np.minimum(bases + PAGE, ends.repeat(counts))
    return np.stack([low, high], 1)


def decode_all(files: Sequence[tuple[Path, dict[int, int]]], cover: Cover) -> list[Array]:
    """An entry for each file, which comes with its own numbers for the cover's contigs."""
    keys = [
        f"{LocalLocation(path).file().key} {VERSION} {cover.digest} {sorted(contigs.items())}"
        for path, contigs in files
    ]

    def entry(number: int) -> Array:
        return _decoded(keys[number], *files[number], cover)

    def prepare(number: int) -> None:
        """For a worker, which leaves the entry in the cache and sends nothing back."""
        entry(number)

    found = {}
    for number, key in enumerate(keys):
        if (data := load(key, KIND)) is not None:
            drop_pages(data)
            found[number] = data
    missing = [number for number in range(len(files)) if number not in found]
    size = sum(files[number][0].stat().st_size for number in missing)
    workers = min(usable_cpus(), len(missing))
    # BigWig's blocks are so small that threads would mostly wait for the GIL.
    is_shared = workers > 1 and size >= LEAST_SHARED_BYTES
    prepared = WorkerPool(prepare, workers).map(missing) if is_shared else missing
    with Progress("decoding tracks", len(missing), "files") as progress:
        for number, _ in zip(missing, prepared, strict=True):
            found[number] = entry(number)
            progress.advance(1)
    return [found[number] for number in range(len(files))]


def _decoded(key: str, path: Path, contigs: dict[int, int], cover: Cover) -> Array:
    def write(entry: Entry) -> None:
        pages = [np.zeros(0, TRACK_PAGE)]
        with open_bigwig(path) as file:
            for contig, pieces in cover.pieces.items():
                pages += _write_contig(entry, file, contigs.get(contig), pieces)
        entry.write(bytes(LINE) + np.concatenate(pages).tobytes())

    data = cached(key, KIND, write)
    drop_pages(data)  # checking its checksum may have touched all of it
    return data


def _write_contig(
    entry: Entry, file: BigWig, contig: int | None, pieces: Int64Array
) -> list[Array]:
    blocks = np.zeros(0, BLOCK) if contig is None else file.blocks(contig, pieces)
    scratch, tables = buffers.empty((FLOAT * PAGE,), UINT8), []
    for start, stop in equal_runs(pieces[:, 0] >> GROUP_BITS):
        own = pieces[start:stop]
        intervals = file.intervals(
            contig or 0, blocks[overlaps(own, blocks["start"], blocks["end"])]
        )
        pages = np.zeros(len(np.unique(own[:, 0] >> PAGE_BITS)), TRACK_PAGE)
        out = buffers.empty((WORD * (len(intervals) + len(own)),), UINT8)
        given = address_of(intervals), len(intervals), address_of(own), len(own)
        size = kernels.pack_pages(*given, address_of(pages), address_of(out), address_of(scratch))
        pages["offset"] += entry.size
        entry.write(out[:size].data)
        tables.append(pages)
    return tables
