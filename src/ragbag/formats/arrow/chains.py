"""From a file's columns and the wanted fields to the kernels' tables of levels."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.formats.arrow.columns import CODECS, ArrowColumn, Step
from ragbag.formats.arrow.contents import SIZE, VALIDITY, Contents
from ragbag.formats.arrow.extents import extents_of
from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.locate import DESCRIPTOR
from ragbag.formats.arrow.kernels.place import NO_NODE, place_levels
from ragbag.formats.arrow.seal import block_counts
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import address_of
from ragbag.reader.backend import Shard
from ragbag.schema import Field, List, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.fields import UNTYPED, Nothing, leaf_of
from ragbag.schema.merge import reading_field

MARKS_PER_BATCH = 32
NO_BITS = np.zeros(0, np.uint8)
_LEVEL_WORDS = levels.LEVEL.names or ()


@dataclasses.dataclass
class ArrowShard(Shard):
    contents: Contents
    names: list[str]
    checked: Array
    """A bit for each block that has matched its checksum."""

    def extents(self, first: int, stop: int) -> list[tuple[int, int]]:
        return extents_of(self.contents, self.names, first, stop)

    @property
    def size(self) -> int:
        return len(self.data) or int(self.contents.nodes[..., SIZE].sum())

    def distrust(self) -> None:
        self.checked[:] = 0

    @cached_property
    def objects(self) -> dict[str, Any]:
        """By field, the `objects.ShardColumn` of each that is read as Python's own values."""
        return {}


def gathered_field(stored: Field, wanted: Field) -> Field | None:
    """`reading_field`, and also a Tensor from lists within lists."""
    if isinstance(stored, Nothing):
        return wanted.storage
    leaf = leaf_of(stored)
    if isinstance(stored, List) and isinstance(wanted, Tensor) and isinstance(leaf, Tensor):
        stored = leaf.replace(shape=(None,) * stored.depth + leaf.shape)
        is_flat = not leaf.needs_shapes and len(stored.shape) == len(wanted.shape)
        return reading_field(stored, wanted) if is_flat else None
    gathered = reading_field(stored, wanted)
    target = gathered and leaf_of(gathered)
    has_shape = (
        isinstance(leaf, Tensor)
        and isinstance(target, Tensor)
        and len(leaf.shape) == len(target.shape)
    )
    if isinstance(target, Tensor) and target.needs_shapes and not has_shape and stored != UNTYPED:
        return None
    return gathered


def _chain(
    column: ArrowColumn | None, gathered: Field, nulls: Array
) -> tuple[list[Step], Array | None]:
    """The steps to one field's values, in which `is_list` now marks axes; and any fixed shape."""
    if (
        column is None
        or column.field is None
        or (column.field == UNTYPED and not any(nulls[step.node] for step in column.path))
    ):
        return [Step(levels.ABSENT if column is None else levels.EMPTY, NO_NODE)], None
    stored, leaf = leaf_of(column.field), leaf_of(gathered)
    if column.compression:
        rank = len(stored.shape) if isinstance(stored, Tensor) else 0
        return [
            Step(levels.PACKED, NO_NODE, CODECS.index(column.compression), rank=rank),
            *column.path,
        ], None

    lists = [number for number, step in enumerate(column.path) if step.is_list]
    depth = gathered.depth if isinstance(gathered, List) else 0
    inner = lists[depth:]
    # Lists within a tensor's lists may be uneven, so each must be looked at.
    is_nested = any(column.path[number].kind == levels.OFFSETS for number in inner[1:])
    axes = (
        lists
        if is_nested and isinstance(leaf, Tensor) and len(inner) == len(leaf.shape)
        else lists[:depth]
    )
    steps = [
        dataclasses.replace(step, is_list=number in axes, rank=step.rank or step.is_list)
        for number, step in enumerate(column.path)
    ]
    template = None
    is_shaped = len(axes) > depth or any(step.kind == levels.SHAPES for step in steps)
    if isinstance(stored, Tensor) and isinstance(leaf, Tensor) and not is_shaped:
        is_comparable = len(stored.shape) == len(leaf.shape) > 0
        if is_comparable and (
            leaf.needs_shapes or (len(leaf.shape) > 1 and not leaf.fits(stored.shape))
        ):
            template = np.array([VARIES if size is None else size for size in stored.shape])
            steps.insert(
                axes[-1] + 1 if axes else 0, Step(levels.SHAPES, NO_NODE, rank=len(template))
            )

    # A fixed-size list of values with no nulls is itself just a wider value.
    while len(steps) > 1 and steps[-1].kind == levels.VALUES and steps[-2].kind == levels.REPEAT:
        repeat, values = steps[-2:]
        if repeat.is_list or not repeat.width or nulls[repeat.node] or nulls[values.node]:
            break
        steps[-2:] = [dataclasses.replace(values, width=values.width * repeat.width)]
    return steps, template


class _Program(NamedTuple):
    """The levels of the wanted fields, before they have any batch's buffers."""

    levels: Array
    nodes: Int64Array
    """Of each level."""

    starts: Int64Array
    """The offset of each field's first level."""

    templates: list[Array]
    """Fixed shapes, which the levels point to."""


def _program(columns: dict[str, ArrowColumn], gathered: dict[str, Field], nulls: Array) -> _Program:
    rows: list[tuple[int, ...]] = []
    nodes, starts, templates = [], [], []
    known: dict[tuple[int, ...], tuple[list[Step], list[tuple[int, ...]]]] = {}
    has_nulls = bool(nulls.any())
    for name, field in gathered.items():
        column = columns.get(name)
        first_node = column.first_node if column else 0
        kind = id(column and column.path), id(column and column.field), id(field)
        if has_nulls or kind not in known:
            steps, template = _chain(column, field, nulls[first_node:])
            templates += [] if template is None else [template]
            known[kind] = steps, [_blank_level(step, template) for step in steps]
        steps, blanks = known[kind]
        starts.append(len(rows) * levels.LEVEL_BYTES)
        rows += blanks
        nodes += [NO_NODE if step.node == NO_NODE else first_node + step.node for step in steps]
    blank = np.array(rows, np.int64).reshape(len(rows), len(_LEVEL_WORDS))
    return _Program(blank, np.array(nodes, np.int64), np.array(starts, np.int64), templates)


def _blank_level(step: Step, template: Array | None) -> tuple[int, ...]:
    words = {"kind": step.kind, "width": step.width, "is_axis": step.is_list, "rank": step.rank}
    if step.kind == levels.PACKED:
        words["extra"] = step.width
    if template is not None and (step.kind, step.node) == (levels.SHAPES, NO_NODE):
        words["data"] = address_of(template)
    return tuple(words.get(name, 0) for name in _LEVEL_WORDS)


class ShardMaker:
    """Makes each file's shard. Files with like columns share the work that depends on no file."""

    def __init__(self, gathered: dict[str, Field]) -> None:
        self._gathered, self._names = gathered, list(gathered)
        self._last: tuple[dict[str, ArrowColumn], bytes, _Program] | None = None

    def _program_for(self, contents: Contents) -> _Program:
        nulls, last = np.asarray(contents.nodes[..., VALIDITY].any(axis=0)), self._last
        if not (last and last[0] is contents.columns and last[1] == nulls.tobytes()):
            program = _program(contents.columns, self._gathered, nulls)
            self._last = last = contents.columns, nulls.tobytes(), program
        return last[2]

    def shard(self, contents: Contents) -> ArrowShard:
        starts = offsets_of(contents.rows)
        count, words, checked = int(starts[-1]), (0,) * len(DESCRIPTOR.names or ()), NO_BITS
        tables: tuple[object, ...] = ()
        if len(contents.rows):
            program = self._program_for(contents)
            table, checked = _levels(contents, program)
            bits = (count // (MARKS_PER_BATCH * len(table))).bit_length()
            marks = np.arange(0, count + (2 << bits), 1 << bits)
            guide = starts[1:-1].searchsorted(marks, "right")
            words = (
                *(address_of(starts), address_of(guide), bits),
                *(address_of(table), program.levels.nbytes, address_of(program.starts)),
            )
            tables = starts, guide, table, program
        descriptor = np.array(words, np.int64)
        return ArrowShard(descriptor, contents.data, tables, contents, self._names, checked)


def _levels(contents: Contents, program: _Program) -> tuple[Array, Array]:
    """Every batch's levels, and the bits that remember which blocks have been checked."""
    base, (batches, node_count, _) = address_of(contents.data), contents.nodes.shape
    first_blocks = offsets_of(block_counts(contents.nodes).ravel())
    checked = np.zeros(first_blocks[-1] // 8 + 1, np.uint8) if contents.sums else NO_BITS
    table = program.levels[None].repeat(batches, axis=0)
    place_levels(
        address_of(table),
        address_of(program.nodes),
        len(program.nodes),
        batches,
        address_of(contents.nodes),
        address_of(first_blocks),
        node_count,
        base,
        contents.sums and base + contents.sums,
        address_of(checked),
    )
    return table, checked
