"""The source behind `open`: record `region * samples + sample` is rebuilt when it is read."""

from __future__ import annotations

import dataclasses
import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.errors import place
from ragbag.genomics.reading import genotypes
from ragbag.genomics.reading.sequences import Format
from ragbag.genomics.reading.targets import Table, Track
from ragbag.genomics.reading.windows import place_windows, random_bits
from ragbag.genomics.store.cohort import Store
from ragbag.schema import Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Facts, Origin, Request


@dataclasses.dataclass(eq=False)
class Genomes(Origin):
    store: Store
    regions: Array
    samples: Int64Array
    """The chosen samples' numbers in the store."""

    format: Format
    anchor: str
    jitter: int
    reverse_complement: bool
    marks_haploid: bool
    tables: dict[str, Table]
    tracks: dict[str, Track]
    aligns_tracks: bool

    def __post_init__(self) -> None:
        self.is_random = bool(self.jitter or self.reverse_complement or self.format.copies == 1)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_rows", "_metadata"
        return {name: value for name, value in vars(self).items() if name not in derived}

    @cached_property
    def _rows(self) -> Array:
        rows = place_windows(self.regions, self.store.rows, self.anchor, self.format.length)
        return self.store.locate(rows)

    @property
    def own_schema(self) -> Schema:
        """The fields other than targets and tracks."""
        schema = genotypes.SCHEMA if self.format.encoding == "genotypes" else self.format.schema
        schema = schema | {"region": Tensor("int64"), "sample": Tensor("int64")}
        if self.jitter:
            schema["shift"] = Tensor("int64")
        if self.reverse_complement:
            schema["flipped"] = Tensor("bool")
        if self.format.copies == 1:
            schema["haplotype"] = Tensor("int64")
        return schema

    @property
    def schema(self) -> Schema:
        schema = self.own_schema | {name: table.field for name, table in self.tables.items()}
        both = (2,) if self.aligns_tracks and self.format.copies == 2 else ()
        return schema | dict.fromkeys(self.tracks, Tensor("float32", (*both, self.format.length)))

    @property
    def facts(self) -> Facts:
        return Facts(self.fingerprint, metadata=self.metadata, is_random=self.is_random)

    def metadata(self) -> dict[str, Any]:
        return {name: value.copy() for name, value in self._metadata.items()}

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        """Kept, as a training loop may look up every batch's names in it."""
        contigs = self.store.reference.contigs.names
        return {
            "samples": [self.store.samples[number] for number in self.samples.tolist()],
            "regions": [
                (contigs[c], *span, "+-"[minus]) for c, *span, minus in self.regions.tolist()
            ],
            "report": dataclasses.asdict(self.store.report),
        }

    def __len__(self) -> int:
        return len(self.regions) * len(self.samples)

    def fingerprint(self) -> str:
        facts = self.store.checksum.encode() + self.regions.tobytes() + self.samples.tobytes()
        return hashlib.sha256(facts).hexdigest()

    def where(self, index: int, field: str | None = None) -> str:
        return place(self.store.path, index, field)

    def read(self, request: Request) -> list[Batch]:
        regions, samples = np.divmod(request.indices, len(self.samples))
        rows = self._rows.take(regions)
        rows["haplotype"] = 2 * self.samples[samples]
        drawn = self._draw(request, rows) if self.is_random else {}
        batch = self._sequences(rows) | {"region": regions, "sample": samples} | drawn
        for name, table in self.tables.items():
            batch[name] = table.read(regions, samples)
        for name, track in self.tracks.items():
            contigs = self.regions["contig"][regions]
            if self.aligns_tracks:
                batch[name] = track.read_aligned(contigs, samples, batch["coordinates"])
            else:
                batch[name] = track.read(contigs, samples, rows, self.format.length)
        return request.split_and_pad(batch)

    def _draw(self, request: Request, rows: Array) -> Batch:
        """Make each row's random choices, and say what they were."""
        bits, drawn = random_bits(request.seed, request.epoch, request.indices), {}
        if self.jitter:
            drawn["shift"] = (bits >> 2) % (2 * self.jitter + 1) - self.jitter
            rows["anchor"] += drawn["shift"]
        if self.reverse_complement:
            drawn["flipped"] = (bits & 2).astype(bool)
            rows["is_reversed"] ^= drawn["flipped"]
        if self.format.copies == 1:
            drawn["haplotype"] = bits & 1
            rows["haplotype"] += drawn["haplotype"]
        return drawn

    def _sequences(self, rows: Array) -> Batch:
        store, form = self.store, self.format
        if form.encoding == "genotypes":
            return genotypes.read_genotypes(
                store, rows, form.length, snvs_only=form.snvs_only, marks_haploid=self.marks_haploid
            )

        def find_calls(part: slice) -> tuple[Array, Int64Array]:
            found = store.find_calls(rows[part], form.copies, form.length)
            if self.marks_haploid:
                return store.add_absences(rows[part], form.copies, form.length, *found)
            return found

        return form.render(store.reference, rows, find_calls)
