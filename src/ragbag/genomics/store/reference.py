"""The reference genome, in pages that kernels copy from."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch.ragged import offsets_of, runs
from ragbag.genomics.inputs.arguments import ContigNames
from ragbag.genomics.inputs.fasta import FastaBases
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.inputs.ranges import equal_runs
from ragbag.genomics.kernels.assemble import CASE_BITS_AT, PACKED_PAGE_BYTES, PAGE, PAGE_BITS
from ragbag.genomics.kernels.block_search import ROW
from ragbag.genomics.kernels.lines import LOWER_CASE
from ragbag.genomics.store.page_files import VERSION, PageFile, Pages, PageWriter, require
from ragbag.kernels.memory import WORD, address_of
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import Entry, cached
from ragbag.storage.location import LocalLocation

FOLDER = KIND = "reference"
_ACGT = np.frombuffer(b"ACGT", np.uint8)
_UPPER = 0xFF - LOWER_CASE
_IS_AMBIGUOUS = np.isin(np.arange(256), list(b"RYKMSWBDHV"))
NAME_DIGITS = 16
PATTERN = "[0-9a-f]" * NAME_DIGITS + ".arrow"
"""The file is named by the start of its checksum."""


class Reference:
    def __init__(
        self, pages: Pages, contigs: dict[str, list[int]], extracts: Iterable[str], checksum: str
    ) -> None:
        self.pages, self.checksum = pages, checksum
        self.contigs, self._extracts = ContigNames(contigs), set(extracts)
        origins, ends = np.array(list(contigs.values()), np.int64).T
        require(((origins >= 0) & (origins <= ends) & (ends <= MAX_POSITION)).all(), "bad contigs")
        offsets = offsets_of(ends - origins)
        self.size = int(offsets[-1])
        self.rows = np.zeros(len(contigs), ROW)
        """For each contig, a kernel's row with the contig's own members filled in."""
        self.rows["offset"] = offsets[:-1] - origins
        self.rows["origin"], self.rows["contig_end"] = origins, ends

    def is_extract(self, contig: int) -> bool:
        """Whether the FASTA file had only parts of a contig, so that its true length is unknown."""
        return self.contigs.names[contig] in self._extracts or bool(self.rows["origin"][contig])

    def bases_at(self, contig: int, positions: Int64Array) -> Array:
        """The letters at some positions of a contig, in their own case; 0 beyond its ends."""
        row = self.rows[contig]
        letters = np.zeros(len(positions), np.uint8)
        inside = np.flatnonzero((positions >= row["origin"]) & (positions < row["contig_end"]))
        inside = inside[positions[inside].argsort(kind="stable")]
        places = positions[inside] + row["offset"]
        pages, within = places >> PAGE_BITS, places & (PAGE - 1)
        for start, stop in equal_runs(pages):
            letters[inside[start:stop]] = self._letters(pages[start], within[start:stop])
        return letters

    def _letters(self, number: int, places: Int64Array) -> Array:
        page = self.pages.view(number)
        if len(page) == PAGE or number == len(self.pages.spans) - 1:
            return page[places]
        low_byte, bit = (places >> 6 << 4) + (places >> 3 & 7), (places & 7).astype(np.uint8)
        low, high, case = (
            page[byte] >> bit & 1 for byte in (low_byte, low_byte + 8, CASE_BITS_AT + (places >> 3))
        )
        letters: Array = _ACGT[low + 2 * high] | case * LOWER_CASE
        return letters

    def sequence(self, contig: int, start: int, count: int) -> bytes:
        """Some consecutive letters, with N where the reference has none."""
        end = start + count
        steps = (np.arange(at, min(at + PAGE, end)) for at in range(start, end, PAGE))
        letters = b"".join(self.bases_at(contig, step).tobytes() for step in steps)
        return letters.replace(b"\0", b"N")

    def matches(
        self, contig: int, positions: Int64Array, alleles: list[str], numbers: Array
    ) -> Array:
        """Whether `alleles[numbers]` lie at those positions. A dot stands for any base."""
        encoded = [allele.encode() for allele in alleles]
        offsets = offsets_of(list(map(len, encoded)))
        sizes = np.diff(offsets)[numbers]
        written = np.frombuffer(b"".join(encoded), np.uint8)[runs(offsets[numbers], sizes)]
        places = runs(positions, sizes)
        found = self.bases_at(contig, places) & _UPPER
        # VCF has no ambiguity codes: it writes one of their bases, or N.
        differs = (written & _UPPER != found) & ~_IS_AMBIGUOUS[found]
        differs &= (written != ord(".")) | (found == 0)
        if self.is_extract(contig):
            differs &= (found != 0) & (found != ord("N")) | (places < 0)
        fits = np.ones(len(positions), bool)
        fits[offsets_of(sizes).searchsorted(np.flatnonzero(differs), "right") - 1] = False
        return fits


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


def _copy(fasta: FastaBases, add: Callable[[bytes], object]) -> dict[str, Any]:
    """Pass each stored page to `add`, and describe them."""
    digest = hashlib.sha256()
    with Progress("copying the reference") as progress:
        for page in _stored_pages(fasta.pages(progress.advance)):
            digest.update(page)
            add(page)
    digest.update(repr(fasta.contigs).encode())
    return {
        "contigs": fasta.contigs,
        "extracts": sorted(fasta.extracts),
        "sha256": digest.hexdigest(),
    }


def write_reference(fasta: FastaBases, store: Path) -> Reference:
    path = store / FOLDER / "new.arrow"
    with PageWriter(path) as out:
        description = _copy(fasta, out.add)
        out.describe(KIND, **description)
    path.rename(_path(store, description["sha256"]))
    return open_reference(store, description["sha256"])


def _path(store: Path, checksum: str) -> Path:
    return store / FOLDER / f"{bytes.fromhex(checksum).hex()[:NAME_DIGITS]}.arrow"


def open_reference(store: Path, checksum: str) -> Reference:
    file = PageFile(_path(store, checksum), KIND)
    with file.checking():
        require(file.description["sha256"] == checksum, "it is another reference")
        contigs, extracts = dict(file.description["contigs"]), file.description.get("extracts", ())
        reference = Reference(file, contigs, extracts, checksum)
        require(len(file.spans) == -(-reference.size // PAGE), "pages are missing")
    last, last_size = divmod(reference.size - 1, PAGE)
    file.fits = lambda numbers, sizes: np.where(
        numbers == last, sizes == last_size + 1, (sizes == PAGE) | (sizes == PACKED_PAGE_BYTES)
    )
    return reference


def cached_reference(path: Path) -> Reference:
    """A FASTA file, by way of a copy in the cache: its pages, JSON, and the size of that JSON."""

    def write(entry: Entry) -> None:
        sizes: list[int] = []
        description = _copy(FastaBases(path), lambda page: sizes.append(entry.write(page)))
        text = json.dumps(description | {"sizes": sizes}).encode()
        entry.write(text + len(text).to_bytes(WORD, "little"))

    data = cached(f"{LocalLocation(path).file().key} {VERSION}", KIND, write)
    size = int.from_bytes(data[-WORD:].tobytes(), "little")
    found = json.loads(data[-WORD - size : -WORD].tobytes())
    pages = _MappedPages(data, found["sizes"])
    return Reference(pages, found["contigs"], found["extracts"], found["sha256"])


class _MappedPages(Pages):
    def __init__(self, data: Array, sizes: list[int]) -> None:
        super().__init__(len(sizes))
        self._data = data
        self.spans[:, 0], self.spans[:, 1] = address_of(data) + offsets_of(sizes)[:-1], sizes
