"""A call, which is one allele on one haplotype, and the rule that settles overlapping calls."""

from __future__ import annotations

from typing import Any

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import set_word, shift_right, struct, word_at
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
INVERTED = 32
"""Added to the kind of an allele whose bases are those that it replaces, reverse-complemented."""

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
def _changes_free_anchor(claim: Any, call: Any) -> bool:
    is_one_base = call.end - call.start == call.size == 1
    return bool(call.position == claim.free_anchor and is_one_base)


@inline
def fits(claim: Any, call: Any) -> bool:
    """Whether a call can apply, given the earlier calls of its haplotype."""
    if call.position >= claim.end:
        return True
    if _changes_free_anchor(claim, call):
        return bool(call.start == call.position)
    # An indel may be anchored on the last base of the call before it, unless that was an insertion.
    return bool(call.start >= claim.end and not claim.is_insertion)


@inline
def wins(claim: Any, call: Any) -> bool:
    """Whether a call fits. If so, it is noted."""
    is_clear = call.position >= claim.end
    if not is_clear:
        if not fits(claim, call):
            return False
        if _changes_free_anchor(claim, call):
            claim.free_anchor = -1
            return True
    is_insertion, is_anchored = call.size > call.end - call.start, call.start > call.position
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


@inline
def draw(key: int, counter: int) -> int:
    """63 random bits."""
    drawn: int = shift_right(splitmix(key, counter), 1)
    return drawn


@kernel
def draw_each(key: int, counters: int, count: int, bits: int) -> None:
    for number in range(count):
        set_word(bits, number, draw(key, word_at(counters, number)))
