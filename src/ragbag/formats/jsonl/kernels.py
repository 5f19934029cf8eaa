"""The records of JSON text, and the members of each. Only strings and brackets are followed."""

from __future__ import annotations

from ragbag.formats.text.kernels import LINE_FEED, QUOTE, is_space, line_end, next_of
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import load_u8, set_word, shift_right, store_u8, struct, word_at
from ragbag.kernels.status import OK
from ragbag.limits import MAX_JSON_DEPTH

BACKSLASH, COLON, COMMA, OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b"\\:,{}[]"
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
"""Places count from the start of the data. A value may have spaces around it."""

RECORD_BYTES, MEMBER_BYTES = RECORD.itemsize, MEMBER.itemsize


@inline
def _string_end(at: int, end: int) -> tuple[int, int]:
    """The address after the string whose opening quote is at `at`, or that of its fault."""
    at += 1
    while True:
        at = next_of(at, end, QUOTE, BACKSLASH, LINE_FEED)
        if at >= end:
            return UNFINISHED, end
        byte = load_u8(at)
        if byte == QUOTE:
            return OK, at + 1
        if byte == LINE_FEED:
            return MALFORMED, at
        at = min(at + 2, end)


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
                member.start = member.end = at + 1 - data
                scan.member_count += 1
        if not is_space(byte):
            previous = byte
        at += 1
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
