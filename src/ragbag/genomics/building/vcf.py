"""Reads VCF and BCF files in chunks of bounded size."""

from __future__ import annotations

import codecs
import contextlib
import functools
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from ragbag.cpus import usable_cpus
from ragbag.errors import CorruptFileError, UsageError, import_extra, place
from ragbag.genomics.building.alleles import Sites, is_deletion
from ragbag.genomics.inputs.arguments import (
    MAX_LINE,
    ContigNames,
    PathLike,
    existing_file,
    sample_numbers,
    some,
)
from ragbag.genomics.kernels.calls import LEFT_OUT, NO_COPY
from ragbag.genomics.store.report import Report
from ragbag.schema.dtypes import Array

CHUNK_GENOTYPES = 2**21
CHUNK_RECORDS = 2**14
MAX_THREADS = 4
REWRITTEN_BYTES = 32 * 2**20

_COMPANIONS = (".tbi", ".csi", ".gzi", ".idx", ".md5")
_ALLOWS_LEADING_MARKS = re.compile(rb"##fileformat=VCFv4\.[4-9]")
_LEADING_MARK = re.compile(rb"\t[|/]")
_NUMBER = re.compile(r"-?([0-9]{1,18})(\.0)?")
_GZIP_START = b"\x1f\x8b"
_BGZF_START = b"\x1f\x8b\x08\x04"
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def variant_files(variants: PathLike | Iterable[PathLike]) -> list[Path]:
    """One file, several, or those that match a pattern."""
    if isinstance(variants, str | os.PathLike):
        path = Path(variants).expanduser()
        folder = glob.escape(str(path.parent)) if path.parent.is_dir() else path.parent
        found = [] if path.exists() else sorted(glob.glob(f"{folder}/{path.name}"))  # noqa: PTH207
        variants = [file for file in found if not file.endswith(_COMPANIONS)] or [variants]
    files = [existing_file(file, "VCF or BCF file") for file in variants]
    if not files:
        raise UsageError("no VCF or BCF file was given.")
    for file in files:
        if not file.is_file():
            raise UsageError(f"{place(file)} is a pipe, but it must be read twice. Give a file.")
    return files


@contextlib.contextmanager
def open_variants(path: Path, samples: list[str] | None = None) -> Iterator[Any]:
    cyvcf2 = import_extra("cyvcf2", "genomics")
    try:
        _check_ends(path)
        file = cyvcf2.VCF(str(path), samples=samples, threads=min(usable_cpus(), MAX_THREADS))
        file.samples  # noqa: B018 (names that are not text fail here)
    except Exception as error:  # cyvcf2 raises nothing more exact
        raise CorruptFileError(f"{place(path)}: cannot read it as VCF or BCF ({error}).") from error
    with contextlib.closing(file):
        yield file


def _check_ends(path: Path) -> None:
    """htslib names neither fault, and only warns of a file that is cut between two blocks."""
    with path.open("rb") as file:
        start = file.read(len(_BGZF_START))
        if start.startswith(codecs.BOM_UTF8):
            raise ValueError("it starts with a byte order mark: save it as UTF-8 without one")
        if start == _BGZF_START:
            file.seek(-len(_BGZF_END), os.SEEK_END)
            if file.read() != _BGZF_END:
                raise EOFError("it is cut short: copy or download it again")


def records_of(
    path: Path, samples: list[str] | None, calls_of: Callable[[Any], Any] = lambda record: None
) -> Iterator[tuple[str, int, int, str, list[str], tuple[int, ...], Any]]:
    """Each record's contig, start, end, REF, ALTs, symbolic deletions and calls."""
    found = None
    with open_variants(path, samples) as file, _open_bytes(path) as text:
        try:
            version = text.readline(MAX_LINE)
            has_marks = _ALLOWS_LEADING_MARKS.match(version)
            for record in _without_leading_marks(version, text, samples) if has_marks else file:
                start, end = record.start, record.end
                if end <= start and not record.CHROM.strip():  # htslib lets one blank line pass
                    continue
                if end <= start:  # htslib accepts a line that stops before REF; cyvcf2 would crash
                    raise EOFError("the line has no REF")
                alts = record.ALT
                deletions = _deletions(record) if "<" in "".join(alts) else ()
                found = record.CHROM, start, end, record.REF, alts, deletions, calls_of(record)
                yield found
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
                raise
            where = f"after {found[0]!r} position {found[1] + 1}" if found else "at its start"
            raise CorruptFileError(
                f"{place(path)}, {where}: a record is malformed or blank."
            ) from error


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_START)) == _GZIP_START
    opener: Any = igzip.open if is_compressed else open
    return opener(path, "rb")


def _without_leading_marks(version: bytes, text: Any, samples: list[str] | None) -> Iterator[Any]:
    """The records of a VCF 4.4 file, where `0|1` may be written `|0|1`.

    cyvcf2 cannot parse that, so it gets rewritten parts of the file. Nothing is lost: of two
    copies, the second one's phase settles the first one's.
    """
    header = bytearray(version)
    for line in text:
        header += line
        if line.startswith(b"#CHROM"):
            break
    while lines := text.read(REWRITTEN_BYTES) + text.readline():
        with tempfile.NamedTemporaryFile(suffix=".vcf") as part:
            part.writelines([header, _LEADING_MARK.sub(b"\t", lines)])
            part.flush()
            with open_variants(Path(part.name), samples) as file:
                yield from file


def _deletions(record: Any) -> tuple[int, ...]:
    """The bases that each `<DEL>` deletes. Only some versions of htslib count SVLEN in the end."""
    alts = record.ALT
    if not any(map(is_deletion, alts)):
        return ()
    to_end = max(record.end, *_info_sizes(record, "END")) - record.start - 1
    sizes = _info_sizes(record, "SVLEN")
    if len(alts) == 1 or len(sizes) != len(alts):  # otherwise END is only the longest allele's
        sizes = [max(to_end, *sizes)] * len(alts)
    return tuple((size or to_end) * is_deletion(alt) for alt, size in zip(alts, sizes, strict=True))


def _info_sizes(record: Any, key: str) -> list[int]:
    """An INFO field's numbers without their signs, and 0 for each that is missing."""
    value = record.INFO.get(key)  # text, unless the header declares it
    words = map(str, value) if isinstance(value, tuple) else str(value).split(",")
    return [int(number[1]) if (number := _NUMBER.fullmatch(word)) else 0 for word in words]


class Variants:
    """The records of some files, as one sorted run for each contig."""

    def __init__(
        self, paths: list[Path], samples: PathLike | Iterable[str] | None, *, pass_only: bool
    ) -> None:
        self._paths, self._pass_only = paths, pass_only
        self._is_subset = samples is not None
        self.samples: list[str] = []
        self.record_count: int | None = 0
        """Known if every file has an index."""
        for path in paths:
            with open_variants(path) as file:
                self._check_samples(path, file.samples, samples)
                is_indexed = any(Path(f"{path}.{kind}").exists() for kind in ("csi", "tbi"))
                count, self.record_count = self.record_count, None
                if is_indexed and count is not None:
                    with contextlib.suppress(ValueError):  # only the progress bar needs it
                        self.record_count = count + file.num_records

    def _check_samples(
        self, path: Path, names: list[str], wanted: PathLike | Iterable[str] | None
    ) -> None:
        if not names:
            raise UsageError(f"{place(path)}: it lists sites but has no samples' genotypes.")
        if not self.samples:
            self.samples = [names[n] for n in sample_numbers(wanted, names, place(path))]
        odd = set(self.samples) - set(names) if wanted is not None else {*names} ^ {*self.samples}
        if odd:
            raise UsageError(
                f"{place(path)} and {place(self._paths[0])} differ in their samples: "
                f"{some(sorted(odd))}. Choose the ones that they share with samples=."
            )

    def chunks(self, contigs: ContigNames, report: Report) -> Iterator[tuple[Sites, Array]]:
        """Sites with their int16 genotypes, `(records, samples, 3)`. No position is split."""
        size = max(1, min(CHUNK_RECORDS, CHUNK_GENOTYPES // len(self.samples)))
        seen: set[int] = set()
        is_repeated, current, previous = False, -1, -1
        for path in self._paths:
            sites, name = Sites("", -1), None
            rows: list[Array] = []
            for chrom, position, end, ref, alts, deletions, row in self._records(path, report):
                if chrom != name or (len(rows) >= size and position != previous):
                    if rows:
                        yield sites, np.array(rows)
                    name = chrom
                    where = f"{place(path)}, {name!r}"
                    contig = contigs.number(name, f"{where} position {position + 1}")
                    sites, rows = Sites(where, contig), []
                    if contig != current:
                        is_repeated, current, previous = contig in seen, contig, -1
                        seen.add(contig)
                if is_repeated or position < previous:
                    raise UsageError(
                        f"{sites.where} position {position + 1}: the records are out of "
                        "order. Sort them with `bcftools sort`, and give each contig once."
                    )
                previous = position
                sites.add(position, end, ref, alts, deletions)
                rows.append(row)
            if rows:
                yield sites, np.array(rows)

    def _records(self, path: Path, report: Report) -> Iterator[tuple[Any, ...]]:
        # cyvcf2 hands the names to htslib with commas between them, and ^ would negate them.
        is_plain = not any("," in each or each.startswith("^") for each in self.samples)
        subset = self.samples if is_plain and self._is_subset else None
        with open_variants(path, subset) as file:
            names = file.samples
        order = np.array(sample_numbers(self.samples, names, place(path)))
        columns = slice(None) if names == self.samples else order
        return records_of(path, subset, functools.partial(self._genotypes, columns, report))

    def _genotypes(self, columns: Any, report: Report, record: Any) -> Array:
        """A record that is left out keeps its row, as it counts among those at its position."""
        report.records += 1
        is_failing = record.FILTER is not None
        if is_failing and self._pass_only:
            report.filtered += 1
            return np.full((len(self.samples), 3), LEFT_OUT, np.int16)
        try:
            row: Array = record.genotype.array()[columns]
        except Exception:
            if "GT" in record.FORMAT or not record.FORMAT:
                raise
            report.without_genotypes += 1
            return np.full((len(self.samples), 3), LEFT_OUT, np.int16)
        report.not_passing += is_failing
        if row.shape[1] == 2:
            row = row.take((0, 0, 1), axis=1)
            row[:, 1] = NO_COPY
        elif row.shape[1] > 3:
            report.extra_copies += int((row[:, 2:-1] != NO_COPY).sum())
            row = row.take((0, 1, -1), axis=1)
        return row
