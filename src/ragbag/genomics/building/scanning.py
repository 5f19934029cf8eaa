"""From genotypes to the calls that each haplotype carries, counting whatever is set aside."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from ragbag.batch.ragged import row_holding
from ragbag.errors import UsageError
from ragbag.genomics.building.alleles import Alleles, Sites, list_alleles
from ragbag.genomics.kernels import calls as kernels
from ragbag.genomics.store.blocks import Entries, describe
from ragbag.genomics.store.report import Report
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array


class ContigScan:
    """Follows every haplotype along one contig, a chunk of records at a time."""

    def __init__(
        self, samples: Sequence[str], report: Report, *, phasing: int, key: str, skips: bool
    ) -> None:
        """`key` seeds random phases. `skips` allows symbolic alleles that cannot be applied."""
        self._samples, self._report, self._phasing, self._skips = samples, report, phasing, skips
        self._claims = np.zeros(2 * len(samples), kernels.CLAIM)
        self._claims["free_anchor"] = -1
        self._haploid_since = np.full(len(samples), -1)
        self._called_until = np.zeros(len(samples), np.int64)
        self._stretches: list[Int64Array] = []
        # Salted by name, a person's phases are the same in any subset of the cohort.
        salted = samples if phasing == kernels.RANDOM else ()
        salts = (hashlib.sha256(f"{key} {name}".encode()).digest()[:8] for name in salted)
        self._salts = np.frombuffer(b"".join(salts), "<i8")

    def entries(self, sites: Sites, genotypes: Array) -> Entries:
        alleles = list_alleles(sites)
        genotypes = np.ascontiguousarray(genotypes, np.int16)
        cells = genotypes.size // 3
        slots, carriers = np.empty((2, 2 * cells), np.uint32)
        stretches = np.empty((cells, 3), np.int64)
        table = np.zeros(1, kernels.SCAN)
        scan = table[0]
        scan["records"], scan["samples"] = genotypes.shape[:2]
        scan["phasing"] = self._phasing
        for name, array in {
            "genotypes": genotypes,
            "alleles": alleles.calls,
            "firsts": alleles.firsts,
            "claims": self._claims,
            "salts": self._salts,
            "haploid_since": self._haploid_since,
            "called_until": self._called_until,
            "slots": slots,
            "carriers": carriers,
            "stretches": stretches,
        }.items():
            scan[name] = address_of(array)
        if status := kernels.scan_genotypes(address_of(table)):
            record, sample = scan["record"], scan["sample"]
            raise self._bad_genotype(status, sites, record, sample, genotypes[record, sample])
        self._stretches.append(stretches[: scan["stretch_count"]].copy())
        self._report.unphased += int(scan["unphased"])
        self._report.haploid += int(scan["haploid"])
        self._report.lone_stars += int(scan["lone_stars"])
        count = scan["call_count"]
        return self._group(sites, alleles, slots[:count], carriers[:count].copy())

    def _group(self, sites: Sites, alleles: Alleles, slots: Array, carriers: Array) -> Entries:
        """Make an entry of each allele that is carried: two if it loses an overlap for some."""
        counts = np.bincount(slots, minlength=2 * len(alleles.calls))
        used = np.flatnonzero(counts)
        entry_of_call = (np.cumsum(counts > 0) - 1).astype(np.int32)[slots]
        counts, calls, has_lost = counts[used], alleles.calls[used // 2], used % 2
        kinds = (calls["kind"] & kernels.KIND) + has_lost * kernels.OVERLAPPED
        if not self._skips and (kinds == kernels.UNSUPPORTED).any():
            entry = (kinds == kernels.UNSUPPORTED).argmax()
            record = row_holding(alleles.firsts, used[entry] // 2)
            sample = self._samples[carriers[(entry_of_call == entry).argmax()] // 2]
            alt = sites.form(record).alts[calls["allele"][entry] - 1]
            raise UsageError(
                f"{sites.place(record)}: sample {sample!r} has the allele {alt[:40]!r}, which "
                "gives no sequence (a <DEL> needs an END or an SVLEN). To leave such calls out "
                'and count them, build with symbolic="skip".'
            )
        totals = np.bincount(kinds, counts, kernels.KIND).astype(np.int64).tolist()
        self._report.applied += totals[kernels.APPLIED]
        self._report.overlapping += totals[kernels.OVERLAPPED]
        self._report.missing += totals[kernels.MISSING]
        self._report.symbolic += totals[kernels.IGNORED] + totals[kernels.UNSUPPORTED]

        # Few entries differ in anything but their position, so each description is made once.
        effects, ranks = alleles.effect_numbers[used // 2], calls["rank"]
        keys = (ranks * len(alleles.effects) + effects) * 2 + has_lost
        _, examples, which = np.unique(keys, return_index=True, return_inverse=True)
        kinds = np.minimum(kinds, kernels.IGNORED) + (calls["kind"] & kernels.SNV)
        facts = np.stack([effects, kinds, calls["allele"], ranks], 1)[examples].tolist()
        items = [describe(kind, *rest, *alleles.effects[n][1:]) for n, kind, *rest in facts]
        descriptions = np.array(items, object)[which]
        positions, ends = calls["position"].copy(), calls["end"].copy()
        return Entries(positions, ends, descriptions, counts, entry_of_call, carriers)

    def haploid_stretches(self, contig_end: int) -> Int64Array:
        """Sample, start and end of each run of haploid calls, once the contig is done."""
        samples = np.flatnonzero(self._haploid_since >= 0)
        starts = self._haploid_since[samples]
        last = np.stack([samples, starts, np.maximum(starts, contig_end)], 1)
        return np.concatenate([*self._stretches, last])

    def _bad_genotype(
        self, status: int, sites: Sites, record: int, sample: int, genotype: Array
    ) -> UsageError:
        one, other, is_phased = genotype.tolist()
        copies = ["." if copy == kernels.NO_CALL else str(copy) for copy in (one, other)]
        written = copies[0] if other == kernels.NO_COPY else "/|"[is_phased].join(copies)
        where = sites.place(record)
        found = f"{where}: sample {self._samples[sample]!r} has the genotype {written}"
        if status == kernels.NO_SUCH_ALLELE:
            return UsageError(f"{found}, but the record has {len(sites.form(record).alts)} ALT.")
        return UsageError(
            f"{found}, which is not phased, so its haplotypes are unknown. Phase the file, or "
            'build with unphased="as_written" or unphased="random".'
        )
