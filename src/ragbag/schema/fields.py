"""The kinds of field. They only describe: formats and writers do the work."""

from __future__ import annotations

import dataclasses
import json
import math
import operator
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, Self, TypeAlias

import numpy as np

from ragbag.errors import LimitError, SchemaError
from ragbag.limits import MAX_BATCH_BYTES, MAX_NESTING, MAX_RANK
from ragbag.schema.dtypes import Array, DType, as_dtype, convert

Shape: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Field:
    """The type of one named value in every record."""

    default: Any = dataclasses.field(default=None, kw_only=True, compare=False)
    """What a record that lacks the value gets. Without one, a missing value is an error."""

    steps: bool = dataclasses.field(default=False, kw_only=True, compare=False)
    """In TFRecord, the leading axis is the steps of a SequenceExample's feature list."""

    @property
    def storage(self) -> Field:
        """The Tensor, Bytes, Text or List of them that files hold for this field."""
        return self

    @property
    def delivered(self) -> Field:
        """The field that describes a batch's column: for an image, the Tensor that it becomes."""
        return self

    @property
    def is_random(self) -> bool:
        """Whether reading it draws random numbers."""
        return False

    def replace(self, **changes: Any) -> Self:
        for name, value in changes.items():
            if getattr(self, name) is not value:
                return dataclasses.replace(self, **changes)
        return self

    def _arguments(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        arguments = self._arguments()
        if self.default is not None:
            arguments.append(f"default={self.default!r}")
        if self.steps:
            arguments.append("steps=True")
        return f"rb.{type(self).__name__}({', '.join(arguments)})"


Schema: TypeAlias = dict[str, Field]


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Tensor(Field):
    """An array of one dtype and rank.

    Args:
        dtype: a NumPy dtype or its name, such as "float32" or "bfloat16".
        shape: the size of each axis, with None for one that varies from record to record. A string
            in its place stands for `shape_feature`.
        default: what a record that lacks the value gets. A scalar is repeated to fit the shape.
        steps: in TFRecord, the first axis is the steps of a SequenceExample's feature list.
        shape_feature: in TFRecord, the name of the feature that holds each value's shape.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": [1, 2, 3]}], {"x": rb.Tensor("int16", (None,))})
        >>> rb.open("a.arrow")[0]["x"]
        array([1, 2, 3], dtype=int16)
    """

    dtype: DType
    shape: Shape
    shape_feature: str | None

    def __init__(
        self,
        dtype: Any,
        shape: Iterable[int | None] | int | str = (),
        *,
        default: Any = None,
        steps: bool = False,
        shape_feature: str | None = None,
    ) -> None:
        if isinstance(shape, str):
            shape_feature = shape
            shape = ()
        super().__init__(default=default, steps=steps)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "shape_feature", shape_feature)
        if math.prod(size or 1 for size in self.shape) * self.dtype.itemsize > MAX_BATCH_BYTES:
            raise LimitError(f"one value of {self} is past the limit of {MAX_BATCH_BYTES} bytes.")
        if default is not None and shape_feature is None:
            self.default_array()

    @cached_property
    def varying_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape) if size is None)

    @cached_property
    def fixed_size(self) -> int:
        """The product of the axes that do not vary."""
        return math.prod(size for size in self.shape if size is not None)

    @cached_property
    def needs_shapes(self) -> bool:
        """Whether a value's shape must be stored, as it does not follow from its size."""
        return len(self.varying_axes) > (1 if self.fixed_size else 0)

    def fits(self, shape: Shape) -> bool:
        if len(shape) != len(self.shape):
            return False
        for axis, size in enumerate(self.shape):
            if size is not None and size != shape[axis]:
                return False
        return True

    def default_array(self) -> Array:
        """The default as a full value. A scalar is repeated, once along each varying axis."""
        given = np.asarray(self.default)
        as_dtype(given.dtype)
        value = convert(given, self.dtype, rounding=True)
        if value.ndim == 0 or (value.size == 0 and can_be_empty(self)):
            shape = [value.size if size is None else size for size in self.shape]
            value = np.resize(value, shape)
        if not self.fits(value.shape):
            raise SchemaError(f"a default of shape {value.shape} does not fit {self.shape}.")
        return np.array(value, order="C")

    def _arguments(self) -> list[str]:
        return [repr(self.dtype.name), repr(self.shape_feature or self.shape)]


shared_tensor = lru_cache(maxsize=1024)(Tensor)
"""`Tensor` without the cost of checking it again: even wide tables have few distinct types."""


@dataclasses.dataclass(frozen=True, repr=False)
class Bytes(Field):
    """A `bytes` value of any length.

    Args:
        default: the bytes that a record without the value gets.
        steps: leave it False. Only `rb.Tensor` and `rb.List` can be a TFRecord feature list.

    Examples:
        >>> _ = rb.write("a.arrow", {"x": [b"ab", None]})
        >>> rb.open("a.arrow", {"x": rb.Bytes(default=b"?")})["x"]
        [b'ab', b'?']
    """

    def __post_init__(self) -> None:
        _check_default(self, bytes)


@dataclasses.dataclass(frozen=True, repr=False)
class Text(Field):
    r"""A `str`, stored as UTF-8.

    Args:
        default: the text that a record without the value gets.
        steps: leave it False. Only `rb.Tensor` and `rb.List` can be a TFRecord feature list.

    Examples:
        >>> _ = Path("a.csv").write_text("code,n\n10115,1\n")
        >>> rb.open("a.csv", {"code": rb.Text()})["code"]
        ['10115']
    """

    def __post_init__(self) -> None:
        _check_default(self, str)


@dataclasses.dataclass(frozen=True, repr=False)
class Json(Field):
    """Dicts, lists, strings, numbers, booleans and None, stored as JSON text.

    Args:
        default: the value that a record without one gets.
        steps: leave it False. Only `rb.Tensor` and `rb.List` can be a TFRecord feature list.

    Examples:
        >>> _ = rb.write("a.arrow", [{"chat": [{"role": "user"}]}], {"chat": rb.Json()})
        >>> rb.open("a.arrow")[0]["chat"]
        [{'role': 'user'}]
    """

    @property
    def storage(self) -> Field:
        if self.default is None or self.default is NULL_TEXT:
            return Text(default=None if self.default is None else "null")
        return Text(default=json.dumps(self.default))


@dataclasses.dataclass(frozen=True, repr=False)
class List(Field):
    """Any number of values of another field type.

    Args:
        item: the field of each value.
        default: `[]` gives a record that lacks the value an empty list. No other is allowed.
        steps: in TFRecord, the items are the steps of a SequenceExample's feature list.

    Examples:
        >>> _ = rb.write("a.arrow", [{"tags": ["a", "b"]}], {"tags": rb.List(rb.Text())})
        >>> rb.open("a.arrow")[0]["tags"]
        ['a', 'b']
    """

    item: Field

    def __post_init__(self) -> None:
        if not isinstance(self.item, Field):
            raise SchemaError(f"rb.List takes a field, such as rb.Text(), not {self.item!r}.")
        if self.default is not None and self.default not in ([], ()):
            raise SchemaError("the only default that a List can have is the empty list.")
        if self.depth > MAX_NESTING:
            raise LimitError(f"lists are nested deeper than the limit of {MAX_NESTING}.")

    @property
    def depth(self) -> int:
        return 1 + (self.item.depth if isinstance(self.item, List) else 0)

    @property
    def storage(self) -> Field:
        return self.replace(item=self.item.storage)

    @property
    def delivered(self) -> Field:
        return self.replace(item=self.item.delivered)

    @property
    def is_random(self) -> bool:
        return self.item.is_random

    def _arguments(self) -> list[str]:
        return [repr(self.item)]


@dataclasses.dataclass(frozen=True, repr=False)
class Nothing(Field):
    """Stands for a type that is not known: that of nulls alone, or of the items of empty lists."""

    @property
    def storage(self) -> Field:
        return Bytes()


UNTYPED = List(Nothing())


class _NullText(str):
    """Tells the default that stands for a null from an empty string."""


class _NullBytes(bytes):
    pass


NULL_TEXT, NULL_BYTES = _NullText(), _NullBytes()
"""The defaults of fields, as they are gathered, whose nulls read as None."""


def can_be_empty(field: Field) -> bool:
    """Whether `[]` is a value of the field."""
    if isinstance(field, Tensor):
        return bool(field.shape) and bool(field.varying_axes or not field.fixed_size)
    return isinstance(field, List)


def with_leaf(field: Field, leaf: Field) -> Field:
    """The same Lists around another field."""
    return field.replace(item=with_leaf(field.item, leaf)) if isinstance(field, List) else leaf


def leaf_of(field: Field) -> Field:
    """The field inside any number of Lists."""
    return leaf_of(field.item) if isinstance(field, List) else field


def _checked_shape(shape: Any) -> Shape:
    try:
        axes = tuple(shape) if isinstance(shape, Iterable) else (operator.index(shape),)
        sizes = tuple(None if size is None else operator.index(size) for size in axes)
    except TypeError:
        sizes = (-1,)
    if any(size is not None and size < 0 for size in sizes):
        raise SchemaError(
            f"{shape!r} is not a shape. Give a tuple of sizes, with None for an axis that "
            "varies, such as (2, None)."
        )
    if len(sizes) > MAX_RANK:
        raise LimitError(f"a shape of {len(sizes)} axes is past the limit of {MAX_RANK}.")
    return sizes


def _check_default(field: Field, kind: type) -> None:
    if field.default is not None and not isinstance(field.default, kind):
        raise SchemaError(f"the default of {field} must be {kind.__name__}.")
