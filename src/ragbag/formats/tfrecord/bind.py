"""Matching each wanted field to the feature that holds it."""

from __future__ import annotations

import dataclasses

from ragbag.errors import SchemaError, place
from ragbag.formats.tfrecord.feature_stats import KIND_NAMES, FeatureStats, Key, Usage
from ragbag.formats.tfrecord.infer import (
    NATIVE_DTYPES,
    NATIVE_KINDS,
    check_one_kind,
    field_keys,
    inferred_field,
    proto_field,
)
from ragbag.formats.tfrecord.kernels import example
from ragbag.formats.tfrecord.kernels.keys import FEATURE, FEATURE_LIST
from ragbag.formats.tfrecord.kernels.tensor_proto import PROTO_DTYPES, STRINGS
from ragbag.formats.tfrecord.tag import parse_tag, shape_feature
from ragbag.reader.decode import Reading, reading
from ragbag.schema import Bytes, Field, List, Shape, Tensor
from ragbag.schema.dtypes import as_dtype, is_integer
from ragbag.schema.fields import UNTYPED, can_be_empty, leaf_of, with_leaf
from ragbag.schema.merge import (
    Declared,
    cannot_read_as,
    disagreement,
    in_dtype,
    reading_field,
    unknown_field,
    widen,
)
from ragbag.schema.native import with_native_options

RAW_NAME, TENSOR_NAME = "record", "tensor"


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a field lies in the records that have one tag, or none."""

    kind: int
    proto_dtype: int = 0
    shape: Shape | None = None
    shape_feature: str | None = None


@dataclasses.dataclass(frozen=True)
class Bound:
    key: Key | None
    """None if the whole record is the value."""

    reading: Reading
    untagged: Encoding
    tagged: dict[bytes, Encoding] = dataclasses.field(default_factory=dict)
    """The encoding in the records that have each schema tag."""

    @property
    def keys(self) -> set[Key | None]:
        """Its own key, and those of the features that hold its shapes."""
        shape_features = {each.shape_feature for each in (self.untagged, *self.tagged.values())}
        return {self.key, *((name, FEATURE) for name in shape_features if name is not None)}


def bind_fields(
    stats: FeatureStats, declared: Declared | None, file: str, *, raw: bool
) -> dict[str, Bound]:
    """`file` stands for the dataset in messages."""
    if raw or stats.other:
        return _bind_whole_record(stats, declared, file, raw=raw)
    binder = Binder(stats, file)
    wanted = dict.fromkeys(binder.keys) if declared is None else declared
    return {name: binder.bind(name, field) for name, field in wanted.items()}


def _bind_whole_record(
    stats: FeatureStats, declared: Declared | None, file: str, *, raw: bool
) -> dict[str, Bound]:
    tensor = proto_field(stats.whole) if stats.whole else None
    stored = Bytes() if raw else tensor
    if stored is None:
        raise SchemaError(
            f"{place(*stats.other or ())}: it is not a tf.train.Example, a SequenceExample or "
            "one of a set of like serialized tensors. Pass raw=True to get each record's bytes."
        )
    default_name = RAW_NAME if raw else TENSOR_NAME
    (name, wanted), *more = (declared or {default_name: None}).items()
    if more or (wanted is None and name != default_name):
        raise unknown_field(more[0][0] if more else name, [default_name], file)
    field = wanted or stored
    gathered = reading_field(stored, field)
    if gathered is None or (raw and isinstance(gathered, Tensor) and gathered.needs_shapes):
        raise cannot_read_as(file, name, stored, field)
    encoding = Encoding(example.BYTES, 0 if raw or not stats.whole else stats.whole.proto_dtype)
    return {name: Bound(None, reading(field, gathered), encoding)}


class Binder:
    """Binds fields to the features of some files. `file` stands for them all in messages."""

    def __init__(self, stats: FeatureStats, file: str) -> None:
        self.stats, self.file = stats, file
        self.keys = field_keys(stats)
        self.tags = {tag: parse_tag(tag, source) for tag, source in stats.tags.items()}

    def bind(self, name: str, wanted: Field | None, widest: Field | None = None) -> Bound:
        """`widest` is given if other files store the field in another dtype. It holds both."""
        key = self._key(name, wanted)
        usage, described = self.stats.usages.get(key), self._described(name)
        stored = described
        if usage is not None:
            check_one_kind(name, usage)
            stored = described or inferred_field(usage, key[1], self.stats.records)
        field = self._with_shape(name, wanted) if wanted else widest or stored
        assert field is not None
        field = with_native_options(field, described).replace(steps=key[1] == FEATURE_LIST)

        source = reading_field(described, field) if described else field.storage
        kind = (usage and usage.kind) or _usual_kind(source or field)
        if widest and source and kind in NATIVE_DTYPES:  # so that integers may become floats
            source = reading_field(stored or field, field)
        proto_dtype = 0 if described or not usage else _proto_dtype(source or field, usage)
        has_several = usage is not None and usage.max_count > 1
        gathered = source and _gathered(source, kind, proto_dtype, has_several, bool(described))
        if gathered is None:
            serialized = proto_field(usage) if usage and proto_dtype else None
            raise cannot_read_as(self.file, name, serialized or stored or field, field)

        untagged = Encoding(kind, proto_dtype, shape_feature=_shape_feature_of(gathered))
        if not described:
            untagged = self._with_own_shapes(name, field, gathered, untagged)
        elif _lacks_shape(gathered, untagged) or _would_guess(described, wanted, kind):
            untagged = Encoding(example.NO_KIND)
        # A tag leaves out a field only if it is a scalar or bytes, which `described` is not.
        unlisted = Encoding(example.NO_KIND) if described and wanted is None else untagged
        tagged = {
            tag: _tagged(name, told[name], gathered, kind, untagged) if name in told else unlisted
            for tag, told in self.tags.items()
        }
        if isinstance(leaf := leaf_of(field), Tensor):
            field = with_leaf(field, leaf.replace(shape_feature=None))
        return Bound(key, reading(field, gathered), untagged, tagged)

    def _with_own_shapes(
        self, name: str, field: Field, gathered: Field, encoding: Encoding
    ) -> Encoding:
        """ragbag writes a feature with the shapes that sizes do not tell, even with no tag."""
        if not _lacks_shape(gathered, encoding) or not self.stats.records:
            return encoding
        if (shape_feature(name), FEATURE) not in self.stats.usages:
            raise SchemaError(
                f"{place(self.file, field=name)}: a value's size does not tell its shape in "
                f"{field}. Name the feature that holds it, as in rb.Tensor(dtype, 'shape_name')."
            )
        return dataclasses.replace(encoding, shape_feature=shape_feature(name))

    def knows_type_of(self, name: str) -> bool:
        has_values = name in self.keys and self.stats.usages[self.keys[name]].kind
        return bool(has_values) or self._described(name) not in (None, UNTYPED)

    def _key(self, name: str, wanted: Field | None) -> Key:
        if wanted and wanted.steps and (name, FEATURE_LIST) in self.stats.usages:
            return name, FEATURE_LIST
        if name in self.keys:
            return self.keys[name]
        if wanted is None or (wanted.default is None and self.stats.records):
            raise unknown_field(name, self.keys, self.file)
        return name, FEATURE_LIST if wanted.steps else FEATURE

    def _described(self, name: str) -> Field | None:
        """The narrowest field that all the tags that mention it allow."""
        merged = None
        for tag, file in zip(self.tags.values(), self.stats.tags.values(), strict=True):
            if name in tag:
                wider = widen(merged or tag[name], tag[name])
                if wider is None:
                    raise disagreement(file, name, tag[name], merged or tag[name])
                merged = wider
        return merged

    def _with_shape(self, name: str, wanted: Field) -> Field:
        """Fill in a shape from its feature: axes equal in every record are fixed."""
        leaf = leaf_of(wanted)
        if not isinstance(leaf, Tensor) or leaf.shape_feature is None or leaf.shape:
            return wanted
        usage = self.stats.usages.get((leaf.shape_feature, FEATURE))
        if usage is None:
            if not self.stats.records:
                return with_leaf(wanted, leaf.replace(shape=(None,)))
            raise unknown_field(leaf.shape_feature, self.keys, self.file)
        shape = usage.shape if usage.first_records else ()
        if shape is None or list(usage.first_records) not in ([], [example.INT64S]):
            held = " and ".join(KIND_NAMES[kind] for kind in usage.first_records)
            raise SchemaError(
                f"{place(self.file, field=name)}: {leaf.shape_feature!r} must hold an int64 list "
                f"of one length in every record to be a shape, but it holds {usage.min_count} to "
                f"{usage.max_count} {held} values."
            )
        feature = leaf.shape_feature if None in shape else None
        return with_leaf(wanted, leaf.replace(shape=shape, shape_feature=feature))


def _usual_kind(field: Field) -> int:
    """For a feature that has no kind in any record."""
    leaf = leaf_of(field)
    is_bytes_list = isinstance(
        field.item if field.steps and isinstance(field, List) else field, List
    )
    if isinstance(leaf, Tensor) and not is_bytes_list:
        return NATIVE_KINDS.get(leaf.dtype, example.BYTES)
    return example.BYTES


def _proto_dtype(field: Field, usage: Usage) -> int:
    """Serialized tensors are unwrapped for every field but one that asks for bytes as they are."""
    if not usage.is_proto or usage.kind != example.BYTES:
        return 0
    leaf = leaf_of(field)
    if usage.proto_dtype != STRINGS:
        return usage.proto_dtype if isinstance(leaf, Tensor) else 0
    is_one_tensor = usage.max_count == 1 and not field.steps
    return STRINGS if is_one_tensor and field != Bytes() and not isinstance(leaf, Tensor) else 0


def _gathered(
    field: Field, kind: int, proto_dtype: int, has_several: bool, is_described: bool
) -> Field | None:
    """What the kernel gathers for a storage field, or None if the feature cannot give it."""
    if field.steps or (isinstance(field, Tensor) and kind == example.BYTES and has_several):
        step = field.item if isinstance(field, List) else _step_of(field)
        item = step and _gathered(step, kind, proto_dtype, False, is_described)
        return item and List(item)
    leaf = leaf_of(field)
    if isinstance(field, List) and (kind != example.BYTES or isinstance(field.item, List)):
        return None
    if not isinstance(leaf, Tensor):
        return field if kind == example.BYTES else None
    dtype = as_dtype(NATIVE_DTYPES.get(kind, PROTO_DTYPES.get(proto_dtype, leaf.dtype)))
    if is_integer(dtype) != is_integer(leaf.dtype):
        return None
    leaf = in_dtype(leaf, dtype)
    if leaf.default is None and can_be_empty(leaf) and (is_described or kind != example.BYTES):
        leaf = leaf.replace(default=[])  # an absent list is an empty one
    return with_leaf(field, leaf)


def _step_of(field: Field) -> Field | None:
    if not isinstance(field, Tensor) or not field.shape:
        return None
    filler = None if field.default is None else field.default_array()
    default = filler[0] if filler is not None and len(filler) else None
    return field.replace(shape=field.shape[1:], steps=False, default=default)


def _shape_feature_of(field: Field) -> str | None:
    leaf = leaf_of(field)
    return leaf.shape_feature if isinstance(leaf, Tensor) else None


def _lacks_shape(gathered: Field, encoding: Encoding) -> bool:
    leaf = leaf_of(gathered)
    has_shape = encoding.shape is not None or encoding.shape_feature or encoding.proto_dtype
    return isinstance(leaf, Tensor) and leaf.needs_shapes and not has_shape


def _would_guess(described: Field, wanted: Field | None, kind: int) -> bool:
    """Other records' tags do not say what this record's raw bytes are."""
    return wanted is None and kind == example.BYTES and isinstance(leaf_of(described), Tensor)


def _tagged(name: str, told: Field, gathered: Field, kind: int, untagged: Encoding) -> Encoding:
    """The encoding in records whose tag gives the field as `told`."""
    if told == UNTYPED:
        return Encoding(example.NO_KIND)
    stored = leaf_of(_step_of(told) or told if told.steps else told)
    leaf = leaf_of(gathered)
    if not isinstance(stored, Tensor) or not isinstance(leaf, Tensor):
        return untagged
    if len(stored.shape) != len(leaf.shape):  # a flat list, reshaped
        encoding = Encoding(kind, shape_feature=leaf.shape_feature)
        return Encoding(example.NO_KIND) if _lacks_shape(gathered, encoding) else encoding
    if stored.needs_shapes:
        return Encoding(kind, shape_feature=shape_feature(name))
    return Encoding(kind, shape=None if stored.shape == leaf.shape else stored.shape)
