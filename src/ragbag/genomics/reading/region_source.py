"""What `open` and `transcripts` share: record `region * samples + sample`, and its labels."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike, sample_numbers
from ragbag.genomics.inputs.regions import RegionTable
from ragbag.genomics.inputs.tables import is_text
from ragbag.genomics.reading.anchors import random_bits
from ragbag.genomics.reading.genome import Genome
from ragbag.genomics.reading.sequences import SequenceOptions
from ragbag.genomics.reading.targets import TargetArray
from ragbag.genomics.store.cohort import Store
from ragbag.schema import Schema, Tensor, Text
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Change, Facts, Origin, Request

SEQUENCE = "sequence"
"""The field that stands in for "haplotypes" where there is no cohort."""

_FOR_A_COHORT = {
    "samples": None,
    "haplotypes": "both",
    "reference": False,
    "snvs_only": False,
    "missing": "reference",
    "haploid": "copy",
    "align_tracks": False,
}


def refuse_cohort_options(genome: Genome, **options: Any) -> None:
    for name, value in options.items():
        default = _FOR_A_COHORT[name]
        is_default = value is None if default is None else value == default
        if not is_default and not isinstance(genome, Store):
            raise UsageError(
                f"{name}= needs a cohort, but {place(genome.path)} is only a reference. Make a "
                "store with rb.genomics.build."
            )


def by_name(given: Any, default: str) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {} if given is None else {default: given}


class RegionSource(Origin):
    """A subclass makes the sequences. A genome with no cohort counts as one unnamed sample."""

    def __init__(
        self,
        genome: Genome,
        regions: RegionTable,
        samples: PathLike | Iterable[str] | None,
        form: SequenceOptions,
        *,
        marks_haploid: bool,
    ) -> None:
        self.genome, self.regions, self.format = genome, regions, form
        self.store = store = genome if isinstance(genome, Store) else None
        chosen = sample_numbers(samples, store.samples, place(store.path)) if store else [0]
        self.samples: Int64Array = np.array(chosen)
        """The chosen samples' numbers in the store."""
        self._targets: dict[str, TargetArray] = {}
        self._marks_haploid = marks_haploid
        self._picks_haplotype = store is not None and form.copies == 1
        self._is_held_out = self._skips_own_fields = False

    def __getstate__(self) -> dict[str, Any]:
        derived = "_rows", "_metadata"
        return {name: value for name, value in vars(self).items() if name not in derived}

    def held_out(self) -> Self:
        """The same records, which read the same in every epoch."""
        fixed = copy.copy(self)
        fixed._is_held_out = True
        return fixed

    def rebuilt(self, change: Change) -> Self:
        """To read a column or a target of every record, no sequence need be made."""
        costly = self._own_schema().keys() - self._labels_schema().keys()
        if change.names is None or not costly.isdisjoint(change.names):
            return self
        narrow = copy.copy(self)
        narrow._skips_own_fields = True
        return narrow

    @property
    def sample_names(self) -> list[str] | None:
        if self.store is None:
            return None
        return [self.store.samples[number] for number in self.samples.tolist()]

    def add_target(self, name: str, values: Any) -> None:
        self._targets[self._new_name(name)] = self._new_target(name, values)

    def _new_target(self, name: str, values: Any) -> TargetArray:
        return TargetArray(
            name, values, self.regions, self.genome.reference.contigs, self.sample_names
        )

    def _own_schema(self) -> Schema:
        """The fields of `_read_own`."""
        raise NotImplementedError

    def _labels_schema(self) -> Schema:
        return dict.fromkeys(["region", "sample"] if self.store else ["region"], Tensor("int64"))

    def _new_name(self, name: str) -> str:
        if name in self._own_schema() or name in self._targets:
            raise UsageError(f"{place(field=name)}: two fields would have this name. Rename one.")
        return name

    @cached_property
    def _columns(self) -> dict[str, Array]:
        """The region table's other columns. One whose name is taken gets another."""
        taken, columns = {*self._own_schema(), *self._targets}, self.regions.columns
        return {f"{name}_column" if name in taken else name: columns[name] for name in columns}

    @property
    def schema(self) -> Schema:
        columns = {
            name: Text() if is_text(values) else Tensor(values.dtype, values.shape[1:])
            for name, values in self._columns.items()
        }
        targets = {name: target.field for name, target in self._targets.items()}
        own = self._labels_schema() if self._skips_own_fields else self._own_schema()
        return own | targets | columns

    def _is_random(self) -> bool:
        return self._picks_haplotype

    @property
    def facts(self) -> Facts:
        is_random = self._is_random() and not self._is_held_out
        return Facts(self.fingerprint, metadata=self.metadata, is_random=is_random)

    def metadata(self) -> dict[str, Any]:
        return {name: value.copy() for name, value in self._metadata.items()}

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        """Kept, as a training loop may look up every batch's names in it."""
        contigs, rows = self.genome.reference.contigs.names, self.regions.rows.tolist()
        found: dict[str, Any] = {
            "regions": [(contigs[c], *span, "+-"[minus]) for c, *span, minus in rows]
        }
        if self.store:
            found |= {"samples": self.sample_names, "report": dataclasses.asdict(self.store.report)}
        if named := {name: each.columns for name, each in self._targets.items() if each.columns}:
            found["targets"] = named
        return found

    def __len__(self) -> int:
        return len(self.regions) * len(self.samples)

    def fingerprint(self) -> str:
        facts = self.genome.checksum.encode() + self.regions.rows.tobytes() + self.samples.tobytes()
        return hashlib.sha256(facts).hexdigest()

    def where(self, index: int, field: str | None = None) -> str:
        return place(self.genome.path, index, field)

    def read(self, request: Request) -> list[Batch]:
        regions, samples = np.divmod(request.indices, len(self.samples))
        bits = None
        if self._is_random():
            seed, epoch = (0, 0) if self._is_held_out else (request.seed, request.epoch)
            bits = random_bits(seed, epoch, request.indices)
        labels = {"region": regions, "sample": samples} if self.store else {"region": regions}
        batch = labels if self._skips_own_fields else self._read_own(regions, samples, labels, bits)
        for name, target in self._targets.items():
            batch[name] = target.read(regions, samples)
        for name, values in self._columns.items():
            batch[name] = values[regions].tolist() if is_text(values) else values[regions]
        return request.split_and_pad(batch)

    def _read_own(
        self, regions: Int64Array, samples: Int64Array, labels: Batch, bits: Int64Array | None
    ) -> Batch:
        """The sequences, the `labels` and what follows a window. `bits` make random choices."""
        raise NotImplementedError

    def _pick_haplotypes(
        self, rows: Array, starts: Int64Array, ends: Int64Array, bits: Int64Array
    ) -> Int64Array:
        """One haplotype for each row's range: the first, if the second is to count as absent."""
        picked = bits & 1
        if self.store and self._marks_haploid:
            picked[self.store.is_haploid(rows, starts, ends)] = 0
        return picked

    def _find_calls(self, rows: Array, contigs: Array, copies: int) -> tuple[Array, Int64Array]:
        assert self.store is not None
        found = self.store.find_calls(rows, copies)
        # One haplotype at random, or the mean, is made only of copies that the person has.
        marks_haploid = self._marks_haploid and self.format.haplotypes == "both"
        if not (marks_haploid or self.store.coverage.absent):
            return found
        lacks = self.store.lacks_contig(contigs, rows["haplotype"] // 2)
        if not (marks_haploid or lacks.any()):
            return found
        return self.store.add_absences(
            rows, copies, found, lacks_contig=lacks, marks_haploid=marks_haploid
        )
