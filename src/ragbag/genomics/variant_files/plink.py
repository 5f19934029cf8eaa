"""A PGEN or PLINK 1 file, whose genotypes pgenlib reads."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ragbag.batch import buffers
from ragbag.batch.ragged import offsets_of
from ragbag.errors import CorruptFileError, UsageError, import_extra, place
from ragbag.genomics.inputs.arguments import ContigNames, plain_contig_name
from ragbag.genomics.inputs.ranges import equal_runs
from ragbag.genomics.kernels import sites as kernels
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.store.reference import Reference
from ragbag.genomics.variant_files import sites as limits
from ragbag.genomics.variant_files.forms import Form, parse_form
from ragbag.genomics.variant_files.plink_tables import companion, read_people, read_variants
from ragbag.genomics.variant_files.sites import Sites, Slice, out_of_order
from ragbag.genomics.variant_files.vcf_chunks import distinct
from ragbag.kernels.memory import WORD, address_of
from ragbag.schema.dtypes import INT64, Array, Int64Array

PLINK_1_EXPANSION = 8
DENSE_GENOTYPES = 2**16
"""Read at a time, so that they are still in the CPU's cache when they are searched."""
SPARSE_SAMPLES = 8192
"""From this many samples on, it pays to ask pgenlib for a rare variant's carriers first."""

_CODES = {"23": "X", "24": "Y", "25": "X", "XY": "X", "PAR1": "X", "PAR2": "X", "26": "MT"}
_PSEUDOAUTOSOMAL = ("25", "XY", "PAR1", "PAR2")
_UNPLACED = "0"
_PLINK_1_MODE, _MODE_AT, _FLAGS_AT, _REF_IS_KNOWN = 1, 2, 11, 1
"""The top two bits of a PGEN file's flags say whether its REF alleles are only provisional."""


class PlinkFile:
    """See `VariantFile` for what the methods do. A slice's `begin` and `end` count variants."""

    def __init__(self, path: Path) -> None:
        import_extra("pgenlib", "genomics")
        tables = [(".pvar", ".pvar.zst", ".pvar.gz", ".bim"), (".psam", ".fam")]
        order = -1 if path.suffix == ".bed" else 1
        self._variants, self._people = (companion(path, *each[::order]) for each in tables)
        self.path, self.files = path, [path, self._variants, self._people]
        with path.open("rb") as file:
            header = file.read(_FLAGS_AT + 1).ljust(_FLAGS_AT + 1, b"\0")
        is_plink_1 = header[_MODE_AT] == _PLINK_1_MODE
        self.expansion = PLINK_1_EXPANSION if is_plink_1 else 1
        self._is_ref_known = not is_plink_1 and header[_FLAGS_AT] >> 6 == _REF_IS_KNOWN
        self._is_male = self._is_female = np.zeros(0, bool)
        self._readers: dict[int, tuple[Any, Any]] = {}
        """By process, as a forked one must not share a read position."""
        self._table = Path()
        """The variants as an Arrow file, from which each worker maps its own rows."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def read_samples(self) -> list[str]:
        names, self._is_male, self._is_female = read_people(self._people)
        return names

    def lacking(self, contig: str) -> Int64Array:
        is_y = plain_contig_name(contig) == "y"
        return np.flatnonzero(self._is_female if is_y else [])

    def first_reaching(self, contig: str, position: int) -> int:
        return -1

    def slices(self, size: int, reference: Reference, scratch: Path) -> list[Slice]:
        runs, positions = self._write_table(reference, scratch)
        self._table = scratch
        share = self.path.stat().st_size / self.expansion / max(len(positions), 1) or 1
        slices, seen = [], set()
        for (code, start), (_, stop) in itertools.pairwise([*runs, ("", len(positions))]):
            if code == _UNPLACED:
                warnings.warn(
                    f"{place(self._variants)}: {stop - start} variants on chromosome 0 have no "
                    "place in the genome, and were left out.",
                    stacklevel=2,
                )
                continue
            own = positions[start:stop]
            if code in seen or (np.diff(own) < 0).any():
                row = 0 if code in seen else int((np.diff(own) < 0).argmax()) + 1
                raise out_of_order(f"{place(self._variants)}, {code!r} position {own[row] + 1}")
            seen.add(code)
            cuts = np.unique(own.searchsorted(own[:: max(int(size / share), 1)])).tolist()
            name = _contig_name(code, reference.contigs)
            for a, b in itertools.pairwise([*cuts, len(own)]):
                span = int(own[a]), int(own[b - 1])
                slices.append(Slice(name, *span, start + a, start + b, int(share * (b - a)), code))
        return slices

    def _write_table(
        self, reference: Reference, path: Path
    ) -> tuple[list[tuple[str, int]], Int64Array]:
        """Gives each run of one chromosome's code with its first row, and every position."""
        names = ["position", "flags", "allele_count", "form"]
        types = [pa.int64(), pa.int64(), pa.int64(), pa.binary()]
        schema = pa.schema(list(zip(names, types, strict=True)))
        runs: list[tuple[str, int]] = []
        every_position, row = [np.zeros(0, np.int64)], 0
        choice = _RefChoice(self._variants, reference)
        with pa.ipc.new_file(str(path), schema) as out:
            for batch in read_variants(self._variants):
                positions, forms = batch["POS"].to_numpy() - 1, _form_texts(batch)
                flags = np.zeros(len(batch), np.int64)
                if "FILTER" in batch.schema.names:
                    filters, numbers = distinct(batch["FILTER"])
                    fails = np.array([each not in (b"PASS", b".") for each in filters])
                    flags += kernels.FAILS_FILTER * fails[numbers]
                codes, numbers = distinct(batch["CHROM"])
                for start, stop in equal_runs(numbers):
                    code = codes[numbers[start]].decode(errors="replace")
                    if not runs or runs[-1][0] != code:
                        runs.append((code, row + start))
                    if code != _UNPLACED and not self._is_ref_known:
                        swaps = choice.swaps(code, positions[start:stop], forms[start:stop])
                        flags[start:stop] += kernels.SWAPPED * swaps
                counts = pc.count_substring(batch["ALT"], ",").to_numpy().astype(np.int64) + 2
                out.write_batch(pa.record_batch([positions, flags, counts, forms], schema))
                every_position.append(positions)
                row += len(batch)
        choice.check()
        return runs, np.concatenate(every_position)

    def read(self, part: Slice, columns: Int64Array | None, low: int, high: int) -> Iterator[Sites]:
        table = _mapped(self._table)[part.begin : part.end]
        start, stop = table["position"].to_numpy().searchsorted([low, high]).tolist()
        reader = None if columns is None else _GenotypeReader(self, part, columns)
        while start < stop:
            (batch,) = table[start:stop][: limits.CHUNK_SITES].combine_chunks().to_batches()
            rows = np.zeros(len(batch), kernels.SITE)
            rows["position"], rows["flags"] = batch["position"], batch["flags"]
            sites = Sites(rows, [], {0: f"{place(self._variants)}, {part.detail!r}"})
            if reader:
                reader.fill(sites, part.begin + start)
            rows = sites.rows
            texts, rows["form"] = distinct(batch["form"][: len(rows)])
            sites.forms = [_form(text) for text in texts]
            if (is_swapped := rows["flags"] & kernels.SWAPPED != 0).any():
                rows["form"] += len(texts) * is_swapped
                sites.forms += [_swapped(form) for form in sites.forms]
                sites = sites.take(slice(None))
            start += len(rows)
            yield sites

    def haploids(self, part: Slice) -> Array | None:
        """Who has one copy of a chromosome. PLINK stores their genotypes as homozygous."""
        # By the reference's name for it: in cattle or dogs, chromosome 23 is not X.
        kind = plain_contig_name(part.contig)
        if kind not in ("x", "y", "m") or part.detail.removeprefix("chr") in _PSEUDOAUTOSOMAL:
            return None
        return self._is_male if kind == "x" else np.ones_like(self._is_male)

    def open_readers(self) -> tuple[Any, Any]:
        """One reader for all samples, and one whose samples change with each variant."""
        if os.getpid() not in self._readers:  # opening one reads the index of all of its variants
            reader = import_extra("pgenlib", "genomics").PgenReader
            counts = _mapped(self._table)["allele_count"].to_numpy()
            offsets = offsets_of(counts).view(np.uintp) if (counts > 2).any() else None
            arguments = os.fsencode(self.path), len(self._is_male), len(counts), None, offsets
            with _readable(self.path):
                self._readers[os.getpid()] = reader(*arguments), reader(*arguments)
        return self._readers[os.getpid()]


def _mapped(path: Path) -> Any:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CorruptFileError(
            f"{place(path)}: it is damaged, or the files beside it are not its own "
            f"({str(error)[:200]!r})."
        ) from error


class _GenotypeReader:
    def __init__(self, file: PlinkFile, part: Slice, columns: Int64Array) -> None:
        self._path, self._columns = file.path, columns
        self._every, self._few = file.open_readers()
        self._haploids = file.haploids(part)
        self._table = np.zeros(1, kernels.PARSE)
        self._step = max(DENSE_GENOTYPES // len(columns), 1)
        self._pairs = np.empty(2 * self._step * len(columns) + LINE, np.int32)
        self._phases = np.empty(self._step * len(columns), np.uint8)

    def fill(self, sites: Sites, first: int) -> None:
        """Read the sites' genotypes from variant `first` on, and drop those that find no room."""
        parse, samples = self._table[0], len(self._columns)
        sites.genotypes = buffers.empty((limits.CHUNK_GENOTYPES + self._step * samples,), INT64)
        parse["sites"], parse["genotypes"] = address_of(sites.rows), address_of(sites.genotypes)
        parse["site_count"] = parse["genotype_count"] = done = 0
        asks_for_carriers = samples >= SPARSE_SAMPLES and self._haploids is None
        is_swapped = (sites.rows["flags"] & kernels.SWAPPED).tolist()
        with _readable(self._path):
            while done < len(sites.rows) and parse["genotype_count"] < limits.CHUNK_GENOTYPES:
                count = 1 if asks_for_carriers else min(self._step, len(sites.rows) - done)
                may_be_sparse = asks_for_carriers and not is_swapped[done]
                if may_be_sparse and self._every.has_sparse(first + done):
                    self._read_carriers(first + done)
                else:
                    self._read(self._every, first + done, count, self._columns)
                done += count
        sites.rows = sites.rows[:done]

    def _read_carriers(self, variant: int) -> None:
        """pgenlib lists a rare variant's carriers without phases, so read those for just them."""
        carriers, _ = self._every.read_sparse8(variant)
        if len(carriers):
            self._few.change_sample_subset(carriers)
        self._read(self._few, variant, 1, self._columns[carriers])

    def _read(self, reader: Any, first: int, count: int, columns: Int64Array) -> None:
        parse, size = self._table[0], count * len(columns)
        if size:
            pairs, phases = self._pairs[: 2 * size], self._phases[:size]
            reader.read_alleles_and_phasepresent_range(
                first, first + count, pairs.reshape(count, -1), phases.reshape(count, -1)
            )
        parse["columns"], parse["samples"] = address_of(columns), len(columns)
        haploids = 0 if self._haploids is None else address_of(self._haploids)
        arrays = address_of(self._pairs), address_of(self._phases)
        kernels.list_allele_pairs(address_of(self._table), *arrays, count, haploids)


def _contig_name(code: str, contigs: ContigNames) -> str:
    return code if contigs.find(code) is not None else _CODES.get(code.removeprefix("chr"), code)


def _form_texts(batch: Any) -> Any:
    """Each variant's alleles, as the parsers of VCF files give them."""
    forms = pc.binary_join_element_wise(batch["REF"], batch["ALT"], b"\t")
    is_symbolic = pc.match_substring(batch["ALT"], "<")
    if "INFO" not in batch.schema.names or not is_symbolic.true_count:
        return forms
    some = batch.filter(is_symbolic).to_pylist()
    texts = [
        b"\t".join([row["REF"], row["ALT"], (row["POS"] - 1).to_bytes(WORD, "little", signed=True)])
        + row["INFO"]
        for row in some
    ]
    return pc.replace_with_mask(forms, is_symbolic, pa.array(texts, pa.binary()))


def _form(text: bytes) -> Form:
    form = parse_form(text)
    return form._replace(alts=()) if form.alts == ("0",) else form  # PLINK 1's missing allele


def _swapped(form: Form) -> Form:
    """If everyone has one allele that is not the reference's, the file has no REF at all."""
    ref = form.alts[0] if form.alts else ""
    return Form(ref, (form.ref,), len(ref) or 1)


class _RefChoice:
    """PLINK 1 may put either allele in REF's column. The reference says which one is REF."""

    def __init__(self, path: Path, reference: Reference) -> None:
        self._path, self._reference = path, reference
        self._has_swaps = False
        self._ambiguous = ""

    def swaps(self, code: str, positions: Int64Array, texts: Any) -> Array:
        reference, where = self._reference, f"{place(self._path)}, {code!r}"
        name = _contig_name(code, reference.contigs)
        contig = reference.contigs.number(name, f"{where} position {positions[0] + 1}")
        distinct_texts, numbers = distinct(texts)
        forms = [_form(text) for text in distinct_texts]
        fits = reference.matches(contig, positions, [form.ref for form in forms], numbers)
        others = [form.alts[0] if len(form.alts) == 1 else "?" for form in forms]
        other_fits = reference.matches(contig, positions, others, numbers)
        is_indel = np.array([len(f.ref) != len(o) for f, o in zip(forms, others, strict=True)])
        if not self._ambiguous and (both := fits & other_fits & is_indel[numbers]).any():
            self._ambiguous = f"{where} position {positions[both.argmax()] + 1}"
        is_alone = np.array([not form.alts and len(form.ref) == 1 for form in forms])
        swaps: Array = ~fits & (other_fits | is_alone[numbers])
        self._has_swaps |= bool((swaps & other_fits).any())
        return swaps

    def check(self) -> None:
        if self._has_swaps and self._ambiguous:
            raise UsageError(
                f"{self._ambiguous}: both alleles of this indel match the reference, and this file "
                "does not keep REF in one column, so it could be an insertion or a deletion. Set "
                "REF with `plink2 --ref-allele`, or drop the indels with `--snps-only`."
            )
