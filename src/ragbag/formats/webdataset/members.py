"""The regular files of a tar: their names, and where their bytes lie."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.formats.webdataset.kernels import members as kernels
from ragbag.formats.webdataset.kernels.members import BLOCK, LISTING, MAGIC, MEMBER
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import Array, Int64Array

MEMBERS_AT_ONCE, NAME_BYTES_AT_ONCE = 2**15, 2**20
BLOCKS_AT_ONCE = 2**12

PROBLEMS = {
    kernels.CUT_SHORT: "it is cut short after byte {}. Fetch or write it again",
    kernels.BAD_HEADER: "the header at byte {} is damaged. Fetch or write it again",
    kernels.IS_SPARSE: "the member at byte {} is sparse. Make the tar without --sparse",
    kernels.NAME_TOO_LONG: (
        f"the member at byte {{}} has a name past the limit of {kernels.MAX_NAME_BYTES} bytes. "
        "Shorten it"
    ),
    OK: (
        "it ends at byte {}, but more data follows. Fetch it again or, if tars were joined with "
        "cat, keep them apart"
    ),
}


class Gap(NamedTuple):
    """A stretch that cannot be read."""

    member: int
    """How many members come before it."""

    problem: str


class Members(NamedTuple):
    starts: Int64Array
    sizes: Int64Array
    names: Array
    """Their bytes, end to end."""

    name_offsets: Int64Array
    links: int
    gaps: list[Gap]


def list_members(tar: Array, *, past_damage: bool) -> Members:
    """With `past_damage`, the listing goes on from the next header after each gap."""
    listing = np.zeros(1, LISTING).view(np.recarray)
    state, tables, names, count = listing[0], [], [], 0
    gaps: list[Gap] = []
    table, name_bytes = np.empty(MEMBERS_AT_ONCE, MEMBER), np.empty(NAME_BYTES_AT_ONCE, np.uint8)
    state.members, state.members_capacity = address_of(table), len(table)
    state.names, state.names_capacity = address_of(name_bytes), len(name_bytes)
    while True:
        state.count = state.names_size = 0
        status = kernels.list_members(address_of(tar), len(tar), address_of(listing))
        tables.append(table[: state.count].copy())
        names.append(name_bytes[: state.names_size].copy())
        count, position = count + int(state.count), min(int(state.position), len(tar))
        if status == kernels.FULL:
            continue
        if status == OK and not tar[position:].any():
            break
        # Going on can stop again at once, at the second header of a member that has two.
        if not gaps or gaps[-1].member != count:
            gaps.append(Gap(count, PROBLEMS[status].format(position)))
        state.position = _next_header(tar, position + BLOCK) if past_damage else len(tar)
        if state.position >= len(tar):
            break
    found = np.concatenate(tables)
    offsets, links = offsets_of(found["name_size"]), int(state.links)
    return Members(found["start"], found["size"], np.concatenate(names), offsets, links, gaps)


def _next_header(tar: Array, position: int) -> int:
    """The first block from `position` on that looks like a header, or else the end."""
    magic, step = np.frombuffer(b"ustar", np.uint8), BLOCK
    while position + BLOCK <= len(tar):
        part = tar[position : position + step]
        blocks = part[: len(part) // BLOCK * BLOCK].reshape(-1, BLOCK)
        if (is_header := (blocks[:, MAGIC : MAGIC + len(magic)] == magic).all(1)).any():
            return position + BLOCK * int(is_header.argmax())
        position, step = position + step, min(2 * step, BLOCKS_AT_ONCE * BLOCK)
    return len(tar)
