"""Reading the Features of an Example exactly as protobuf does.

Feature  one of {1: bytes list, 2: float list, 3: int64 list}, each {1: values}

The usual encodings are read where they lie. Unusual ones are first rewritten into scratch space.
"""

from __future__ import annotations

from ragbag.formats.tfrecord.kernels import varints, wire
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
    load_u32,
)
from ragbag.kernels.span import EMPTY, Span, size_of, skip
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
BOTH_SIZES = 0x01000100  # a multiplier that adds a number to the sizes in those two headers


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
