"""Divides a build into parts that can be built in any order, by any process.

The division depends only on the files, so the store is the same for any number of workers.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ragbag.errors import place
from ragbag.genomics.building.samples import Samples
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.store.reference import Reference
from ragbag.genomics.variant_files.sites import Slice, VariantFile
from ragbag.progress import Progress
from ragbag.schema.dtypes import Int64Array

PARTS = 1024
MIN_PART_BYTES, MAX_PART_BYTES = 2 * 2**20, 256 * 2**20
PART_BYTES_PER_SAMPLE = 16
"""Each part ends with a block that is not full, and every block takes room for each haplotype."""
SLICES_PER_PART = 4
"""Where files overlap, a slice at a part's edge is read for both parts, so slices are smaller."""

PAST_EVERY_POSITION = 2 * MAX_POSITION + 2
"""A record beyond its contig's end must still be read, to be refused."""


@dataclasses.dataclass
class Contig:
    """The records of one contig, in every file that has it."""

    number: int
    slices: dict[int, list[Slice]]
    """By the number of their file."""

    columns: dict[int, Int64Array]
    absent: Int64Array
    kept: Int64Array | None = None
    """With `regions=`: the start and end of each range whose records are kept."""


@dataclasses.dataclass
class Stretch:
    """The records of a contig from position `low` up to `high`."""

    contig: int
    low: int
    high: int
    slices: list[tuple[int, Slice]]

    @property
    def size(self) -> int:
        return sum(each.size for _, each in self.slices)


def part_bytes(files: Sequence[VariantFile], samples: int) -> int:
    """About how many bytes of compressed input each part is to have."""
    total = sum(file.path.stat().st_size // file.expansion for file in files)
    least = max(MIN_PART_BYTES, PART_BYTES_PER_SAMPLE * samples)
    size = max(min(total // PARTS, MAX_PART_BYTES), least)
    if total < size:
        return size
    even_count = 2 * -(-total // (2 * size))  # so that two workers finish together
    return total // even_count + 1


def survey(
    files: Sequence[VariantFile], samples: Samples, reference: Reference, size: int, scratch: Path
) -> list[Contig]:
    """Find each contig's slices. Contigs come in the order in which the files first have them."""
    found: dict[int, dict[int, list[Slice]]] = {}
    size = size if len(files) == 1 else max(size // SLICES_PER_PART, 1)
    with Progress("finding the contigs", len(files), "files") as progress:
        for number, file in enumerate(files):
            for each in file.slices(size, reference, scratch / f"{number}.input"):
                where = f"{place(file.path)}, {each.contig!r} position {each.first + 1}"
                contig = reference.contigs.number(each.contig, where)
                found.setdefault(contig, {}).setdefault(number, []).append(each)
            progress.advance(1)
    contigs = []
    for contig, slices in found.items():
        name = reference.contigs.names[contig]
        columns = {number: samples.columns(number, name) for number in slices}
        contigs.append(Contig(contig, slices, columns, samples.absent(columns, name)))
    return contigs


def divide(contigs: Sequence[Contig], size: int) -> list[list[Stretch]]:
    """Parts of about `size` bytes. Only the first stretch of one can continue a contig."""
    parts: list[list[Stretch]] = []
    held = size
    for contig in contigs:
        for stretch in _stretches(contig, size):
            if held >= size // 2 or stretch.low >= 0:
                parts.append([])
                held = 0
            parts[-1].append(stretch)
            held += stretch.size
    return parts


def _stretches(contig: Contig, size: int) -> list[Stretch]:
    slices = [(number, each) for number, own in contig.slices.items() for each in own]
    if not slices:
        return []
    by_position = sorted((each for _, each in slices), key=lambda each: each.first)
    cuts, held = [-1], 0
    for each in by_position:
        if held + each.size // 2 > size and each.first > max(cuts[-1], by_position[0].first, 0):
            cuts.append(each.first)
            held = 0
        held += each.size
    stretches = [
        Stretch(contig.number, low, high, [])
        for low, high in itertools.pairwise([*cuts, PAST_EVERY_POSITION])
    ]
    ranges = np.searchsorted(cuts, [(each.first, each.last) for _, each in slices], "right")
    for entry, (first, stop) in zip(slices, ranges.clip(1).tolist(), strict=True):
        for stretch in stretches[first - 1 : stop]:
            stretch.slices.append(entry)
    return stretches
