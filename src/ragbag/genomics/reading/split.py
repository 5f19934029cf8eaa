"""`split`: training and test sets that share no person, no region, or neither."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ragbag.dataset.dataset import Dataset
from ragbag.dataset.views import View
from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import PathLike, sample_numbers, some
from ragbag.genomics.reading.region_source import RegionSource
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Facts


class Grid(View):
    """Some regions of some samples, in memory that grows with their sum and not their product."""

    def __init__(self, genomes: RegionSource, regions: Int64Array, samples: Int64Array) -> None:
        super().__init__(genomes)
        self.genomes, self.regions, self.samples = genomes, regions, samples

    def __len__(self) -> int:
        return len(self.regions) * len(self.samples)

    def translate(self, indices: Int64Array) -> Int64Array:
        regions, samples = np.divmod(indices, len(self.samples))
        found: Int64Array = (
            self.regions[regions] * len(self.genomes.samples) + self.samples[samples]
        )
        return found

    @property
    def facts(self) -> Facts:
        return self.inner.facts.replace(fingerprint=self._fingerprint)

    def _fingerprint(self) -> str:
        chosen = b"/".join([self.regions.tobytes(), self.samples.tobytes()])
        return hashlib.sha256(self.genomes.fingerprint().encode() + chosen).hexdigest()


def split(
    dataset: Dataset,
    *,
    samples: float | PathLike | Iterable[str] | None = None,
    contigs: str | Iterable[str] | None = None,
    regions: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> tuple[Dataset, Dataset]:
    """The records to train on, and those held out, which are never jittered or flipped.

    If both people and regions are held out, the second set has only those people at those regions,
    and the first has neither. `region` and `sample` keep their numbers in both.

    Args:
        dataset: what `open`, `transcripts` or `split` gave.
        samples: the people to hold out, or the share of them to draw.
        contigs: the contigs to hold out.
        regions: columns of the region table, each with the value or values to hold out, such as
            `{"fold": ["fold3", "fold4"]}`. A region is held out if any of them has it.
        seed: seeds the draw of samples.

    Examples:
        >>> ds = rb.genomics.open("cohort", [("chr1", 0, 4), ("chr1", 8, 12)])
        >>> train, test = rb.genomics.split(ds, samples=["bob"])
        >>> train["sample"].tolist(), test["sample"].tolist()
        ([0, 0], [1, 1])
    """
    grid = dataset.source
    if isinstance(grid, RegionSource):
        grid = Grid(grid, np.arange(len(grid.regions)), np.arange(len(grid.samples)))
    if not isinstance(grid, Grid):
        raise UsageError(
            "split what rb.genomics.open, transcripts or split gave, before any map or select."
        )
    if samples is None and contigs is None and regions is None:
        raise UsageError("say what to hold out, with samples=, contigs= or regions=.")
    genomes = grid.genomes
    places, people = (grid.regions,) * 2, (grid.samples,) * 2
    if contigs is not None or regions is not None:
        is_held = _is_held_region(genomes, contigs, regions or {})[grid.regions]
        places = _divide(grid.regions, is_held, "regions")
    if samples is not None:
        if (everyone := genomes.sample_names) is None:
            raise UsageError("a reference alone has no samples. Hold out contigs= or regions=.")
        names = [everyone[number] for number in grid.samples.tolist()]
        is_held = np.zeros(len(names), bool)
        if isinstance(samples, float | int | np.number):
            if not 0 < samples < 1:
                raise UsageError(f"the share of samples must be between 0 and 1, not {samples}.")
            # By a hash of the name, a person's side depends little on who else is there.
            digests = [hashlib.sha256(f"{seed} {name}".encode()).hexdigest() for name in names]
            is_held[np.argsort(digests)[: max(1, round(samples * len(names)))]] = True
        else:
            is_held[sample_numbers(samples, names, "the dataset")] = True
        people = _divide(grid.samples, is_held, "samples")
    kept = Dataset(Grid(genomes, places[0], people[0]))
    return kept, Dataset(Grid(genomes.held_out(), places[1], people[1]))


def _is_held_region(genomes: RegionSource, contigs: Any, by_column: Mapping[str, Any]) -> Array:
    table, known = genomes.regions, genomes.genome.reference.contigs
    numbers = [known.number(str(name), "contigs") for name in _listed(contigs)]
    is_held: Array = np.isin(table.rows["contig"], numbers)
    if not isinstance(by_column, Mapping):
        raise UsageError(f'regions must be a dict such as {{"fold": "test"}}, not {by_column!r}.')
    for name, wanted in by_column.items():
        if name not in table.columns or table.columns[name].ndim > 1:
            raise UsageError(
                f"the regions have no column {name!r}. They have {some(table.columns) or 'none'}."
            )
        values = table.columns[name].tolist()
        present, chosen = dict.fromkeys(values), set(_listed(wanted))
        if unknown := chosen.difference(present):
            raise UsageError(
                f"no region's {name!r} is {unknown.pop()!r}. They have {some(map(str, present))}."
            )
        is_held |= [value in chosen for value in values]
    return is_held


def _listed(given: Any) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    return [] if given is None else [given] if is_one else list(given)


def _divide(numbers: Int64Array, is_held: Array, what: str) -> tuple[Int64Array, Int64Array]:
    if is_held.all() or not is_held.any():
        raise UsageError(
            f"this would hold out {is_held.sum()} of {len(numbers)} {what}, leaving one set empty."
        )
    return numbers[~is_held], numbers[is_held]
