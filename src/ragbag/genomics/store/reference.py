"""The reference genome, in pages that kernels copy from."""

from __future__ import annotations

import hashlib
import itertools
from pathlib import Path

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.genomics.inputs.arguments import ContigNames
from ragbag.genomics.inputs.fasta import Fasta
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.assemble import PAGE
from ragbag.genomics.kernels.blocks import ROW
from ragbag.genomics.store.pages import PageFile, Pages, PageWriter, require
from ragbag.kernels.memory import address_of
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array

FOLDER = KIND = "reference"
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
        """The letters at some positions of a contig, as stored; 0 beyond its ends."""
        row = self.rows[contig]
        letters = np.zeros(len(positions), np.uint8)
        inside = np.flatnonzero((positions >= row["origin"]) & (positions < row["contig_end"]))
        pages, within = np.divmod(positions[inside] + row["offset"], PAGE)
        cuts = [*np.flatnonzero(np.diff(pages, prepend=-1)).tolist(), len(pages)]
        for start, stop in itertools.pairwise(cuts):
            letters[inside[start:stop]] = self.pages.view(pages[start])[within[start:stop]]
        return letters


def write_reference(fasta: Fasta, store: Path) -> Reference:
    digest, path = hashlib.sha256(), store / FOLDER / "new.arrow"
    with PageWriter(path) as out, Progress("copying the reference") as progress:
        for page in fasta.pages(progress.advance):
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
    file.sizes = np.minimum(PAGE, reference.size - PAGE * np.arange(len(file.spans)))
    return reference


def load_reference(fasta: Fasta) -> Reference:
    """Hold a FASTA file in memory, for users who have no store."""
    return Reference(_HeldPages(list(fasta.pages())), fasta.contigs, "")


class _HeldPages(Pages):
    def __init__(self, pages: list[bytes]) -> None:
        super().__init__(len(pages))
        self._arrays = [np.frombuffer(page, np.uint8) for page in pages]
        self.spans[:] = [(address_of(array), len(array)) for array in self._arrays]
