"""A record's alleles apart from its place. Most records share their form with many others."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ragbag.kernels.memory import WORD

INSIDE, AT_FIRST_BASE, BEFORE_CONTIG, AFTER_CONTIG = range(4)
ANY_OTHER_ALLELE = ("<*>", "<NON_REF>", "<X>")
INFO_KEYS = ("END", "SVLEN", "SVCLAIM")

_NUMBER = re.compile(r"-?([0-9]{1,18})(\.0)?")


class Form(NamedTuple):
    ref: str
    alts: tuple[str, ...]
    span: int
    """The bases of REF, or those up to END."""

    lengths: tuple[int, ...] = ()
    """If an ALT is symbolic: for each, the bases after the first that END or SVLEN gives it."""

    claims: tuple[str, ...] = ()
    """SVCLAIM, for each ALT."""

    missing_spans: tuple[int, ...] = ()
    """The distinct values of FORMAT/LEN among the missing calls."""

    edge: int = INSIDE

    @property
    def is_reference_block(self) -> bool:
        return all(alt in ANY_OTHER_ALLELE for alt in self.alts)


def text_info(info: bytes) -> dict[str, list[str]]:
    pairs = (item.partition("=") for item in info.decode(errors="replace").split(";"))
    return {key: value.split(",") for key, _, value in pairs if key in INFO_KEYS}


def parse_form(
    text: bytes, parse_info: Callable[[bytes], Mapping[str, list[str]]] = text_info
) -> Form:
    """From the alleles as the parsers give them: see `TEXTS_PER_SITE`."""
    ref, alt, *rest = text.split(b"\t", 2)
    alts = () if alt in (b"", b".") else tuple(alt.decode(errors="replace").split(","))
    form = Form(ref.decode(errors="replace"), alts, len(ref))
    if not rest:
        return form
    position = int.from_bytes(rest[0][:WORD], "little", signed=True)
    info = parse_info(rest[0][WORD:])
    span = max([len(ref), *(end - position for end in _sizes(info, "END"))])
    sizes = _sizes(info, "SVLEN")
    if len(alts) > 1 and len(sizes) == len(alts):  # END is then only the longest allele's
        lengths = tuple(size or span - 1 for size in sizes)
    else:
        lengths = (max([span - 1, *sizes]),) * len(alts)
    claims = info.get("SVCLAIM", [])
    return form._replace(
        span=span, lengths=lengths, claims=tuple(claims) if len(claims) == len(alts) else ()
    )


def _sizes(info: Mapping[str, list[str]], key: str) -> list[int]:
    """An INFO field's numbers without their signs, and 0 for each that is missing."""
    numbers = map(_NUMBER.fullmatch, info.get(key, ()))
    return [int(number[1]) if number else 0 for number in numbers]
