"""What sequences are read from: a cohort's store, or a FASTA file alone."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ragbag.errors import Error, NotFoundError, place
from ragbag.genomics.inputs.arguments import PathLike, some
from ragbag.genomics.inputs.limits import CONTIG_SHIFT
from ragbag.genomics.inputs.ranges import NO_RANGES, contains, merged
from ragbag.genomics.store.cohort import Store
from ragbag.genomics.store.reference import cached_reference
from ragbag.schema.dtypes import Array


class FastaGenome:
    """A reference with no cohort. It pickles as its path."""

    def __init__(self, path: Path, expected: str | None = None) -> None:
        self.path, self.reference = path, cached_reference(path)
        self.rows, self.checksum = self.reference.rows, self.reference.checksum
        if expected not in (None, self.checksum):
            raise Error(f"{place(path)}: it has changed since it was opened. Open it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return FastaGenome, (self.path, self.checksum)


Genome: TypeAlias = Store | FastaGenome


def open_genome(path: PathLike) -> Genome:
    found = Path(path).expanduser().absolute()
    if not found.exists():
        raise NotFoundError(
            f"{place(path)}: there is no genome store here, and no FASTA file. Make a store with "
            "rb.genomics.build."
        )
    return Store(path) if found.is_dir() else FastaGenome(found)


def warn_of_unknown_places(
    genome: Genome, contigs: Array, starts: Array, ends: Array, what: str = "region"
) -> None:
    """Say which of the regions, whose windows span these ranges, will not read as users expect."""
    problems, rows = [], genome.rows[contigs]
    if len(beyond := np.flatnonzero(starts >= rows["contig_end"])):
        problems.append(
            f"{len(beyond)} {what}s, of which {what} {beyond[0]} is the first, start beyond their "
            "contig's end and will read as N. Are they from another assembly?"
        )
    if isinstance(genome, Store):
        known, _, ranges = genome.coverage
        if len(unknown := np.setdiff1d(contigs, known)):
            names = (genome.reference.contigs.names[number] for number in unknown)
            problems.append(
                f"the cohort has no record on {some(names)}, so everyone will read as the "
                "reference there. Was a file left out of the build?"
            )
        if ranges is not None:
            starts = starts.clip(rows["origin"], rows["contig_end"])
            ends = ends.clip(rows["origin"], rows["contig_end"])
            is_built = starts == ends
            keys = contigs.astype(np.int64) << CONTIG_SHIFT
            built = [own + (contig << CONTIG_SHIFT) for contig, own in ranges.items()]
            is_built |= contains(
                merged(np.concatenate([NO_RANGES, *built])), keys + starts, keys + ends
            )
            if len(outside := np.flatnonzero(~is_built)):
                problems.append(
                    f"the windows of {len(outside)} {what}s, of which {what} {outside[0]} is the "
                    "first, reach outside the regions that the store was built for, and will lack "
                    "variants there. Build it with wider regions."
                )
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
