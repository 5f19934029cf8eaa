"""Parses the records of a BCF file, as section 6.3 of the VCF specification lays them out."""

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
    add_byte,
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
from ragbag.kernels.memory import (
    load_i32,
    load_u8,
    load_u16,
    load_u32,
    store_u32,
    trailing_zeros,
    word_at,
)
from ragbag.kernels.status import OK

# Offsets in a record, which begins with the sizes of its shared part and of its samples' part.
CONTIG_AT, POSITION_AT, ALLELE_COUNT_AT, SAMPLE_COUNT_AT, FIELD_COUNT_AT = 8, 12, 26, 28, 31
SIZES_BYTES, FIXED_BYTES = 8, 32
SAMPLE_COUNT_MASK = 0xFFFFFF

INT8, INT16, INT32, FLOAT, CHARACTER = 1, 2, 3, 5, 7
LONG_COUNT = 15
"""In a type byte's upper half: the count follows as a typed integer."""
PASS_KEY = 0
TELOMERE = -1
COMMA, ANGLE = b",<"

ALLELE_BITS, REFERENCE_PAIR = 0xFEFE, 0x0202
"""An allele is stored as its number plus 1, above a bit for its phase."""
PAIRS_PER_LINE = LINE // 2


@inline
def _width(kind: int) -> int:
    return 4 if kind == INT32 or kind == FLOAT else 2 if kind == INT16 else 1 if kind else 0


@inline
def _integer(at: int, width: int) -> int:
    spare = 64 - 8 * width
    return (load_u32(at) << spare) >> spare


@inline
def _typed(at: int, end: int) -> tuple[int, int, int, int]:
    """A status, and a typed vector's first element, count and width."""
    if at >= end:
        return MALFORMED, at, 0, 0
    count, width = load_u8(at) >> 4, _width(load_u8(at) & 15)
    at += 1
    if count == LONG_COUNT:
        size = max(_width(load_u8(at) & 15), 1)
        count, at = _integer(at + 1, size), at + 1 + size
    return (OK if count >= 0 and at + count * width <= end else MALFORMED), at, count, width


@inline
def _allele(value: int, width: int) -> int:
    is_vector_end = value == 1 - (1 << 8 * width - 1)
    return NO_COPY if is_vector_end else min(max((value >> 1) - 1, NO_CALL), MAX_ALLELE_NUMBER)


@inline
def _list_byte_pairs(parse: Any, at: int) -> None:
    """The usual layout: two copies of one byte each."""
    samples = parse.samples
    for first in range(0, samples, PAIRS_PER_LINE):
        listed = lines.unequal_16(at + 2 * first, ALLELE_BITS, REFERENCE_PAIR)
        if listed:
            listed &= (1 << min(PAIRS_PER_LINE, samples - first)) - 1
        while listed:
            column = first + trailing_zeros(listed)
            listed &= listed - 1
            one, other = _integer(at + 2 * column, 1), _integer(at + 2 * column + 1, 1)
            add_genotype(
                parse, column, max(_allele(one, 1), NO_CALL), _allele(other, 1), ~other & 1
            )


@helper
def _list_any(
    parse: Any, at: int, copies: int, width: int, lengths: int, length_width: int
) -> None:
    for column in range(parse.samples):
        cell = at + column * copies * width
        one, other, is_unphased = max(_allele(_integer(cell, width), width), NO_CALL), NO_COPY, 0
        if copies > 1:
            value = _integer(cell + width, width)
            other, is_unphased = _allele(value, width), ~value & 1
        for copy in range(2, copies):
            is_there = _allele(_integer(cell + copy * width, width), width) != NO_COPY
            parse.extra_copies += is_there and word_at(parse.columns, column) != NOT_KEPT
        if one | other and add_genotype(parse, column, one, other, is_unphased) and lengths:
            bases = max(_integer(lengths + column * length_width, length_width), 0)
            store_u32(parse.lengths + 4 * (parse.genotype_count - 1), bases)


@inline
def _parse_samples(parse: Any, site: Any, at: int, end: int, fields: int) -> int:
    genotypes = copies = genotype_width = lengths = length_width = 0
    for _ in range(fields):
        status, at, count, width = _typed(at, end)
        if status or count != 1 or not width:
            return MALFORMED
        key = _integer(at, width)
        status, at, count, width = _typed(at + width, end)
        size = count * width * parse.samples
        if status or at + size > end:
            return MALFORMED
        if key == parse.gt_key and size:
            genotypes, copies, genotype_width = at, count, width
        elif key == parse.len_key and size and count == 1:
            lengths, length_width = at, width
        at += size
    site.flags |= NO_GENOTYPES * (genotypes == 0) | HAS_LENGTHS * (lengths != 0)
    if copies == 2 and genotype_width == 1 and not lengths:
        _list_byte_pairs(parse, genotypes)
    elif genotypes:
        _list_any(parse, genotypes, copies, genotype_width, lengths, length_width)
    return OK


@inline
def _parse_shared(parse: Any, site: Any, end: int) -> int:
    """The contig, ID, alleles and FILTER."""
    record = parse.at
    add_text(parse, record + CONTIG_AT, record + POSITION_AT)
    end_text(parse, 0)
    status, at, count, width = _typed(record + FIXED_BYTES, end)
    alleles = load_u16(record + ALLELE_COUNT_AT)
    if status or not alleles:
        return MALFORMED
    add_text(parse, at, at + count * width)
    end_text(parse, 1)
    needs_info = alleles == 1
    for allele in range(alleles):
        status, at, count, width = _typed(at + count * width, end)
        if status or width != 1 or not count:
            return MALFORMED
        if allele > 1:
            add_byte(parse, COMMA)
        add_text(parse, at, at + count)
        if allele == 0:
            add_byte(parse, TAB)
        needs_info |= load_u8(at) == ANGLE
    status, at, count, width = _typed(at + count * width, end)
    if status:
        return MALFORMED
    if count and width and (count > 1 or _integer(at, width) != PASS_KEY):
        site.flags |= FAILS_FILTER
    if needs_info:
        add_info(parse, site.position, at + count * width, end)
    end_text(parse, 2)
    return OK


@kernel
def parse_bcf(address: int) -> int:
    """Add sites until the input has no whole record left, or an output is full."""
    parse = parse_at(address)
    while parse.at + FIXED_BYTES <= parse.end:
        record = parse.at
        shared_end = record + SIZES_BYTES + load_u32(record)
        end = shared_end + load_u32(record + 4)
        if load_u32(record + SAMPLE_COUNT_AT) & SAMPLE_COUNT_MASK != parse.samples:
            return MALFORMED
        if load_i32(record + POSITION_AT) < TELOMERE:
            return MALFORMED
        if end > parse.end:
            break
        if not has_room(parse, shared_end - record):
            return FULL
        site = begin_site(parse, load_i32(record + POSITION_AT))
        status = _parse_shared(parse, site, shared_end)
        if status == OK and wants_genotypes(parse, site.position):
            status = _parse_samples(parse, site, shared_end, end, load_u8(record + FIELD_COUNT_AT))
        if status:
            return status
        end_site(parse, site, end)
    return NEEDS_INPUT
