"""Where the wanted values lie in the wanted records."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import entries, example, framing, varints
from ragbag.formats.tfrecord.kernels.keys import FEATURE, NOT_FOUND, number_of
from ragbag.formats.tfrecord.kernels.values import (
    BINDING_BYTES,
    binding_at,
    put_bytes,
    put_feature,
    put_steps,
    put_usual_feature,
)
from ragbag.kernels.gather import NO_SCRATCH, VARIES, column_of, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import WORD, fill_bytes, prefetch, struct, word_at
from ragbag.kernels.span import Span, size_of
from ragbag.kernels.status import OK
from ragbag.reader.kernels.pages import ask_for_pages
from ragbag.reader.kernels.shards import find_shard, row_for

NO_KEY = -1
WALK_BYTES = entries.WALK.itemsize

# Shuffled records lie far apart, so each waits for memory three times: for its entry in the index,
# for the CPU to look up its pages, and for its bytes. All three are started well ahead. The CPU
# overlaps page look-ups only if they come close together, so the first two are done in groups.
GROUP = 32
RECORDS_AHEAD = 8
RING = 4 * GROUP  # holds the records from the one that is being read to the furthest one ahead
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
FOUND, found_at = struct("shard", "index_entry", "start", "end")
FOUND_BYTES = FOUND.itemsize
RING_BYTES = RING * FOUND_BYTES


@inline
def _found(ring: int, position: int) -> Any:
    return found_at(ring + (position & (RING - 1)) * FOUND_BYTES)


@inline
def _record(ring: int, position: int) -> Span:
    return Span(_found(ring, position).start, _found(ring, position).end)


@inline
def _find_index_entries(ring: int, shards: int, indices: int, first: int, stop: int) -> None:
    for position in range(first, stop):
        found = _found(ring, position)
        found.shard, number = find_shard(shards, word_at(indices, position))
        found.index_entry = descriptor_at(found.shard).offsets + WORD * number
        prefetch(found.index_entry)


@inline
def _find_records(ring: int, first: int, stop: int) -> None:
    """Follow the index entries that have been found, and start to look up the records' pages."""
    for position in range(first, stop):
        found = _found(ring, position)
        shard = descriptor_at(found.shard)
        start, end = word_at(found.index_entry, 0), word_at(found.index_entry, 1)
        is_inside = 0 <= start <= end <= shard.size
        found.start, found.end = shard.data + start, shard.data + (end if is_inside else start)
    for position in range(first, stop):
        record = _record(ring, position)
        prefetch(record.start)
        prefetch(record.start + (size_of(record) >> 1))
        prefetch(record.end - 1)


@inline
def _expect_scalars(table: int, plan: Any, walk: Any) -> None:
    for field in range(plan.fields):
        binding = binding_at(plan.bindings + field * BINDING_BYTES)
        if binding.is_scalar:
            slot = entries.slot_of(walk, binding.key)
            slot.scalar_kind, slot.scalars = binding.kind, column_of(table, binding.column).entries


@kernel
def ask_for_records(table: int, shards: int, indices: int, first: int, stop: int) -> None:
    if not has_scratch(table, RING_BYTES):
        return
    ring = header_at(table).scratch
    for position in range(first, stop):
        _find_index_entries(ring, shards, indices, position, position + 1)
        _find_records(ring, position, position + 1)
        ask_for_pages(_record(ring, position).start, _record(ring, position).end)


@kernel
def locate(table: int, plan_address: int, shards: int, indices: int, rows: int, count: int) -> int:
    """Check each record and put its values. After a failure, the header says at which position."""
    plan, header = plan_at(plan_address), header_at(table)
    walk_bytes = WALK_BYTES + plan.key_count * entries.SLOT_BYTES
    if not has_scratch(table, walk_bytes + RING_BYTES):
        return NO_SCRATCH
    walk_address, ring = header.scratch, header.scratch + walk_bytes
    header.scratch = ring + RING_BYTES
    fill_bytes(walk_address, 0, walk_bytes)
    walk = entries.walk_at(walk_address)
    walk.keys, walk.slots = plan.keys, walk_address + WALK_BYTES
    _expect_scalars(table, plan, walk)

    _find_index_entries(ring, shards, indices, 0, min(RECORDS_AHEAD + GROUP, count))
    _find_records(ring, 0, min(RECORDS_AHEAD, count))
    for position in range(count):
        ahead = position + RECORDS_AHEAD
        if position % GROUP == 0:
            _find_records(ring, ahead, min(ahead + GROUP, count))
            _find_index_entries(ring, shards, indices, ahead + GROUP, min(ahead + 2 * GROUP, count))
        later = _record(ring, min(ahead, count - 1))
        wanted = Span(later.start, min(later.end, later.start + MAX_PREFETCH_BYTES))
        status, payload = framing.read_header(_record(ring, position))
        if status == OK:
            status = framing.check_payload(payload, wanted)
        if status == OK:
            status = _put_record(table, plan, walk, row_for(rows, position), payload)
        if status != OK:
            header.position = position
            return status
    return OK


@inline
def _put_record(table: int, plan: Any, walk: Any, row: int, payload: Span) -> int:
    if not plan.keys:
        return put_bytes(table, walk, column_of(table, 0), row, binding_at(plan.bindings), payload)
    walk.row = row
    status = entries.walk_example(table, walk, payload)
    if status != OK:
        return status
    status, set_number = _tag_number(table, plan, walk) if plan.tags else (OK, 0)
    if status != OK:
        return status

    bindings = plan.bindings + set_number * plan.fields * BINDING_BYTES
    for field in range(plan.fields):
        binding = binding_at(bindings + field * BINDING_BYTES)
        if binding.is_scalar and entries.slot_of(walk, binding.key).stored_stamp == walk.stamp:
            continue
        column, value = column_of(table, binding.column), entries.value_of(walk, binding.key)
        if binding.is_usual and put_usual_feature(table, column, row, binding, value):
            continue
        status = _put_field(table, walk, column, row, binding, value)
        if status != OK:
            return status
    return OK


@helper
def _tag_number(table: int, plan: Any, walk: Any) -> tuple[int, int]:
    """Which set of bindings serves the record that was walked last."""
    status, number = OK, NOT_FOUND
    if entries.has_key(walk, entries.TAG_KEY):
        status, kind, tag = example.read_feature(table, entries.value_of(walk, entries.TAG_KEY))
        if kind == example.BYTES:
            tag, _ = example.next_item(tag)
        number = number_of(plan.tags, tag, FEATURE)
    return status, plan.untagged if number == NOT_FOUND else number


@helper
def _put_field(table: int, walk: Any, column: Any, row: int, binding: Any, value: Span) -> int:
    header_at(table).column = column.number
    # Shapes are read from `shapes` one after another, as a list's items each need their own.
    walk.shapes, walk.shapes_end = binding.shape, VARIES
    if binding.shape_key != NO_KEY:
        status = _decode_shapes(table, walk, entries.value_of(walk, binding.shape_key))
        if status != OK:
            return status
    if binding.is_steps:
        return put_steps(table, walk, column, row, binding, value)
    return put_feature(table, walk, column, row, binding, value)


@inline
def _decode_shapes(table: int, walk: Any, feature: Span) -> int:
    """Point the walk at a shape feature's sizes. One that is no int64 list has none."""
    header, count = header_at(table), 0
    status, kind, sizes = example.read_feature(table, feature)
    if status == OK and kind == example.INT64S:
        if not has_scratch(table, WORD * varints.count_varints(sizes)):
            return NO_SCRATCH
        status, count = varints.decode_varints(sizes, header.scratch)
    walk.shapes = header.scratch
    walk.shapes_end = header.scratch = header.scratch + WORD * count
    return status
