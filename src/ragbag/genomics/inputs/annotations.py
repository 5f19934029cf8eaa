"""Transcripts and their exons, from a GTF, GFF3 or BED12 file."""

from __future__ import annotations

import itertools
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, PathLike, numbered_lines, some
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.inputs.regions import REGION, RegionTable
from ragbag.genomics.inputs.tables import TEXT
from ragbag.schema.dtypes import Int64Array

GTF_COLUMNS, BED_COLUMNS = 9, 12
# GTF writes an attribute as `name "value";`, and GFF3 as `name=value,value;`.
_TRANSCRIPT_ID, _PARENT, _GENE_ID = (
    re.compile(rf'(?:^|[;"])\s*{name}(?:\s+"*(?P<gtf>[^";]*)|=(?P<gff>[^";]+))')
    for name in ("transcript_id", "Parent", "gene_id")
)


class Annotation(NamedTuple):
    transcripts: RegionTable
    exons: Int64Array
    """The start and end of each, rising within a transcript."""

    firsts: Int64Array
    """Where each transcript's exons begin, and then their number."""


class _Transcript(NamedTuple):
    """What the exons of one transcript share. Some files use one name in several genes."""

    name: str
    gene: str
    contig: str
    strand: str
    line: int = 0
    """For BED12, where each line is a transcript, whatever its name."""


class _Exon(NamedTuple):
    line: int
    transcript: _Transcript
    start: int
    end: int


def read_annotation(path: PathLike, feature: str, contigs: ContigNames) -> Annotation:
    """The transcripts that have the feature, in the order of their first lines."""
    features: dict[str, None] = {}
    grouped: dict[_Transcript, list[_Exon]] = {}
    for exon in _exons(path, feature, features):
        grouped.setdefault(exon.transcript, []).append(exon)
    if not grouped:
        raise UsageError(
            f"{place(path)}: it has no {feature!r}. It has {some(features) or 'no rows'}."
        )
    rows = np.empty(len(grouped), REGION)
    for number, ((name, _, contig, strand, _), exons) in enumerate(grouped.items()):
        where = f"{place(path)}, line {exons[0].line}"
        exons.sort(key=lambda exon: exon.start)
        for before, exon in itertools.pairwise(exons):
            # The parts of a CDS overlap by a base or two where it has a ribosomal frameshift.
            if exon.start < before.end - (2 if feature == "CDS" else 0):
                raise UsageError(
                    f"{place(path)}, lines {before.line} and {exon.line}: these parts of the "
                    f"transcript {name!r} overlap."
                )
        if strand not in ("+", "-", "."):
            raise UsageError(f"{where}: the strand must be +, - or ., not {strand!r}.")
        rows[number] = contigs.number(contig, where), exons[0].start, exons[-1].end, strand == "-"
    columns = {"transcript_id": np.array([each.name for each in grouped], TEXT)}
    if any(genes := [each.gene for each in grouped]):
        columns["gene_id"] = np.array(genes, TEXT)
    spans = np.array([(exon.start, exon.end) for exons in grouped.values() for exon in exons])
    return Annotation(RegionTable(rows, columns), spans, offsets_of([*map(len, grouped.values())]))


def _exons(path: PathLike, feature: str, features: dict[str, None]) -> Iterator[_Exon]:
    """The parts of this feature. Every feature that the file has is noted in `features`."""
    for number, line in numbered_lines(path, "GTF or BED12 file"):
        if line == "##FASTA":
            return
        if line.startswith(("#", "track ", "browser ")):
            continue
        cells = line.split("\t") if "\t" in line else line.split()
        try:
            if len(cells) >= BED_COLUMNS and cells[2].isdigit():
                features |= {"exon": None, "CDS": None}
                exons = list(_from_bed(cells, feature, number))
            elif len(cells) >= GTF_COLUMNS and not cells[2].isdigit():
                features[cells[2]] = None
                exons = list(_from_gtf(cells, number)) if cells[2] == feature else []
            else:
                raise ValueError("expected the 9 columns of GTF or the 12 of BED12")
            if not all(0 <= exon.start < exon.end <= MAX_POSITION for exon in exons):
                raise ValueError("an exon must start within its contig, and end after it starts")
        except ValueError as error:
            raise UsageError(f"{place(path)}, line {number}: {str(error)[:200]}.") from error
        yield from exons


def _from_gtf(cells: list[str], line: int) -> Iterable[_Exon]:
    text = " ".join(cells[GTF_COLUMNS - 1 :])
    names = _attribute(_TRANSCRIPT_ID, text) or _attribute(_PARENT, text)
    if not names:
        raise ValueError("it has no transcript_id")
    gene = ",".join(_attribute(_GENE_ID, text))
    for name in names:
        # Some files leave the name empty where a gene has no transcript of its own.
        transcript = _Transcript(name or gene, gene, cells[0], cells[6])
        if not transcript.name:
            raise ValueError("its transcript_id is empty")
        yield _Exon(line, transcript, int(cells[3]) - 1, int(cells[4]))


def _attribute(pattern: re.Pattern[str], text: str) -> list[str]:
    found = pattern.search(text)
    if found is None:
        return []
    if found["gff"] is None:
        return [found["gtf"].strip()]
    return [urllib.parse.unquote(value.strip()) for value in found["gff"].split(",")]


def _from_bed(cells: list[str], feature: str, line: int) -> Iterable[_Exon]:
    start, end, thick_start, thick_end, count = (int(cells[at]) for at in (1, 2, 6, 7, 9))
    sizes, offsets = ([int(n) for n in cells[at].strip('",').split(",")] for at in (10, 11))
    block_ends = [size + offset for size, offset in zip(sizes, offsets, strict=False)]
    if not len(sizes) == len(offsets) == count or max(block_ends) != end - start:
        raise ValueError("its blocks do not agree with their count, or do not end at its end")
    low, high = {"exon": (start, end), "CDS": (thick_start, thick_end)}.get(feature, (0, 0))
    for size, offset in zip(sizes, offsets, strict=True):
        first, last = max(start + offset, low), min(start + offset + size, high)
        if first < last:
            yield _Exon(line, _Transcript(cells[3], "", cells[0], cells[5], line), first, last)
