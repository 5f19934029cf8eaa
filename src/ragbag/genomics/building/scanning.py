"""From genotypes to the calls that each haplotype carries, counting whatever is set aside."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import row_holding
from ragbag.errors import UsageError
from ragbag.genomics.building.alleles import NO_SEQUENCE, Alleles
from ragbag.genomics.building.boundaries import NEVER, STILL_HAPLOID, Boundary
from ragbag.genomics.building.settings import Settings
from ragbag.genomics.kernels import calls as kinds
from ragbag.genomics.kernels import scanning as kernels
from ragbag.genomics.kernels.encoding import ENTRY
from ragbag.genomics.kernels.sites import GENOTYPE, LEFT_OUT, NO_COPY
from ragbag.genomics.store.encoding import Entries, describe
from ragbag.genomics.store.report import Report
from ragbag.genomics.variant_files.sites import Sites
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import INT64, Array, Int64Array

UINT32 = np.dtype(np.uint32)


class Scan:
    """Follows every haplotype along a stretch of one contig, a chunk of records at a time."""

    def __init__(
        self, settings: Settings, contig: int, present: int, claims: Int64Array, report: Report
    ) -> None:
        """`present` people have the contig. `claims` are those that reach in from before it."""
        self._settings, self._present, self._report = settings, present, report
        count = len(settings.samples)
        self._table = np.zeros(1, kernels.SCAN)
        self._scan = self._table[0]
        self._scan["samples"], self._scan["phasing"] = count, settings.phasing
        self._state = {
            "claims": np.zeros(2 * count, kinds.CLAIM),
            "first_carried": np.full(count, NEVER),
            "leading_missing": np.zeros(count, np.int64),
            "haploid_since": np.full(count, kernels.DIPLOID),
            "last_listed": np.empty(count, np.int64),
            "phases": _phases(settings.samples, f"{settings.seed} {contig}", settings.phasing),
        }
        haplotypes, ends, insertions = claims.T
        own = self._state["claims"]
        own["free_anchor"] = -1
        own["end"][haplotypes], own["is_insertion"][haplotypes] = ends, insertions
        self._point_to(self._state)
        self._stretches: list[Int64Array] = []
        self._positions: list[Int64Array] = []

    def _point_to(self, arrays: dict[str, Any]) -> None:
        for name, array in arrays.items():
            self._scan[name] = address_of(array)

    def entries(self, sites: Sites, alleles: Alleles) -> Entries:
        scan, rows, address = self._scan, sites.rows, address_of(self._table)
        listed = int(rows["count"].sum())
        is_random = self._settings.phasing == kernels.RANDOM
        arrays = {
            "sites": rows,
            "genotypes": sites.genotypes,
            "alleles": alleles.calls,
            "firsts": alleles.firsts,
            "allele_counts": alleles.counts,
            "slots": buffers.empty((2 * listed,), UINT32),
            "carriers": buffers.empty((2 * listed,), UINT32),
            "links": buffers.empty((2 * listed * is_random,), INT64),
            "slot_counts": np.zeros(2 * len(alleles.calls), np.int64),
            "stretches": buffers.empty((listed + int(scan["haploid_samples"]), 3), INT64),
        }
        self._point_to(arrays)
        scan["site_count"], scan["call_count"], scan["stretch_count"] = len(rows), 0, 0
        # The calls of earlier chunks can no longer move to another haplotype.
        self._state["phases"]["is_fixed"] = 1
        if self._settings.min_af:
            counts = np.empty(alleles.counts.max(), np.int64)
            kernels.drop_rare_alleles(
                address, self._present, self._settings.min_af, address_of(counts)
            )
        if status := kernels.scan_genotypes(address):
            raise self._bad_genotype(status, sites)
        self._stretches.append(arrays["stretches"][: scan["stretch_count"]].copy())
        self._positions.append(rows["position"][rows["flags"] & LEFT_OUT == 0].clip(0))
        for name in ("unphased", "haploid", "lone_stars", "rare"):
            setattr(self._report, name, getattr(self._report, name) + int(scan[name]))
            scan[name] = 0
        slots, carriers = (arrays[name][: scan["call_count"]] for name in ("slots", "carriers"))
        return self._group(sites, alleles, arrays["slot_counts"], slots, carriers)

    def _group(
        self, sites: Sites, alleles: Alleles, slot_counts: Int64Array, slots: Array, carriers: Array
    ) -> Entries:
        """Make an entry of each allele that is carried: two if it loses an overlap for some."""
        used = np.flatnonzero(slot_counts)
        places, has_lost = np.divmod(used, 2)
        calls, table = alleles.calls.take(places), np.zeros(len(used), ENTRY)
        table["position"], table["end"] = calls["position"], calls["end"]
        table["count"] = slot_counts[used]
        records = np.repeat(np.arange(len(sites.rows)), np.diff(alleles.firsts))[places]
        table["opens_site"] = np.diff(records, prepend=-1) != 0

        outcomes = (calls["kind"] & kinds.KIND) + has_lost * kinds.OVERLAPPED
        if not self._settings.skips_symbolic and (outcomes == kinds.UNSUPPORTED).any():
            entry = (outcomes == kinds.UNSUPPORTED).argmax()
            sample = self._settings.samples[carriers[(slots == used[entry]).argmax()] // 2]
            record = row_holding(alleles.firsts, places[entry])
            alt = sites.form(record).alts[calls["allele"][entry] - 1]
            raise UsageError(
                f"{sites.place(record)}: sample {sample!r} has the allele {alt[:40]!r}, which "
                f"{NO_SEQUENCE}. To leave such calls out and count them, build with "
                'symbolic="skip".'
            )
        totals = np.bincount(outcomes, table["count"], kinds.KIND).astype(np.int64).tolist()
        self._report.applied += totals[kinds.APPLIED]
        self._report.overlapping += totals[kinds.OVERLAPPED]
        self._report.missing += totals[kinds.MISSING]
        self._report.symbolic += totals[kinds.IGNORED] + totals[kinds.UNSUPPORTED]

        descriptions, table["description"] = _describe(alleles, places, calls, outcomes)
        entry_of_slot = (np.cumsum(slot_counts > 0) - 1).astype(np.uint32)
        kernels.renumber(address_of(slots), len(slots), address_of(entry_of_slot))
        return Entries(table, descriptions, slots, carriers)

    def boundary(self) -> Boundary:
        """What the stretches before and after this one need to know, once it is done."""
        state, positions = self._state, np.concatenate([*self._positions, [NEVER]])
        samples = np.flatnonzero(state["haploid_since"] != kernels.DIPLOID)
        ends = np.full_like(samples, STILL_HAPLOID)
        stretches = [
            *self._stretches,
            np.stack([samples, state["haploid_since"][samples], ends], 1),
        ]
        last = positions[-2] if len(positions) > 1 else -1
        haplotypes = np.flatnonzero(state["claims"]["end"] > last + 1)
        claims = state["claims"][haplotypes]
        return Boundary(
            claims=np.stack([haplotypes, claims["end"], claims["is_insertion"]], 1),
            first_carried=state["first_carried"],
            first_called=positions[state["leading_missing"]],
            stretches=np.concatenate(stretches),
        )

    def _bad_genotype(self, status: int, sites: Sites) -> UsageError:
        row, number = int(self._scan["site"]), self._scan["genotype"]
        key, one, other = sites.genotypes[number : number + 1].view(GENOTYPE)[0].tolist()
        sample, is_unphased = divmod(key, 2)
        copies = ["." if copy < 0 else str(copy) for copy in (one, other)]
        written = copies[0] if other == NO_COPY else "|/"[is_unphased].join(copies)
        name = self._settings.samples[sample]
        found = f"{sites.place(row)}: sample {name!r} has the genotype {written}"
        if status == kernels.NO_SUCH_ALLELE:
            return UsageError(f"{found}, but the record has {len(sites.form(row).alts)} ALT.")
        return UsageError(
            f"{found}, which is not phased, so its haplotypes are unknown. Phase the file, or "
            'build with unphased="as_written" or unphased="random".'
        )


def _phases(samples: Sequence[str], key: str, phasing: int) -> Array:
    """Salted by name, a person's phases are the same in any subset of the cohort."""
    salted = samples if phasing == kernels.RANDOM else ()
    salts = [hashlib.sha256(f"{key} {name}".encode()).digest()[:8] for name in salted]
    phases = np.zeros(len(salted), kernels.PHASE)
    phases["salt"], phases["last_call"] = np.frombuffer(b"".join(salts), "<i8"), kernels.NO_LINK
    return phases


def _describe(
    alleles: Alleles, places: Int64Array, calls: Array, outcomes: Int64Array
) -> tuple[list[bytes], Int64Array]:
    """The entries' distinct descriptions, and which one each has. Few differ but in position."""
    effects, has_lost = alleles.effect_numbers[places], outcomes == kinds.OVERLAPPED
    keys = (calls["rank"] * len(alleles.effects) + effects) * 2 + has_lost
    is_copy = np.array([effect.copied > 0 for effect in alleles.effects])[effects]
    keys = np.where(is_copy, -1 - np.arange(len(keys)), keys)  # its bases depend on its position
    _, examples, which = np.unique(keys, return_index=True, return_inverse=True)
    stored = np.minimum(outcomes, kinds.IGNORED) + (calls["kind"] & (kinds.SNV | kinds.INVERTED))
    numbers = calls["allele"] * (outcomes != kinds.MISSING)
    facts = np.stack([places, effects, stored, numbers, calls["rank"]], 1)[examples].tolist()
    descriptions = []
    for place, number, kind, allele, rank in facts:
        effect = alleles.effects[number]
        bases = alleles.bases(place) if effect.copied else effect.bases
        descriptions.append(describe(kind, allele, rank, effect.is_anchored, effect.span, bases))
    return descriptions, which
