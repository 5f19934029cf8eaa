"""Turns listed genotypes into calls: it settles phases and overlaps, and follows ploidy."""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels.calls import (
    APPLIED,
    CALL_BYTES,
    CLAIM_BYTES,
    KIND,
    STAR,
    call_at,
    claim_at,
    draw,
    fits,
    wins,
)
from ragbag.genomics.kernels.sites import (
    FIRST_LENGTH,
    LEFT_OUT,
    NO_CALL,
    NO_COPY,
    ONE_AT,
    OTHER_AT,
    REPEATED,
    SITE_BYTES,
    genotype_parts,
    site_at,
)
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    load_u32,
    set_word,
    store_i64,
    store_u16,
    store_u32,
    struct,
    word_at,
)
from ragbag.kernels.status import OK

REFUSE, AS_WRITTEN, RANDOM = range(3)
UNPHASED, NO_SUCH_ALLELE = 1, 2

DIPLOID, SINCE_FIRST_CALL = -2, -1
"""In place of the position at which a sample's present haploid stretch began."""
NO_LINK = -1

PHASE, phase_at = struct(
    "salt",  # a random word of the sample's own
    "position",  # of its last unphased genotype, plus 1
    "is_swapped",  # whether that one was
    "last_call",  # the last of its present group of overlapping calls, or NO_LINK
    "is_fixed",  # whether that group has a call that cannot move to the other haplotype
)
PHASE_BYTES = PHASE.itemsize

SCAN, scan_at = struct(
    "sites",
    "site_count",
    "genotypes",
    "samples",
    "alleles",  # a CALL for each allele of each site; REF's stands for a missing call
    "firsts",  # where each site's calls begin
    "allele_counts",  # for each site, REF and the ALTs; missing calls with a length follow them
    "claims",  # a CLAIM for each haplotype
    "first_carried",  # for each sample, a position no later than that of its first call
    "phasing",
    "phases",  # a PHASE for each sample, if phasing is RANDOM
    "links",  # if so, a word for each call: the one before it in its group
    "sites_seen",  # on this stretch of the contig, apart from those left out
    "leading_missing",  # for each sample, at how many sites from the first it had no call
    "haploid_since",  # for each sample
    "haploid_samples",  # how many are in a haploid stretch
    "last_listed",  # for each of those, `sites_seen` at its last listed genotype
    "slots",  # out, uint32 for each call: 2 * allele's place in `alleles` + whether it lost
    "carriers",  # out, uint32 for each call: the haplotype
    "slot_counts",  # out, a word for each slot
    "stretches",  # out, 3 words for each haploid stretch that ended: sample, start, end
    "call_count",
    "stretch_count",
    "unphased",
    "haploid",
    "lone_stars",
    "rare",
    "site",  # out: where the scan stopped
    "genotype",
)


@inline
def _end_stretch(scan: Any, sample: int, position: int) -> None:
    stretch = scan.stretches + 3 * WORD * scan.stretch_count
    set_word(stretch, 0, sample)
    set_word(stretch, 1, word_at(scan.haploid_since, sample))
    set_word(stretch, 2, position)
    scan.stretch_count += 1
    scan.haploid_samples -= 1
    set_word(scan.haploid_since, sample, DIPLOID)


@inline
def _note_ploidy(scan: Any, sample: int, position: int, one: int, other: int) -> bool:
    """Whether the sample is in a haploid stretch after this genotype."""
    was_haploid = word_at(scan.haploid_since, sample) != DIPLOID
    is_first_call = word_at(scan.leading_missing, sample) == scan.sites_seen
    set_word(scan.last_listed, sample, scan.sites_seen)
    if max(one, other) < 0:
        if is_first_call:
            set_word(scan.leading_missing, sample, scan.sites_seen + 1)
        return bool(was_haploid)
    if other != NO_COPY:
        if was_haploid:
            _end_stretch(scan, sample, position)
        return False
    scan.haploid += 1
    if not was_haploid:
        set_word(scan.haploid_since, sample, SINCE_FIRST_CALL if is_first_call else position)
        scan.haploid_samples += 1
    return True


@helper
def _end_unlisted_stretches(scan: Any, position: int) -> None:
    """A sample that a site does not list has two copies of the reference there."""
    for sample in range(scan.samples):
        is_haploid = word_at(scan.haploid_since, sample) != DIPLOID
        if is_haploid and word_at(scan.last_listed, sample) != scan.sites_seen:
            _end_stretch(scan, sample, position)


@inline
def _conflict(scan: Any, haplotype: int, first: int, allele: int) -> int:
    """The cost of putting an allele on a haplotype: 2 if it would be lost, 1 for a lone `*`."""
    if allele <= 0:
        return 0
    call = call_at(scan.alleles + (first + allele) * CALL_BYTES)
    claim = claim_at(scan.claims + haplotype * CLAIM_BYTES)
    if call.kind & KIND == STAR:
        return 1 if call.position >= claim.end else 0
    return 2 if call.kind & KIND == APPLIED and not fits(claim, call) else 0


@inline
def _swap_group(scan: Any, sample: int, call: int) -> None:
    """Move each call of a group to the sample's other haplotype."""
    while call != NO_LINK:
        store_u32(scan.carriers + 4 * call, load_u32(scan.carriers + 4 * call) ^ 1)
        call = word_at(scan.links, call)
    claims, words = scan.claims + 2 * sample * CLAIM_BYTES, CLAIM_BYTES // WORD
    for number in range(words):
        held = word_at(claims, number)
        set_word(claims, number, word_at(claims, words + number))
        set_word(claims, words + number, held)


@helper
def _draws_swap(scan: Any, site: Any, first: int, genotype: int) -> bool:
    """Whether to swap a genotype's alleles. Chance decides only where neither order loses one."""
    sample, one, other, is_unphased = genotype_parts(genotype)
    phase = phase_at(scan.phases + sample * PHASE_BYTES)
    claims = scan.claims + 2 * sample * CLAIM_BYTES
    if site.position >= max(claim_at(claims).end, claim_at(claims + CLAIM_BYTES).end):
        phase.last_call, phase.is_fixed = NO_LINK, 0
    if one == other or other == NO_COPY or max(one, other) <= 0:
        return False
    own = 2 * sample  # the first of its two haplotypes
    kept = _conflict(scan, own, first, one) + _conflict(scan, own + 1, first, other)
    swapped = _conflict(scan, own, first, other) + _conflict(scan, own + 1, first, one)
    # A record that is given twice must stay on one haplotype, or 0/1 would become 1/1.
    must_choose = kept != swapped and not site.flags & REPEATED
    if not is_unphased:
        if must_choose and swapped < kept and not phase.is_fixed:
            _swap_group(scan, sample, phase.last_call)
            phase.is_swapped ^= 1
        phase.is_fixed = 1
        return False
    if must_choose:
        phase.is_swapped = swapped < kept
    elif phase.position != site.position + 1:  # records at one position may be one site, split
        phase.is_swapped = draw(phase.salt, site.position) & 1
    phase.position = site.position + 1
    return bool(phase.is_swapped)


@inline
def _add_call(scan: Any, haplotype: int, first: int, allele_count: int, allele: int) -> None:
    place = first + (max(allele, 0) if allele >= NO_CALL else allele_count + FIRST_LENGTH - allele)
    call = call_at(scan.alleles + place * CALL_BYTES)
    claim, sample = claim_at(scan.claims + haplotype * CLAIM_BYTES), haplotype >> 1
    if claim.end == 0:
        set_word(
            scan.first_carried, sample, min(word_at(scan.first_carried, sample), call.position)
        )
    kind, number = call.kind & KIND, scan.call_count
    if kind == STAR and call.position >= claim.end:
        scan.lone_stars += 1
    slot = 2 * place + (kind == APPLIED and not wins(claim, call))
    store_u32(scan.slots + 4 * number, slot)
    store_u32(scan.carriers + 4 * number, haplotype)
    set_word(scan.slot_counts, slot, word_at(scan.slot_counts, slot) + 1)
    scan.call_count = number + 1
    if scan.phasing == RANDOM:
        phase = phase_at(scan.phases + sample * PHASE_BYTES)
        set_word(scan.links, number, phase.last_call)
        phase.last_call = number


@helper
def _add_plain_calls(scan: Any, place: int, number: int, stop: int) -> int:
    """Add genotypes for as long as they are 0|1, 1|0 or 1|1 and overlap nothing, as most do.

    `place` is that of the first ALT. Gives the first genotype that needs more care.
    """
    call = call_at(scan.alleles + place * CALL_BYTES)
    genotypes, claims = scan.genotypes, scan.claims
    position, end, slots, carriers = call.position, call.end, scan.slots, scan.carriers
    is_insertion = call.size > end - call.start
    free_anchor = position if is_insertion and call.start > position else -1
    count = scan.call_count
    while number < stop:
        sample, one, other, is_unphased = genotype_parts(word_at(genotypes, number))
        # The haplotypes that carry it. For a heterozygote, both names are the same one.
        low, high = 2 * sample + 1 - one, 2 * sample + other
        if (one | other != 1) | (is_unphased & (one ^ other) != 0):
            break
        first, second = claim_at(claims + low * CLAIM_BYTES), claim_at(claims + high * CLAIM_BYTES)
        if (min(first.end, second.end) == 0) | (max(first.end, second.end) > position):
            break
        first.end, first.is_insertion, first.free_anchor = end, is_insertion, free_anchor
        second.end, second.is_insertion, second.free_anchor = end, is_insertion, free_anchor
        store_i64(carriers + 4 * count, low | high << 32)
        store_i64(slots + 4 * count, 2 * place | 2 * place << 32)
        count, number = count + one + other, number + 1
    added, scan.call_count = count - scan.call_count, count
    set_word(scan.slot_counts, 2 * place, word_at(scan.slot_counts, 2 * place) + added)
    return number


@inline
def _scan_site(scan: Any, site: Any, first: int, allele_count: int) -> int:
    position, listed_haploids = max(site.position, 0), 0
    is_plain = allele_count > 1 and scan.phasing != RANDOM
    is_plain = is_plain and call_at(scan.alleles + (first + 1) * CALL_BYTES).kind & KIND == APPLIED
    number, stop = site.first, site.first + site.count
    while number < stop:
        if is_plain and not scan.haploid_samples:
            number = _add_plain_calls(scan, first + 1, number, stop)
            if number == stop:
                break
        genotype = word_at(scan.genotypes, number)
        sample, one, other, is_unphased = genotype_parts(genotype)
        if min(one, other) < 0 or scan.haploid_samples:
            listed_haploids += _note_ploidy(scan, sample, position, one, other)
            other = one if other == NO_COPY else other
        if max(one, other) >= allele_count:
            scan.genotype = number
            return NO_SUCH_ALLELE
        if is_unphased and one != other and max(one, other) > 0:
            if scan.phasing == REFUSE:
                scan.genotype = number
                return UNPHASED
            scan.unphased += 1
        if scan.phasing == RANDOM and _draws_swap(scan, site, first, genotype):
            one, other = other, one
        if one:
            _add_call(scan, 2 * sample, first, allele_count, one)
        if other:
            _add_call(scan, 2 * sample + 1, first, allele_count, other)
        number += 1
    if listed_haploids < scan.haploid_samples:
        _end_unlisted_stretches(scan, position)
    scan.sites_seen += 1
    return OK


@kernel
def scan_genotypes(address: int) -> int:
    """List the calls that are not the reference's, in the order of their sites."""
    scan = scan_at(address)
    for number in range(scan.site_count):
        site, scan.site = site_at(scan.sites + number * SITE_BYTES), number
        if not site.flags & LEFT_OUT:
            first, count = word_at(scan.firsts, number), word_at(scan.allele_counts, number)
            status = _scan_site(scan, site, first, count)
            if status != OK:
                return status
    return OK


@kernel
def drop_rare_alleles(address: int, samples: int, least_share: float, counts: int) -> None:
    """Turn the alleles below a frequency among the called copies into the reference.

    A site with no other ALT is left out. `counts` has room for a word for each allele of a site.
    """
    scan = scan_at(address)
    for number in range(scan.site_count):
        site = site_at(scan.sites + number * SITE_BYTES)
        alleles = word_at(scan.allele_counts, number)
        if site.flags & LEFT_OUT:
            continue
        for allele in range(alleles):
            set_word(counts, allele, 0)
        called, is_sound = 2 * samples, True
        start = scan.genotypes + WORD * site.first
        end = start + WORD * site.count
        for at in range(start, end, WORD):
            _, one, other, _ = genotype_parts(word_at(at, 0))
            for allele in (one, other):
                called -= allele < 0
                is_sound &= allele < alleles
                if 0 < allele < alleles:
                    set_word(counts, allele, word_at(counts, allele) + 1)
        if not is_sound:  # the scan will name the genotype
            continue
        carried = kept = 0
        for allele in range(1, alleles):
            count = word_at(counts, allele)
            is_rare = count > 0 and count / called < least_share
            carried, kept = carried + count, kept + (0 if is_rare else count)
            set_word(counts, allele, is_rare)
        scan.rare += carried - kept
        if carried and not kept:
            site.flags |= LEFT_OUT
        elif kept < carried:
            for at in range(start, end, WORD):
                _, one, other, _ = genotype_parts(word_at(at, 0))
                if one > 0 and word_at(counts, one):
                    store_u16(at + ONE_AT, 0)
                if other > 0 and word_at(counts, other):
                    store_u16(at + OTHER_AT, 0)


@kernel
def renumber(numbers: int, count: int, table: int) -> None:
    """Replace each uint32 by the one at that place in `table`."""
    for at in range(numbers, numbers + 4 * count, 4):
        store_u32(at, load_u32(table + 4 * load_u32(at)))
