"""The `__ragbag__` feature, which says what a record's own encoding does not."""

from __future__ import annotations

import json

from ragbag.errors import CorruptFileError, Error, place
from ragbag.schema import Bytes, Schema, Tensor
from ragbag.schema.notation import format_schema, parse_schema

TAG_NAME = "__ragbag__"
VERSION = 1
LIST_SUFFIX = "/steps"
"""Marks a feature list that shares its name with a context feature."""

_SELF_EVIDENT = (Tensor("int64"), Tensor("float32"), Bytes())


def shape_feature(name: str) -> str:
    """The int64 list that holds a value's shape, when its size does not imply it."""
    return f"{TAG_NAME}/shape/{name}"


def format_tag(schema: Schema) -> bytes:
    described = {name: field for name, field in schema.items() if field not in _SELF_EVIDENT}
    types = json.dumps(format_schema(described), separators=(",", ":"), ensure_ascii=False)
    return f"{VERSION}{types}".encode()


def parse_tag(tag: bytes, file: str) -> Schema:
    version, brace, rest = tag.partition(b"{")
    if version.isdigit() and version != b"%d" % VERSION:
        raise Error(f"{place(file)}: a newer ragbag wrote this file. Upgrade ragbag to read it.")
    try:
        return parse_schema(json.loads(brace + rest) if version.isdigit() else None)
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(
            f"{place(file, field=TAG_NAME)}: this schema tag cannot be read ({error}). "
            "The records can still be read with raw=True."
        ) from None
