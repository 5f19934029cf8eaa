"""Where the wanted values lie in the wanted records."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import example, framing
from ragbag.formats.tfrecord.kernels.keys import FEATURE, NOT_FOUND, number_of
from ragbag.formats.tfrecord.kernels.values import (
    BINDING_BYTES,
    binding_at,
    put_bytes,
    put_feature,
    put_steps,
    put_usual_feature,
)
from ragbag.formats.tfrecord.kernels.wire import count_varints, decode_varints
from ragbag.kernels.gather import NO_SCRATCH, OK, SPAN, VARIES, column_of, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    fill_bytes,
    load_i64,
    prefetch_range,
    set_word,
    struct,
    word_at,
)
from ragbag.kernels.shards import find_shard, row_for

NO_KEY = -1
WALK_BYTES = example.WALK.itemsize
FAR_RECORDS, NEAR_RECORDS = 8, 2
HEAD_BYTES = 256
MAX_PREFETCH_BYTES = 16 * 2**10

DESCRIPTOR, descriptor_at = struct("data", "size", "offsets")
PLAN, plan_at = struct(
    "keys",  # a key table, or 0 if each whole record is the one value
    "key_count",
    "tags",  # a key table, or 0 if one set of bindings serves every record
    "untagged",  # the set of bindings for records with no known tag
    "bindings",  # (sets, fields) BINDINGs
    "fields",
)


@inline
def _find_records(shards: int, indices: int, count: int, found: int) -> None:
    """Note each record's address and extent. The index loads overlap, as none waits for another."""
    for position in range(count):
        address, record = find_shard(shards, word_at(indices, position))
        shard = descriptor_at(address)
        start, stop = word_at(shard.offsets, record), word_at(shard.offsets, record + 1)
        is_inside = 0 <= start <= stop <= shard.size
        set_word(found, 2 * position, shard.data + start)
        set_word(found, 2 * position + 1, stop - start if is_inside else 0)


@kernel
def locate(table: int, plan_address: int, shards: int, indices: int, rows: int, count: int) -> int:
    plan, header = plan_at(plan_address), header_at(table)
    walk_bytes = WALK_BYTES + plan.key_count * example.SLOT_BYTES
    if not has_scratch(table, walk_bytes + count * SPAN):
        return NO_SCRATCH
    walk_address, found = header.scratch, header.scratch + walk_bytes
    header.scratch = found + count * SPAN
    fill_bytes(walk_address, 0, walk_bytes)
    walk = example.walk_at(walk_address)
    walk.keys, walk.slots = plan.keys, walk_address + WALK_BYTES
    _find_records(shards, indices, count, found)

    for position in range(count):
        record, extent = word_at(found, 2 * position), word_at(found, 2 * position + 1)
        # A record's start is asked for early, which also finds its page. The rest follows later.
        far, near = min(position + FAR_RECORDS, count - 1), min(position + NEAR_RECORDS, count - 1)
        prefetch_range(word_at(found, 2 * far), min(word_at(found, 2 * far + 1), HEAD_BYTES))
        wanted, wanted_size = word_at(found, 2 * near), word_at(found, 2 * near + 1)
        wanted_end = wanted + min(wanted_size, MAX_PREFETCH_BYTES)
        status = framing.check_record(record, record + extent, wanted + HEAD_BYTES, wanted_end)
        if status == OK:
            payload, row = record + framing.HEADER_BYTES, row_for(rows, position)
            status = _put_record(
                table, plan, walk_address, row, payload, payload + load_i64(record)
            )
        if status != OK:
            header.position = position
            return status
    return OK


@inline
def _put_record(table: int, plan: Any, walk_address: int, row: int, start: int, end: int) -> int:
    walk = example.walk_at(walk_address)
    if not plan.keys:
        binding = binding_at(plan.bindings)
        return put_bytes(table, walk, column_of(table, 0), row, binding, start, end)
    status = example.walk_example(table, walk_address, start, end)
    if status != OK:
        return status
    bindings = plan.bindings
    if plan.tags:
        bindings += _tag_number(table, plan, walk) * plan.fields * BINDING_BYTES

    for field in range(plan.fields):
        binding = binding_at(bindings + field * BINDING_BYTES)
        column, slot = column_of(table, binding.column), example.slot_of(walk, binding.key)
        start, end = (slot.start, slot.end) if slot.stamp == walk.stamp else (0, 0)
        if binding.is_usual and put_usual_feature(table, column, row, binding, start, end):
            continue
        status = _put_field(table, walk, column, row, binding, start, end)
        if status != OK:
            return status
    return OK


@helper
def _tag_number(table: int, plan: Any, walk: Any) -> int:
    slot, number = example.slot_of(walk, example.TAG_KEY), NOT_FOUND
    if slot.stamp == walk.stamp:
        kind, start, end = example.read_feature(table, slot.start, slot.end)
        if kind == example.BYTES:
            start, end = example.next_item(start, end)
        number = number_of(plan.tags, start, end - start, FEATURE)
    return int(plan.untagged) if number == NOT_FOUND else number


@helper
def _put_field(
    table: int, walk: Any, column: Any, row: int, binding: Any, start: int, end: int
) -> int:
    header = header_at(table)
    header.column = column.number
    # Shapes are read from `shapes` one after another, as a list's items each need their own.
    walk.shapes, walk.shapes_end = binding.shape, VARIES
    if binding.shape_key != NO_KEY:
        walk.shapes = walk.shapes_end = header.scratch
        slot = example.slot_of(walk, binding.shape_key)
        if slot.stamp == walk.stamp:
            kind, sizes, sizes_end = example.read_feature(table, slot.start, slot.end)
            if kind < 0:
                return -kind
            room = WORD * count_varints(sizes, sizes_end - sizes) if kind == example.INT64S else 0
            if not has_scratch(table, room):
                return NO_SCRATCH
            if room and decode_varints(sizes, sizes_end - sizes, header.scratch) < 0:
                return example.MALFORMED
            walk.shapes = header.scratch
            walk.shapes_end = header.scratch = header.scratch + room
    if binding.is_steps:
        return put_steps(table, walk, column, row, binding, start, end)
    return put_feature(table, walk, column, row, binding, start, end)
