"""Drives the scan kernel over one file, which may still be growing as it is decompressed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.arguments import LARGEST_NUMBER
from ragbag.errors import CorruptFileError, LimitError, place
from ragbag.formats.tfrecord.kernels import entries, framing, scan
from ragbag.formats.tfrecord.kernels.keys import FEATURE, KeyTable
from ragbag.formats.tfrecord.tag import TAG_NAME
from ragbag.kernels import gather
from ragbag.kernels.memory import WORD, address_of, word_number
from ragbag.limits import MAX_FIELDS, MAX_RANK
from ragbag.schema.dtypes import Array

STEP_BYTES = 32 * 2**20
STEP_RECORDS = 2**15
FIRST_KEYS = 64
FIRST_SCRATCH_BYTES = 2**16
WORDS_BEFORE_AXES = scan.FIRST_AXIS // WORD

# Statistics are kept as plain words, which NumPy copies and lists far faster than structs.
_NAMES = scan.STATISTICS.names or ()
_KINDS, _RANK = (word_number(scan.STATISTICS, name) for name in ("kinds", "rank"))
_BEFORE_ANY = {"min_count": LARGEST_NUMBER, "min_size": LARGEST_NUMBER, "rank": scan.UNSET}
_FRESH = np.array([[_BEFORE_ANY.get(name, 0) for name in _NAMES]], np.int64)

PROBLEMS = {
    framing.CUT_SHORT: "the file ends inside this record, so it was cut short or is unfinished",
    framing.BAD_LENGTH_CRC: "the record's length does not match its checksum",
    framing.BAD_PAYLOAD_CRC: "the record's data does not match its checksum",
}
NOT_RECORDS = "this is not a TFRecord file, as its name says, or its first bytes are damaged"
REMEDY = 'Fetch or write the file again, or pass on_corrupt="skip" to read what is sound.'


def damage(file: str, record: int, offset: int, problem: str) -> str:
    return f"{place(file, record)}, offset {offset}: {problem}"


class Scanner:
    def __init__(self, file: str, emit: Callable[[memoryview], object], *, skip: bool) -> None:
        """`emit` takes the records' offsets as they are found."""
        self._file, self._emit, self._skip = file, emit, skip
        self._skipped: list[list[int | str]] = []
        self._state, self._walk = np.zeros((), scan.SCAN), np.zeros((), entries.WALK)
        self._header = np.zeros((), gather.HEADER)
        self._whole, self._shape = _FRESH.copy(), np.zeros(MAX_RANK, np.int64)
        self._offsets = np.empty(STEP_RECORDS, np.int64)
        self._statistics = _FRESH[:0]
        self._lenders: list[Array] = []
        """Memory that the tables' keys may lie in."""

        self._state["first_other"] = -1
        self._state["walk"], self._state["whole"] = address_of(self._walk), address_of(self._whole)
        self._state["shape"] = address_of(self._shape)
        self._make_tables([(TAG_NAME.encode(), FEATURE)], [])
        self._make_scratch(FIRST_SCRATCH_BYTES)

    @property
    def position(self) -> int:
        return int(self._state["position"])

    def advance(self, data: Array, *, is_whole: bool, limit: int | None = None) -> None:
        """Scan the new records in `data`, up to `limit`. Unless `is_whole`, more will follow."""
        known = len(self._keys) + len(self._tags)
        stop = len(data) if limit is None else min(limit, len(data))
        while self.position < stop:
            status, count = scan.scan_records(
                address_of(self._header),
                address_of(self._state),
                address_of(data),
                len(data),
                stop,
                address_of(self._offsets),
                len(self._offsets),
            )
            self._emit(self._offsets[:count].data)
            if status == gather.NO_SCRATCH:
                self._make_scratch(2 * int(self._header["found"]))
            elif status == scan.NO_ROOM_FOR_KEYS:
                self._refuse_too_many()
                self._make_tables(self._keys.keys(), self._tags.keys())
            elif status and not is_whole and (status == framing.CUT_SHORT or self._skip):
                break
            elif status:
                self.report(PROBLEMS[status], data)
        if known < len(self._keys) + len(self._tags):
            self._refuse_too_many()
            self._lenders.append(data)

    def report(self, problem: str, data: Array | None = None) -> None:
        """Raise for damage at the current position or, if skipping, note it and move past it."""
        record, offset = int(self._state["records"]) + len(self._skipped), self.position
        if not self._skip:
            if offset == 0 and problem == PROBLEMS[framing.BAD_LENGTH_CRC]:
                raise CorruptFileError(
                    f"{damage(self._file, record, offset, NOT_RECORDS)}. If it is one: {REMEDY}"
                )
            raise CorruptFileError(f"{damage(self._file, record, offset, problem)}. {REMEDY}")
        if data is not None:
            self._state["position"] = scan.find_next_record(address_of(data), len(data), offset)
            problem += f"; skipped {self.position - offset} bytes"
        self._skipped.append([record, offset, problem])

    def _refuse_too_many(self) -> None:
        if max(len(self._keys) - 1, len(self._tags)) > MAX_FIELDS:
            raise LimitError(
                f"{place(self._file)}: it has more features than the limit of {MAX_FIELDS}."
            )

    def _make_tables(self, keys: list[tuple[bytes, int]], tags: list[tuple[bytes, int]]) -> None:
        """Tables of these keys and tags, with room for as many again."""
        self._keys, self._tags = (
            KeyTable(known, max(FIRST_KEYS, len(known))) for known in (keys, tags)
        )
        statistics = _FRESH.repeat(self._keys.capacity, axis=0)
        statistics[: len(self._statistics)] = self._statistics
        self._statistics = statistics
        self._slots = np.zeros(self._keys.capacity, entries.SLOT)
        self._met = np.zeros(self._keys.capacity, np.int64)
        self._state["tags"], self._state["statistics"] = self._tags.address, address_of(statistics)
        self._walk["keys"] = self._keys.address
        self._walk["slots"], self._walk["met"] = address_of(self._slots), address_of(self._met)

    def _make_scratch(self, size: int) -> None:
        self._lenders.append(scratch := np.empty(WORD + size, np.uint8))
        self._header["scratch_start"] = address_of(scratch) + WORD
        self._header["scratch_end"] = address_of(scratch) + WORD + size

    def facts(self) -> dict[str, Any]:
        """What was learned, as JSON for `FeatureStats.add`."""
        facts: dict[str, Any] = {
            name: int(self._state[name]) for name in ("records", "tagged", "digest", "first_other")
        }
        keys = self._keys.keys()[1:]
        rows = self._statistics[1 : 1 + len(keys)].tolist()
        try:
            facts["keys"] = [
                [name.decode(), space, _words(row)]
                for (name, space), row in zip(keys, rows, strict=True)
            ]
            # Other messages can parse as Examples, but then no feature has values.
            is_odd = self._walk["unknown_fields"] or any(b"\n" in name for name, _ in keys)
            is_other = is_odd and not (any(row[_KINDS] for row in rows) or facts["tagged"])
        except UnicodeDecodeError:
            facts["keys"], is_other = [], True
        if is_other and facts["first_other"] < 0:
            facts["first_other"] = 0
        facts["tags"] = [tag.decode("latin-1") for tag, _ in self._tags.keys()]  # noqa: SIM118
        facts["whole"], facts["skipped"] = _words(self._whole[0].tolist()), self._skipped
        return facts


def _words(statistics: list[int]) -> list[int]:
    return statistics[: WORDS_BEFORE_AXES + max(statistics[_RANK], 0)]
