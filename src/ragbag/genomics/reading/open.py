"""`open`: a genome and some regions, as a Dataset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import PathLike, choice
from ragbag.genomics.inputs.limits import MAX_LENGTH
from ragbag.genomics.inputs.regions import Regions, read_regions
from ragbag.genomics.reading.anchors import ANCHORS, window_length
from ragbag.genomics.reading.fixed_length import FixedLengthSource
from ragbag.genomics.reading.genome import open_genome, warn_of_unknown_places
from ragbag.genomics.reading.labels import split_phenotypes
from ragbag.genomics.reading.region_source import by_name, refuse_cohort_options
from ragbag.genomics.reading.sequences import SequenceOptions
from ragbag.genomics.reading.track_files import ContigMatcher
from ragbag.genomics.store.cohort import Store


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
    """DNA at each region: a reference's "sequence", or each sample's "haplotypes".

    In a cohort, record `region * len(samples) + sample` is that sample at that region.

    Args:
        path: a FASTA file, or a store that `build` made.
        regions: a BED, narrowPeak or CSV file, a data frame, or rows of `(contig, start, end)`
            with an optional strand. A table's other columns become fields.
        length: the bases in every window; by default, the regions' own.
        samples: names in the order wanted, or a file with one a line.
        encoding: "onehot", "tokens", "bytes" or, in a cohort, "genotypes".
        anchor: which position of the region keeps its place in the window when indels shift the
            rest. It is "start", "center", "end", "tss" or "summit".
        jitter: move each window by up to this many bases either way.
        dtype: of one-hot values and tokens; uint8, or float32 if values are fractions.
        channels: "last" or "first", for the one-hot axis.
        alphabet: the order of channels and tokens.
        unknown: the value of every one-hot channel of an N.
        haplotypes: "both", one at "random", or their "mean".
        reference: add the same window with no variants.
        coordinates: add each base's position in the reference.
        reverse_complement: reverse-complement half of the records, at random.
        snvs_only: apply only the alleles that change one base.
        missing: a missing call reads as the "reference", or as "N".
        haploid: a haploid sample's second haplotype is a "copy" of the first, or "N".
        soft_mask: the reference's lower case becomes "upper" or "N"; or "keep" it, in bytes.
        targets: an array or `.npy` file by region and sample, a table with labels, or `Along`;
            or a dict of them by name.
        tracks: `Tracks` or a BigWig file; or a dict by name of those, or of a file for each sample.
        align_tracks: have each BigWig file follow the haplotype's indels.

    Examples:
        >>> ds = rb.genomics.open("cohort", [("chr1", 0, 4)], encoding="bytes")
        >>> [bytes(each) for each in ds[0]["haplotypes"]]
        [b'AGGT', b'ACGT']
    """
    genome = open_genome(path)
    calls: dict[str, Any] = {"reference": reference, "snvs_only": snvs_only, "missing": missing}
    others = {"samples": samples, "haploid": haploid, "align_tracks": align_tracks}
    refuse_cohort_options(genome, haplotypes=haplotypes, **calls, **others)
    table = read_regions(regions, genome.reference.contigs)
    choice("anchor", anchor, ANCHORS)
    if encoding == "genotypes" and not isinstance(genome, Store):
        raise UsageError('a reference alone has no "genotypes".')
    if encoding == "genotypes" and (reverse_complement or align_tracks):
        raise UsageError('reverse_complement and align_tracks need a sequence, not "genotypes".')
    form = SequenceOptions(
        window_length(length, table),
        encoding,
        dtype=dtype,
        channels=channels,
        alphabet=alphabet,
        unknown=unknown,
        haplotypes=haplotypes if isinstance(genome, Store) else "random",
        coordinates=coordinates or align_tracks,
        soft_mask=soft_mask,
        **calls,
    )
    source = FixedLengthSource(
        genome,
        table,
        samples,
        form,
        anchor=anchor,
        jitter=whole_number("jitter", jitter, 0, MAX_LENGTH),
        reverse_complement=bool(reverse_complement),
        aligns_tracks=align_tracks,
        marks_haploid=bool(choice("haploid", haploid, ("copy", "N"))),
    )
    warn_of_unknown_places(genome, *source.reach())
    targets, tracks = by_name(targets, "target"), by_name(tracks, "track")
    if isinstance(genome, Store):
        source.regions, values = split_phenotypes(table, genome.samples, source.sample_names or ())
        if values is not None and "target" not in targets:
            source.add_target("phenotype" if "target" in tracks else "target", values)
    for name, values in targets.items():
        source.add_target(name, values)
    matcher = ContigMatcher(genome.reference, np.unique(table.rows["contig"]).tolist())
    for name, given in tracks.items():
        source.add_track(name, given, matcher)
    matcher.warn_of_missing_contigs()
    return Dataset(source)
