"""From the paths that a user gives to the variant files that they stand for."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, PathLike, matching_files
from ragbag.genomics.variant_files.sites import Sites, VariantFile
from ragbag.genomics.variant_files.vcf import VcfFile
from ragbag.genomics.variant_files.vcf_chunks import Chunk
from ragbag.schema.dtypes import Int64Array

_INDEXES = (".tbi", ".csi", ".gzi", ".idx", ".md5", ".pgi")
_PLINK_COMPANIONS = (".pvar", ".pvar.zst", ".pvar.gz", ".psam", ".bim", ".fam", ".log")
_PLINK_SUFFIXES = (".pgen", ".bed")


def variant_paths(variants: PathLike | Iterable[PathLike]) -> list[Path]:
    """One file, several, or those that match a pattern, without the files that go with them."""
    given = matching_files(variants, "variant file")
    paths = [path for path in given if not path.name.endswith(_INDEXES + _PLINK_COMPANIONS)]
    paths = paths or given
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{place(path)} is a pipe, but it must be read twice. Give a file.")
    path, count = collections.Counter(path.resolve() for path in paths).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{place(path)} is given twice.")
    return paths


def open_variant_file(path: Path) -> VariantFile:
    if path.suffix not in _PLINK_SUFFIXES:
        return VcfFile(path)
    from ragbag.genomics.variant_files.plink import PlinkFile  # its imports are slow

    return PlinkFile(path)


def read_sites(
    variants: PathLike | Iterable[PathLike], contigs: ContigNames
) -> Iterator[tuple[Chunk, list[tuple[int, Int64Array, Sites]]]]:
    """Chunks of VCF or BCF files, sorted or not; each with its contigs, their rows and sites."""
    for source, path in enumerate(variant_paths(variants)):
        for chunk in VcfFile(path).read_sites():
            parts, chunk.sites.rows["source"] = [], source
            for number, name in enumerate(chunk.contigs):
                rows = np.flatnonzero(chunk.contig_numbers == number)
                chunk.sites.sources = {source: f"{place(path)}, {name!r}"}
                sites = chunk.sites.take(rows)
                parts.append((contigs.number(name, sites.place(0)), rows, sites))
            yield chunk, parts
