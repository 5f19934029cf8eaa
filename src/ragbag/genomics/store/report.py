"""What `build` stored, skipped and guessed."""

from __future__ import annotations

import dataclasses
from typing import Any


def _count(meaning: str) -> Any:
    return dataclasses.field(default=0, metadata={"meaning": meaning})


@dataclasses.dataclass
class Report:
    """The counts of one build. A call is one allele of one haplotype; a genotype is a sample's.

    `build` returns one. Printing it says what each count means.

    Examples:
        >>> print(rb.genomics.build("cohort.vcf", "ref.fa", "again"))
        2  samples
        1  records
        1  calls applied
    """

    samples: int = _count("samples")
    records: int = _count("records")
    applied: int = _count("calls applied")
    overlapping: int = _count("calls skipped: they overlap an earlier call on their haplotype")
    missing: int = _count("calls missing: read as the reference, or as N")
    symbolic: int = _count("calls skipped: symbolic alleles with no sequence")
    lone_stars: int = _count("calls skipped: * with no deletion over it")
    extra_copies: int = _count("calls skipped: copies after a sample's second")
    unphased: int = _count("genotypes whose phase was guessed")
    haploid: int = _count("genotypes with one copy, used for both haplotypes")
    not_passing: int = _count("records kept although FILTER is not PASS")
    filtered: int = _count("records skipped: FILTER is not PASS")
    without_genotypes: int = _count("records skipped: they have no GT")
    rare: int = _count("calls skipped: their allele is rarer than min_af")
    swapped: int = _count("PLINK records whose ALT is the reference's allele, and was made REF")

    def add(self, other: Report) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    def __str__(self) -> str:
        counts = [(getattr(self, f.name), f.metadata["meaning"]) for f in dataclasses.fields(self)]
        return "\n".join(f"{count:>15,}  {meaning}" for count, meaning in counts if count)
