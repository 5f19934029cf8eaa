"""The records of JSON text, the members of each, and the lists of integers among those."""

from __future__ import annotations

from ragbag.formats.text.kernels import (
    LINE_FEED,
    QUOTE,
    WIDTH,
    is_space,
    line_end,
    next_of,
    places_of,
)
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import load_u8, set_word, shift_right, store_u8, struct, word_at
from ragbag.kernels.status import OK
from ragbag.limits import MAX_JSON_DEPTH

BACKSLASH, COLON, COMMA, OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b"\\:,{}[]"
MINUS, ZERO = b"-0"
MOST_DIGITS = 18
"""Any number of so many fits an int64."""

UNFINISHED, MALFORMED, TOO_DEEP, NO_ROOM = range(1, 5)

PATH_BITS = 16
HASH_FACTOR = 0x2545F4914F6CDD1D

SCAN, scan_at = struct(
    "data",
    "size",
    "is_last",
    "is_array",  # the records lie within an array, whose opening bracket has been passed
    "records",
    "record_room",
    "members",
    "member_room",
    "parents",  # a word for each depth: the hash of the keys that lead there
    "key_paths",  # a byte for each such hash, which is set once it is seen
    "record_count",
    "member_count",
    "object_count",
    "used",
    "has_commas",
    "is_closed",
)
RECORD, record_at = struct("start", "end", "status")
MEMBER, member_at = struct("record", "key_start", "key_end", "start", "end")
"""Places count from the start of the data. Spaces may follow a value."""

RECORD_BYTES, MEMBER_BYTES = RECORD.itemsize, MEMBER.itemsize


@inline
def _past_spaces(at: int, end: int) -> int:
    while at < end and is_space(load_u8(at)):
        at += 1
    return at


@inline
def _string_end(at: int, end: int) -> tuple[int, int]:
    """The address after the string whose opening quote is at `at`, or that of its fault."""
    while True:
        at = next_of(at + 1, end, QUOTE, LINE_FEED, LINE_FEED)
        if at == end:
            return UNFINISHED, end
        if load_u8(at) == LINE_FEED:
            return MALFORMED, at
        backslashes = 0
        while load_u8(at - 1 - backslashes) == BACKSLASH:  # the opening quote ends this
            backslashes += 1
        if backslashes % 2 == 0:
            return OK, at + 1


@inline
def _past_numbers(at: int, end: int) -> int:
    """Pass whole stretches that have no quote, bracket or colon, as in a list of tokens."""
    while at + WIDTH <= end:
        places = places_of(at, QUOTE) | places_of(at, COLON)
        places |= places_of(at, OPEN_ARRAY) | places_of(at, CLOSE_ARRAY)
        if places | places_of(at, OPEN_OBJECT) | places_of(at, CLOSE_OBJECT):
            break
        at += WIDTH
    return at


@inline
def _key_hash(parent: int, start: int, end: int) -> int:
    for at in range(start, end):
        parent = (parent ^ load_u8(at)) * HASH_FACTOR
    return parent


@inline
def _container_end(address: int, at: int) -> tuple[int, int]:
    """The address after the object or array at `at`, or that of its fault. Notes its members."""
    scan = scan_at(address)
    data, end = scan.data, scan.data + scan.size
    depth = path = 0
    previous, string_start, string_end = COMMA, at, at
    first_member = scan.member_count
    while at < end:
        byte = load_u8(at)
        if byte == QUOTE:
            string_start = at
            status, at = _string_end(at, end)
            if status != OK:
                return status, at
            string_end, previous = at, byte
            continue
        is_closing = byte == CLOSE_OBJECT or byte == CLOSE_ARRAY
        if depth == 1 and (is_closing or byte == COMMA) and scan.member_count > first_member:
            member_at(scan.members + MEMBER_BYTES * (scan.member_count - 1)).end = at - data
        if is_closing:
            depth -= 1
            if not depth:
                return OK, at + 1
            path = word_at(scan.parents, depth)
        elif byte == OPEN_OBJECT or byte == OPEN_ARRAY:
            # This is how a line that was cut short shows, when the next record follows it.
            if previous != COMMA and previous != COLON and previous != OPEN_ARRAY:
                return MALFORMED, at
            if depth == MAX_JSON_DEPTH:
                return TOO_DEEP, at
            set_word(scan.parents, depth, path)
            depth += 1
            scan.object_count += byte == OPEN_OBJECT
        elif byte == COLON:
            if previous != QUOTE:
                return MALFORMED, at
            path = _key_hash(word_at(scan.parents, depth - 1), string_start, string_end)
            store_u8(scan.key_paths + shift_right(path, 64 - PATH_BITS), 1)
            if depth == 1:
                if scan.member_count == scan.member_room:
                    return NO_ROOM, at
                member = member_at(scan.members + MEMBER_BYTES * scan.member_count)
                member.record = scan.record_count
                member.key_start, member.key_end = string_start - data, string_end - data
                member.start = member.end = _past_spaces(at + 1, end) - data
                scan.member_count += 1
        if not is_space(byte):
            previous = byte
        at += 1
        if byte == OPEN_ARRAY and depth > 1:
            stop = last = _past_numbers(at, end)
            while last > at and is_space(load_u8(last - 1)):
                last -= 1
            previous, at = load_u8(last - 1), stop
    return UNFINISHED, end


@inline
def _value_end(address: int, at: int) -> tuple[int, int]:
    scan = scan_at(address)
    byte, end = load_u8(at), scan.data + scan.size
    if byte == OPEN_OBJECT or byte == OPEN_ARRAY:
        return _container_end(address, at)
    if byte == QUOTE:
        return _string_end(at, end)
    stop = next_of(at, end, COMMA, CLOSE_ARRAY, COMMA) if scan.is_array else line_end(at, end)
    return UNFINISHED if stop == end and not scan.is_last else OK, stop


@inline
def _next_record_line(at: int, end: int) -> int:
    """After a fault, the next line that is not an indented or a closing part of the same record."""
    while True:
        at = line_end(at, end) + 1
        if at >= end:
            return end
        byte = load_u8(at)
        if not (is_space(byte) or byte == CLOSE_OBJECT or byte == CLOSE_ARRAY):
            return at


@kernel
def scan_json(address: int) -> int:
    """Note records until the data or the room ends. A faulty one is noted up to its fault.

    It stops at a fault in an array, as nothing shows where the next record begins.
    """
    scan = scan_at(address)
    at, end = scan.data, scan.data + scan.size
    while at < end and scan.record_count < scan.record_room:
        byte = load_u8(at)
        if is_space(byte) or byte == COMMA:
            scan.has_commas |= byte == COMMA
            at += 1
            continue
        if scan.is_array and byte == CLOSE_ARRAY:
            scan.is_closed = True
            at += 1
            break
        members_before = scan.member_count
        status, stop = _value_end(address, at)
        following = stop
        if status != OK:
            scan.member_count = members_before
            following = end if scan.is_array else _next_record_line(at, end)
            lacks_data = status == UNFINISHED or (following == end and not scan.is_array)
            if (lacks_data and not scan.is_last) or (status == NO_ROOM and scan.record_count):
                break
            stop = min(stop + 1, end)
        record = record_at(scan.records + RECORD_BYTES * scan.record_count)
        record.start, record.end, record.status = at - scan.data, stop - scan.data, status
        scan.record_count += 1
        at = following
    scan.used = at - scan.data
    return OK


@inline
def _integer(at: int, end: int) -> tuple[int, int, int]:
    """The integer at `at`, and the address after it."""
    is_negative = at < end and load_u8(at) == MINUS
    first = at = at + is_negative
    value = 0
    while at < end and at - first < MOST_DIGITS and 0 <= load_u8(at) - ZERO < 10:
        value = 10 * value + load_u8(at) - ZERO
        at += 1
    if at == first or (at - first > 1 and load_u8(first) == ZERO):
        return MALFORMED, 0, at
    return OK, -value if is_negative else value, at


@kernel
def read_integer_lists(data: int, members: int, count: int, values: int, ends: int) -> int:
    """Read members that are each a list of integers, five times as fast as pyarrow does.

    `values` has a word for every two bytes of them. `ends` gets the number of values up to the end
    of each list, and each member is narrowed to what lies between its brackets.
    """
    total = 0
    for number in range(count):
        member = member_at(members + MEMBER_BYTES * number)
        end = data + member.end
        at = data + member.start
        if at == end or load_u8(at) != OPEN_ARRAY:
            return MALFORMED
        member.start = at + 1 - data
        at = _past_spaces(at + 1, end)
        has_more = at < end and load_u8(at) != CLOSE_ARRAY
        while has_more:
            status, value, at = _integer(at, end)
            if status != OK:
                return status
            set_word(values, total, value)
            total += 1
            at = _past_spaces(at, end)
            has_more = at < end and load_u8(at) == COMMA
            if has_more:
                at = _past_spaces(at + 1, end)
        if at == end or load_u8(at) != CLOSE_ARRAY:
            return MALFORMED
        member.end = at - data
        set_word(ends, number, total)
    return OK
