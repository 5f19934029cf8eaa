"""Feeds a VCF or BCF file's bytes to its kernel, and gives what that parses a chunk at a time."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch import buffers
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels import sites as kernels
from ragbag.genomics.kernels.bcf_records import parse_bcf
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.kernels.vcf_lines import parse_vcf
from ragbag.genomics.variant_files import sites as limits
from ragbag.genomics.variant_files.bgzf import DAMAGE
from ragbag.genomics.variant_files.forms import parse_form, text_info
from ragbag.genomics.variant_files.sites import Sites
from ragbag.genomics.variant_files.vcf_header import Header, bcf_info
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import INT64, UINT8, Array, Int64Array

READ_BYTES = 2**19
"""Parsed at a time, while they are still in the CPU's cache."""
TEXT_BYTES_PER_SITE = 64
MAX_RECORD_BYTES = 2**31


class MalformedError(Exception):
    """The record after the last one that was given cannot be parsed."""


@dataclasses.dataclass
class Chunk:
    """Consecutive records, which may lie on several contigs."""

    sites: Sites
    contigs: list[str]
    contig_numbers: Array
    ids: Any
    """An Arrow array of bytes."""

    def contig(self, row: int) -> str:
        return self.contigs[int(self.contig_numbers[row])]


class VcfParser:
    """One pass over some pieces of a file, the first of which begins with a record."""

    def __init__(
        self,
        header: Header,
        samples: int,
        pieces: Iterator[tuple[int, bytes]],
        *,
        columns: Int64Array | None = None,
        positions: tuple[int, int] = (-1, MAX_POSITION),
        most_sites: int | None = None,
    ) -> None:
        """`columns` and `positions` choose the genotypes to list. `most_sites` is for a probe."""
        self._header, self._pieces, self._columns = header, pieces, columns
        self._most_sites = most_sites or limits.CHUNK_SITES
        self._read_bytes = 1 if most_sites else READ_BYTES
        self._text_room = TEXT_BYTES_PER_SITE * self._most_sites
        self._table = np.zeros(1, kernels.PARSE)
        self._parse = parse = self._table[0]
        parse["samples"], (parse["low"], parse["high"]) = samples, positions
        parse["columns"] = 0 if columns is None else address_of(columns)
        parse["gt_key"], parse["len_key"] = (header.keys.get(name, -1) for name in ("GT", "LEN"))
        self._input = np.empty(0, np.uint8)
        self._has_ended = False
        self._offsets = [0]
        self._places: list[int] = []

    def place(self, offset: int) -> int:
        """The place in the file of a site's `offset`."""
        piece = bisect.bisect_right(self._offsets, offset) - 1
        return self._places[piece] + offset - self._offsets[piece]

    def chunks(self) -> Iterator[Chunk]:
        """Raises MalformedError once the records before the malformed one have been given."""
        kernel, parse = parse_bcf if self._header.is_bcf else parse_vcf, self._parse
        while True:
            outputs = self._new_outputs()
            while (status := kernel(address_of(self._table))) == kernels.NEEDS_INPUT:
                if self._has_ended:
                    break
                if not self._read_more():
                    status = kernels.MALFORMED
                    break
            if parse["site_count"]:
                yield self._chunk(outputs)
            elif status == kernels.FULL:
                self._text_room *= 4
            if status == kernels.NEEDS_INPUT and parse["at"] == parse["end"]:
                return
            if status != kernels.FULL:
                raise MalformedError

    def _new_outputs(self) -> dict[str, Array]:
        parse = self._parse
        room = 0 if self._columns is None else limits.CHUNK_GENOTYPES + int(parse["samples"])
        outputs = {
            "sites": np.zeros(self._most_sites, kernels.SITE),
            "texts": buffers.empty((self._text_room,), UINT8),
            "text_ends": np.zeros(kernels.TEXTS_PER_SITE * self._most_sites + 1, np.int64),
            "genotypes": buffers.empty((room,), INT64),
            "lengths": buffers.empty((room,), np.dtype(np.uint32)),
        }
        for name, array in outputs.items():
            parse[name] = address_of(array)
        parse["site_room"], parse["text_room"] = self._most_sites, self._text_room
        parse["genotype_room"] = room
        for name in ("site_count", "text_size", "genotype_count"):
            parse[name] = 0
        return outputs

    def _read_more(self) -> bool:
        """Move the unparsed bytes to the front, and add more. False if the file is damaged."""
        parse = self._parse
        size = int(parse["end"] - parse["at"])
        start = int(parse["at"]) - address_of(self._input) if size else 0
        parts: list[Any] = [self._input[start : start + size].data]
        # The input at least doubles, so that a long line is not searched again and again.
        wanted, offset = size + max(self._read_bytes, size), self._offsets[-1] - size
        try:
            for place, piece in self._pieces:
                parts.append(piece)
                self._places.append(place)
                self._offsets.append(self._offsets[-1] + len(piece))
                if (size := size + len(piece)) >= wanted:
                    break
            else:
                self._has_ended = True
                if not self._header.is_bcf:
                    parts.append(b"\n")
                    size += 1
        except DAMAGE:
            return False
        if len(self._input) < size + LINE:
            self._input = buffers.empty((2 * size + LINE,), UINT8)
        room, at = self._input.data, 0
        for part in parts:
            room[at : at + len(part)] = part
            at += len(part)
        parse["at"], parse["end"] = address_of(self._input), address_of(self._input) + size
        parse["origin"] = parse["at"] - offset
        return size <= MAX_RECORD_BYTES

    def _chunk(self, outputs: dict[str, Array]) -> Chunk:
        count, header = int(self._parse["site_count"]), self._header
        parts = [None, pa.py_buffer(outputs["text_ends"]), pa.py_buffer(outputs["texts"])]
        texts = pa.Array.from_buffers(pa.large_binary(), kernels.TEXTS_PER_SITE * count, parts)
        places = np.arange(len(texts)).reshape(count, -1).T.copy()
        contigs, ids, forms = (texts.take(_as_arrow(each)) for each in places)
        (names, contig_numbers), (forms, form_numbers) = distinct(contigs), distinct(forms)
        parse_info = functools.partial(bcf_info, header.keys) if header.is_bcf else text_info
        try:
            forms = [parse_form(text, parse_info) for text in forms]
            if header.is_bcf:
                names = [header.contigs[int.from_bytes(name, "little")].encode() for name in names]
        except (ValueError, LookupError, struct.error, RecursionError) as error:
            raise MalformedError from error
        rows = outputs["sites"][:count]
        rows["form"] = form_numbers
        sites = Sites(rows, forms, {}, outputs["genotypes"])
        for row in np.flatnonzero(rows["flags"] & kernels.HAS_LENGTHS).tolist():
            _note_lengths(sites, row, outputs["lengths"][rows["first"][row] :])
        return Chunk(sites, [name.decode(errors="replace") for name in names], contig_numbers, ids)


def _as_arrow(numbers: Int64Array) -> Any:
    """`pa.array` would first import pandas, which takes longer than a small build."""
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def distinct(texts: Any) -> tuple[list[Any], Array]:
    """The distinct values of an Arrow array, and which of them each element is."""
    encoded = texts.dictionary_encode()
    numbers = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(texts))
    return encoded.dictionary.to_pylist(), numbers


def _note_lengths(sites: Sites, row: int, lengths: Array) -> None:
    """In VCF 4.5, each sample's reference block has a length of its own."""
    genotypes, form = sites.genotypes_of(row), sites.form(row)
    lengths = lengths[: len(genotypes)]
    has_length = (genotypes["one"] < 0) | (genotypes["other"] == kernels.NO_CALL)
    has_length &= lengths > 0
    if form.is_reference_block and has_length.any():
        spans = np.unique(lengths[has_length])[: kernels.MAX_ALLELE_NUMBER + kernels.FIRST_LENGTH]
        codes = kernels.FIRST_LENGTH - spans.searchsorted(lengths).clip(0, len(spans) - 1)
        for copy in ("one", "other"):
            chosen = has_length & (genotypes[copy] == kernels.NO_CALL)
            genotypes[copy][chosen] = codes[chosen]
        sites.set_form(row, form._replace(missing_spans=tuple(spans.tolist())))
