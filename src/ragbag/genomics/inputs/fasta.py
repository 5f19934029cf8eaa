"""Reads a FASTA file, plain or compressed, a few megabytes at a time and with no index."""

from __future__ import annotations

import codecs
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path

from ragbag.errors import CorruptFileError, LimitError, UsageError, import_extra, place
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.assemble import PAGE

READ_BYTES = 4 * 2**20
MAX_HEADER_BYTES = 2**20
_SPACE, _LETTERS = string.whitespace.encode(), string.ascii_letters.encode()
# `samtools faidx` names an extract like this, counting from 1.
_EXTRACT = re.compile(r"(.+):([1-9][0-9]{0,9})-[0-9]+")


class FastaBases:
    """Every contig's bases end to end, in pages."""

    def __init__(self, path: Path) -> None:
        self.path, self._pysam = path, import_extra("pysam", "genomics")
        self.contigs: dict[str, list[int]] = {}
        """Each contig's first known position and its end, once `pages` has run."""
        self.extracts: set[str] = set()
        """The contigs of which the file has only parts. The rest is N."""

    def pages(self, advance: Callable[[int], object] = lambda count: None) -> Iterator[bytes]:
        pending = bytearray()
        for bases in self._bases():
            advance(len(bases))
            pending += bases
            while len(pending) >= PAGE:
                yield bytes(pending[:PAGE])
                del pending[:PAGE]
        if not any(end > origin for origin, end in self.contigs.values()):
            raise UsageError(f"{place(self.path)}: this FASTA file holds no sequence.")
        if pending:
            yield bytes(pending)

    def _bases(self) -> Iterator[bytes]:
        name = None
        for is_header, text in self._parts():
            if is_header:
                name, gap = self._start_contig(text, name)
                self.contigs[name][1] += gap
                yield from (b"N" * min(PAGE, gap - done) for done in range(0, gap, PAGE))
            elif bases := text.translate(None, _SPACE):
                if name is None:
                    raise UsageError(f"{place(self.path)}: a FASTA file must start with '>name'.")
                if odd := bases.translate(None, _LETTERS):
                    position = self.contigs[name][1] + bases.index(odd[:1]) + 1
                    raise UsageError(
                        f"{place(self.path)}, {name!r} position {position}: expected a base, "
                        f"found {odd[:1]!r}."
                    )
                self.contigs[name][1] += len(bases)
                yield bases
            if name is not None and self.contigs[name][1] > MAX_POSITION:
                raise self._too_long(name)

    def _start_contig(self, header: bytes, previous: str | None) -> tuple[str, int]:
        """The contig's name, and how many bases lie unknown between it and its last extract."""
        if not header.split():
            raise UsageError(f"{place(self.path)}: a '>' line has no name.")
        name, origin = header.split()[0].decode(errors="replace"), 0
        if extract := _EXTRACT.fullmatch(name):
            name, origin = extract[1], int(extract[2]) - 1
            self.extracts.add(name)
        if origin > MAX_POSITION:
            raise self._too_long(name)
        if name not in self.contigs:
            self.contigs[name] = [origin, origin]
        elif not extract or name != previous or origin < self.contigs[name][1]:
            raise UsageError(f"{place(self.path)}: the contig {name!r} is listed twice.")
        return name, origin - self.contigs[name][1]

    def _too_long(self, name: str) -> LimitError:
        return LimitError(
            f"{place(self.path)}: {name!r} is past the limit of {MAX_POSITION} bases."
        )

    def _parts(self) -> Iterator[tuple[bool, bytes]]:
        """Whole header lines, and the text between them in pieces."""
        header = None
        for text in self._reads():
            at = 0
            while at < len(text):
                stop = text.find(b">" if header is None else b"\n", at)
                part = text[at:] if stop < 0 else text[at:stop]
                if header is None:
                    yield False, part
                    header = None if stop < 0 else b""
                else:
                    header = (header + part)[:MAX_HEADER_BYTES]
                    if stop >= 0:
                        yield True, header
                        header = None
                at += len(part) + 1

    def _reads(self) -> Iterator[bytes]:
        try:
            with self._pysam.BGZFile(str(self.path), "rb") as file:
                yield file.read(READ_BYTES).removeprefix(codecs.BOM_UTF8)
                yield from iter(lambda: file.read(READ_BYTES), b"")
        except OSError as error:
            raise CorruptFileError(f"{place(self.path)}: cannot read it ({error}).") from error
