"""Walking the entries of an Example or a SequenceExample, to find the value of each key.

Example         {1: Features}
SequenceExample {1: Features, 2: FeatureLists}
Features        {1: repeated {1: key, 2: Feature}}
FeatureLists    {1: repeated {1: key, 2: {1: repeated Feature}}}

A table has dozens of scalar fields, so those are stored as the walk passes them. Most writers also
keep their keys in one order. The walk notices that, and then only checks that each scalar's entry
has the headers and the key that it had in an earlier record.
"""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import keys, varints
from ragbag.formats.tfrecord.kernels.example import (
    FLOAT_BYTES,
    FLOATS,
    NO_KIND,
    OTHER_MESSAGE,
    RUN_HEADER_BYTES,
    SHORT_HEADER_BYTES,
    is_short_run,
)
from ragbag.formats.tfrecord.kernels.keys import FEATURE, FEATURE_LIST, NOT_FOUND
from ragbag.formats.tfrecord.kernels.wire import FIELD_1, FIELD_2, MORE, next_field
from ragbag.kernels.gather import NO_SCRATCH, has_scratch, header_at
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    load_i64,
    load_u8,
    load_u16,
    load_u32,
    set_word,
    store_u32,
    struct,
)
from ragbag.kernels.span import EMPTY, Span, size_of, skip, span_at
from ragbag.kernels.status import OK

TAG_KEY = 0  # every key table starts with the name of the schema tag

# A short entry is: its own header, the key's header, the key, the value's header and the value.
KEY_AT = 2 * SHORT_HEADER_BYTES
SHORT_ENTRY_BYTES = 3 * SHORT_HEADER_BYTES
TAGS_AND_TOP_BITS = 0x80FF80FF  # of the first two headers
ALL_BUT_ENTRY_SIZE = 0xFFFF80FF  # likewise, with the key's size too
THREE_SIZES = 0x0100010001000000  # adds a number to the sizes in the three headers that end a word

WALK, walk_at = struct(
    "keys",  # a key table
    "slots",  # a SLOT for each key
    "stamp",  # changes with each record, so that slots need no clearing
    "row",  # of the batch, for scalars
    "met",  # if not 0, a list of the keys met in this record
    "met_count",
    "skipped_keys",
    "unknown_fields",
    "shapes",  # the shape of the next value to be put, or 0 if its size tells
    "shapes_end",  # or VARIES, if one shape serves every item of a list
)
SLOT, slot_at = struct(
    "stamp",  # of the last record whose value was noted here
    "start",
    "end",
    # If the key is wanted as a scalar:
    "scalar_kind",  # FLOATS or INT64S; otherwise NO_KIND
    "scalars",  # the array that gets the values
    "stored_stamp",  # of the last record whose value was stored there, in place of being noted
    "next",  # the slot of the scalar that last came after this one, or 0
    # Once a scalar has been stored, what its entry looks like:
    "key",  # the address of the key in that entry
    "run_at",  # the bytes before the number
    "first_headers",  # masked with ALL_BUT_ENTRY_SIZE
    "key_word",  # the first word of the key
    "key_mask",  # the part of that word that a shorter key fills
    "last_headers",  # the word before the number, as if the number had no bytes
)
SLOT_BYTES = SLOT.itemsize


@inline
def slot_of(walk: Any, key: int) -> Any:
    return slot_at(walk.slots + key * SLOT_BYTES)


@inline
def has_key(walk: Any, key: int) -> bool:
    """Whether the record that was walked last has this key, unless it was stored as a scalar."""
    return bool(slot_of(walk, key).stamp == walk.stamp)


@inline
def value_of(walk: Any, key: int) -> Span:
    """The key's Feature or FeatureList in the record that was walked last. Empty if it has none."""
    slot = slot_of(walk, key)
    return Span(slot.start, slot.end) if slot.stamp == walk.stamp else EMPTY


@helper
def walk_example(table: int, walk: Any, message: Span) -> int:
    """Note where each key's value lies. Of entries with one key, the last wins."""
    walk.stamp += 1
    walk.met_count = 0
    is_example = size_of(message) == 0
    while size_of(message) > 0:
        status, tag, entries, message = next_field(message)
        if status != OK:
            return status
        if tag != FIELD_1 and tag != FIELD_2:
            walk.unknown_fields += 1
            continue
        is_example = True
        space = FEATURE if tag == FIELD_1 else FEATURE_LIST
        while size_of(entries) > 0:
            if size_of(entries) >= SHORT_ENTRY_BYTES and load_u8(entries.start + 1) < MORE:
                entries = Span(_walk_short_entries(walk, entries, space), entries.end)
                if size_of(entries) == 0:
                    break
            status, is_entry, key, value, entries = _read_entry(table, entries)
            if status != OK:
                return status
            if is_entry:
                _note_value(walk, keys.number_of(walk.keys, key, space), value)
            else:
                walk.unknown_fields += 1
    return OK if is_example else OTHER_MESSAGE


@inline
def _note_value(walk: Any, key: int, value: Span) -> None:
    if key == NOT_FOUND:
        walk.skipped_keys += 1
        return
    slot = slot_of(walk, key)
    if walk.met and slot.stamp != walk.stamp:
        set_word(walk.met, walk.met_count, key)
        walk.met_count += 1
    slot.stamp, slot.start, slot.end, slot.stored_stamp = walk.stamp, value.start, value.end, 0


@helper
def _walk_short_entries(walk: Any, entries: Span, space: int) -> int:
    """Take entries while they are usual ones with one-byte sizes, and give the address of the rest.

    This loop has a function to itself so that it stays in registers.
    """
    start, previous = entries.start, 0
    while start + SHORT_ENTRY_BYTES <= entries.end:
        headers = load_u32(start)
        key = span_at(start + KEY_AT, headers >> 24)
        value = Span(key.end + SHORT_HEADER_BYTES, start + SHORT_HEADER_BYTES + load_u8(start + 1))
        if headers & TAGS_AND_TOP_BITS != FIELD_1 | FIELD_1 << 16:
            break
        if not value.start <= value.end <= entries.end:
            break
        if load_u16(key.end) != FIELD_2 | size_of(value) << 8:
            break
        number = keys.find_key(walk.keys, key, space)
        if number == NOT_FOUND and not keys.is_full(walk.keys):
            break  # the caller will add it
        start, address = value.end, walk.slots + number * SLOT_BYTES
        if number == NOT_FOUND or not _take_scalar(walk, slot_at(address), key, value):
            _note_value(walk, number, value)
            previous = 0
        elif previous and slot_at(previous).next == address:
            start, previous = _take_expected_scalars(walk, Span(start, entries.end), address)
        else:
            if previous:
                slot_at(previous).next = address
            previous = address
    return start


@inline
def _take_scalar(walk: Any, slot: Any, key: Span, feature: Span) -> bool:
    """Store a short entry's value, if it is a wanted scalar in the usual encoding."""
    run = skip(feature, RUN_HEADER_BYTES)
    if slot.scalar_kind == NO_KIND or not is_short_run(feature, slot.scalar_kind):
        return False
    if not _store_number(walk, slot, run):
        return False
    if not slot.key:
        entry = key.start - KEY_AT
        slot.key, slot.run_at = key.start, run.start - entry
        slot.first_headers = load_u32(entry) & ALL_BUT_ENTRY_SIZE
        slot.key_mask = -1 if size_of(key) >= WORD else (1 << 8 * size_of(key)) - 1
        slot.key_word = load_i64(key.start) & slot.key_mask
        slot.last_headers = load_i64(run.start - WORD) - size_of(run) * THREE_SIZES
    return True


@inline
def _store_number(walk: Any, slot: Any, run: Span) -> bool:
    """Store a run of the slot's kind, if it is one number."""
    if slot.scalar_kind == FLOATS:
        if size_of(run) != FLOAT_BYTES:
            return False
        store_u32(slot.scalars + FLOAT_BYTES * walk.row, load_u32(run.start))
    else:
        is_one, value = varints.only_varint(run)
        if not is_one:
            return False
        set_word(slot.scalars, walk.row, value)
    slot.stored_stamp = walk.stamp
    return True


@helper
def _take_expected_scalars(walk: Any, entries: Span, previous: int) -> tuple[int, int]:
    """Store scalars while they come in the same order as before, after the slot `previous`.

    Returns the address of the rest, and the last slot that was used. A word may be loaded from just
    past the entries, where the record's CRC lies if nothing else does.
    """
    start = entries.start
    while slot_at(previous).next:
        address = slot_at(previous).next
        slot = slot_at(address)
        run = Span(start + slot.run_at, start + SHORT_HEADER_BYTES + load_u8(start + 1))
        if not run.start < run.end <= entries.end:
            break
        if load_u32(start) & ALL_BUT_ENTRY_SIZE != slot.first_headers:
            break
        if load_i64(run.start - WORD) - size_of(run) * THREE_SIZES != slot.last_headers:
            break
        if load_i64(start + KEY_AT) & slot.key_mask != slot.key_word:
            break
        if slot.run_at > KEY_AT + 2 * WORD and not _has_rest_of_key(slot, start):
            break
        if not _store_number(walk, slot, run):
            break
        start, previous = run.end, address
    return start, previous


@inline
def _has_rest_of_key(slot: Any, entry: int) -> bool:
    """Compare the bytes that lie between the key's first word and the word before the number."""
    offset = slot.run_at - KEY_AT - 2 * WORD
    while offset > 0 and load_i64(entry + KEY_AT + offset) == load_i64(slot.key + offset):
        offset -= WORD
    return bool(offset <= 0)


@inline
def _read_entry(table: int, entries: Span) -> tuple[int, bool, Span, Span, Span]:
    """Whether the first field is an entry, its key, its value, and the entries after it."""
    status, tag, entry, rest = next_field(entries)
    if tag != FIELD_1:
        return status, False, EMPTY, EMPTY, rest
    _, key_tag, key, after_key = next_field(entry)
    _, value_tag, value, after_value = next_field(after_key)
    if key_tag == FIELD_1 and value_tag == FIELD_2 and size_of(after_value) == 0:
        return OK, True, key, value, rest
    status, is_entry, key, value = _read_odd_entry(table, entry)
    return status, is_entry, key, value, rest


@helper
def _read_odd_entry(table: int, entry: Span) -> tuple[int, bool, Span, Span]:
    """As `_read_entry`, for fields in any order. Protobuf hides an entry with unknown fields."""
    if not has_scratch(table, size_of(entry)):
        return NO_SCRATCH, False, EMPTY, EMPTY
    header = header_at(table)
    key, value_start, is_entry = span_at(entry.start, 0), header.scratch, True
    while size_of(entry) > 0:
        status, tag, body, entry = next_field(entry)
        if status != OK:
            return status, False, EMPTY, EMPTY
        if tag == FIELD_1:
            key = body
        elif tag == FIELD_2:  # messages merge by lying end to end
            copy_bytes(header.scratch, body.start, size_of(body))
            header.scratch += size_of(body)
        else:
            is_entry = False
    return OK, is_entry, key, Span(value_start, header.scratch)
