"""Packs calls into blocks that are small, yet give any one haplotype without reading the others.

An entry is an allele that somebody carries. A block's common entries are a bit each in one word
for each haplotype; as linked alleles are inherited together, few distinct words occur, and a
dictionary holds them. Its rare entries are a Rice-coded list for each haplotype.
docs/genomics-store.md gives the layout.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import offsets_of
from ragbag.genomics.kernels import encoding as kernels
from ragbag.genomics.kernels.block_search import ANCHORED, FIRST_HEAP_CODE
from ragbag.genomics.kernels.calls import APPLIED, MISSING, SNV
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import INT64, Array

RARE_CALLS = 12
"""A block ends once the mean haplotype lists this many: a reader must step over them."""
MAX_ENTRIES = 2**14
COMMON_FREQUENCIES = (1 / 4, 1 / 10, 1 / 40)
"""Which of these makes an entry common is found by trial: strong linkage favours a low one."""
TRIAL_ENTRIES = 512
ROUNDS_PER_TRIAL = 8
MANY_HAPLOTYPES = 2**16
"""With more, a trial takes as long as several rounds, so the first rounds go without one."""

HELD_CALLS = 2**20
HELD_ENTRIES = 2**16
HELD_CALLS_PER_HAPLOTYPE = 8
"""Calls are encoded once this many are held, so memory does not grow with the genome."""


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


class Entries(NamedTuple):
    """Entries and their calls, both in the order of their sites."""

    table: Array
    """An ENTRY for each."""

    descriptions: list[bytes]
    entry_of_call: Array
    carriers: Array


class Block(NamedTuple):
    start: int
    reach: int
    data: Array


def encode(parts: Iterable[Entries], haplotypes: int) -> Iterator[Block]:
    """The blocks for consecutive entries of one contig."""
    encoder = _Encoder(haplotypes)
    most_calls = max(HELD_CALLS, HELD_CALLS_PER_HAPLOTYPE * haplotypes)
    held: list[Entries] = []
    calls = entries = 0
    for part in parts:
        held.append(part)
        calls, entries = calls + len(part.carriers), entries + len(part.table)
        if entries > HELD_ENTRIES or calls > most_calls:
            encoder.load(_join(held))
            yield from encoder.blocks(is_last=False)
            held, calls, entries = [encoder.rest()], 0, 0
    if any(len(part.table) for part in held):
        encoder.load(_join(held))
        yield from encoder.blocks(is_last=True)


def _join(parts: list[Entries]) -> Entries:
    """One set of entries, whose descriptions are distinct and begin with the built-in ones."""
    numbers = {item: number for number, item in enumerate(_BUILT_IN)}
    table = np.concatenate([part.table for part in parts])
    carriers = buffers.concatenate([part.carriers for part in parts])
    entry_of_call = buffers.empty(carriers.shape, carriers.dtype)
    entry = call = 0
    for part in parts:
        renumbered = [numbers.setdefault(item, len(numbers)) for item in part.descriptions]
        descriptions = np.array(renumbered, np.int64)[part.table["description"]]
        table["description"][entry : entry + len(part.table)] = descriptions
        np.add(part.entry_of_call, entry, out=entry_of_call[call : call + len(part.carriers)])
        entry, call = entry + len(part.table), call + len(part.carriers)
    return Entries(table, list(numbers), entry_of_call, carriers)


class _Encoder:
    """Holds the kernels' description of a block, and the memory that it points to."""

    def __init__(self, haplotypes: int) -> None:
        self._table = np.zeros(1, kernels.BLOCK)
        self._block, self._address = self._table[0], address_of(self._table)
        self._arrays: dict[str, Array] = {}
        self._haplotypes = haplotypes
        self._rounds = 0 if haplotypes <= MANY_HAPLOTYPES else ROUNDS_PER_TRIAL // 2
        hash_bits = haplotypes.bit_length() + 1
        self._set(
            haplotypes=haplotypes,
            least_common=int(haplotypes * COMMON_FREQUENCIES[1]) + 1,
            most_rare_calls=RARE_CALLS * haplotypes,
            most_entries=MAX_ENTRIES,
            hash_bits=hash_bits,
            hashed=buffers.empty((2**hash_bits // 2,), INT64),
            # The site that fills a block adds at most one call to each haplotype.
            gaps=buffers.empty(((RARE_CALLS + 1) * haplotypes,), INT64),
        )
        for name in ("patterns", "lists", "places", "dictionary"):
            self._set(**{name: buffers.empty((haplotypes,), INT64)})

    def _set(self, **members: Any) -> None:
        for name, value in members.items():
            if isinstance(value, np.ndarray):
                self._arrays[name], value = value, address_of(value)
            self._block[name] = value

    def load(self, entries: Entries) -> None:
        self._entries = entries
        self._set(
            entries=entries.table,
            entry_of_call=entries.entry_of_call,
            carriers=entries.carriers,
            descriptions=np.frombuffer(b"".join(entries.descriptions), np.uint8),
            description_starts=offsets_of(list(map(len, entries.descriptions))),
            codes=np.zeros(max(len(entries.descriptions), FIRST_HEAP_CODE), np.int64),
        )
        if self._rounds % ROUNDS_PER_TRIAL == 0:
            self._set(least_common=self._best_threshold())
        self._rounds += 1

    def _best_threshold(self) -> int:
        table = self._entries.table
        later_sites = np.flatnonzero(table["opens_site"][TRIAL_ENTRIES:])
        count = TRIAL_ENTRIES + int(later_sites[0]) if len(later_sites) else len(table)
        thresholds = (int(self._haplotypes * share) + 1 for share in COMMON_FREQUENCIES)
        # As many common entries means the same ones, so only one such threshold is tried.
        tried = {int((table["count"][:count] >= least).sum()): least for least in thresholds}

        def size(least: int) -> int:
            self._set(least_common=least)
            return sum(self._measured(count, is_last=True))

        return min(tried.values(), key=size) if len(tried) > 1 else next(iter(tried.values()))

    def _measured(self, count: int, *, is_last: bool) -> Iterator[int]:
        """Step through the blocks of the first `count` entries, and give the size of each."""
        block = self._block
        self._set(entry_count=count, first=0, first_call=0)
        while block["first"] < count:
            kernels.find_block_end(self._address)
            if not (block["is_full"] or is_last):
                return
            kernels.measure_block(self._address)
            yield int(block["size"])
            self._set(first=block["stop"], first_call=block["stop_call"])

    def blocks(self, *, is_last: bool) -> Iterator[Block]:
        """Unless `is_last`, entries that do not fill a block are left for `rest`."""
        table = self._entries.table
        for size in self._measured(len(table), is_last=is_last):
            data = np.zeros(size, np.uint8)
            kernels.write_block(self._address, address_of(data))
            start = table["position"][self._block["first"]]
            yield Block(int(start), int(self._block["reach"]), data)

    def rest(self) -> Entries:
        table, descriptions, entry_of_call, carriers = self._entries
        first, call = int(self._block["first"]), int(self._block["first_call"])
        table = table[first:].copy()
        used, table["description"] = np.unique(table["description"], return_inverse=True)
        descriptions = [descriptions[number] for number in used.tolist()]
        return Entries(table, descriptions, entry_of_call[call:] - first, carriers[call:].copy())
