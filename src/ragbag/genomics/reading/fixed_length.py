"""The source behind `open`: a window of one length for each region, rebuilt when it is read."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike
from ragbag.genomics.inputs.regions import RegionTable
from ragbag.genomics.reading import genotypes
from ragbag.genomics.reading.anchors import place_windows
from ragbag.genomics.reading.genome import Genome
from ragbag.genomics.reading.region_source import SEQUENCE, RegionSource
from ragbag.genomics.reading.sequences import SequenceOptions, no_calls
from ragbag.genomics.reading.targets import Along, Profile
from ragbag.genomics.reading.track_files import ContigMatcher, TrackFiles
from ragbag.genomics.reading.tracks import DecodedTracks, Tracks
from ragbag.schema import Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array


class FixedLengthSource(RegionSource):
    def __init__(
        self,
        genome: Genome,
        regions: RegionTable,
        samples: PathLike | Iterable[str] | None,
        form: SequenceOptions,
        *,
        anchor: str,
        jitter: int,
        reverse_complement: bool,
        aligns_tracks: bool,
        marks_haploid: bool,
    ) -> None:
        super().__init__(genome, regions, samples, form, marks_haploid=marks_haploid)
        self._anchor, self._jitter, self._flips = anchor, jitter, reverse_complement
        self._aligns_tracks = aligns_tracks
        self._profiles: dict[str, Profile] = {}
        self._tracks: dict[str, TrackFiles | DecodedTracks] = {}

    @cached_property
    def _rows(self) -> Array:
        rows = place_windows(self.regions, self.genome.rows, self._anchor, self.format.length)
        return self.store.with_blocks(rows) if self.store else rows

    def reach(self) -> tuple[Array, Int64Array, Int64Array]:
        """The contig, start and end of all that each region's windows can cover."""
        starts = self._rows["anchor"] - self._rows["left"] - self._jitter
        return self.regions.rows["contig"], starts, starts + self.format.length + 2 * self._jitter

    def add_target(self, name: str, values: Any) -> None:
        if isinstance(values, Along):
            target = self._new_target(self._new_name(name), values.values)
            self._profiles[name] = Profile(
                name, target, values.pairs, self.format.length, self._jitter
            )
        else:
            super().add_target(name, values)

    def add_track(self, name: str, given: Any, matcher: ContigMatcher) -> None:
        self._new_name(name)
        if not isinstance(given, Tracks):
            self._tracks[name] = TrackFiles(name, given, self.sample_names, matcher)
        elif self._aligns_tracks:
            raise UsageError(
                f"{place(field=name)}: Tracks lie along the reference. To follow indels with "
                "align_tracks, give each BigWig file as a track of its own."
            )
        else:
            reference, length = self.genome.reference, self.format.length
            self._tracks[name] = DecodedTracks(
                name, given, reference, matcher, self.reach(), length
            )

    def _is_random(self) -> bool:
        return bool(self._jitter or self._flips or self._picks_haplotype)

    def _own_schema(self) -> Schema:
        form = self.format
        schema = genotypes.SCHEMA if form.encoding == "genotypes" else form.schema
        schema = self._named(schema) | self._labels_schema()
        if self._jitter:
            schema["shift"] = Tensor("int64")
        if self._flips:
            schema["flipped"] = Tensor("bool")
        if self._picks_haplotype:
            schema["haplotype"] = Tensor("int64")
        schema |= {name: profile.field for name, profile in self._profiles.items()}
        both = (2,) if self._aligns_tracks and form.copies == 2 else ()
        for name, track in self._tracks.items():
            by_base = Tensor("float32", (*both, form.length))
            schema[name] = track.field if isinstance(track, DecodedTracks) else by_base
        return schema

    def _named(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.store:
            return fields
        return {SEQUENCE if name == "haplotypes" else name: each for name, each in fields.items()}

    def _read_own(
        self, regions: Int64Array, samples: Int64Array, labels: Batch, bits: Int64Array | None
    ) -> Batch:
        rows, contigs = self._rows.take(regions), self.regions.rows["contig"][regions]
        rows["haplotype"] = 2 * self.samples[samples]
        drawn = {} if bits is None else self._draw(bits, rows)
        batch = self._named(self._sequences(rows, contigs)) | labels | drawn
        for name, profile in self._profiles.items():
            batch[name] = profile.read(regions, samples, drawn.get("shift"), rows["is_reversed"])
        for name, track in self._tracks.items():
            if isinstance(track, DecodedTracks):
                batch[name] = track.read(contigs, rows)
            elif self._aligns_tracks:
                batch[name] = track.read_aligned(contigs, samples, batch["coordinates"])
            else:
                batch[name] = track.read(contigs, samples, rows, self.format.length)
        return batch

    def _draw(self, bits: Int64Array, rows: Array) -> Batch:
        """Make each row's random choices, and say what they were.

        Bit 0 picks the haplotype, bit 1 flips the window, and the others shift it.
        """
        drawn, moves = {}, not self._is_held_out
        if self._jitter:
            drawn["shift"] = ((bits >> 2) % (2 * self._jitter + 1) - self._jitter) * moves
            rows["anchor"] += drawn["shift"]
        if self._flips:
            drawn["flipped"] = (bits & 2).astype(np.bool_) & moves
            rows["is_reversed"] ^= drawn["flipped"]
        if self._picks_haplotype:
            starts = rows["anchor"] - rows["left"]
            drawn["haplotype"] = self._pick_haplotypes(rows, starts, starts + rows["length"], bits)
            rows["haplotype"] += drawn["haplotype"]
        return drawn

    def _sequences(self, rows: Array, contigs: Array) -> Batch:
        form, reference = self.format, self.genome.reference
        if self.store is None:
            return form.render(reference, rows, no_calls)
        if form.encoding == "genotypes":
            options = {"snvs_only": form.snvs_only, "marks_haploid": self._marks_haploid}
            return genotypes.read_genotypes(self.store, rows, form.length, **options)
        return form.render(
            reference, rows, lambda part: self._find_calls(rows[part], contigs[part], form.copies)
        )
