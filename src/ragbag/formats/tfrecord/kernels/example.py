"""Reading Example and SequenceExample messages exactly as protobuf does.

Example         {1: Features}
SequenceExample {1: Features, 2: FeatureLists}
Features        {1: repeated {1: key, 2: Feature}}
FeatureLists    {1: repeated {1: key, 2: {1: repeated Feature}}}
Feature         one of {1: bytes list, 2: float list, 3: int64 list}, each {1: values}

The usual encodings are read where they lie. Unusual ones are first rewritten into scratch space.
"""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels.framing import FIRST_MESSAGE_STATUS
from ragbag.formats.tfrecord.kernels.keys import FEATURE, FEATURE_LIST, NOT_FOUND, number_of
from ragbag.formats.tfrecord.kernels.wire import (
    FIELD_1,
    FIELD_2,
    FIELD_3,
    FIXED32,
    MALFORMED_TAG,
    MORE,
    SIZED,
    VARINT,
    read_field,
)
from ragbag.kernels.gather import NO_SCRATCH, OK, has_scratch, header_at
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import copy_bytes, load_u8, load_u16, load_u32, set_word, struct

MALFORMED, OTHER_MESSAGE, WRONG_KIND, NOT_ONE_VALUE, NOT_A_TENSOR, WRONG_DTYPE, NO_SHAPE = range(
    FIRST_MESSAGE_STATUS, FIRST_MESSAGE_STATUS + 7
)
FIRST_SCAN_STATUS = NO_SHAPE + 1

# Kinds of Feature. A list's kind is its field number.
NO_KIND, BYTES, FLOATS, INT64S = range(4)
ONE_BYTES = 4  # a bytes list of one value, which `read_feature` has unwrapped

UNPACKED_FLOAT, UNPACKED_INT64 = 1 << 3 | FIXED32, 1 << 3 | VARINT

SHORT_ENTRY_BYTES = 6  # three headers of a tag and a one-byte size
TAGS_AND_TOP_BITS = 0x80FF80FF  # of two such headers

TAG_KEY = 0  # every key table starts with the name of the schema tag

WALK, walk_at = struct(
    "keys",  # a key table
    "slots",  # a SLOT for each key
    "stamp",  # changes with each record, so that slots need no clearing
    "met",  # if not 0, a list of the keys met in this record
    "met_count",
    "skipped_keys",
    "unknown_fields",
    "shapes",  # the shape of the next value to be put, or 0 if its size tells
    "shapes_end",  # or VARIES, if one shape serves every item of a list
)
SLOT, slot_at = struct("stamp", "start", "end")
SLOT_BYTES = SLOT.itemsize


@inline
def slot_of(walk: Any, key: int) -> Any:
    return slot_at(walk.slots + key * SLOT_BYTES)


@helper
def walk_example(table: int, walk_address: int, address: int, end: int) -> int:
    """Note where each key's value lies. Of entries with one key, the last wins."""
    walk = walk_at(walk_address)
    walk.stamp += 1
    walk.met_count = 0
    is_example = address == end
    while address < end:
        tag, entry, address = read_field(address, end)
        if tag == MALFORMED_TAG:
            return MALFORMED
        if tag != FIELD_1 and tag != FIELD_2:
            walk.unknown_fields += 1
            continue
        is_example = True
        space = FEATURE if tag == FIELD_1 else FEATURE_LIST
        while entry < address:
            key, key_end, value, value_end = _read_short_entry(entry, address)
            if key:
                entry = value_end
            else:
                status, key, key_end, value, value_end, entry = _read_entry(table, entry, address)
                if status != OK:
                    return status
                if not key:
                    walk.unknown_fields += 1
                    continue
            number = number_of(walk.keys, key, key_end - key, space)
            if number == NOT_FOUND:
                walk.skipped_keys += 1
                continue
            slot = slot_of(walk, number)
            if walk.met and slot.stamp != walk.stamp:
                set_word(walk.met, walk.met_count, number)
                walk.met_count += 1
            slot.stamp, slot.start, slot.end = walk.stamp, value, value_end
    return OK if is_example else OTHER_MESSAGE


@inline
def _read_short_entry(address: int, end: int) -> tuple[int, int, int, int]:
    """The key's and the value's range, for a usual entry whose sizes are one byte; else zeros."""
    if end - address >= SHORT_ENTRY_BYTES:
        head = load_u32(address)
        size, key_size = (head >> 8) & 0xFF, head >> 24
        key, entry_end = address + 4, address + 2 + size
        value = key + key_size + 2
        is_short = head & TAGS_AND_TOP_BITS == FIELD_1 | FIELD_1 << 16 and value <= entry_end <= end
        if is_short and load_u16(value - 2) == FIELD_2 | (entry_end - value) << 8:
            return key, key + key_size, value, entry_end
    return 0, 0, 0, 0


@inline
def _read_entry(table: int, address: int, end: int) -> tuple[int, int, int, int, int, int]:
    """Status, the key's range, the value's range and the entry's end. Key 0 if there is none."""
    tag, start, end = read_field(address, end)
    if tag != FIELD_1:
        return MALFORMED if tag == MALFORMED_TAG else OK, 0, 0, 0, 0, end
    key_tag, key, key_end = read_field(start, end)
    value_tag, value, value_end = read_field(key_end, end)
    status = OK
    if key_tag != FIELD_1 or value_tag != FIELD_2 or value_end != end:
        status, key, key_end, value, value_end = _read_odd_entry(table, start, end)
    return status, key, key_end, value, value_end, end


@helper
def _read_odd_entry(table: int, address: int, end: int) -> tuple[int, int, int, int, int]:
    """Status, key range and value range. Protobuf hides an entry with unknown fields: key 0."""
    if not has_scratch(table, end - address):
        return NO_SCRATCH, 0, 0, 0, 0
    header = header_at(table)
    key = key_end = address
    value, is_hidden = header.scratch, False
    while address < end:
        tag, start, address = read_field(address, end)
        if tag == MALFORMED_TAG:
            return MALFORMED, 0, 0, 0, 0
        if tag == FIELD_1:
            key, key_end = start, address
        elif tag == FIELD_2:  # messages merge by lying end to end
            copy_bytes(header.scratch, start, address - start)
            header.scratch += address - start
        else:
            is_hidden = True
    return OK, 0 if is_hidden else key, key_end, value, header.scratch


@inline
def is_short_run(address: int, end: int, kind: int) -> bool:
    """Whether a Feature is one short run of this kind, which then starts four bytes in."""
    size = end - address
    expected = kind << 3 | SIZED | (size - 2) << 8 | FIELD_1 << 16 | (size - 4) << 24
    return 4 <= size < MORE and load_u32(address) == expected


@inline
def read_feature(table: int, address: int, end: int) -> tuple[int, int, int]:
    """A Feature's kind (or minus a status) and the range of its values.

    Floats come as raw float32, int64s as packed varints, and BYTES as a list's fields.
    """
    if address == end:
        return NO_KIND, end, end
    kind = (load_u8(address) >> 3) & 3
    if kind != NO_KIND and is_short_run(address, end, kind):
        return ONE_BYTES if kind == BYTES else kind, address + 4, end
    list_tag, values, list_end = read_field(address, end)
    if list_end == end and (list_tag == FIELD_1 or list_tag == FIELD_2 or list_tag == FIELD_3):
        kind = list_tag >> 3
        tag, start, run_end = read_field(values, end)
        if tag == FIELD_1 and run_end == end:
            return ONE_BYTES if kind == BYTES else kind, start, end
        if kind == BYTES or values == end:
            return kind, values, end
    return _rewrite_feature(table, address, end)


@helper
def _rewrite_feature(table: int, address: int, end: int) -> tuple[int, int, int]:
    """Join all runs of values, packed or not. A list of another kind starts afresh."""
    if not has_scratch(table, end - address):
        return -NO_SCRATCH, 0, 0
    header = header_at(table)
    first = target = header.scratch
    kind = NO_KIND
    while address < end:
        list_tag, field, address = read_field(address, end)
        if list_tag == MALFORMED_TAG:
            return -MALFORMED, 0, 0
        if list_tag != FIELD_1 and list_tag != FIELD_2 and list_tag != FIELD_3:
            continue
        if list_tag >> 3 != kind:
            kind, target = list_tag >> 3, first
        while field < address:
            tag, start, field_end = read_field(field, address)
            size = field_end - start
            is_cut = (kind == FLOATS and size % 4 != 0) or (
                kind == INT64S and size > 0 and load_u8(field_end - 1) >= MORE
            )
            if tag == MALFORMED_TAG or (tag == FIELD_1 and is_cut):
                return -MALFORMED, 0, 0
            if kind == BYTES:
                start = field
            unpacked = UNPACKED_FLOAT if kind == FLOATS else UNPACKED_INT64
            if tag == FIELD_1 or (kind != BYTES and tag == unpacked):
                copy_bytes(target, start, field_end - start)
                target += field_end - start
            field = field_end
    header.scratch = target
    return kind, first, target


@helper
def count_items(address: int, end: int) -> int:
    """The values in a bytes list or the steps in a feature list; -1 if it is malformed."""
    count = 0
    while address < end:
        tag, _, address = read_field(address, end)
        if tag == MALFORMED_TAG:
            return -1
        count += tag == FIELD_1
    return count


@helper
def next_item(address: int, end: int) -> tuple[int, int]:
    """The range of the next of the items that `count_items` counted."""
    while address < end:
        tag, start, address = read_field(address, end)
        if tag == FIELD_1:
            return start, address
    return end, end
