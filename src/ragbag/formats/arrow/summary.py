"""What is known of an Arrow file while it is not loaded. Manifests of folders store this too."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

import numpy as np

from ragbag.formats.arrow.columns import ArrowColumn
from ragbag.formats.arrow.contents import LENGTH, VALIDITY, Contents
from ragbag.formats.arrow.kernels import levels
from ragbag.kernels.memory import address_of, view_at
from ragbag.reader.fields import Nulls
from ragbag.schema.notation import format_field, parse_field
from ragbag.storage.files import Summary


class Summariser:
    """Files that share their columns share the text that describes them."""

    def __init__(self) -> None:
        self._last: tuple[dict[str, ArrowColumn] | None, str] = None, ""

    def summary_of(self, contents: Contents, is_decoded: bool) -> Summary:
        columns, text = self._last
        if columns is not contents.columns:
            self._last = contents.columns, (text := format_columns(contents.columns))
        facts = {
            "columns": text,
            "is_decoded": is_decoded,
            "checksums": bool(contents.sums),
            "metadata": contents.metadata,
        }
        if contents.nodes[..., VALIDITY].any():
            facts["nulls"] = count_nulls(contents)
        return Summary(int(contents.rows.sum()), contents.digest, len(contents.data), facts)


def format_columns(columns: dict[str, ArrowColumn]) -> str:
    return json.dumps(
        [
            [
                name,
                column.field and format_field(column.field),
                column.type_name,
                column.compression,
            ]
            for name, column in columns.items()
        ]
    )


def columns_in(summary: Summary) -> dict[str, ArrowColumn]:
    """A summary's columns have their types, but no paths."""
    return _parse(summary.facts["columns"])


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> dict[str, ArrowColumn]:
    return {
        name: ArrowColumn(field and parse_field(field), (), type_name, compression)
        for name, field, type_name, compression in json.loads(text)
    }


def count_nulls(contents: Contents) -> dict[str, Nulls]:
    """For each column that has any."""
    found = {name: _nulls_of(contents, column) for name, column in contents.columns.items()}
    return {name: nulls for name, nulls in found.items() if any(nulls)}


def _nulls_of(contents: Contents, column: ArrowColumn) -> Nulls:
    counts = [
        _nulls_in_node(contents, node, is_all_null=step.kind == levels.ABSENT)
        for step, node in zip(column.path, column.nodes, strict=True)
    ]
    lists = [number + 1 for number, step in enumerate(column.path) if step.is_list] or [len(counts)]
    # A struct's null is usually a null in each of its members too, so the two are not added up.
    depths: Sequence[list[int]] = (
        counts[: lists[0]],
        counts[lists[0] : lists[-1]],
        counts[lists[-1] :],
    )
    return Nulls(*(max(depth, default=0) for depth in depths))


def _nulls_in_node(contents: Contents, node: int, *, is_all_null: bool) -> int:
    count = 0
    for length, place in contents.nodes[:, node, [LENGTH, VALIDITY]].tolist():
        if place and not is_all_null:
            bits = view_at(address_of(contents.data) + place, -(-length // 8))
            count -= int(np.count_nonzero(np.unpackbits(bits, count=length, bitorder="little")))
        count += length if place else 0
    return int(count)
