"""What each allele of a VCF record does to the reference."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple, TypeAlias

import numpy as np

from ragbag.batch.ragged import offsets_of, row_holding, runs
from ragbag.errors import UsageError
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.calls import (
    APPLIED,
    CALL,
    IGNORED,
    MISSING,
    SNV,
    STAR,
    UNSUPPORTED,
)
from ragbag.genomics.store.reference import Reference
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

Effect: TypeAlias = tuple[int, bool, int, bytes]
"""An allele's kind, whether its first base is only an anchor, the bases it replaces, by what."""

_BASES = re.compile("[ACGTNRYKMSWBDHV]+")
_ANY_OTHER = ("<*>", "<NON_REF>", "<X>")
_UPPER = 0xDF
_IS_AMBIGUOUS = np.isin(np.arange(256), list(b"RYKMSWBDHV"))


class Form(NamedTuple):
    """A record apart from its place."""

    span: int
    opens_contig: bool
    ref: str
    alts: tuple[str, ...]
    deletions: tuple[int, ...]
    """The bases that each ALT deletes if it is a `<DEL>`. Empty in a record with no such allele."""

    @property
    def is_reference_block(self) -> bool:
        return all(alt in _ANY_OTHER for alt in self.alts)

    @property
    def reach(self) -> int:
        """The bases that its calls can touch. The END of a translocation is on another contig."""
        if self.is_reference_block:
            return self.span
        return max(len(self.ref), 1 + max(self.deletions, default=0))

    @property
    def leaves_ref_open(self) -> bool:
        """Callers of structural variants write N for the base before an allele such as `<DEL>`."""
        if self.ref.upper() != "N" or not self.alts:
            return False
        return not any(_BASES.fullmatch(alt.upper()) for alt in self.alts)


class Sites:
    """Records of one contig, in order. Most share their form with many others."""

    def __init__(self, where: str, contig: int) -> None:
        self.where, self.contig = where, contig
        self.positions: list[int] = []
        self.form_numbers: list[int] = []
        self.forms: list[Form] = []
        self._numbers: dict[tuple[object, ...], int] = {}

    def add(
        self, position: int, end: int, ref: str, alts: list[str], deletions: tuple[int, ...] = ()
    ) -> None:
        form = end - position, position == 0, ref, tuple(alts), deletions
        number = self._numbers.get(form)
        if number is None:
            number = self._numbers[form] = len(self.forms)
            self.forms.append(Form(*form))
        self.positions.append(position)
        self.form_numbers.append(number)

    def form(self, record: int) -> Form:
        return self.forms[self.form_numbers[record]]

    def place(self, record: int) -> str:
        return f"{self.where} position {self.positions[record] + 1}"


@dataclasses.dataclass
class Alleles:
    """A call for every allele of some records. The one for REF stands for a missing call."""

    calls: Array
    firsts: Int64Array
    """Where each record's calls begin, and then their number."""

    effects: list[Effect]
    effect_numbers: Int64Array
    """Which effect each call has."""

    bases: Array
    """The memory that the calls point into."""


def list_alleles(sites: Sites) -> Alleles:
    by_form = [_effects(form) for form in sites.forms]
    effects = [effect for each in by_form for effect in each]
    form_starts = offsets_of([len(each) for each in by_form])
    forms, positions = np.array(sites.form_numbers), np.array(sites.positions)
    counts = np.diff(form_starts)[forms]
    firsts, numbers = offsets_of(counts), runs(form_starts[forms], counts)

    kinds, anchors, spans, alts = zip(*effects, strict=True)
    bases = np.frombuffer(b"".join(alts) + b"N", np.uint8)
    offsets = offsets_of(list(map(len, alts)))
    calls = np.empty(len(numbers), CALL)
    calls["position"] = np.repeat(positions, counts)
    calls["start"] = calls["position"] + np.array(anchors)[numbers]
    calls["end"] = calls["start"] + np.array(spans)[numbers]
    calls["bases"], calls["size"] = address_of(bases) + offsets[numbers], np.diff(offsets)[numbers]
    calls["kind"] = np.array(kinds)[numbers]
    calls["allele"] = numbers - np.repeat(form_starts[forms], counts)
    calls["rank"] = np.repeat(np.arange(len(forms)) - positions.searchsorted(positions), counts)
    return Alleles(calls, firsts, effects, numbers, bases)


def is_deletion(alt: str) -> bool:
    return alt.upper().startswith(("<DEL>", "<DEL:"))


def _effects(form: Form) -> list[Effect]:
    missing = (MISSING, False, max(form.span, 1) if form.is_reference_block else 1, b"")
    return [missing, *(_effect(form, number) for number in range(len(form.alts)))]


def _effect(form: Form, number: int) -> Effect:
    ref, alt = form.ref.upper(), form.alts[number].upper()
    if not _BASES.fullmatch(alt):
        deleted = form.deletions[number] if form.deletions else form.span - 1
        if is_deletion(alt) and deleted > 0:
            return APPLIED, True, deleted, b""
        kind = STAR if alt == "*" else IGNORED if alt in _ANY_OTHER else UNSUPPORTED
        return kind, False, 1, b""
    if len(ref) == len(alt):
        changes = sum(map(str.__ne__, ref, alt))
        return APPLIED + SNV * (changes == 1), False, len(ref), alt.encode()
    prefix, suffix = _shared_start(ref, alt), _shared_start(ref[::-1], alt[::-1])
    if prefix and prefix + suffix >= min(len(ref), len(alt)):
        return APPLIED, True, len(ref) - 1, alt[1:].encode()
    if form.opens_contig and ref.endswith(alt):  # with no base before it, its anchor comes last
        return APPLIED, False, len(ref) - len(alt), b""
    return APPLIED, False, len(ref), alt.encode()


def _shared_start(one: str, other: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def check_ref(sites: Sites, reference: Reference, *, is_extract: bool = False) -> None:
    """Raise unless each REF is what the reference has. An extract is N where it has nothing."""
    refs = [form.ref.encode() for form in sites.forms]
    offsets, forms = offsets_of(list(map(len, refs))), np.array(sites.form_numbers)
    sizes = np.diff(offsets)[forms]
    written = np.frombuffer(b"".join(refs), np.uint8)[runs(offsets[forms], sizes)] & _UPPER
    positions = runs(np.array(sites.positions), sizes)
    found = reference.bases_at(sites.contig, positions) & _UPPER
    # VCF has no ambiguity codes: it writes one of their bases, or N.
    differs = (written != found) & ~_IS_AMBIGUOUS[found]
    is_open = np.array([form.leaves_ref_open for form in sites.forms])[forms]
    differs &= ~is_open.repeat(sizes) | (found == 0)
    if is_extract:
        differs &= (found != 0) & (found != ord("N")) | (positions < 0)
    last = reference.rows[sites.contig]["contig_end"]
    if differs.any():
        starts = offsets_of(sizes)
        record = row_holding(starts, int(differs.argmax()))
        there = found[starts[record] : starts[record + 1]].tobytes().strip(b"\0").decode("latin-1")
        instead = f"has {there[:40]!r}" if there else f"has positions 1 to {last} only"
        raise UsageError(
            f"{sites.place(record)}: REF is {sites.form(record).ref[:40]!r}, but the reference "
            f"{instead}. Use the assembly that the variants were called against."
        )
    ends = np.array([form.reach for form in sites.forms])[forms] + sites.positions
    if ends.max() > (MAX_POSITION if is_extract else last):
        where = sites.place(ends.argmax())
        raise UsageError(f"{where}: its END or SVLEN reaches past the contig's end, {last}.")
