"""`open`: a store, some regions and some samples, as a Dataset."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike, choice, sample_numbers
from ragbag.genomics.inputs.limits import MAX_LENGTH
from ragbag.genomics.inputs.regions import Regions, read_regions
from ragbag.genomics.reading.sequences import Format
from ragbag.genomics.reading.source import Genomes
from ragbag.genomics.reading.targets import Table, Track
from ragbag.genomics.reading.windows import ANCHORS, window_length
from ragbag.genomics.store.cohort import Store
from ragbag.schema.dtypes import Array


def open(
    path: PathLike,
    regions: Regions,
    length: int | None = None,
    samples: PathLike | Iterable[str] | None = None,
    encoding: str = "onehot",
    anchor: str = "start",
    jitter: int = 0,
    *,
    dtype: Any = None,
    channels: str = "last",
    alphabet: str = "ACGT",
    unknown: float = 0,
    haplotypes: str = "both",
    reference: bool = False,
    coordinates: bool = False,
    reverse_complement: bool = False,
    snvs_only: bool = False,
    missing: str = "reference",
    haploid: str = "copy",
    soft_mask: str = "upper",
    targets: Any = None,
    tracks: Any = None,
    align_tracks: bool = False,
) -> Dataset:
    """Each sample's DNA at each region: record `region * len(samples) + sample`.

    `regions` is a BED file or a list of `(contig, start, end)`, with an optional strand. Every
    window has `length` bases, and its `anchor` ("start", "center", "end" or "tss") stays put
    under indels. `encoding` is "onehot", "tokens", "bytes" or "genotypes". `targets` is an array
    indexed by region and sample, and `tracks` a BigWig file; a dict of either names several.
    docs/genomics.md describes every option.
    """
    store = Store(path)
    table = read_regions(regions, store.reference.contigs)
    _warn_of_empty_regions(table, store)
    numbers = sample_numbers(samples, store.samples, place(path))
    choice("anchor", anchor, ANCHORS)
    if encoding == "genotypes" and (reverse_complement or align_tracks):
        raise UsageError('reverse_complement and align_tracks need a sequence, not "genotypes".')
    form = Format(
        window_length(length, table),
        encoding,
        dtype=dtype,
        channels=channels,
        alphabet=alphabet,
        unknown=unknown,
        haplotypes=haplotypes,
        reference=reference,
        coordinates=coordinates or align_tracks,
        snvs_only=snvs_only,
        missing=missing,
        soft_mask=soft_mask,
    )
    names = [store.samples[number] for number in numbers]
    contigs = {n: store.reference.contigs.names[n] for n in np.unique(table["contig"]).tolist()}
    targets, tracks = _by_name(targets, "target"), _by_name(tracks, "track")
    source = Genomes(
        store,
        table,
        np.array(numbers),
        form,
        anchor,
        jitter=whole_number("jitter", jitter, 0, MAX_LENGTH),
        reverse_complement=reverse_complement,
        marks_haploid=bool(choice("haploid", haploid, ("copy", "N"))),
        tables={name: Table(name, given, len(table), names) for name, given in targets.items()},
        tracks={name: Track(name, given, names, contigs) for name, given in tracks.items()},
        aligns_tracks=align_tracks,
    )
    fields = [*source.own_schema, *targets, *tracks]
    for name in fields:
        if fields.count(name) > 1:
            raise UsageError(f"{place(field=name)}: two fields would have this name. Rename one.")
    return Dataset(source)


def _by_name(given: Any, default: str) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {} if given is None else {default: given}


def _warn_of_empty_regions(regions: Array, store: Store) -> None:
    beyond = np.flatnonzero(regions["start"] > store.rows["contig_end"][regions["contig"]])
    if len(beyond):
        warnings.warn(
            f"{len(beyond)} regions, of which region {beyond[0]} is the first, start beyond their "
            "contig's end and will read as N. Are they from another assembly?",
            stacklevel=3,
        )
