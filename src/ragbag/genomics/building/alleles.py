"""What each allele of a record does to the reference."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of, row_holding, runs
from ragbag.errors import UsageError
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.calls import (
    APPLIED,
    CALL,
    IGNORED,
    INVERTED,
    MISSING,
    SNV,
    STAR,
    UNSUPPORTED,
)
from ragbag.genomics.store.reference import Reference
from ragbag.genomics.variant_files import forms
from ragbag.genomics.variant_files.forms import Form
from ragbag.genomics.variant_files.sites import Sites
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

NO_SEQUENCE = (
    "gives no sequence (a deletion, inversion or tandem duplication needs an END or an SVLEN "
    "that lies within its contig)"
)

_BASES = re.compile("[ACGTNRYKMSWBDHV]+")
_DELETION = re.compile("<(DEL(:.*)?|CN0)>")
_INVERSION = re.compile("<INV(:.*)?>")
_TANDEM_DUPLICATION = re.compile("<DUP:TANDEM(:.*)?>")
_NO_CHANGE = (*forms.ANY_OTHER_ALLELE, "<CN1>")
_COMPLEMENT = bytes.maketrans(b"ACGTRYKMBVDHacgtrykmbvdh", b"TGCAYRMKVBHDtgcayrmkvbhd")


class Effect(NamedTuple):
    kind: int
    is_anchored: bool
    """Whether the first base of REF stays."""

    span: int
    """The bases that it replaces."""

    bases: bytes = b""
    copied: int = 0
    """In place of `bases`: this many of the reference's, from the first that it replaces."""


@dataclasses.dataclass
class Alleles:
    """A call for every allele of some records. The one for REF stands for a missing call."""

    reference: Reference
    contig: int
    calls: Array
    """They point to no bases until `load_bases`."""

    firsts: Int64Array
    """Where each record's calls begin, and then their number."""

    counts: Int64Array
    """Each record's REF and ALTs. Its missing calls with lengths of their own follow those."""

    effects: list[Effect]
    effect_numbers: Int64Array
    """Which effect each call has."""

    def bases(self, call: int, most: int = MAX_POSITION) -> bytes:
        """Of those that an allele copies from the reference, only the first `most`."""
        effect = self.effects[int(self.effect_numbers[call])]
        start, count = int(self.calls["start"][call]), min(effect.copied, most)
        if effect.kind & INVERTED:
            bases = self.reference.sequence(self.contig, start + effect.copied - count, count)
            return bases.translate(_COMPLEMENT)[::-1]
        return self.reference.sequence(self.contig, start, count) if count else effect.bases

    def load_bases(self, most: int = MAX_POSITION) -> Array:
        """Point the calls to their `bases`. Gives the memory that holds them, to be kept alive."""
        pieces, which = [effect.bases for effect in self.effects], self.effect_numbers.copy()
        is_copy = np.array([effect.copied > 0 for effect in self.effects])
        for call in np.flatnonzero(is_copy[which]).tolist():
            which[call] = len(pieces)
            pieces.append(self.bases(call, most))
        memory = np.frombuffer(b"".join(pieces) + b"N", np.uint8)
        self.calls["bases"] = address_of(memory) + offsets_of(list(map(len, pieces)))[which]
        return memory


def list_alleles(sites: Sites, reference: Reference, contig: int) -> Alleles:
    """Raises unless the records fit the reference."""
    _mark_edges(sites, int(reference.rows[contig]["contig_end"]))
    _check_ref(sites, reference, contig)
    by_form = [effects_of(form) for form in sites.forms]
    effects = [effect for each in by_form for effect in each]
    form_starts = offsets_of([len(each) for each in by_form])
    form_numbers, positions = sites.rows["form"], sites.rows["position"].clip(0)
    counts = np.diff(form_starts)[form_numbers]
    firsts, numbers = offsets_of(counts), runs(form_starts[form_numbers], counts)

    kinds, anchors, spans, bases, copied = zip(*effects, strict=True)
    calls = np.zeros(len(numbers), CALL)
    calls["position"] = np.repeat(positions, counts)
    calls["start"] = calls["position"] + np.array(anchors)[numbers]
    calls["end"] = calls["start"] + np.array(spans)[numbers]
    calls["size"] = np.add(list(map(len, bases)), copied)[numbers]
    calls["kind"] = np.array(kinds)[numbers]
    calls["allele"] = numbers - np.repeat(form_starts[form_numbers], counts)
    ranks = np.arange(len(positions)) - positions.searchsorted(positions)
    calls["rank"] = np.repeat(ranks, counts)

    last = reference.rows[contig]["contig_end"]
    reaches = calls["start"] + np.maximum(spans, copied)[numbers]
    is_too_long = reaches > (MAX_POSITION if reference.is_extract(contig) else last)
    if (is_block := is_too_long & (calls["kind"] == MISSING)).any():
        where = sites.place(row_holding(firsts, int(is_block.argmax())))
        raise UsageError(f"{where}: its END or LEN reaches past the contig's end, {last}.")
    if is_too_long.any():  # such an allele cannot be applied, which matters only if it is carried
        numbers[is_too_long] = len(effects)
        effects.append(Effect(UNSUPPORTED, False, 1))
        starts = calls["position"][is_too_long]
        calls["start"][is_too_long], calls["end"][is_too_long] = starts, starts + 1
        calls["size"][is_too_long], calls["kind"][is_too_long] = 0, UNSUPPORTED
    allele_counts = np.array([1 + len(form.alts) for form in sites.forms])[form_numbers]
    return Alleles(reference, contig, calls, firsts, allele_counts, effects, numbers)


def _mark_edges(sites: Sites, contig_end: int) -> None:
    """VCF puts a telomere at position 0, or one past the contig's last base."""
    positions = sites.rows["position"]
    for row in np.flatnonzero((positions <= 0) | (positions == contig_end)).tolist():
        form, position = sites.form(row), positions[row]
        if position == 0:
            sites.set_form(row, form._replace(edge=forms.AT_FIRST_BASE))
        elif position >= -1 and not _has_bases(form):
            edge = forms.BEFORE_CONTIG if position < 0 else forms.AFTER_CONTIG
            sites.set_form(row, form._replace(edge=edge))


def _has_bases(form: Form) -> bool:
    return any(_BASES.fullmatch(alt.upper()) for alt in form.alts)


@functools.lru_cache(maxsize=2**12)
def effects_of(form: Form) -> list[Effect]:
    """The effects of a missing call, of each ALT, and of the missing calls with a FORMAT/LEN."""
    is_outside = form.edge >= forms.BEFORE_CONTIG
    missing_span = 0 if is_outside else form.span if form.is_reference_block else 1
    return [
        Effect(MISSING, False, missing_span),
        *(_effect(form, number) for number in range(len(form.alts))),
        *(Effect(MISSING, False, span) for span in form.missing_spans),
    ]


def _effect(form: Form, number: int) -> Effect:
    ref, alt = form.ref.upper(), form.alts[number].upper()
    if not _BASES.fullmatch(alt):
        return _symbolic_effect(form, number, alt)
    if len(ref) == len(alt) or not ref:
        changes = sum(map(str.__ne__, ref, alt)) if ref else 1
        return Effect(APPLIED + SNV * (changes == 1), False, len(alt), alt.encode())
    prefix = _shared_start(ref, alt)
    shorter = min(len(ref), len(alt))
    if prefix == shorter or (prefix and prefix + _shared_start(ref[::-1], alt[::-1]) >= shorter):
        return Effect(APPLIED, True, len(ref) - 1, alt[1:].encode())
    if form.edge == forms.AT_FIRST_BASE and ref.endswith(alt):  # there, the anchor comes last
        return Effect(APPLIED, False, len(ref) - len(alt))
    return Effect(APPLIED, False, len(ref), alt.encode())


def _symbolic_effect(form: Form, number: int, alt: str) -> Effect:
    length = form.lengths[number] if form.lengths else form.span - 1
    is_anchored = form.edge != forms.BEFORE_CONTIG
    if length > 0 and form.edge != forms.AFTER_CONTIG:
        if _DELETION.fullmatch(alt):
            return Effect(APPLIED, is_anchored, length)
        if _INVERSION.fullmatch(alt):
            return Effect(APPLIED + INVERTED, is_anchored, length, copied=length)
        # Any other <DUP> says only that there is a further copy somewhere.
        claims_adjacency = alt == "<DUP>" and form.claims and "J" in form.claims[number]
        if _TANDEM_DUPLICATION.fullmatch(alt) or claims_adjacency:
            return Effect(APPLIED, is_anchored, 0, copied=length)
    if form.edge >= forms.BEFORE_CONTIG:
        return Effect(IGNORED, False, 0)
    return Effect(STAR if alt == "*" else IGNORED if alt in _NO_CHANGE else UNSUPPORTED, False, 1)


def _shared_start(one: str, other: str) -> int:
    if one.startswith(other) or other.startswith(one):
        return min(len(one), len(other))
    return next(at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


def _check_ref(sites: Sites, reference: Reference, contig: int) -> None:
    positions, numbers = sites.rows["position"], sites.rows["form"]
    refs = [_known_ref(form) for form in sites.forms]
    fits = reference.matches(contig, positions, refs, numbers)
    if not fits.all():
        row = int(fits.argmin())
        ref = sites.form(row).ref
        letters = reference.bases_at(contig, positions[row] + np.arange(min(len(ref) or 1, 40)))
        there = letters.tobytes().strip(b"\0").decode("latin-1").upper()
        last = reference.rows[contig]["contig_end"]
        instead = f"has {there!r}" if there else f"has positions 1 to {last} only"
        raise UsageError(
            f"{sites.place(row)}: REF is {ref[:40]!r}, but the reference {instead}. Use the "
            "assembly that the variants were called against."
        )


def _known_ref(form: Form) -> str:
    """REF, with a dot for a base that may be any."""
    if form.edge >= forms.BEFORE_CONTIG:
        return ""
    # Callers of structural variants write N for the base before an allele such as <DEL>.
    is_open = form.ref in ("N", "n") and form.alts and not _has_bases(form)
    return "." if is_open or not form.ref else form.ref
