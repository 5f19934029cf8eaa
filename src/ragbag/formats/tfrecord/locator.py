"""Bound fields as tables for the locate kernel, and its statuses as errors."""

from __future__ import annotations

import collections

import numpy as np

from ragbag.batch.gather import Column, Fault, Gather
from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.tfrecord.bind import Bound, Encoding
from ragbag.formats.tfrecord.feature_stats import KIND_NAMES, FeatureStats, Key
from ragbag.formats.tfrecord.kernels import entries, example, locate
from ragbag.formats.tfrecord.kernels.keys import FEATURE, FEATURE_LIST, KeyTable
from ragbag.formats.tfrecord.kernels.tensor_proto import PROTO_DTYPES
from ragbag.formats.tfrecord.kernels.values import BINDING
from ragbag.formats.tfrecord.scanner import PROBLEMS, REMEDY, damage
from ragbag.formats.tfrecord.tag import TAG_NAME
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import address_of, struct_row
from ragbag.reader.backend import Derive, Locator, Place, Shard
from ragbag.schema import List, Schema, Shape, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.fields import leaf_of


class TFRecordShard(Shard):
    """It holds the offsets of its records."""

    def extents(self, first: int, stop: int) -> list[tuple[int, int]]:
        return [(int(self.held[first]), int(self.held[stop]))]


class TFRecordLocator(Locator):
    reads_whole_records = True

    def __init__(
        self,
        bound: dict[str, Bound],
        stats: FeatureStats,
        derived: dict[str, Derive] | None = None,
        schema: Schema | None = None,
    ) -> None:
        super().__init__({name: field.reading for name, field in bound.items()}, derived, schema)
        self.bound, self._stats = bound, stats
        self._key_numbers: dict[Key, int] = {(TAG_NAME, FEATURE): entries.TAG_KEY}
        self._shapes: dict[Shape, Array] = {}
        self._uses = collections.Counter(key for field in bound.values() for key in field.keys)
        """A scalar that is stored as the walk passes it cannot serve another field too."""
        is_whole_record = any(field.key is None for field in bound.values())

        # Most datasets have one tag or none, and then the kernel need not look at tags at all.
        tags = [] if is_whole_record else list(stats.tags)
        encodings = [
            [each.tagged.get(tag, each.untagged) for each in bound.values()] for tag in tags
        ]
        if stats.tagged < stats.records or not tags:
            encodings.append([each.untagged for each in bound.values()])
        sets = [
            list(map(self._binding, bound.values(), row, self.layout.roots)) for row in encodings
        ]
        self._bindings = np.array(sets, BINDING)
        self._keys = KeyTable([(name.encode(), space) for name, space in self._key_numbers])
        self._tags = KeyTable([(tag, FEATURE) for tag in stats.tags])
        self._table = np.zeros((), locate.PLAN)
        self._table["keys"] = 0 if is_whole_record else self._keys.address
        self._table["key_count"] = len(self._keys)
        self._table["tags"] = self._tags.address if any(row != sets[0] for row in sets) else 0
        self._table["untagged"], self._table["fields"] = len(sets) - 1, len(bound)
        self._table["bindings"] = address_of(self._bindings)
        self._address = address_of(self._table)

    def _binding(self, field: Bound, encoding: Encoding, column: Column) -> tuple[int, ...]:
        gathered = field.reading.gathered
        leaf = leaf_of(gathered)
        shape = 0
        if encoding.shape is not None:
            sizes = np.array(
                [VARIES if size is None else size for size in encoding.shape], np.int64
            )
            shape = address_of(self._shapes.setdefault(encoding.shape, sizes))
        shape_key = locate.NO_KEY
        if encoding.shape_feature is not None:
            shape_key = self._number((encoding.shape_feature, FEATURE))
        is_plain = encoding == Encoding(encoding.kind) and encoding.kind != example.NO_KIND
        is_scalar = is_plain and encoding.kind != example.BYTES and column.is_dense
        is_scalar &= column.fixed_bytes == column.dtype.itemsize and self._uses[field.key] == 1
        return struct_row(
            BINDING,
            key=self._number(field.key) if field.key else entries.TAG_KEY,
            column=column.number,
            kind=encoding.kind,
            is_steps=field.key is not None and field.key[1] == FEATURE_LIST,
            is_usual=is_plain and not isinstance(gathered, List),
            is_scalar=is_scalar,
            proto_dtype=encoding.proto_dtype,
            shape=shape,
            shape_key=shape_key,
            rank=len(leaf.shape) if isinstance(leaf, Tensor) else 0,
        )

    def _number(self, key: Key) -> int:
        return self._key_numbers.setdefault(key, len(self._key_numbers))

    def only(self, name: str) -> Locator:
        return TFRecordLocator({name: self.bound[name]}, self._stats)

    def is_raw(self, name: str) -> bool:
        return self.bound[name].untagged.kind == example.BYTES

    def locate(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        return locate.locate(gather.address, self._address, shards, indices, rows, count)

    def ask_for_pages(
        self, gather: Gather, shards: int, indices: Int64Array, first: int, stop: int
    ) -> None:
        locate.ask_for_records(gather.address, shards, address_of(indices), first, stop)

    def explain(self, status: int, fault: Fault, where: Place) -> Error:
        file, record, shard = where
        if status in PROBLEMS:
            offset = int(shard.held[record])
            return CorruptFileError(f"{damage(file, record, offset, PROBLEMS[status])}. {REMEDY}")
        if status in (example.MALFORMED, example.OTHER_MESSAGE):
            return SchemaError(
                f"{place(file, record)}: it is not a well-formed tf.train.Example. "
                "Pass raw=True to get each record's bytes."
            )
        _, name, found, expected = fault
        if status == example.WRONG_KIND and expected == example.NO_KIND:
            problem = (
                "it is not of the type that other records say they have. Declare it in fields="
            )
        elif status == example.WRONG_KIND:
            problem = f"expected {KIND_NAMES[expected]} values, found {KIND_NAMES[found]} values"
        elif status == example.NOT_ONE_VALUE:
            problem = f"expected one value, found {found}. Declare {List(self.schema[name])}"
        elif status == example.WRONG_DTYPE:
            dtypes = [PROTO_DTYPES.get(code, "string") for code in (expected, found)]
            problem = "expected a serialized tensor of {}, found one of {}".format(*dtypes)
        elif status == example.NOT_A_TENSOR:
            problem = "it is not a well-formed serialized tensor. Declare rb.Bytes() for its bytes"
        else:
            problem = f"its shape feature is missing, or has fewer than {expected} sizes for it"
        return SchemaError(f"{place(file, record, name)}: {problem}.")
