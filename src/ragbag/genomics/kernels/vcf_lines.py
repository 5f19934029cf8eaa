"""Parses the lines of a VCF file."""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels import lines
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.kernels.sites import (
    FAILS_FILTER,
    FULL,
    HAS_LENGTHS,
    MALFORMED,
    MAX_ALLELE_NUMBER,
    NEEDS_INPUT,
    NO_CALL,
    NO_COPY,
    NO_GENOTYPES,
    NOT_KEPT,
    TAB,
    add_genotype,
    add_info,
    add_text,
    begin_site,
    end_site,
    end_text,
    has_room,
    parse_at,
    wants_genotypes,
)
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import load_i64, load_u8, store_u32, trailing_zeros, word_at
from ragbag.kernels.status import OK

NEWLINE, SPACE, DOT, COLON, ZERO, ANGLE, PHASED, UNPHASED = b"\n .:0<|/"
PASS, GT, LEN, PHASED_REFERENCE, UNPHASED_REFERENCE = (
    int.from_bytes(word, "little") for word in (b"PASS", b"GT", b"LEN", b"0|0\t", b"0/0\t")
)
CELL_BYTES = 4
CELLS_PER_LINE = LINE // CELL_BYTES
LARGEST_NUMBER = 2**32 - 1
NO_FIELD = -1


@inline
def _find(at: int, end: int, byte: int) -> int:
    """The address of the next such byte, or else `end`."""
    while at < end:
        found = lines.equal_bytes(at, byte)
        if found:
            return min(at + trailing_zeros(found), end)
        at += LINE
    return end


@inline
def _without_trailing_space(start: int, end: int) -> int:
    while end > start and load_u8(end - 1) <= SPACE:
        end -= 1
    return end


@inline
def _is_word(start: int, end: int, word: int) -> bool:
    return bool(0 < end - start < 8 and load_i64(start) & ((1 << 8 * (end - start)) - 1) == word)


@inline
def _number(at: int, end: int) -> tuple[int, int]:
    """The value of some digits, and the address after them."""
    value = 0
    while at < end and 0 <= load_u8(at) - ZERO <= 9:
        value = min(10 * value + load_u8(at) - ZERO, LARGEST_NUMBER)
        at += 1
    return value, at


@inline
def _field_number(at: int, end: int, name: int) -> int:
    """Which of FORMAT's fields has this name."""
    number = 0
    while at < end:
        stop = _find(at, end, COLON)
        if _is_word(at, stop, name):
            return number
        at, number = stop + 1, number + 1
    return NO_FIELD


@inline
def _field_start(at: int, end: int, number: int) -> int:
    """Past `end` if the sample's column stops before that field, as it may."""
    for _ in range(number):
        at = _find(at, end, COLON) + 1
    return at


@inline
def _is_mark(at: int, end: int) -> bool:
    return bool(at < end and (load_u8(at) == PHASED or load_u8(at) == UNPHASED))


@inline
def _parse_sample(parse: Any, column: int, start: int, end: int, gt: int, length: int) -> int:
    at = _field_start(start, end, gt)
    one, other, is_unphased, copies = NO_CALL, NO_COPY, 0, 0
    # From VCF 4.4 on, the first copy may have a mark too. The second one's settles both.
    at += _is_mark(at, end)
    while at <= end:
        allele, stop = (NO_CALL, at + 1) if load_u8(at) == DOT else _number(at, end)
        if stop == at:
            return MALFORMED
        if copies == 0:
            one = min(allele, MAX_ALLELE_NUMBER)
        elif copies == 1:
            other = min(allele, MAX_ALLELE_NUMBER)
            is_unphased = 1 if load_u8(at - 1) == UNPHASED else 0
        else:
            parse.extra_copies += word_at(parse.columns, column) != NOT_KEPT
        if not _is_mark(stop, end):
            if stop < end and load_u8(stop) != COLON:
                return MALFORMED
            break
        at, copies = stop + 1, copies + 1
    if one | other and add_genotype(parse, column, one, other, is_unphased) and length != NO_FIELD:
        bases, _ = _number(_field_start(start, end, length), end)
        store_u32(parse.lengths + 4 * (parse.genotype_count - 1), bases)
    return OK


@helper
def _parse_samples(parse: Any, at: int, end: int, gt: int, length: int) -> int:
    column = 0
    while at <= end:
        if gt == 0 and at + LINE <= end:
            others = lines.unequal_32(at, -1, PHASED_REFERENCE)
            others &= lines.unequal_32(at, -1, UNPHASED_REFERENCE)
            passed = trailing_zeros(others | 1 << CELLS_PER_LINE)
            at, column = at + CELL_BYTES * passed, column + passed
            if passed == CELLS_PER_LINE:
                continue
        stop = _find(at, end, TAB)
        if column >= parse.samples or _parse_sample(parse, column, at, stop, gt, length) != OK:
            return MALFORMED
        at, column = stop + 1, column + 1
    return OK if column == parse.samples else MALFORMED


@helper
def _parse_line(parse: Any, end: int, following: int) -> int:
    # Each name is the address at which that column begins.
    chrom = parse.at
    pos = _find(chrom, end, TAB) + 1
    name = _find(pos, end, TAB) + 1
    ref = _find(name, end, TAB) + 1
    alt = _find(ref, end, TAB) + 1
    qual = _find(alt, end, TAB) + 1
    filters = _find(qual, end, TAB) + 1
    info = _find(filters, end, TAB) + 1
    fields = _find(info, end, TAB) + 1
    samples = _find(fields, end, TAB) + 1
    number, stop = _number(pos, end)
    if stop == pos or stop != name - 1 or alt - ref < 2 or qual - alt < 2 or alt > end:
        return MALFORMED
    if parse.samples and samples > end:
        return MALFORMED
    if not has_room(parse, fields - chrom):
        return FULL

    site = begin_site(parse, number - 1)
    add_text(parse, chrom, pos - 1)
    end_text(parse, 0)
    add_text(parse, name, ref - 1)
    end_text(parse, 1)
    add_text(parse, ref, qual - 1)
    if _is_word(alt, qual - 1, DOT) or _find(alt, qual - 1, ANGLE) < qual - 1:
        add_info(parse, site.position, min(info, fields - 1), fields - 1)
    end_text(parse, 2)
    if filters < end and not (
        _is_word(filters, info - 1, PASS) or _is_word(filters, info - 1, DOT)
    ):
        site.flags |= FAILS_FILTER

    if wants_genotypes(parse, site.position):
        gt, length = _field_number(fields, samples - 1, GT), _field_number(fields, samples - 1, LEN)
        site.flags |= NO_GENOTYPES * (gt == NO_FIELD) | HAS_LENGTHS * (length != NO_FIELD)
        if gt != NO_FIELD and _parse_samples(parse, samples, end, gt, length) != OK:
            return MALFORMED
    end_site(parse, site, following)
    return OK


@kernel
def parse_vcf(address: int) -> int:
    """Add sites until the input has no whole line left, or an output is full."""
    parse = parse_at(address)
    status = OK
    while status == OK:
        newline = _find(parse.at, parse.end, NEWLINE)
        if newline == parse.end:
            return NEEDS_INPUT
        end = _without_trailing_space(parse.at, newline)
        if end == parse.at:
            parse.at = newline + 1
        else:
            status = _parse_line(parse, end, newline + 1)
    return status
