r"""DNA for models: a reference's or each person's, with tracks and other targets.

The examples of these functions use the files that this one makes.

Examples:
    >>> _ = Path("ref.fa").write_text(">chr1\nACGTTGCAAGGCTTAC\n")
    >>> _ = Path("cohort.vcf").write_text(
    ...     "##fileformat=VCFv4.2\n##contig=<ID=chr1>\n"
    ...     '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">\n'
    ...     "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tann\tbob\n"
    ...     "chr1\t2\t.\tC\tG\t.\t.\t.\tGT\t1|0\t0|0\n"
    ... )
    >>> _ = rb.genomics.build("cohort.vcf", "ref.fa", "cohort", workers=1)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ragbag.genomics.building.build import build
    from ragbag.genomics.reading.open import open
    from ragbag.genomics.reading.own_genotypes import haplotypes
    from ragbag.genomics.reading.split import split
    from ragbag.genomics.reading.targets import Along
    from ragbag.genomics.reading.tracks import Tracks
    from ragbag.genomics.reading.transcripts import transcripts
    from ragbag.genomics.reading.variants import variants
    from ragbag.genomics.store.report import Report

__all__ = [
    "Along",
    "Report",
    "Tracks",
    "build",
    "haplotypes",
    "open",
    "split",
    "transcripts",
    "variants",
]

# Loaded on first use, so that the command line can mount `command.app` at no cost.
_MODULES = {
    "Along": "reading.targets",
    "Report": "store.report",
    "Tracks": "reading.tracks",
    "build": "building.build",
    "haplotypes": "reading.own_genotypes",
    "open": "reading.open",
    "split": "reading.split",
    "transcripts": "reading.transcripts",
    "variants": "reading.variants",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
