"""What each allele of a VCF record does to the reference."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch.ragged import offsets_of, runs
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

Form: TypeAlias = tuple[int, bool, str, *tuple[str, ...]]
"""A record apart from its place: the bases it spans, whether it opens its contig, REF and ALTs."""

Effect: TypeAlias = tuple[int, bool, int, bytes]
"""An allele's kind, whether its first base is only an anchor, the bases it replaces, by what."""

_BASES = re.compile("[ACGTNRYKMSWBDHV]+")
_ANY_OTHER = ("<*>", "<NON_REF>", "<X>")
_UPPER = 0xDF
_IS_AMBIGUOUS = np.isin(np.arange(256), list(b"RYKMSWBDHV"))


class Sites:
    """Records of one contig, in order. Most share their form with many others."""

    def __init__(self, where: str, contig: int) -> None:
        self.where, self.contig = where, contig
        self.positions: list[int] = []
        self.form_numbers: list[int] = []
        self.forms: dict[Form, int] = {}

    def add(self, position: int, end: int, ref: str, alts: list[str]) -> None:
        form: Any = (end - position, position == 0, ref, *alts)
        self.positions.append(position)
        self.form_numbers.append(self.forms.setdefault(form, len(self.forms)))

    def form(self, record: int) -> Form:
        return list(self.forms)[self.form_numbers[record]]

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


def _effects(form: Form) -> list[Effect]:
    span, opens_contig, ref, *alts = form
    is_reference_block = all(alt in _ANY_OTHER for alt in alts)
    missing = (MISSING, False, max(span, 1) if is_reference_block else 1, b"")
    return [missing, *(_effect(ref.upper(), alt.upper(), span, opens_contig) for alt in alts)]


def _effect(ref: str, alt: str, span: int, opens_contig: bool) -> Effect:
    if not _BASES.fullmatch(alt):
        if (alt == "<DEL>" or alt.startswith("<DEL:")) and span > 1:
            return APPLIED, True, span - 1, b""
        kind = STAR if alt == "*" else IGNORED if alt in _ANY_OTHER else UNSUPPORTED
        return kind, False, 1, b""
    if len(ref) == len(alt):
        changes = sum(map(str.__ne__, ref, alt))
        return APPLIED + SNV * (changes == 1), False, len(ref), alt.encode()
    prefix, suffix = _shared_start(ref, alt), _shared_start(ref[::-1], alt[::-1])
    if prefix and prefix + suffix >= min(len(ref), len(alt)):
        return APPLIED, True, len(ref) - 1, alt[1:].encode()
    if opens_contig and ref.endswith(alt):  # with no base before it, a deletion ends on its anchor
        return APPLIED, False, len(ref) - len(alt), b""
    return APPLIED, False, len(ref), alt.encode()


def _shared_start(one: str, other: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _leaves_ref_open(form: Form) -> bool:
    """Callers of structural variants write N for the base before an allele such as `<DEL>`."""
    _, _, ref, *alts = form
    return ref.upper() == "N" and bool(alts) and not any(_BASES.fullmatch(a.upper()) for a in alts)


def check_ref(sites: Sites, reference: Reference, *, is_extract: bool = False) -> None:
    """Raise unless each REF is what the reference has. An extract is N where it has nothing."""
    refs = [form[2].encode() for form in sites.forms]
    offsets, forms = offsets_of(list(map(len, refs))), np.array(sites.form_numbers)
    sizes = np.diff(offsets)[forms]
    written = np.frombuffer(b"".join(refs), np.uint8)[runs(offsets[forms], sizes)] & _UPPER
    positions = runs(np.array(sites.positions), sizes)
    found = reference.bases_at(sites.contig, positions) & _UPPER
    # VCF has no ambiguity codes: it writes one of their bases, or N.
    differs = (written != found) & ~_IS_AMBIGUOUS[found]
    differs &= ~np.array([*map(_leaves_ref_open, sites.forms)])[forms].repeat(sizes) | (found == 0)
    if is_extract:
        differs &= (found != 0) & (found != ord("N")) | (positions < 0)
    last = reference.rows[sites.contig]["contig_end"]
    if differs.any():
        starts = offsets_of(sizes)
        record = int(starts.searchsorted(differs.argmax(), "right")) - 1
        there = found[starts[record] : starts[record + 1]].tobytes().strip(b"\0").decode("latin-1")
        instead = f"has {there[:40]!r}" if there else f"has positions 1 to {last} only"
        raise UsageError(
            f"{sites.place(record)}: REF is {sites.form(record)[2][:40]!r}, but the reference "
            f"{instead}. Use the assembly that the variants were called against."
        )
    ends = np.array([form[0] for form in sites.forms])[forms] + sites.positions
    if ends.max() > (MAX_POSITION if is_extract else last):
        raise UsageError(f"{sites.place(ends.argmax())}: END lies past the contig's end, {last}.")
