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

from ragbag.formats.tfrecord.kernels import varints, wire
from ragbag.formats.tfrecord.kernels.keys import (
    FEATURE,
    FEATURE_LIST,
    NOT_FOUND,
    find_key,
    is_full,
    number_of,
)
from ragbag.formats.tfrecord.kernels.wire import (
    FIELD_1,
    FIELD_2,
    FIELD_3,
    FIXED32,
    MORE,
    SIZED,
    VARINT,
    next_field,
)
from ragbag.kernels.gather import NO_SCRATCH, has_scratch, header_at
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    copy_bytes,
    load_u8,
    load_u16,
    load_u32,
    set_word,
    store_u32,
    struct,
)
from ragbag.kernels.span import EMPTY, Span, size_of, skip, span_at
from ragbag.kernels.status import OK

MALFORMED, OTHER_MESSAGE, WRONG_KIND, NOT_ONE_VALUE, NOT_A_TENSOR, WRONG_DTYPE, NO_SHAPE = range(
    wire.MALFORMED, wire.MALFORMED + 7
)
FIRST_SCAN_STATUS = NO_SHAPE + 1

# Kinds of Feature. A list's kind is its field number.
NO_KIND, BYTES, FLOATS, INT64S = range(4)
ONE_BYTES = 4  # a bytes list of one value, which `read_feature` has unwrapped

UNPACKED_FLOAT, UNPACKED_INT64 = 1 << 3 | FIXED32, 1 << 3 | VARINT
FLOAT_BYTES = 4

SHORT_HEADER_BYTES = 2  # a tag and a one-byte size
RUN_HEADER_BYTES = 2 * SHORT_HEADER_BYTES  # of a short Feature's list, and of its one run
SHORT_ENTRY_BYTES = 3 * SHORT_HEADER_BYTES  # of an entry, its key and its value
TAGS_AND_TOP_BITS = 0x80FF80FF  # of two such headers
BOTH_SIZES = 0x01000100  # a multiplier that adds a number to the size in each

TAG_KEY = 0  # every key table starts with the name of the schema tag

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
    "stamp",  # of the last record that had the key
    "start",  # of its value there
    "end",
    # A table has dozens of scalar fields. Storing each as the walk passes it saves a second pass.
    "scalar_kind",  # FLOATS or INT64S if that is wanted of this key, or else NO_KIND
    "scalars",  # the array that gets them
    "stored_stamp",  # of the last record whose value was stored there, and not noted above
)
SLOT_BYTES = SLOT.itemsize


@inline
def slot_of(walk: Any, key: int) -> Any:
    return slot_at(walk.slots + key * SLOT_BYTES)


@inline
def has_key(walk: Any, key: int) -> bool:
    """Whether the record that was walked last has this key."""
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
                _note_value(walk, number_of(walk.keys, key, space), value)
            else:
                walk.unknown_fields += 1
    return OK if is_example else OTHER_MESSAGE


@helper
def _walk_short_entries(walk: Any, entries: Span, space: int) -> int:
    """Note entries while they are usual ones with one-byte sizes, and give the address of the rest.

    This loop has a function to itself so that it stays in registers.
    """
    start = entries.start
    while start + SHORT_ENTRY_BYTES <= entries.end:
        headers = load_u32(start)  # the entry's and the key's
        key = span_at(start + 2 * SHORT_HEADER_BYTES, headers >> 24)
        value = Span(key.end + SHORT_HEADER_BYTES, start + SHORT_HEADER_BYTES + load_u8(start + 1))
        if headers & TAGS_AND_TOP_BITS != FIELD_1 | FIELD_1 << 16:
            break
        if not value.start <= value.end <= entries.end:
            break
        if load_u16(key.end) != FIELD_2 | size_of(value) << 8:
            break
        number = find_key(walk.keys, key, space)
        if number == NOT_FOUND and not is_full(walk.keys):
            break
        _note_value(walk, number, value)
        start = value.end
    return start


@inline
def _note_value(walk: Any, key: int, value: Span) -> None:
    if key == NOT_FOUND:
        walk.skipped_keys += 1
        return
    slot, stamp = slot_of(walk, key), walk.stamp
    if _store_scalar(slot, walk.row, value):
        slot.stored_stamp = stamp
        return
    if walk.met and slot.stamp != stamp:
        set_word(walk.met, walk.met_count, key)
        walk.met_count += 1
    slot.stamp, slot.start, slot.end = stamp, value.start, value.end
    slot.stored_stamp = 0


@inline
def _store_scalar(slot: Any, row: int, feature: Span) -> bool:
    """Store a Feature's value if it is one number of the slot's kind, in the usual encoding."""
    run, is_stored = skip(feature, RUN_HEADER_BYTES), False
    if slot.scalar_kind == INT64S and is_short_run(feature, INT64S):
        is_stored, value = varints.only_varint(run)
        set_word(slot.scalars, row, value)  # if it is wrong, the caller puts another
    elif slot.scalar_kind == FLOATS and size_of(run) == FLOAT_BYTES:
        is_stored = is_short_run(feature, FLOATS)
        store_u32(slot.scalars + FLOAT_BYTES * row, load_u32(run.start))
    return is_stored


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


@inline
def is_short_run(feature: Span, kind: int) -> bool:
    """Whether a Feature is one short run of this kind, which starts RUN_HEADER_BYTES in."""
    size = size_of(feature)
    empty_run = kind << 3 | SIZED | SHORT_HEADER_BYTES << 8 | FIELD_1 << 16
    headers = empty_run + (size - RUN_HEADER_BYTES) * BOTH_SIZES
    return RUN_HEADER_BYTES <= size < MORE and load_u32(feature.start) == headers


@inline
def read_feature(table: int, feature: Span) -> tuple[int, int, Span]:
    """A Feature's kind and its values.

    Floats come as raw float32, int64s as packed varints, and BYTES as a list's fields.
    """
    if size_of(feature) == 0:
        return OK, NO_KIND, feature
    kind = (load_u8(feature.start) >> 3) & 3
    if kind != NO_KIND and is_short_run(feature, kind):
        return OK, ONE_BYTES if kind == BYTES else kind, skip(feature, RUN_HEADER_BYTES)
    _, list_tag, runs, after_list = next_field(feature)
    if size_of(after_list) == 0 and _is_list(list_tag):
        kind = list_tag >> 3
        _, tag, run, after_run = next_field(runs)
        if tag == FIELD_1 and size_of(after_run) == 0:
            return OK, ONE_BYTES if kind == BYTES else kind, run
        if kind == BYTES or size_of(runs) == 0:
            return OK, kind, runs
    return _rewrite_feature(table, feature)


@inline
def _is_list(tag: int) -> bool:
    return tag == FIELD_1 or tag == FIELD_2 or tag == FIELD_3


@helper
def _rewrite_feature(table: int, feature: Span) -> tuple[int, int, Span]:
    """Join all runs of values, packed or not. A list of another kind starts afresh."""
    if not has_scratch(table, size_of(feature)):
        return NO_SCRATCH, NO_KIND, EMPTY
    header = header_at(table)
    first = target = header.scratch
    kind = NO_KIND
    while size_of(feature) > 0:
        status, list_tag, runs, feature = next_field(feature)
        if status != OK:
            return status, NO_KIND, EMPTY
        if not _is_list(list_tag):
            continue
        if list_tag >> 3 != kind:
            kind, target = list_tag >> 3, first
        unpacked_tag = UNPACKED_FLOAT if kind == FLOATS else UNPACKED_INT64
        while size_of(runs) > 0:
            status, tag, run, rest = next_field(runs)
            if status != OK or (tag == FIELD_1 and is_cut(run, kind)):
                return MALFORMED, NO_KIND, EMPTY
            if tag == FIELD_1 or (kind != BYTES and tag == unpacked_tag):
                kept = Span(runs.start, run.end) if kind == BYTES else run  # bytes keep headers
                copy_bytes(target, kept.start, size_of(kept))
                target += size_of(kept)
            runs = rest
    header.scratch = target
    return OK, kind, Span(first, target)


@inline
def is_cut(values: Span, kind: int) -> bool:
    """Whether a run of numbers ends inside one."""
    if kind == FLOATS:
        return size_of(values) & (FLOAT_BYTES - 1) != 0
    return kind == INT64S and varints.is_cut(values)


@helper
def count_items(items: Span) -> tuple[int, int]:
    """How many values a bytes list has, or how many steps a feature list has."""
    count = 0
    while size_of(items) > 0:
        status, tag, _, items = next_field(items)
        if status != OK:
            return status, 0
        count += tag == FIELD_1
    return OK, count


@helper
def next_item(items: Span) -> tuple[Span, Span]:
    """The next of the items that `count_items` counted, and the rest. Empty if none is left."""
    while size_of(items) > 0:
        _, tag, item, items = next_field(items)
        if tag == FIELD_1:
            return item, items
    return items, items
