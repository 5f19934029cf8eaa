"""A call, which is one allele on one haplotype, and the rule that settles overlapping calls."""

from __future__ import annotations

from typing import Any

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import (
    WORD,
    load_u16,
    set_word,
    shift_right,
    store_u32,
    struct,
    word_at,
)
from ragbag.kernels.splitmix import splitmix

CALL, call_at = struct(
    "position",  # of its VCF record, from 0
    "start",  # the reference bases that it replaces; one past `position` if an indel's anchor
    "end",
    "bases",  # the address of what replaces them; 0 for a run of N
    "size",
    "kind",
    "allele",  # its number in the record
    "rank",  # how many earlier records share the position
)
CALL_BYTES = CALL.itemsize

APPLIED, OVERLAPPED, MISSING, IGNORED = range(4)
"""The kinds that a store holds."""
STAR, UNSUPPORTED = 4, 5
"""Alleles that become IGNORED once they are counted."""
ABSENT = 6
"""A stretch in which a haploid sample has no second haplotype."""
KIND = 7
SNV = 8
"""Added to the kind of an allele that changes exactly one base."""

NO_CALL, NO_COPY, LEFT_OUT = -1, -2, -(2**15)
"""In place of an allele: a missing call, the padding after a last copy, and a skipped record."""

CLAIM, claim_at = struct(
    "end",  # of the last applied call on this haplotype
    "is_insertion",
    "free_anchor",  # that insertion's anchor base while nothing has changed it, or else -1
)
CLAIM_BYTES = CLAIM.itemsize


@inline
def reset(claim: Any) -> None:
    claim.end, claim.is_insertion, claim.free_anchor = 0, 0, -1


@inline
def wins(claim: Any, call: Any) -> bool:
    """Whether a call applies, given the earlier calls of its haplotype. If so, it is noted."""
    is_anchored = call.start > call.position
    is_clear = call.position >= claim.end
    if not is_clear:
        if call.position == claim.free_anchor and call.end - call.start == call.size == 1:
            if not is_anchored:
                claim.free_anchor = -1
                return True
            return False
        # An indel may lean on the last base of the call before it, unless that was an insertion.
        if call.start < claim.end or claim.is_insertion:
            return False
    is_insertion = call.size > call.end - call.start
    claim.end, claim.is_insertion = call.end, is_insertion
    claim.free_anchor = call.position if is_insertion and is_anchored and is_clear else -1
    return True


@kernel
def settle(calls: int, bounds: int, haplotypes: int, scratch: int) -> None:
    """Mark the calls that lose an overlap. Haplotype `h` has those from `bounds[h]` on."""
    claim = claim_at(scratch)
    for haplotype in range(haplotypes):
        reset(claim)
        for number in range(word_at(bounds, haplotype), word_at(bounds, haplotype + 1)):
            call = call_at(calls + number * CALL_BYTES)
            if call.kind & KIND == APPLIED and not wins(claim, call):
                call.kind += OVERLAPPED


SCAN, scan_at = struct(
    "genotypes",  # int16 (records, samples, 3): two alleles, and whether they are phased
    "records",
    "samples",
    "alleles",  # a CALL for each allele of each record; REF's stands for a missing call
    "firsts",  # where each record's alleles begin, and then their number
    "claims",  # a CLAIM for each haplotype
    "phasing",
    "salts",  # a random word for each sample
    "haploid_since",  # for each sample, where its present haploid stretch began, or -1
    "called_until",  # for each sample, the end of its last called record
    "slots",  # out, uint32 for each call: 2 * allele's place in `alleles` + whether it lost
    "carriers",  # out, uint32 for each call: the haplotype
    "stretches",  # out, 3 words for each haploid stretch that ended: sample, start, end
    "call_count",
    "stretch_count",
    "unphased",
    "haploid",
    "lone_stars",
    "record",  # where the scan stopped
    "sample",
)
REFUSE, AS_WRITTEN, RANDOM = range(3)
DONE, UNPHASED, NO_SUCH_ALLELE = range(3)


@inline
def draw(key: int, counter: int) -> int:
    """63 random bits."""
    drawn: int = shift_right(splitmix(key, counter), 1)
    return drawn


@kernel
def draw_each(key: int, counters: int, count: int, bits: int) -> None:
    for number in range(count):
        set_word(bits, number, draw(key, word_at(counters, number)))


@inline
def _load_i16(address: int) -> int:
    unsigned: int = load_u16(address)
    return (unsigned ^ 0x8000) - 0x8000


@inline
def _note_ploidy(scan: Any, sample: int, position: int, is_haploid: bool) -> None:
    since = word_at(scan.haploid_since, sample)
    if is_haploid and since < 0:
        is_first_call = word_at(scan.called_until, sample) == 0
        set_word(scan.haploid_since, sample, 0 if is_first_call else position)
    elif since >= 0 and not is_haploid:
        stretch = scan.stretches + 3 * WORD * scan.stretch_count
        set_word(stretch, 0, sample)
        set_word(stretch, 1, since)
        set_word(stretch, 2, position)
        scan.stretch_count += 1
        set_word(scan.haploid_since, sample, -1)
    set_word(scan.called_until, sample, position + 1)


@inline
def _add_call(scan: Any, haplotype: int, first: int, allele: int) -> None:
    if allele == 0:
        return
    place = first + max(allele, 0)
    call, claim = (
        call_at(scan.alleles + place * CALL_BYTES),
        claim_at(scan.claims + haplotype * CLAIM_BYTES),
    )
    kind = call.kind & KIND
    scan.lone_stars += kind == STAR and call.position >= claim.end
    has_lost = kind == APPLIED and not wins(claim, call)
    store_u32(scan.slots + 4 * scan.call_count, 2 * place + has_lost)
    store_u32(scan.carriers + 4 * scan.call_count, haplotype)
    scan.call_count += 1


@kernel
def scan_genotypes(address: int) -> int:
    """List the calls that are not the reference's, in record order."""
    scan = scan_at(address)
    cell = scan.genotypes - 6
    for record in range(scan.records):
        first = word_at(scan.firsts, record)
        count = word_at(scan.firsts, record + 1) - first
        position = call_at(scan.alleles + first * CALL_BYTES).position
        for sample in range(scan.samples):
            cell += 6
            one, other = _load_i16(cell), _load_i16(cell + 2)
            is_haploid = other == NO_COPY
            if is_haploid:
                other = one
            if max(one, other) >= 0:
                _note_ploidy(scan, sample, position, is_haploid)
                scan.haploid += is_haploid
            if (one == 0 and other == 0) or one == LEFT_OUT:
                continue
            scan.record, scan.sample = record, sample
            if max(one, other) >= count or min(one, other) < NO_COPY:
                return NO_SUCH_ALLELE
            if one != other and max(one, other) > 0 and not load_u16(cell + 4):
                if scan.phasing == REFUSE:
                    return UNPHASED
                scan.unphased += 1
                # Records that share a position swap together: they may be one site, split.
                if scan.phasing == RANDOM and draw(word_at(scan.salts, sample), position) & 1:
                    one, other = other, one
            _add_call(scan, 2 * sample, first, one)
            _add_call(scan, 2 * sample + 1, first, other)
    return DONE
