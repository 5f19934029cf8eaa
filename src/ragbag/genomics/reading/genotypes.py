"""A window's calls as allele numbers and positions, rather than as sequence."""

from __future__ import annotations

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import LimitError
from ragbag.genomics.kernels.calls import KIND, MISSING, SNV
from ragbag.genomics.kernels.sites import NO_CALL
from ragbag.genomics.store.cohort import Store
from ragbag.schema import Schema, Tensor
from ragbag.schema.dtypes import Array

SCHEMA: Schema = {"genotypes": Tensor("int8", (2, None)), "positions": Tensor("int64", (None,))}
MAX_ALLELE = 127


def read_genotypes(
    store: Store, rows: Array, length: int, *, snvs_only: bool, marks_haploid: bool
) -> Batch:
    """A column for each record in the window at which a sample has more than the reference.

    Where records share a position, the earlier ones have a column too, so the k-th column with a
    position is always the k-th record with it.
    """
    calls, bounds = store.find_calls(rows, 2)
    haplotypes = np.repeat(np.arange(2 * len(rows)), np.diff(bounds))
    starts = rows["anchor"] - rows["left"]
    within = calls["position"] - starts[haplotypes >> 1]
    is_missing = calls["kind"] & KIND == MISSING
    is_kept = (within >= 0) & (within < length)
    if snvs_only:
        is_kept &= is_missing | (calls["kind"] & SNV != 0)
    alleles = np.where(is_missing, NO_CALL, calls["allele"])[is_kept]
    haplotypes, ranks = haplotypes[is_kept], calls["rank"][is_kept]
    sites, site_of_call = np.unique(
        (haplotypes >> 1) * length + within[is_kept], return_inverse=True
    )
    if max(alleles.max(initial=0), ranks.max(initial=0)) > MAX_ALLELE:
        position = calls["position"][is_kept][np.maximum(alleles, ranks).argmax()] + 1
        raise LimitError(
            f"position {position} has more than {MAX_ALLELE} ALT alleles or records, which "
            "genotypes cannot number. Read this region as sequence."
        )

    widths = np.zeros(len(sites), np.int64)
    np.maximum.at(widths, site_of_call, ranks + 1)
    first_columns = offsets_of(widths)
    row_of_column, positions = np.divmod(np.repeat(sites, widths), length)
    positions += starts[row_of_column]
    offsets = row_of_column.searchsorted(np.arange(len(rows) + 1))
    # Haplotype h of row r has column c at c + offsets[r + h].
    genotypes = np.zeros(2 * len(positions), np.int8)
    genotypes[first_columns[site_of_call] + ranks + offsets[(haplotypes + 1) >> 1]] = alleles
    if marks_haploid:
        columns = np.flatnonzero(store.is_haploid(rows[row_of_column], positions, positions + 1))
        genotypes[columns + offsets[row_of_column[columns] + 1]] = NO_CALL
    return {
        "genotypes": Ragged.unchecked(genotypes, 2 * offsets, None, (2, None)),
        "positions": Ragged.unchecked(positions, offsets, None, (None,)),
    }
