"""From a file's columns and the wanted fields to the kernels' tables of levels."""

from __future__ import annotations

import dataclasses

import numpy as np

from ragbag.formats.arrow.columns import CODECS, Column, Step
from ragbag.formats.arrow.contents import DATA, LENGTH, NODE_WORDS, SIZE, VALIDITY, VIEWED, Contents
from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.locate import DESCRIPTOR
from ragbag.formats.arrow.seal import block_counts
from ragbag.formats.shard import Shard
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import address_of
from ragbag.schema import Field, List, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.fields import UNTYPED, Nothing, leaf_of
from ragbag.schema.merge import reading_field

MARKS_PER_BATCH = 32
NO_NODE = -1
ANY_LENGTH = 2**62


@dataclasses.dataclass
class ArrowShard(Shard):
    contents: Contents
    tables: tuple[object, ...]
    """What the descriptor points into."""

    checked: Array
    """A bit for each block that has matched its checksum."""

    def distrust(self) -> bool:
        self.checked[:] = 0
        return bool(self.contents.sums)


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


def _chain(column: Column | None, gathered: Field, nulls: Array) -> tuple[list[Step], Array | None]:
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


class ShardMaker:
    """Makes each file's shard. Files with like columns share the work that depends on no file."""

    def __init__(self, gathered: dict[str, Field]) -> None:
        self._gathered = gathered
        self._last: (
            tuple[dict[str, Column], bytes, tuple[Array, Int64Array, Int64Array, list[Array]]]
            | None
        ) = None

    def _program(self, contents: Contents) -> tuple[Array, Int64Array, Int64Array, list[Array]]:
        """Levels without buffers, the node of each, where each field's start, and fixed shapes."""
        nulls = np.asarray(contents.nodes[..., VALIDITY].any(axis=0))
        last = self._last
        if last and last[0] is contents.columns and last[1] == nulls.tobytes():
            return last[2]
        steps: list[Step] = []
        starts, templates = [], {}
        for name, field in self._gathered.items():
            chain, template = _chain(contents.columns.get(name), field, nulls)
            starts.append(len(steps) * levels.LEVEL_BYTES)
            for step in chain:
                if template is not None and (step.kind, step.node) == (levels.SHAPES, NO_NODE):
                    templates[len(steps)] = template
                steps.append(step)
        blank = np.zeros(len(steps), levels.LEVEL)
        for word, name in (
            ("kind", "kind"),
            ("width", "width"),
            ("is_axis", "is_list"),
            ("rank", "rank"),
        ):
            blank[word] = [getattr(step, name) for step in steps]
        blank["extra"] = blank["width"] * (blank["kind"] == levels.PACKED)
        blank["data"][list(templates)] = [address_of(template) for template in templates.values()]
        nodes = np.array([step.node for step in steps], np.int64)
        program = blank, nodes, np.array(starts, np.int64), list(templates.values())
        self._last = contents.columns, nulls.tobytes(), program
        return program

    def shard(self, contents: Contents) -> ArrowShard:
        starts = np.concatenate([[0], np.cumsum(contents.rows)])
        descriptor, tables = np.zeros((), DESCRIPTOR), (starts,)
        checked = np.zeros(0, np.uint8)
        if len(contents.rows):
            program = self._program(contents)
            table, checked = _levels(contents, *program[:2])
            bits = (int(starts[-1]) // (MARKS_PER_BATCH * len(table))).bit_length()
            marks = np.arange((starts[-1] >> bits) + 2) << bits
            guide = starts[:-1].searchsorted(marks, "right") - 1
            descriptor[()] = (
                *(address_of(starts), address_of(guide), bits),
                *(address_of(table), table[0].nbytes, address_of(program[2])),
            )
            tables += (program, table, guide)  # type: ignore[assignment]
        return ArrowShard(
            int(starts[-1]), contents.digest, descriptor, contents.data, contents, tables, checked
        )


def _levels(contents: Contents, blank: Array, numbers: Int64Array) -> tuple[Array, Array]:
    """Every batch's levels, and the bits that remember which blocks have been checked."""
    base, has_node = address_of(contents.data), numbers != NO_NODE
    table = np.tile(blank, (len(contents.rows), 1))
    no_node = np.zeros((len(table), 1, NODE_WORDS), np.int64)
    all_nodes = np.concatenate([contents.nodes, no_node], axis=1)  # NO_NODE picks the last
    nodes = all_nodes[:, numbers]
    kind, width, size = blank["kind"], np.maximum(blank["width"], 1), nodes[..., SIZE]

    # No kernel reads past a level's length, so this is where a lying file is stopped.
    length = np.where(kind == levels.BITS, 8 * size, size // width)
    length -= (kind == levels.OFFSETS) & (length > 0)
    length //= np.where(kind == levels.SHAPES, np.maximum(blank["rank"], 1), 1)
    length = np.where(np.isin(kind, (levels.REPEAT, levels.ABSENT)), ANY_LENGTH // width, length)
    length = np.where(kind == levels.SHAPES, length, np.minimum(length, nodes[..., LENGTH]))
    table["length"] = np.where(has_node, length, ANY_LENGTH)
    table["validity"] = np.where(
        (nodes[..., VALIDITY] > 0) & (kind != levels.SHAPES), base + nodes[..., VALIDITY], 0
    )
    table["data"] += np.where(has_node, base + nodes[..., DATA], 0)
    table["size"] = size
    table["extra"] += nodes[..., VIEWED]

    counts = block_counts(all_nodes)
    checked = np.zeros(counts.sum() // 8 + 1 if contents.sums else 0, np.uint8)
    if contents.sums:
        table["sums"], table["checked"] = base + contents.sums, address_of(checked)
        table["first_block"] = (np.cumsum(counts).reshape(counts.shape) - counts)[:, numbers]
    return table, checked
