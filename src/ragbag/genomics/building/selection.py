"""`regions=`: which records a build keeps, so that windows in the regions lack no variant."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ragbag.genomics.building.alleles import Effect, effects_of
from ragbag.genomics.building.planning import PAST_EVERY_POSITION, Contig
from ragbag.genomics.inputs.ranges import NO_RANGES, merged, overlaps
from ragbag.genomics.kernels.calls import APPLIED
from ragbag.genomics.variant_files.sites import Sites, VariantFile
from ragbag.schema.dtypes import Array, Int64Array

MAX_FLANK = 2**20
"""How far beyond a region its deletions are looked for, and so at most how far it is widened."""


def restrict(contig: Contig, files: Sequence[VariantFile], ranges: Int64Array) -> None:
    """Keep only what windows in these ranges can show, and drop the slices with none of that.

    A deletion draws bases from beyond a range into a window, so each range is widened by as many
    bases as any person could lose within it.
    """
    searched = merged(ranges + np.array([-MAX_FLANK, MAX_FLANK]))
    deletions, extents = [NO_RANGES], {}
    for number, slices in contig.slices.items():
        file, name = files[number], slices[0].contig
        starts = [min(file.first_reaching(name, max(s, 0)), s) for s in searched[:, 0].tolist()]
        wanted = merged(np.stack([np.array(starts, np.int64), searched[:, 1]], 1))
        for each in slices:
            if overlaps(wanted, each.first, each.last + 1):
                reach = each.last + 1
                for sites in file.read(each, None, -1, PAST_EVERY_POSITION):
                    found = _deletions(sites)
                    deletions.append(merged(found[overlaps(searched, *found.T)]))
                    reach = max(reach, int(_ends(sites).max()))
                extents[number, each] = each.first, reach
    contig.kept = kept = _widened(ranges, merged(np.concatenate(deletions)))
    for number, slices in contig.slices.items():
        known = [each for each in slices if (number, each) in extents]
        slices[:] = [each for each in known if overlaps(kept, *extents[number, each])]


def is_kept(sites: Sites, kept: Int64Array) -> Array:
    """The records that touch a range. Those at one position go together, to keep their ranks."""
    positions = sites.rows["position"]
    return np.isin(positions, positions[overlaps(kept, positions, _ends(sites))])


def _ends(sites: Sites) -> Int64Array:
    reaches = [
        max(effect.is_anchored + max(effect.span, effect.copied) for effect in effects_of(form))
        for form in sites.forms
    ]
    ends: Int64Array = sites.rows["position"] + np.array(reaches)[sites.rows["form"]]
    return ends


def _deletions(sites: Sites) -> Int64Array:
    """For each record that can shorten a haplotype, a range that holds whatever it deletes."""
    spans = [max(map(_deleted_span, effects_of(form))) for form in sites.forms]
    starts, sizes = sites.rows["position"], np.array(spans)[sites.rows["form"]]
    found: Int64Array = np.stack([starts, starts + sizes], 1)[sizes > 0]
    return found


def _deleted_span(effect: Effect) -> int:
    is_deletion = effect.kind == APPLIED and len(effect.bases) < effect.span
    return effect.is_anchored + effect.span if is_deletion else 0


def _widened(ranges: Int64Array, deleted: Int64Array) -> Int64Array:
    """Widen each range on both sides, to make up for the bases that may be deleted within it.

    Only bases that lie outside every deletion count towards that.
    """
    starts, ends = deleted.T
    lost_before = np.concatenate([[0], np.cumsum(ends - starts)])
    # Counting only the bases that nobody loses, each deleted range shrinks to a point.
    points = starts - lost_before[:-1]

    def counted(positions: Int64Array) -> Int64Array:
        passed = ends.searchsorted(positions, "right")
        inside = (positions - np.append(starts, PAST_EVERY_POSITION)[passed]).clip(0)
        found: Int64Array = positions - lost_before[passed] - inside
        return found

    low, high = ranges.T
    size = high - low
    first, last = counted(high) - size, counted(low) + size
    first = first + lost_before[points.searchsorted(first, "right")]
    last = last + lost_before[points.searchsorted(last, "left")]
    return merged(
        np.stack([first.clip(low - MAX_FLANK, low), last.clip(high, high + MAX_FLANK)], 1)
    )
