"""`variants`: a window of the reference around each variant, without it and with it."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import row_holding, runs
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError, place
from ragbag.genomics.building.alleles import NO_SEQUENCE, Alleles, list_alleles
from ragbag.genomics.inputs.arguments import PathLike, choice
from ragbag.genomics.kernels.calls import CALL, KIND, UNSUPPORTED
from ragbag.genomics.reading.anchors import window_length
from ragbag.genomics.reading.genome import Genome, open_genome
from ragbag.genomics.reading.sequences import LETTER_OPTIONS, SequenceOptions
from ragbag.genomics.variant_files.opening import read_sites
from ragbag.genomics.variant_files.sites import Sites
from ragbag.kernels.memory import address_of
from ragbag.schema import Schema, Tensor, Text
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Change, Facts, Origin, Request

_CALL_MEMBERS = ("position", "start", "end", "size", "kind")
VARIANT = np.dtype(
    [(name, "i4") for name in ("contig", *_CALL_MEMBERS)] + [("bases", "i8"), ("record", "i8")]
)
"""A smaller form of a CALL. `bases` is an offset among all the ALTs' bases."""


def variants(
    reference: PathLike,
    sites: PathLike | Iterable[PathLike],
    length: int,
    *,
    symbolic: str = "error",
    **options: Any,
) -> Dataset:
    """A record for each ALT, in the files' order: "ref", "alt", "id", "contig" and "position".

    Both windows have the variant's first base at `length // 2`. The position counts from 0.

    Args:
        reference: a FASTA file, or a store's folder.
        sites: a VCF or BCF file, a list of them, or a pattern. Genotypes are not read.
        length: the bases in each window.
        symbolic: for alleles that give no sequence, such as `<INS>`: "error" or "skip".
        options: as for `open`: `encoding`, `dtype`, `channels`, `alphabet`, `unknown`, `soft_mask`.

    Examples:
        >>> record = rb.genomics.variants("ref.fa", "cohort.vcf", 3, encoding="bytes")[0]
        >>> bytes(record["ref"]), bytes(record["alt"])
        (b'ACG', b'AGG')
    """
    skips = bool(choice("symbolic", symbolic, ("error", "skip")))
    form = SequenceOptions.from_options(
        window_length(length, None), options, LETTER_OPTIONS, "variants"
    )
    genome = open_genome(reference)
    tables, ids, bases = [np.zeros(0, VARIANT)], [], bytearray()
    records = 0
    for chunk, parts in read_sites(sites, genome.reference.contigs):
        own = []
        for contig, rows, part in parts:
            alleles = list_alleles(part, genome.reference, contig)
            if not skips:
                _refuse_unsupported(alleles, part)
            own.append(_list_alts(alleles, records + rows, bases, form.length))
        table = np.concatenate(own)
        tables.append(table[table["record"].argsort(kind="stable")])
        ids.append(chunk.ids)
        records += len(chunk.ids)
    table = np.concatenate(tables)
    if (is_skipped := table["kind"] & KIND == UNSUPPORTED).any():
        warnings.warn(f"{is_skipped.sum()} ALTs give no sequence, and were left out.", stacklevel=2)
        table = table[~is_skipped]
    if not len(table):
        raise UsageError(f"{place(sites)}: there is no ALT to read.")
    letters = np.frombuffer(bytes(bases) + b"N", np.uint8)
    return Dataset(VariantSource(genome, table, pa.concat_arrays(ids), letters, form))


def _refuse_unsupported(alleles: Alleles, sites: Sites) -> None:
    if (is_unsupported := alleles.calls["kind"] & KIND == UNSUPPORTED).any():
        call = int(is_unsupported.argmax())
        row = row_holding(alleles.firsts, call)
        alt = sites.form(row).alts[alleles.calls["allele"][call] - 1]
        raise UsageError(
            f"{sites.place(row)}: the allele {alt[:40]!r} {NO_SEQUENCE}. To leave such alleles "
            'out, pass symbolic="skip".'
        )


def _list_alts(alleles: Alleles, records: Int64Array, bases: bytearray, length: int) -> Array:
    """A VARIANT for each ALT. Those of their bases that a window can show are added to `bases`."""
    memory, counts = alleles.load_bases(length), alleles.counts - 1
    calls = alleles.calls[runs(alleles.firsts[:-1] + 1, counts)]
    table = np.empty(len(calls), VARIANT)
    for name in _CALL_MEMBERS:
        table[name] = calls[name]
    table["contig"], table["record"] = alleles.contig, records.repeat(counts)
    table["bases"] = calls["bases"] - address_of(memory) + len(bases)
    bases += memory.data
    return table


class VariantSource(Origin):
    def __init__(
        self, genome: Genome, table: Array, ids: Any, bases: Array, form: SequenceOptions
    ) -> None:
        self._genome, self._table, self._ids, self._bases = genome, table, ids, bases
        self._format = dataclasses.replace(form, haplotypes="random", reference=True)
        self._window_fields = {"ref": "reference", "alt": "haplotypes"}
        """Our name for each window, with the name that `render` gives it."""

    @property
    def schema(self) -> Schema:
        windows = {name: self._format.schema[own] for name, own in self._window_fields.items()}
        return windows | {"id": Text(), "contig": Text(), "position": Tensor("int64")}

    def rebuilt(self, change: Change) -> Self:
        if change.names is None or not self._window_fields.keys().isdisjoint(change.names):
            return self
        narrow = copy.copy(self)
        narrow._window_fields = {}
        return narrow

    @property
    def facts(self) -> Facts:
        return Facts(self._fingerprint)

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(self._genome.checksum.encode())
        for array in (self._table, self._bases):
            digest.update(array.view(np.uint8).data)
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._table)

    def read(self, request: Request) -> list[Batch]:
        chosen, contigs = self._table[request.indices], self._genome.reference.contigs.names
        windows = self._windows(chosen) if self._window_fields else {}
        batch = {name: windows[own] for name, own in self._window_fields.items()}
        ids = (self._ids[record].as_py() for record in chosen["record"].tolist())
        batch["id"] = [each.decode(errors="replace") or "." for each in ids]
        batch["contig"] = [contigs[number] for number in chosen["contig"].tolist()]
        batch["position"] = chosen["position"].astype(np.int64)
        return request.split_and_pad(batch)

    def _windows(self, chosen: Array) -> Batch:
        reference, length = self._genome.reference, self._format.length
        rows = reference.rows[chosen["contig"]]
        rows["anchor"], rows["left"], rows["length"] = chosen["position"], length // 2, length

        def find_calls(part: slice) -> tuple[Array, Int64Array]:
            calls = np.zeros(part.stop - part.start, CALL)
            for name in _CALL_MEMBERS:
                calls[name] = chosen[name][part]
            calls["bases"] = address_of(self._bases) + chosen["bases"][part]
            return calls, np.arange(len(calls) + 1)

        return self._format.render(reference, rows, find_calls)
