"""One pass over a file: it checks each record, notes where it lies, and surveys its features."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import example, framing
from ragbag.formats.tfrecord.kernels.keys import FEATURE, KEY_BYTES, NOT_FOUND, key_at, number_of
from ragbag.formats.tfrecord.kernels.keys import table_at as key_table_at
from ragbag.formats.tfrecord.kernels.tensor_proto import DTYPE_TAG, NOT_PROTO, read_tensor
from ragbag.formats.tfrecord.kernels.wire import (
    MORE,
    MORE_IN_EACH_BYTE,
    count_varints,
    decode_varints,
    last_bytes,
)
from ragbag.kernels.crc import add_word
from ragbag.kernels.gather import NO_SCRATCH, OK, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    count_ones,
    load_i64,
    load_u8,
    load_u32,
    set_word,
    struct,
    word_at,
)
from ragbag.limits import MAX_RANK

NO_ROOM_FOR_KEYS = example.FIRST_SCAN_STATUS
READ_AHEAD = 4096
UNSET, MIXED = -2, -1  # for `rank`

SCAN, scan_at = struct(
    "walk",
    "tags",  # a key table of the distinct schema tags
    "statistics",  # STATISTICS for each key
    "whole",  # STATISTICS for whole records, as serialized tensors
    "shape",  # room for MAX_RANK words
    "position",
    "records",
    "tagged",
    "digest",
    "first_other",  # the first record that is not an Example, or -1
)
STATISTICS, statistics_at = struct(
    "kinds",  # a bit for each kind met
    "first_bytes",  # the first record with each kind
    "first_floats",
    "first_int64s",
    "present",  # Features that have a kind
    "kindless",
    "min_count",  # values in a Feature that has a kind
    "max_count",
    "min_size",  # bytes in a bytes value
    "max_size",
    "size_bits",  # all those sizes ORed together
    "proto_lead",  # bytes values that are TensorProtos, less the others that are not empty
    "proto_dtype",  # of the first TensorProto, or 0
    "rank",  # of like tensors, or the length of short int64 lists that may be shapes
    "varying",  # a bit for each axis that has differed from the first shape's
    *(f"axis_{axis}" for axis in range(MAX_RANK)),
)
STATISTICS_BYTES = STATISTICS.itemsize
FIRST_AXIS = STATISTICS_BYTES - MAX_RANK * WORD


@kernel
def scan_records(
    table: int, scan_address: int, data: int, size: int, stop: int, offsets: int, capacity: int
) -> tuple[int, int]:
    """Scan until `stop`, `capacity` offsets or a status. Returns that and the offsets written."""
    scan, header = scan_at(scan_address), header_at(table)
    count = 0
    while scan.position < stop and count < capacity:
        record = data + scan.position
        status = framing.check_header(record, data + size)
        if status != OK:
            return status, count
        payload, length = record + framing.HEADER_BYTES, load_i64(record)
        ahead = record + READ_AHEAD
        status = framing.check_record(record, data + size, ahead, ahead + length)
        if status != OK:
            return status, count

        if statistics_at(scan.whole).rank != MIXED:
            _note_bytes(scan, scan.whole, payload, payload + length)
        if scan.first_other < 0:
            # An entry and its Feature may each be rewritten. With room for that, a record never
            # stops when half of it has been counted.
            header.scratch = header.scratch_start
            if not has_scratch(table, 2 * length):
                return NO_SCRATCH, count
            status = _survey_example(table, scan, payload, payload + length)
            if status == NO_ROOM_FOR_KEYS:
                return status, count
            if status != OK:
                scan.first_other = scan.records

        set_word(offsets, count, scan.position)
        count += 1
        scan.digest = add_word(scan.digest, load_u32(payload + length))
        scan.position += length + framing.FRAME_BYTES
        scan.records += 1
    return OK, count


@inline
def _survey_example(table: int, scan: Any, start: int, end: int) -> int:
    walk = example.walk_at(scan.walk)
    walk.skipped_keys = 0
    status = example.walk_example(table, scan.walk, start, end)
    if status != OK or walk.skipped_keys:
        return NO_ROOM_FOR_KEYS if status == OK else status

    slot = example.slot_of(walk, example.TAG_KEY)
    if slot.stamp == walk.stamp:
        header = header_at(table)
        kind, start, end = example.read_feature(table, slot.start, slot.end)
        if kind == example.BYTES and example.count_items(start, end) == 1:
            start, end = example.next_item(start, end)
        if number_of(scan.tags, start, end - start, FEATURE) == NOT_FOUND:
            return NO_ROOM_FOR_KEYS
        scan.tagged += 1
        if header.scratch_start <= start < header.scratch_end:
            header.scratch_start = header.scratch  # the table may now point at this copy

    for met in range(walk.met_count):
        key = word_at(walk.met, met)
        if key == example.TAG_KEY:
            continue
        statistics, slot = scan.statistics + key * STATISTICS_BYTES, example.slot_of(walk, key)
        is_feature = (
            key_at(key_table_at(walk.keys).keys + key * KEY_BYTES).size_and_space & 1 == FEATURE
        )
        start = end = slot.start
        features = 1 if is_feature else example.count_items(slot.start, slot.end)
        for _ in range(features):
            start, end = (start, slot.end) if is_feature else example.next_item(end, slot.end)
            status |= _note_feature(table, scan, statistics, start, end)
        if features < 0 or status != OK:
            return example.MALFORMED
    return OK


@inline
def _note_feature(table: int, scan: Any, address: int, start: int, end: int) -> int:
    statistics = statistics_at(address)
    kind, start, end = example.read_feature(table, start, end)
    size = end - start
    if kind < 0:
        return example.MALFORMED
    if kind == example.NO_KIND:
        statistics.kindless += 1
        return OK

    if kind == example.FLOATS:
        count = size >> 2 if size & 3 == 0 else -1
    elif kind == example.INT64S:
        if 0 < size <= WORD:
            count = size - count_ones(last_bytes(end, size) & MORE_IN_EACH_BYTE)
        else:
            count = count_varints(start, size)
        if size and load_u8(end - 1) >= MORE:
            return example.MALFORMED
        if statistics.rank == UNSET or (statistics.rank >= 0 and not _all_vary(statistics, count)):
            is_shape = 0 <= count <= MAX_RANK and decode_varints(start, size, scan.shape) == count
            _note_shape(address, scan.shape, count if is_shape else MIXED)
    else:
        count = 1 if kind == example.ONE_BYTES else example.count_items(start, end)
        value = value_end = start
        for _ in range(count):
            value, value_end = (
                (start, end) if kind == example.ONE_BYTES else example.next_item(value_end, end)
            )
            _note_bytes(scan, address, value, value_end)
        kind = example.BYTES
    if count < 0:
        return example.MALFORMED

    if not statistics.kinds & (1 << kind):
        statistics.kinds |= 1 << kind
        set_word(address, kind, scan.records)  # first_bytes, first_floats or first_int64s
    statistics.present += 1
    statistics.min_count = min(statistics.min_count, count)
    statistics.max_count = max(statistics.max_count, count)
    return OK


@inline
def _all_vary(statistics: Any, rank: int) -> bool:
    """Whether one more shape of this rank can tell nothing new."""
    return bool(rank == statistics.rank and statistics.varying == (1 << rank) - 1)


@helper
def _note_bytes(scan: Any, address: int, start: int, end: int) -> None:
    statistics = statistics_at(address)
    statistics.min_size = min(statistics.min_size, end - start)
    statistics.max_size = max(statistics.max_size, end - start)
    statistics.size_bits |= end - start
    dtype = rank = NOT_PROTO
    if start < end and load_u8(start) == DTYPE_TAG:
        dtype, rank, _, _, _ = read_tensor(start, end, scan.shape)
    if start < end:
        statistics.proto_lead += -1 if dtype == NOT_PROTO else 1
    statistics.proto_dtype = statistics.proto_dtype or dtype
    if statistics.rank != MIXED:
        is_alike = dtype != NOT_PROTO and dtype == statistics.proto_dtype
        _note_shape(address, scan.shape, rank if is_alike else MIXED)


@helper
def _note_shape(address: int, shape: int, rank: int) -> None:
    statistics = statistics_at(address)
    if statistics.rank == UNSET:
        for axis in range(rank):
            set_word(address + FIRST_AXIS, axis, word_at(shape, axis))
    elif statistics.rank != rank:
        rank = MIXED
    statistics.rank = rank
    for axis in range(rank):
        statistics.varying |= (word_at(address + FIRST_AXIS, axis) != word_at(shape, axis)) << axis


@kernel
def find_next_record(data: int, size: int, damaged: int) -> int:
    """Where scanning can go on after the damaged record at offset `damaged`."""
    end = data + size
    if framing.check_header(data + damaged, end) == OK:
        after = damaged + load_i64(data + damaged) + framing.FRAME_BYTES
        if after == size or framing.check_header(data + after, end) == OK:
            return after
    for offset in range(damaged + 1, size):
        if framing.check_header(data + offset, end) == OK:
            return offset
    return size
