"""One pass over a file: it checks each record, notes where it lies, and counts its features."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import entries, example, framing, varints
from ragbag.formats.tfrecord.kernels.keys import FEATURE, NOT_FOUND, number_of, space_of
from ragbag.formats.tfrecord.kernels.tensor_proto import may_be_tensor, read_tensor
from ragbag.kernels.crc import add_word
from ragbag.kernels.gather import NO_SCRATCH, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import WORD, set_word, struct, word_at, word_number
from ragbag.kernels.span import Span, size_of, skip, span_at
from ragbag.kernels.status import OK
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
FIRST_AXIS = WORD * word_number(STATISTICS, "axis_0")
FIRST_OF_KIND = word_number(STATISTICS, "first_bytes") - example.BYTES


@kernel
def scan_records(
    table: int, scan_address: int, data: int, size: int, stop: int, offsets: int, capacity: int
) -> tuple[int, int]:
    """Scan until `stop`, `capacity` offsets or a failure, and count the offsets written by then."""
    scan, header, file = scan_at(scan_address), header_at(table), span_at(data, size)
    count = 0
    while scan.position < stop and count < capacity:
        status, payload = framing.read_header(skip(file, scan.position))
        if status == OK:
            ahead = span_at(data + scan.position + READ_AHEAD, size_of(payload))
            status = framing.check_payload(payload, ahead)
        if status != OK:
            return status, count

        if statistics_at(scan.whole).rank != MIXED:
            _note_bytes(scan, scan.whole, payload)
        if scan.first_other < 0:
            # An entry and its Feature may each be rewritten. With room for that, a record never
            # stops when half of it has been counted.
            header.scratch = header.scratch_start
            if not has_scratch(table, 2 * size_of(payload)):
                return NO_SCRATCH, count
            status = _count_features(table, scan, payload)
            if status == NO_ROOM_FOR_KEYS:
                return status, count
            if status != OK:
                scan.first_other = scan.records

        set_word(offsets, count, scan.position)
        count += 1
        scan.digest = add_word(scan.digest, framing.stored_crc(payload))
        scan.position += size_of(payload) + framing.FRAME_BYTES
        scan.records += 1
    return OK, count


@inline
def _count_features(table: int, scan: Any, payload: Span) -> int:
    walk = entries.walk_at(scan.walk)
    walk.skipped_keys = 0
    status = entries.walk_example(table, walk, payload)
    if status == OK and walk.skipped_keys:
        status = NO_ROOM_FOR_KEYS
    if status == OK and entries.has_key(walk, entries.TAG_KEY):
        status = _note_tag(table, scan, entries.value_of(walk, entries.TAG_KEY))
    for met in range(walk.met_count):
        key = word_at(walk.met, met)
        if status == OK and key != entries.TAG_KEY:
            status = _note_key(table, scan, walk, key)
    return status


@inline
def _note_tag(table: int, scan: Any, feature: Span) -> int:
    header = header_at(table)
    status, kind, tag = example.read_feature(table, feature)
    if status != OK:
        return status
    if kind == example.BYTES and example.count_items(tag) == (OK, 1):
        tag, _ = example.next_item(tag)
    if number_of(scan.tags, tag, FEATURE) == NOT_FOUND:
        return NO_ROOM_FOR_KEYS
    scan.tagged += 1
    if header.scratch_start <= tag.start < header.scratch_end:
        header.scratch_start = header.scratch  # the table may now point at this copy
    return OK


@inline
def _note_key(table: int, scan: Any, walk: Any, key: int) -> int:
    """Note a key's Feature, or each step of its FeatureList."""
    value, is_feature = entries.value_of(walk, key), space_of(walk.keys, key) == FEATURE
    status, count = (OK, 1) if is_feature else example.count_items(value)
    for _ in range(count):
        feature, value = (value, value) if is_feature else example.next_item(value)
        status = _note_feature(table, scan, scan.statistics + key * STATISTICS_BYTES, feature)
        if status != OK:
            break
    return status


@inline
def _note_feature(table: int, scan: Any, address: int, feature: Span) -> int:
    statistics = statistics_at(address)
    status, kind, values = example.read_feature(table, feature)
    if status != OK or example.is_cut(values, kind):
        return example.MALFORMED
    if kind == example.NO_KIND:
        statistics.kindless += 1
        return OK

    if kind == example.FLOATS:
        count = size_of(values) // example.FLOAT_BYTES
    elif kind == example.INT64S:
        count = varints.count_varints(values)
        if statistics.rank == UNSET or (statistics.rank >= 0 and not _all_vary(statistics, count)):
            is_shape = count <= MAX_RANK and varints.decode_varints(values, scan.shape)[0] == OK
            _note_shape(address, scan.shape, count if is_shape else MIXED)
    else:
        is_one_value, kind = kind == example.ONE_BYTES, example.BYTES
        status, count = (OK, 1) if is_one_value else example.count_items(values)
        if status != OK:
            return status
        for _ in range(count):
            value, values = (values, values) if is_one_value else example.next_item(values)
            _note_bytes(scan, address, value)

    if not statistics.kinds & (1 << kind):
        statistics.kinds |= 1 << kind
        set_word(address, FIRST_OF_KIND + kind, scan.records)
    statistics.present += 1
    statistics.min_count = min(statistics.min_count, count)
    statistics.max_count = max(statistics.max_count, count)
    return OK


@inline
def _all_vary(statistics: Any, rank: int) -> bool:
    """Whether one more shape of this rank can tell nothing new."""
    return bool(rank == statistics.rank and statistics.varying == (1 << rank) - 1)


@helper
def _note_bytes(scan: Any, address: int, value: Span) -> None:
    statistics, size = statistics_at(address), size_of(value)
    statistics.min_size = min(statistics.min_size, size)
    statistics.max_size = max(statistics.max_size, size)
    statistics.size_bits |= size
    is_tensor, rank = False, MIXED
    if may_be_tensor(value):
        status, tensor = read_tensor(value, scan.shape)
        is_tensor = status == OK
        if is_tensor:
            statistics.proto_dtype = statistics.proto_dtype or tensor.dtype
            rank = tensor.rank if tensor.dtype == statistics.proto_dtype else MIXED
    if size:
        statistics.proto_lead += 1 if is_tensor else -1
    if statistics.rank != MIXED:
        _note_shape(address, scan.shape, rank)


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
    file = span_at(data, size)
    status, payload = framing.read_header(skip(file, damaged))
    if status == OK:
        after = damaged + size_of(payload) + framing.FRAME_BYTES
        if after == size or _starts_record(skip(file, after)):
            return after
    for offset in range(damaged + 1, size):
        if _starts_record(skip(file, offset)):
            return offset
    return size


@inline
def _starts_record(data: Span) -> bool:
    return framing.read_header(data)[0] == OK
