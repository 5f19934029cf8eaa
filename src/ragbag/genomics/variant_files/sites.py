"""Records of one contig, in the shape that every kind of variant file gives them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import offsets_of, runs
from ragbag.errors import UsageError
from ragbag.genomics.kernels.sites import GENOTYPE, REPEATED
from ragbag.genomics.store.reference import Reference
from ragbag.genomics.variant_files.forms import Form
from ragbag.schema.dtypes import Array, Int64Array

CHUNK_SITES = 2**14
CHUNK_GENOTYPES = 2**20
SHORT_REF = 1000
"""No chunk ends inside a REF up to this long, so that overlapping calls are seen together."""

NO_GENOTYPES = np.zeros(0, np.int64)


@dataclasses.dataclass
class Sites:
    rows: Array
    """A SITE for each record."""

    forms: list[Form]
    sources: dict[int, str]
    """The file and contig that each number in the rows' `source` stands for."""

    genotypes: Int64Array = dataclasses.field(default_factory=lambda: NO_GENOTYPES)
    """GENOTYPE words, which the rows point into."""

    def form(self, row: int) -> Form:
        return self.forms[int(self.rows["form"][row])]

    def place(self, row: int) -> str:
        site = self.rows[row]
        return f"{self.sources[site['source']]} position {site['position'] + 1}"

    def genotypes_of(self, row: int) -> Array:
        site = self.rows[row]
        return self.genotypes[site["first"] : site["first"] + site["count"]].view(GENOTYPE)

    def set_form(self, row: int, form: Form) -> None:
        self.rows["form"][row] = len(self.forms)
        self.forms.append(form)

    def take(self, chosen: Array | slice) -> Sites:
        """Some of the rows, with only the forms and sources that they use."""
        rows = self.rows[chosen].copy()
        is_used = np.bincount(rows["form"], minlength=len(self.forms)) > 0
        rows["form"] = (np.cumsum(is_used) - 1)[rows["form"]]
        forms = [self.forms[number] for number in np.flatnonzero(is_used).tolist()]
        sources = {number: self.sources[number] for number in np.unique(rows["source"]).tolist()}
        return Sites(rows, forms, sources, self.genotypes)


class Slice(NamedTuple):
    """Consecutive records of one contig in one file. No position is split between two slices."""

    contig: str
    first: int
    last: int
    """The positions of its first and last records."""

    begin: int
    end: int | None
    """Where it lies, in the file's own terms."""

    size: int
    """Its share of the file's bytes, as if the file were compressed."""

    detail: str
    """For the file's own use. A VCF names the record before; PLINK keeps the chromosome's code."""


class VariantFile(Protocol):
    """It holds no open file and no list of samples, so that it is cheap to send to a worker."""

    path: Path
    expansion: int
    """About how many times larger it is than a compressed file. Sizes count in compressed bytes."""

    @property
    def files(self) -> list[Path]:
        """Every file that it reads."""

    def read_samples(self) -> list[str]: ...

    def slices(self, size: int, reference: Reference, scratch: Path) -> list[Slice]:
        """Cover the file with slices of about `size` bytes. It may write the file `scratch`."""

    def lacking(self, contig: str) -> Int64Array:
        """The columns of people who are known to have no copy of a contig."""

    def first_reaching(self, contig: str, position: int) -> int:
        """A position before which no record reaches as far as `position`."""

    def read(self, part: Slice, columns: Int64Array | None, low: int, high: int) -> Iterator[Sites]:
        """The slice's records from position `low` up to `high`, in order.

        `columns` gives each column's sample in the cohort. Without it, no genotypes are read.
        """


def out_of_order(where: str) -> UsageError:
    return UsageError(
        f"{where}: the records are out of order. Sort them with `bcftools sort`, and give each "
        "contig once in a file."
    )


def join(parts: Sequence[Sites]) -> Sites:
    """Records of one contig in order of position, from parts that may overlap."""
    numbers: dict[Form, int] = {}
    rows, genotypes, size = [], [], 0
    for part in parts:
        own = part.rows.copy()
        renumbered = [numbers.setdefault(form, len(numbers)) for form in part.forms]
        own["form"] = np.array(renumbered, np.int64)[own["form"]]
        firsts = offsets_of(own["count"])
        if len(own) and (np.diff(own["first"]) == own["count"][:-1]).all():
            genotypes.append(part.genotypes[own["first"][0] :][: firsts[-1]])
        else:
            genotypes.append(part.genotypes[runs(own["first"], own["count"])])
        own["first"], size = size + firsts[:-1], size + firsts[-1]
        rows.append(own)
    sources = {number: name for part in parts for number, name in part.sources.items()}
    joined = Sites(np.concatenate(rows), list(numbers), sources, buffers.concatenate(genotypes))
    if len(sources) > 1 or (np.diff(joined.rows["position"]) < 0).any():
        joined.rows = joined.rows[_merged_order(joined)]
    return joined


def _merged_order(sites: Sites) -> Int64Array:
    """Where files share a position, SNVs go first: after a deletion there, they would be lost."""
    order = np.lexsort([sites.rows["source"], sites.rows["position"]])
    positions, sources, forms = (sites.rows[name][order] for name in ("position", "source", "form"))
    shared = positions[1:][(np.diff(positions) == 0) & (np.diff(sources) != 0)]
    is_snv = np.array([all(len(each) == 1 for each in (f.ref, *f.alts)) for f in sites.forms], bool)
    goes_later = ~is_snv[forms] & np.isin(positions, shared)
    merged: Int64Array = order[np.lexsort([goes_later, positions])]
    return merged


def merge(streams: Sequence[Iterator[Sites]]) -> Iterator[Sites]:
    """The records of some files in one order, in chunks that split no position."""
    reached = dict.fromkeys(range(len(streams)), -1)
    held: list[Sites] = []
    while reached:
        number = min(reached, key=reached.__getitem__)
        if (added := next(streams[number], None)) is None:
            del reached[number]
        else:
            reached[number] = int(added.rows["position"][-1])
            held.append(added)
        if held and min(reached.values(), default=0) >= 0:
            sites = join(held)
            count = _settled_count(sites, min(reached.values())) if reached else len(sites.rows)
            held = [sites.take(slice(count, None))]
            if count:
                ready = sites.take(slice(count))
                _mark_repeats(ready)
                yield ready


def _settled_count(sites: Sites, reached: int) -> int:
    """How many records can be passed on while those from position `reached` may still come."""
    positions = sites.rows["position"]
    count = int(positions.searchsorted(reached))
    spans = np.array([len(form.ref) for form in sites.forms])[sites.rows["form"][:count]]
    ends = np.maximum.accumulate(positions[:count] + np.where(spans <= SHORT_REF, spans, 1))
    clear = np.flatnonzero(ends <= np.append(positions[1:count], reached)[:count])
    if len(clear):  # the last record that no REF reaches past
        return int(clear[-1]) + 1
    return count if count > CHUNK_SITES else 0


def _mark_repeats(sites: Sites) -> None:
    """Flag each record that repeats an earlier one. In two different files, that is an error."""
    rows = sites.rows
    tied = np.flatnonzero(np.diff(rows["position"]) == 0)
    tied = np.union1d(tied, tied + 1)
    tied = tied[np.lexsort([rows["form"][tied], rows["position"][tied]])]
    is_same = (np.diff(rows["position"][tied]) == 0) & (np.diff(rows["form"][tied]) == 0)
    for first, again in zip(tied[:-1][is_same], tied[1:][is_same], strict=True):
        if rows["source"][first] != rows["source"][again] and sites.form(first).alts:
            raise UsageError(
                f"{sites.place(again)}: {sites.sources[rows['source'][first]]} has this record "
                "too. Give each record once."
            )
        rows["flags"][again] |= REPEATED
