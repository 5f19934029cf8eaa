"""Grouping a tar's members into records by their names, as WebDataset does.

A name is a key, a dot and a suffix, where the dot is the first after the last slash. Neighbours
with one key are a record.
"""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import copy_bytes, load_u8, set_word, store_u8, struct, word_at
from ragbag.kernels.span import Span, size_of, span_at
from ragbag.kernels.status import OK

SLASH, DOT, UNDERSCORE, FIRST_CAPITAL, LAST_CAPITAL = b"/._AZ"
LOWER_CASE = 0x20

LEFT_OUT = -1
"""The record of a member that is hidden, is a note such as `__meta__`, or has no suffix."""

TOO_MANY_SUFFIXES = 1

PLACE, place_at = struct("record", "suffix")
PLACE_BYTES = PLACE.itemsize

GROUPING, grouping_at = struct(
    "places",  # the address of a PLACE for each member
    "keys",  # the address at which keys are put end to end
    "key_offsets",  # the address of a word for each record, and one more
    "records",
    "suffixes",  # the address of two words for each suffix: where it starts and ends in the names
    "suffixes_capacity",
    "suffix_count",
)


@kernel
def group_members(names: int, name_offsets: int, count: int, grouping_address: int) -> int:
    """Give each member its record and the number of its suffix, which is put in lower case."""
    grouping, last_key, suffix = grouping_at(grouping_address), Span(0, 0), 0
    set_word(grouping.key_offsets, 0, 0)
    for member in range(count):
        name = Span(
            names + word_at(name_offsets, member), names + word_at(name_offsets, member + 1)
        )
        key, place = _key_of(name), place_at(grouping.places + member * PLACE_BYTES)
        if not size_of(key) or _is_note(name):
            place.record, place.suffix = LEFT_OUT, 0
            continue
        if not _are_equal(key, last_key):
            start = word_at(grouping.key_offsets, grouping.records)
            copy_bytes(grouping.keys + start, key.start, size_of(key))
            grouping.records += 1
            set_word(grouping.key_offsets, grouping.records, start + size_of(key))
        status, suffix = _number_of(Span(key.end + 1, name.end), names, grouping_address, suffix)
        if status != OK:
            return status
        place.record, place.suffix, last_key = grouping.records - 1, suffix, key
    return OK


@inline
def _key_of(name: Span) -> Span:
    """Empty if the last part of the name has no dot, or begins with one."""
    base, dot = name.end, name.end
    while base > name.start and load_u8(base - 1) != SLASH:
        base -= 1
        if load_u8(base) == DOT:
            dot = base
    return Span(name.start, dot if base < dot < name.end else name.start)


@inline
def _is_note(name: Span) -> bool:
    """Whether the first part of the name begins and ends with two underscores."""
    if size_of(name) < 4 or not _has_underscores(name.start):
        return False
    end = name.start
    while end < name.end and load_u8(end) != SLASH:
        end += 1
    return end - name.start >= 4 and _has_underscores(end - 2)


@inline
def _has_underscores(address: int) -> bool:
    return load_u8(address) == UNDERSCORE and load_u8(address + 1) == UNDERSCORE


@inline
def _are_equal(first: Span, second: Span) -> bool:
    if size_of(first) != size_of(second):
        return False
    same = size_of(first)  # from the end, where neighbouring keys differ
    while same and load_u8(first.start + same - 1) == load_u8(second.start + same - 1):
        same -= 1
    return same == 0


@inline
def _number_of(suffix: Span, names: int, grouping_address: int, last: int) -> tuple[int, int]:
    """The search starts after the last member's suffix, since records repeat one order."""
    for address in range(suffix.start, suffix.end):
        if FIRST_CAPITAL <= load_u8(address) <= LAST_CAPITAL:
            store_u8(address, load_u8(address) | LOWER_CASE)
    grouping, number = grouping_at(grouping_address), last
    for _ in range(grouping.suffix_count):
        number = number + 1 if number + 1 < grouping.suffix_count else 0
        start, end = (
            word_at(grouping.suffixes, 2 * number),
            word_at(grouping.suffixes, 2 * number + 1),
        )
        if _are_equal(suffix, span_at(names + start, end - start)):
            return OK, number
    number = grouping.suffix_count
    if number == grouping.suffixes_capacity:
        return TOO_MANY_SUFFIXES, number
    set_word(grouping.suffixes, 2 * number, suffix.start - names)
    set_word(grouping.suffixes, 2 * number + 1, suffix.end - names)
    grouping.suffix_count += 1
    return OK, number
