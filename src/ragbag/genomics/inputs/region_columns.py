"""Works out which columns of a table say where its regions lie. What is unclear is refused."""

from __future__ import annotations

import re

import numpy as np

from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import some
from ragbag.genomics.inputs.tables import NO_VALUE, Table, is_one_of, is_text
from ragbag.schema.dtypes import Array, Int64Array

BED_STRAND = 5

_CONTIG = re.compile(
    r"(?i)#?(chr(om(osome)?)?(/scaffold)?|contig|seq(?=.*(name|id)))[_ .]?(names?|id)?"
)
_PLAIN = [re.compile(rf"(?i)(chrom_?)?({word})") for word in ("start|begin", "end|stop")]
_LOOSE = [
    re.compile(rf"(?i)(?!thick|cds|block).*({word}).*") for word in ("start|begin", "end|stop")
]
_STRAND = re.compile(r"(?i)(.*[^a-z])?(strand|orientation)([^a-z].*)?")
_WIDTH = re.compile(r"(?i)(.*[_ .])?(width|length|len|size|span|seq|sequence)")
# As people, BioMart and biomaRt name a start that counts from 1.
_FROM_ONE = re.compile(r"(?i).*((1|one)[-_ .]?(based|indexed)|\(bp\)|\.bp\.).*|start_position")
_FROM_ZERO = re.compile(r"(?i).*(0|zero)[-_ .]?(based|indexed).*")

_PLUS, _MINUS = ("+", "1", "+1", "1.0"), ("-", "-1", "-1.0")
_NEITHER = ("*", *NO_VALUE)  # R writes * for neither
_STRAND_WORDS = (
    "plus",
    "minus",
    "forward",
    "reverse",
    "fwd",
    "rev",
    "\N{MINUS SIGN}",
    "\N{EN DASH}",
)


def find_coordinates(headings: list[str]) -> tuple[int | None, int | None, int | None]:
    """The columns of the contig, start and end. Each is None unless just one could be it."""
    contigs = [at for at, name in enumerate(headings) if _CONTIG.fullmatch(name)]
    contig = contigs[0] if len(contigs) == 1 or contigs[:1] == [0] else None

    def find(side: int) -> int | None:
        for pattern in (_PLAIN[side], _LOOSE[side]):
            found = [at for at, name in enumerate(headings) if pattern.fullmatch(name)]
            if (as_in_bed := (contig or 0) + 1 + side) in found:
                return as_in_bed
            if found:
                return found[0] if len(found) == 1 else None
        return None

    return contig, find(0), find(1)


def is_header(cells: list[str], is_comment: bool) -> bool:
    if len(cells) < 3 or any(cell.isdigit() for cell in cells[1:3]):
        return False
    contig, start, end = find_coordinates(cells)
    if is_comment:  # or else these are only words about the file
        return (contig, start, end) == (0, 1, 2) or (
            len(cells) > 5 and None not in (contig, start, end)
        )
    return all(any(map(pattern.fullmatch, cells)) for pattern in _LOOSE)


def find_strand(table: Table, others: list[int]) -> tuple[int | None, Array]:
    """The strand's column among `others`, and which rows are on the minus strand."""
    headings = dict(enumerate(table.headings))
    named = [at for at in others if _STRAND.fullmatch(headings.get(at, ""))]
    named = [at for at in named if headings[at].lower() == "strand"] or named
    if not named and BED_STRAND in others and BED_STRAND not in headings:
        named = [BED_STRAND]
    strands = {at: _read_strands(table, at) for at in named}
    if not any(is_given.any() for _, is_given in strands.values()):
        unnamed = [at for at in others if at not in named and _looks_like_strand(table.columns[at])]
        for at in unnamed:
            cells = table.columns[at]
            # A column of dashes alone may only say that it has no values.
            if named or not ((cells == "+").any() and is_one_of(cells, "+-.*").all()):
                row = int((~is_one_of(cells, _NEITHER)).argmax())
                raise UsageError(
                    f"{table.where(row)}: column {at + 1} looks like a strand. If it is one, "
                    'write + and - in it under the heading "strand"; if not, leave it out.'
                )
        strands = {at: _read_strands(table, at) for at in unnamed} or strands
    if not strands:
        return None, np.zeros(len(table), bool)
    (first, (is_minus, _)), *rest = strands.items()
    for at, (other, _) in rest:
        if (other != is_minus).any():
            raise UsageError(
                f"{table.source}: columns {first + 1} and {at + 1} both look like a strand, and "
                'they differ. Give the right one the heading "strand".'
            )
    return first, is_minus


def _read_strands(table: Table, column: int) -> tuple[Array, Array]:
    """Whether each row is on the minus strand, and whether it names a strand at all."""
    cells = table.columns[column].astype(np.dtypes.StringDType())
    is_minus = is_one_of(cells, _MINUS)
    is_given = is_minus | is_one_of(cells, _PLUS)
    if (is_odd := ~is_given & ~is_one_of(cells, _NEITHER)).any():
        row = int(is_odd.argmax())
        raise UsageError(f"{table.where(row)}: the strand must be +, - or ., not {cells[row]!r}.")
    return is_minus, is_given


def _looks_like_strand(cells: Array) -> bool:
    words = ("+", "-", *_STRAND_WORDS)
    if not is_text(cells) or (
        cells[0].lower() not in (*words, *_NEITHER) and cells[0] not in _NEITHER
    ):
        return False
    is_strand = is_one_of(np.strings.lower(cells), words)
    return bool(is_strand.any() and (is_strand | is_one_of(cells, _NEITHER)).all())


def counts_from_one(
    table: Table, coordinates: tuple[int, int, int], starts: Int64Array, ends: Int64Array
) -> bool:
    """Whether the table's own columns show that its starts count from 1."""
    if not table.headings:
        return False
    contig_heading, start_heading = (table.headings[at] for at in coordinates[:2])
    if _FROM_ZERO.fullmatch(start_heading):
        return False
    remedy = f'Rename {start_heading!r} to "start_0based" or "start_1based".'
    shown = {_FROM_ONE.fullmatch(start_heading) is not None} - {False}
    for at, heading in enumerate(table.headings):
        if at not in coordinates and _WIDTH.fullmatch(heading) and table.columns[at].ndim == 1:
            values = table.values(at)
            excess = (np.strings.str_len(values) if is_text(values) else values) - (ends - starts)
            if (excess == 0).all() or (excess == 1).all():
                shown.add(bool(excess[0]))
            elif (excess == 1).sum() > (excess == 0).sum() and not shown:
                raise UsageError(
                    f"{table.where(int((excess == 1).argmax()))}: {heading!r} is the end less the "
                    "start plus 1 here, as if positions count from 1, but not in every row. "
                    + remedy
                )
    if len(shown) > 1 or (True in shown and (starts <= 0).any()):
        raise UsageError(f"{table.source}: its columns disagree on where positions start. {remedy}")
    is_granges_or_gtf = contig_heading.lower() in ("seqnames", "seqname")
    is_saf = table.headings[:5] == ["GeneID", "Chr", "Start", "End", "Strand"]
    if not shown and (is_granges_or_gtf or is_saf) and (starts > 0).all():
        raise UsageError(
            f"{table.source}: tables with the headings {some(table.headings)} usually count "
            f"positions from 1, but BED counts from 0. {remedy}"
        )
    return True in shown
