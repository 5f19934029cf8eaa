"""The reference genome, in pages that kernels copy from."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.genomics.inputs.arguments import ContigNames
from ragbag.genomics.inputs.fasta import Fasta
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.assemble import CASE_BITS_AT, PACKED_PAGE_BYTES, PAGE
from ragbag.genomics.kernels.blocks import ROW
from ragbag.genomics.kernels.lines import LOWER_CASE
from ragbag.genomics.store.pages import PageFile, Pages, PageWriter, equal_runs, require
from ragbag.kernels.memory import address_of
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array

FOLDER = KIND = "reference"
_ACGT = np.frombuffer(b"ACGT", np.uint8)
NAME_DIGITS = 16
PATTERN = "[0-9a-f]" * NAME_DIGITS + ".arrow"
"""The file is named by the start of its checksum."""


class Reference:
    def __init__(self, pages: Pages, contigs: dict[str, list[int]], checksum: str) -> None:
        self.pages, self.checksum = pages, checksum
        self.contigs = ContigNames(contigs)
        origins, ends = np.array(list(contigs.values()), np.int64).T
        require(((origins >= 0) & (origins <= ends) & (ends <= MAX_POSITION)).all(), "bad contigs")
        offsets = offsets_of(ends - origins)
        self.size = int(offsets[-1])
        self.rows = np.zeros(len(contigs), ROW)
        """For each contig, a kernel's row with the contig's own members filled in."""
        self.rows["offset"] = offsets[:-1] - origins
        self.rows["origin"], self.rows["contig_end"] = origins, ends

    def bases_at(self, contig: int, positions: Int64Array) -> Array:
        """The letters at some positions of a contig, in either case; 0 beyond its ends."""
        row = self.rows[contig]
        letters = np.zeros(len(positions), np.uint8)
        inside = np.flatnonzero((positions >= row["origin"]) & (positions < row["contig_end"]))
        pages, within = np.divmod(positions[inside] + row["offset"], PAGE)
        for start, stop in equal_runs(pages):
            letters[inside[start:stop]] = self._letters(pages[start], within[start:stop])
        return letters

    def _letters(self, number: int, places: Int64Array) -> Array:
        page = self.pages.view(number)
        if len(page) == PAGE or number == len(self.pages.spans) - 1:
            return page[places]
        words = page[:CASE_BITS_AT].view("<i8").reshape(-1, 2)[places >> 6]
        low, high = words.T >> (places & 63) & 1
        letters: Array = _ACGT[low + 2 * high]
        return letters


def _stored_pages(pages: Iterable[bytes]) -> Iterator[bytes]:
    """Pack the pages that allow it: reading them then takes a quarter of the memory traffic."""
    for page, following in itertools.pairwise(itertools.chain(pages, [None])):
        assert page is not None
        if following is None or page.translate(None, b"ACGTacgt"):
            yield page
            continue
        letters = np.frombuffer(page, np.uint8)
        # In ASCII, bits 1 and 2 of A, C, G and T are 00, 10, 11 and 01.
        planes = (letters ^ letters >> 1) & 2, letters & 4, letters & LOWER_CASE
        low, high, case = (np.packbits(plane, bitorder="little").view("<u8") for plane in planes)
        yield np.stack([low, high], 1).tobytes() + case.tobytes()


def write_reference(fasta: Fasta, store: Path) -> Reference:
    digest, path = hashlib.sha256(), store / FOLDER / "new.arrow"
    with PageWriter(path) as out, Progress("copying the reference") as progress:
        for page in _stored_pages(fasta.pages(progress.advance)):
            digest.update(page)
            out.add(page)
        digest.update(repr(fasta.contigs).encode())
        out.describe(KIND, contigs=fasta.contigs, sha256=digest.hexdigest())
    path.rename(_path(store, digest.hexdigest()))
    return open_reference(store, digest.hexdigest())


def _path(store: Path, checksum: str) -> Path:
    return store / FOLDER / f"{bytes.fromhex(checksum).hex()[:NAME_DIGITS]}.arrow"


def open_reference(store: Path, checksum: str) -> Reference:
    file = PageFile(_path(store, checksum), KIND)
    with file.checking():
        require(file.description["sha256"] == checksum, "it is another reference")
        reference = Reference(file, dict(file.description["contigs"]), checksum)
        require(len(file.spans) == -(-reference.size // PAGE), "pages are missing")
    last, last_size = divmod(reference.size - 1, PAGE)
    file.fits = lambda numbers, sizes: np.where(
        numbers == last, sizes == last_size + 1, (sizes == PAGE) | (sizes == PACKED_PAGE_BYTES)
    )
    return reference


def load_reference(fasta: Fasta) -> Reference:
    """Hold a FASTA file in memory, for users who have no store."""
    return Reference(_HeldPages(list(_stored_pages(fasta.pages()))), fasta.contigs, "")


class _HeldPages(Pages):
    def __init__(self, pages: list[bytes]) -> None:
        super().__init__(len(pages))
        self._arrays = [np.frombuffer(page, np.uint8) for page in pages]
        self.spans[:] = [(address_of(array), len(array)) for array in self._arrays]
