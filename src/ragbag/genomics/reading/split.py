"""`split`: training and test sets that share no person, no contig, or neither."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from ragbag.dataset.dataset import Dataset
from ragbag.dataset.views import View
from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import PathLike, sample_numbers
from ragbag.genomics.reading.source import Genomes
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Facts


class Grid(View):
    """Some regions of some samples, in memory that grows with their sum and not their product."""

    def __init__(self, genomes: Genomes, regions: Int64Array, samples: Int64Array) -> None:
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
    seed: int = 0,
) -> tuple[Dataset, Dataset]:
    """The records to train on, and those held out.

    `samples` names the people to hold out, or is the share of them to draw with `seed`. `contigs`
    names the contigs to hold out. Given both, the second set has only held-out people on held-out
    contigs, and the first has neither. `region` and `sample` keep their numbers in both.
    """
    grid = dataset.source
    if isinstance(grid, Genomes):
        grid = Grid(grid, np.arange(len(grid.regions)), np.arange(len(grid.samples)))
    if not isinstance(grid, Grid):
        raise UsageError("split what rb.genomics.open or split gave, before any map or select.")
    if samples is None and contigs is None:
        raise UsageError("say what to hold out, with samples=, contigs= or both.")
    genomes = grid.genomes
    regions, people = (grid.regions,) * 2, (grid.samples,) * 2
    if contigs is not None:
        known = genomes.store.reference.contigs
        names = [contigs] if isinstance(contigs, str) else contigs
        numbers = [known.number(str(name), "contigs") for name in names]
        is_held = np.isin(genomes.regions["contig"][grid.regions], numbers)
        regions = _divide(grid.regions, is_held, "regions")
    if samples is not None:
        names = [genomes.store.samples[number] for number in genomes.samples[grid.samples]]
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
    kept, held = (Dataset(Grid(genomes, *part)) for part in zip(regions, people, strict=True))
    return kept, held


def _divide(numbers: Int64Array, is_held: Array, what: str) -> tuple[Int64Array, Int64Array]:
    if is_held.all() or not is_held.any():
        raise UsageError(
            f"this would hold out {is_held.sum()} of {len(numbers)} {what}, leaving one set empty."
        )
    return numbers[~is_held], numbers[is_held]
