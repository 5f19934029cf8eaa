"""Works out which columns of a table say where its regions lie. What is unclear is refused."""

from __future__ import annotations

import re

import numpy as np

from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import some
from ragbag.genomics.inputs.tables import NO_VALUE, TEXT, Table, is_one_of, is_text
from ragbag.schema.dtypes import Array, Int64Array

BED_STRAND = 5

_CONTIG = re.compile(
    r"(?i)#?(chr(om(osome)?)?(/scaffold)?|contig|seq(?=.*(name|id)))[_ .]?(names?|id)?"
)
_PLAIN = [re.compile(rf"(?i)(chrom_?)?({word})") for word in ("start|begin", "end|stop")]
_LOOSE = [
    re.compile(rf"(?i)(?!thick|cds|block).*({word}).*") for word in ("start|begin", "end|stop")
]
_STRAND = re.compile(r"(?i).*(strand|orientation)([^a-z].*)?")
_MAY_BE_STRAND = re.compile(r"(?i)dir|direction|ori|(anti)?sense|(is_?)?(rev|reversed?|minus|rc)")
_WIDTH = re.compile(r"(?i)(.*[_ .])?(width|length|len|size|span|seq|sequence)")
# As people, BioMart and biomaRt name a start that counts from 1.
_FROM_ONE = re.compile(r"(?i).*((1|one)[-_ .]?(based|indexed)|\(bp\)|\.bp\.).*|start_position")
_FROM_ZERO = re.compile(r"(?i).*(0|zero)[-_ .]?(based|indexed).*")

_PLUS, _MINUS = ("+", "1", "+1", "1.0"), ("-", "-1", "-1.0")
_NEITHER = ("*", *NO_VALUE)  # R writes * for neither
_PLUS_WORDS = ("+", "plus", "forward", "fwd")
_MINUS_WORDS = ("-", "minus", "reverse", "rev", "r", "\N{MINUS SIGN}", "\N{EN DASH}")
_TRUTH_VALUES = ("True", "False", "true", "false", "TRUE", "FALSE")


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
        unnamed = [at for at in others if at not in named and _looks_like_strand(table, at)]
        for at in unnamed:
            cells = table.columns[at].astype(TEXT)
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
    cells = table.columns[column].astype(TEXT)
    is_minus = is_one_of(cells, _MINUS)
    is_given = is_minus | is_one_of(cells, _PLUS)
    if (is_odd := ~is_given & ~is_one_of(cells, _NEITHER)).any():
        row = int(is_odd.argmax())
        raise UsageError(f"{table.where(row)}: the strand must be +, - or ., not {cells[row]!r}.")
    return is_minus, is_given


def _looks_like_strand(table: Table, column: int) -> bool:
    """Whether a column that is not headed as a strand holds only what could name one."""
    cells = table.columns[column]
    if cells.ndim > 1:
        return False
    if column < len(table.headings) and _MAY_BE_STRAND.fullmatch(table.headings[column]):
        cells = cells.astype(TEXT)
        is_strand = is_one_of(cells, (*_PLUS, *_MINUS, *_TRUTH_VALUES))
        if is_strand.any() and (is_strand | is_one_of(cells, _NEITHER)).all():
            return True
    words = (*_PLUS_WORDS, *_MINUS_WORDS)
    # The first cell rules out most columns, which spares looking at the rest.
    if not is_text(cells) or not (cells[0].lower() in (*words, "f") or cells[0] in _NEITHER):
        return False
    lower = np.strings.lower(cells)
    is_strand = is_one_of(lower, words)
    # An F means forward only beside an R. Alone, it is more likely a sex or R's FALSE.
    return bool(is_strand.any() and (is_strand | (lower == "f") | is_one_of(cells, _NEITHER)).all())


def counts_from_one(
    table: Table, coordinates: tuple[int, int, int], starts: Int64Array, ends: Int64Array
) -> bool:
    """Whether the table's own columns show that its starts count from 1."""
    if not table.headings:
        return False
    start_heading = table.headings[coordinates[1]]
    if _FROM_ZERO.fullmatch(start_heading):
        return False
    remedy = f'Rename {start_heading!r} to "start_0based" or "start_1based".'
    shown = {True} if _FROM_ONE.fullmatch(start_heading) else set()  # each column's answer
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
    if shown or (starts <= 0).any():
        return True in shown
    if sign := _sign_of_one(table, coordinates, starts, ends):
        raise UsageError(
            f"{table.source}: {sign} usually count positions from 1, but BED counts from 0. "
            + remedy
        )
    return False


def _sign_of_one(
    table: Table, coordinates: tuple[int, int, int], starts: Int64Array, ends: Int64Array
) -> str | None:
    """What suggests, without showing it, that the table counts from 1."""
    headings = table.headings
    is_granges_or_gtf = headings[coordinates[0]].lower() in ("seqnames", "seqname")
    # PyRanges, which counts from 0, writes these with capitals.
    is_gff = "source" in headings and ("type" in headings or "feature" in headings)
    is_saf = headings[:5] == ["GeneID", "Chr", "Start", "End", "Strand"]
    is_homer = headings[0].startswith("PeakID")
    if is_granges_or_gtf or is_gff or is_saf or is_homer:
        return f"tables with the headings {some(headings)}"
    if (starts == ends).all():
        return "tables in which every start equals its end"
    is_next_tile = (starts[1:] == ends[:-1] + 1) & (ends[1:] - starts[1:] > 1)
    if len(starts) > 2 and is_next_tile.mean() > 0.5:
        return "tables in which each region starts one past the end of the one before"
    return None
