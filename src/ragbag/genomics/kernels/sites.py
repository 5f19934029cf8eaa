"""What the parsers of every variant file give: sites, and the genotypes that are not `0|0`.

Most people have the reference at most sites. Leaving those genotypes out here means that all later
work grows with the number of carriers, and not with the size of the cohort.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.genomics.kernels import lines
from ragbag.genomics.kernels.lines import LINE
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    load_i32,
    load_u8,
    set_word,
    store_u8,
    struct,
    trailing_zeros,
    word_at,
)

SITE, site_at = struct(
    "position",  # from 0
    "flags",
    "first",  # its first listed genotype
    "count",
    "extra_copies",  # the calls after a sample's second, which are not listed
    "offset",  # where its record begins, counting from the first byte that was parsed
    "form",  # which of the distinct sets of alleles it has; Python fills this in
    "source",  # which file and contig it came from; Python fills this in
)
SITE_BYTES = SITE.itemsize

FAILS_FILTER, NO_GENOTYPES, HAS_LENGTHS, LEFT_OUT, REPEATED, SWAPPED = (1 << n for n in range(6))
"""A site's flags. REPEATED: an earlier record has the same position and alleles. SWAPPED: a PLINK
file has the reference's allele in ALT."""

GENOTYPE = np.dtype([("sample_and_phase", "u4"), ("one", "i2"), ("other", "i2")])
"""One word. The first member is twice the sample, plus 1 if the two alleles are unphased."""
ONE_AT, OTHER_AT = 4, 6
"""The offsets of its two alleles."""
NO_CALL, NO_COPY, FIRST_LENGTH = -1, -2, -3
"""In place of an allele: a missing call, and the second copy of a haploid genotype. From
FIRST_LENGTH down, a missing call that covers the site's first, second, ... FORMAT/LEN."""
MAX_ALLELE_NUMBER = 2**15 - 1
NOT_KEPT = -1
"""The sample of a column that the cohort leaves out."""

TEXTS_PER_SITE = 3
"""The contig, the ID and the alleles. The last is REF, a tab and the ALTs; if INFO bears on them,
another tab, the position as a word, and INFO as the file has it."""
TAB = ord("\t")

NEEDS_INPUT, FULL, MALFORMED = range(1, 4)

PARSE, parse_at = struct(
    "at",  # the next record; the input has a line of slack after `end`
    "end",
    "origin",  # where the first byte that was parsed would lie
    "samples",  # the file's columns
    "columns",  # a word for each: its sample in the cohort, or NOT_KEPT. 0 to skip genotypes
    "low",  # genotypes are listed only at positions from `low` up to `high`
    "high",
    "gt_key",  # the numbers that a BCF's header gives to GT and LEN
    "len_key",
    "sites",
    "site_count",
    "site_room",
    "texts",
    "text_ends",  # a 0, and then a word for each text
    "text_size",
    "text_room",
    "genotypes",
    "lengths",  # a uint32 for each genotype: its FORMAT/LEN
    "genotype_count",
    "genotype_room",
    "extra_copies",  # of the site in hand
)


@inline
def add_genotype(parse: Any, column: int, one: int, other: int, is_unphased: int) -> bool:
    """List a genotype, unless the cohort leaves its column out."""
    sample = word_at(parse.columns, column)
    if sample == NOT_KEPT:
        return False
    word = is_unphased | sample << 1 | (one & 0xFFFF) << 32 | other << 48
    set_word(parse.genotypes, parse.genotype_count, word)
    parse.genotype_count += 1
    return True


@inline
def genotype_parts(word: int) -> tuple[int, int, int, int]:
    """The sample, its two alleles, and whether they are unphased."""
    return (word & 0xFFFFFFFF) >> 1, (word << 16) >> 48, word >> 48, word & 1


@inline
def has_room(parse: Any, text_bytes: int) -> bool:
    return bool(
        parse.site_count < parse.site_room
        and parse.text_size + text_bytes + 2 * WORD <= parse.text_room
        and (not parse.columns or parse.genotype_count + parse.samples <= parse.genotype_room)
    )


@inline
def add_text(parse: Any, start: int, end: int) -> None:
    copy_bytes(parse.texts + parse.text_size, start, end - start)
    parse.text_size += end - start


@inline
def add_byte(parse: Any, byte: int) -> None:
    store_u8(parse.texts + parse.text_size, byte)
    parse.text_size += 1


@inline
def add_info(parse: Any, position: int, start: int, end: int) -> None:
    add_byte(parse, TAB)
    set_word(parse.texts + parse.text_size, 0, position)
    parse.text_size += WORD
    add_text(parse, start, end)


@inline
def end_text(parse: Any, number: int) -> None:
    set_word(parse.text_ends, TEXTS_PER_SITE * parse.site_count + number + 1, parse.text_size)


@inline
def begin_site(parse: Any, position: int) -> Any:
    site = site_at(parse.sites + parse.site_count * SITE_BYTES)
    site.position, site.flags, site.first = position, 0, parse.genotype_count
    site.offset = parse.at - parse.origin
    return site


@inline
def end_site(parse: Any, site: Any, following: int) -> None:
    site.count = parse.genotype_count - site.first
    site.extra_copies, parse.extra_copies = parse.extra_copies, 0
    parse.site_count += 1
    parse.at = following


@inline
def wants_genotypes(parse: Any, position: int) -> bool:
    return bool(parse.columns and parse.low <= position < parse.high)


@kernel
def list_allele_pairs(address: int, pairs: int, phases: int, count: int, haploids: int) -> None:
    """List the genotypes of `count` more sites, from pgenlib's int32 alleles and its flags.

    `haploids` is 0, or a byte for each column whose homozygous genotypes stand for one copy.
    """
    parse = parse_at(address)
    samples, step = parse.samples, LINE // WORD
    for number in range(count):
        site = site_at(parse.sites + parse.site_count * SITE_BYTES)
        site.first = parse.genotype_count
        swap = 1 if site.flags & SWAPPED else 0
        row, reference_pair = pairs + number * samples * WORD, swap << 32 | swap
        for first in range(0, samples, step):
            listed = -1 if haploids else lines.unequal_64(row + first * WORD, -1, reference_pair)
            listed &= (1 << min(step, samples - first)) - 1
            while listed:
                column = first + trailing_zeros(listed)
                listed &= listed - 1
                one, other = load_i32(row + column * WORD), load_i32(row + column * WORD + 4)
                one, other = (NO_CALL, NO_CALL) if one < 0 else (one ^ swap, other ^ swap)
                is_unphased = 1 - load_u8(phases + number * samples + column)
                if is_unphased and one > other:  # as PLINK writes them to a VCF
                    one, other = other, one
                if haploids and one == other and load_u8(haploids + column):
                    other = NO_COPY
                if one | other:
                    add_genotype(parse, column, one, other, is_unphased)
        end_site(parse, site, 0)
