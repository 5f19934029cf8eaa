"""From a tar's members to records: a key for each, and a member for each suffix that it has."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ragbag.errors import LimitError, SchemaError, place
from ragbag.formats.webdataset.kernels import names as kernels
from ragbag.formats.webdataset.kernels.names import GROUPING, LEFT_OUT, PLACE
from ragbag.formats.webdataset.members import Members
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_TAR_SUFFIXES
from ragbag.schema.dtypes import Array, Int64Array

ABSENT = -1

CELLS_FOR_EACH_MEMBER, SPARE_CELLS = 64, 2**20
"""The table has a cell for each record and suffix, so names that share few suffixes inflate it."""


class Records(NamedTuple):
    keys: Array
    """Bytes that hold every key."""

    key_starts: Int64Array
    key_sizes: Int64Array
    suffixes: list[str]

    members: Int64Array
    """`(suffixes, records)`: the number of each member, or ABSENT."""

    def take(self, rows: Array) -> Records:
        starts, sizes = self.key_starts[rows], self.key_sizes[rows]
        return self._replace(key_starts=starts, key_sizes=sizes, members=self.members[:, rows])


def group(file: str, members: Members) -> Records:
    count, names = len(members.starts), members.names
    places, keys = np.empty(count, PLACE), np.empty(len(names), np.uint8)
    offsets, bounds = np.empty(count + 1, np.int64), np.empty((MAX_TAR_SUFFIXES, 2), np.int64)
    grouping = np.zeros(1, GROUPING).view(np.recarray)
    state = grouping[0]
    state.places, state.keys, state.key_offsets = map(address_of, (places, keys, offsets))
    state.suffixes, state.suffixes_capacity = address_of(bounds), len(bounds)
    status = kernels.group_members(
        address_of(names), address_of(members.name_offsets), count, address_of(grouping)
    )
    suffixes = [_text(names[start:end]) for start, end in bounds[: state.suffix_count]]
    if status or len(suffixes) * state.records > CELLS_FOR_EACH_MEMBER * count + SPARE_CELLS:
        raise LimitError(
            f"{place(file)}: its members have too many different suffixes, such as "
            f"{suffixes[-1]!r}. A suffix is all that follows a name's first dot, so take the dots "
            "out of the keys."
        )

    kept = np.flatnonzero(places["record"] != LEFT_OUT)
    cells = places["suffix"][kept], places["record"][kept]
    table = np.full((len(suffixes), state.records), ABSENT)
    table[cells] = kept
    if (is_replaced := table[cells] != kept).any():
        member = kept[is_replaced.argmax()]
        name = _text(names[members.name_offsets[member] : members.name_offsets[member + 1]])
        raise SchemaError(
            f"{place(file, int(places['record'][member]))}: it has two members named {name!r}. "
            "Give each record a key of its own."
        )
    offsets = offsets[: state.records + 1]
    records = Records(keys[: offsets[-1]], offsets[:-1], np.diff(offsets), suffixes, table)
    return records if len(kept) == table.size else _joined_by_key(records)


def _joined_by_key(records: Records) -> Records:
    """`tar` without --sort leaves a record's members apart. Keys that merely repeat stay apart."""
    text, numbers = records.keys.tobytes(), dict[bytes, int]()
    spans = zip(records.key_starts.tolist(), records.key_sizes.tolist(), strict=True)
    joined = np.array([numbers.setdefault(text[at : at + n], len(numbers)) for at, n in spans])
    suffix, part = np.nonzero(records.members != ABSENT)
    table = np.full((len(records.suffixes), len(numbers)), ABSENT)
    table[suffix, joined[part]] = records.members[suffix, part]
    if np.count_nonzero(table != ABSENT) < len(part):
        return records
    return records.take(np.unique(joined, return_index=True)[1])._replace(members=table)


def _text(name: Array) -> str:
    return name.tobytes().decode(errors="backslashreplace")
