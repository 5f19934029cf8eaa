"""Packs calls into blocks that are small, yet give any one haplotype without reading the others.

An entry is an allele that somebody carries. A block's common entries are a bit each in one word
for each haplotype; as linked alleles travel together, few distinct words occur, and a dictionary
holds them. Its rare entries are a Rice-coded list for each haplotype. docs/genomics.md gives the
layout, and `kernels/blocks.py` reads it.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of, row_holding
from ragbag.genomics.kernels.blocks import ANCHORED, FIRST_HEAP_CODE
from ragbag.genomics.kernels.calls import APPLIED, MISSING, SNV
from ragbag.genomics.kernels.layout import FIELD_BITS
from ragbag.kernels.memory import WORD
from ragbag.schema.dtypes import Array, Int64Array

RARE_CALLS = 12
"""A block ends once the mean haplotype lists this many: a reader must step over them."""
MAX_ENTRIES = 2**14
COMMON_FREQUENCIES = (1 / 4, 1 / 10, 1 / 40)
"""Which of these makes an entry common is found by trial: strong linkage favours a low one."""
TRIAL_SHARE = 16
MIN_TRIAL_ENTRIES = 512


def describe(
    kind: int, allele: int, rank: int, is_anchored: bool, span: int, bases: bytes
) -> bytes:
    """An entry apart from its position and carriers, as a block's heap holds it."""
    item = bytearray()
    for value in (kind + ANCHORED * is_anchored, allele, rank, span, len(bases)):
        while value >= 0x80:
            item.append(value & 0x7F | 0x80)
            value >>= 7
        item.append(value)
    return bytes(item) + bases


_BUILT_IN = [
    *(describe(APPLIED + SNV, 1, 0, False, 1, bytes([base])) for base in b"ACGT"),
    describe(MISSING, 0, 0, False, 1, b""),
]


@dataclasses.dataclass
class Entries:
    """Entries in record order, and their calls, which are in record order too."""

    positions: Int64Array
    ends: Int64Array
    descriptions: Array
    counts: Int64Array
    entry_of_call: Array
    carriers: Array

    @classmethod
    def join(cls, parts: Sequence[Entries]) -> Entries:
        """Join parts, and put the calls in the order of their entries."""
        firsts = offsets_of([len(part.positions) for part in parts]).tolist()
        shifted = [
            dataclasses.replace(part, entry_of_call=part.entry_of_call + first)
            for part, first in zip(parts, firsts, strict=False)
        ]
        columns = zip(*(vars(part).values() for part in shifted), strict=True)
        joined = cls(*map(np.concatenate, columns))
        order = joined.entry_of_call.argsort(kind="stable")
        joined.entry_of_call, joined.carriers = joined.entry_of_call[order], joined.carriers[order]
        return joined


class Block(NamedTuple):
    start: int
    reach: int
    data: bytes


def encode(entries: Entries, haplotypes: int) -> Iterable[Block]:
    count = len(entries.positions)
    trial = min(count, max(count // TRIAL_SHARE, MIN_TRIAL_ENTRIES))
    trials: dict[int, tuple[int, list[Block]]] = {}
    for least in sorted(int(haplotypes * share) + 1 for share in COMMON_FREQUENCIES):
        commons = int((entries.counts[:trial] >= least).sum())
        if commons not in trials:  # as many common entries means the same ones
            trials[commons] = least, list(_blocks(entries, trial, haplotypes, least))
    least, blocks = min(trials.values(), key=lambda each: sum(len(b.data) for b in each[1]))
    return blocks if trial == count else _blocks(entries, count, haplotypes, least)


def _blocks(entries: Entries, count: int, haplotypes: int, least_common: int) -> Iterator[Block]:
    is_common = entries.counts >= least_common
    calls, commons = offsets_of(entries.counts), offsets_of(is_common.astype(np.int64))
    rare_calls = offsets_of(entries.counts * ~is_common)
    start = 0
    while start < count:
        stop = min(
            row_holding(commons, commons[start] + FIELD_BITS),
            int(rare_calls.searchsorted(rare_calls[start] + RARE_CALLS * haplotypes)),
            start + MAX_ENTRIES,
            count,
        )
        rows, their_calls = slice(start, stop), slice(calls[start], calls[stop])
        part = Entries(
            entries.positions[rows],
            entries.ends[rows],
            entries.descriptions[rows],
            entries.counts[rows],
            entries.entry_of_call[their_calls] - start,
            entries.carriers[their_calls],
        )
        data = _block(part, is_common[rows], haplotypes)
        yield Block(int(part.positions[0]), int(part.ends.max()), data)
        start = stop


def _block(entries: Entries, is_common: Array, haplotypes: int) -> bytes:
    heap, codes = _heap(entries.descriptions.tolist())
    positions = entries.positions - entries.positions[0]
    commons = np.flatnonzero(is_common)
    numbers = commons - np.arange(len(commons))
    in_words = is_common[entries.entry_of_call]

    words = np.zeros(haplotypes, np.int64)
    bits = (1 << np.cumsum(is_common)) >> 1
    np.add.at(words, entries.carriers[in_words], bits[entries.entry_of_call[in_words]])
    dictionary, patterns = np.unique(words, return_inverse=True)
    pattern_bits = _width(patterns)
    if len(dictionary) * len(commons) >= haplotypes * (len(commons) - pattern_bits):
        dictionary, patterns, pattern_bits = dictionary[:0], words, len(commons)

    rare = entries.entry_of_call[~in_words], entries.carriers[~in_words]
    low_bits, offsets, marks, tails = _rice_lists(*rare, haplotypes)

    position_bits, code_bits, number_bits = _width(positions), _width(codes), _width(numbers)
    offset_bits = _width(offsets)
    packed = _Bits()
    packed.add_rows((positions, position_bits), (codes, code_bits))
    packed.add_rows((numbers, number_bits))
    packed.add_rows((dictionary, len(commons)))
    packed.add_rows((offsets[:-1], offset_bits), (patterns, pattern_bits))
    packed.add_rows((offsets[-1:], offset_bits))
    packed.add(marks, tails, int(offsets[-1]))
    longest = int((entries.ends - entries.positions).max())
    header = struct.pack(
        "<4I7Bx",
        *(len(positions), longest, len(dictionary), len(heap)),
        *(position_bits, code_bits, len(commons), number_bits, pattern_bits, offset_bits, low_bits),
    )
    return header + heap + packed.to_bytes()


def _heap(descriptions: list[bytes]) -> tuple[bytes, Int64Array]:
    codes = {item: code for code, item in enumerate(_BUILT_IN)}
    heap = bytearray()
    for item in dict.fromkeys(descriptions):
        if item not in codes:
            codes[item] = FIRST_HEAP_CODE + len(heap)
            heap += item
    return bytes(heap), np.fromiter(map(codes.__getitem__, descriptions), np.int64)


def _rice_lists(
    entries: Array, carriers: Array, haplotypes: int
) -> tuple[int, Int64Array, Int64Array, Int64Array]:
    """Code the gaps between each haplotype's entries: the high part as zeros, a one, the low part.

    Gives the width of the low part, each list's first bit, and the place and value of each one
    with its low part.
    """
    order = carriers.astype(np.min_scalar_type(haplotypes)).argsort(kind="stable")
    entries = entries[order].astype(np.int64)
    counts = np.bincount(carriers, minlength=haplotypes)
    firsts = offsets_of(counts)
    gaps = np.diff(entries, prepend=0) - 1
    heads = firsts[:-1][counts > 0]
    gaps[heads] = entries[heads]
    # The best width is close to that of the mean gap.
    guess = (int(gaps.sum()) // max(len(gaps), 1)).bit_length()
    widths = range(max(guess - 2, 0), guess + 1)
    low_bits = min(widths, key=lambda width: int((gaps >> width).sum()) + width * len(gaps))
    ends = offsets_of((gaps >> low_bits) + 1 + low_bits)
    tails = (gaps & ((1 << low_bits) - 1)) << 1 | 1
    return low_bits, ends[firsts], ends[1:] - 1 - low_bits, tails


def _width(values: Array) -> int:
    return int(values.max(initial=0)).bit_length()


class _Bits:
    """Fields of up to FIELD_BITS bits, packed from the lowest bit of the first byte."""

    def __init__(self) -> None:
        self._places: list[Int64Array] = []
        self._values: list[Int64Array] = []
        self._size = 0

    def add(self, places: Int64Array, values: Int64Array, size: int) -> None:
        self._places.append(self._size + places)
        self._values.append(values)
        self._size += size

    def add_rows(self, *columns: tuple[Int64Array, int]) -> None:
        """Add a table, row after row. Each column comes with its width."""
        count, row_bits = len(columns[0][0]), sum(width for _, width in columns)
        places = np.arange(count) * row_bits
        for values, width in columns:
            self.add(places, values, 0)
            places = places + width
        self._size += count * row_bits

    def to_bytes(self) -> bytes:
        """The fields, and then a word of padding that lets a reader load any of them whole."""
        places = np.concatenate(self._places)
        values = np.concatenate(self._values).view(np.uint64)
        words = np.zeros(self._size // 64 + 3, "<u8")
        word, shift = places >> 6, (places & 63).view(np.uint64)
        np.add.at(words, word, values << shift)
        np.add.at(words, word + 1, values >> (64 - shift))
        return words.tobytes()[: -(-self._size // 8) + WORD]
