"""Fields as short text, for files and the command line: `int8[2,?]`, `list<text>`, `image`."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ragbag.errors import SchemaError
from ragbag.limits import MAX_NESTING
from ragbag.schema.audio import Audio
from ragbag.schema.dtypes import DTYPES, name_of
from ragbag.schema.fields import Bytes, Field, Json, List, Nothing, Schema, Tensor, Text
from ragbag.schema.image import Image, Video
from ragbag.schema.media import WRITING_OPTIONS, Media

Kind = TypeVar("Kind", Image, Audio)

_PLAIN: dict[str, type[Field]] = {"bytes": Bytes, "text": Text, "json": Json, "nothing": Nothing}
_STEPS = "steps "
_TENSOR = re.compile(r"(\w+)\s*(?:\[(.*)\])?")
_IMAGE = re.compile(r"image\s*(?:\((.*)\))?")
_AUDIO = re.compile(r"audio\s*(?:\((.*)\))?")
_EXAMPLES = {Image: "image(size=224x224,crop=random,flip)", Audio: "audio(rate=16000,mono=false)"}
_VIDEO = re.compile(r"video(?:\[([0-9]{1,18})\])?(?:<(.*)>)?")
_AXIS = re.compile(r"[0-9]{1,18}|\?|none")


def format_field(field: Field) -> str:
    if field.steps:
        return _STEPS + format_field(field.replace(steps=False))
    if isinstance(field, Video):
        frames = "" if field.frames is None else f"[{field.frames}]"
        return f"video{frames}<{format_field(field.item)}>"
    if isinstance(field, List):
        return f"list<{format_field(field.item)}>"
    if isinstance(field, Tensor):
        axes = ",".join("?" if size is None else str(size) for size in field.shape)
        if field.shape_feature is not None:
            axes = f"@{field.shape_feature}"
        return f"{name_of(field.dtype)}[{axes}]" if axes else name_of(field.dtype)
    if isinstance(field, Media):
        return _format_media(field)
    return next(name for name, kind in _PLAIN.items() if isinstance(field, kind))


@functools.lru_cache(maxsize=1024)
def parse_field(text: str) -> Field:
    """The inverse of `format_field`. It forgives spaces and case, and takes None for `?`."""
    text = text.strip()
    folded = text.lower()
    if folded in _PLAIN:
        return _PLAIN[folded]()
    if folded.count("<") + folded.count(_STEPS) <= MAX_NESTING + 1:
        if folded.startswith(_STEPS):
            return parse_field(text[len(_STEPS) :]).replace(steps=True)
        if folded.startswith("list<") and folded.endswith(">"):
            return List(parse_field(text[len("list<") : -1]))
    if match := _IMAGE.fullmatch(folded):
        return _parse_media(Image, match[1] or "")
    if match := _AUDIO.fullmatch(folded):
        return _parse_media(Audio, match[1] or "")
    if (match := _VIDEO.fullmatch(folded)) and (
        item := _IMAGE.fullmatch((match[2] or "image").strip())
    ):
        return Video(_parse_media(Image, item[1] or ""), int(match[1]) if match[1] else None)
    if (match := _TENSOR.fullmatch(text)) and (dtype := match[1].lower()) in DTYPES:
        inside = (match[2] or "").strip()
        if inside.startswith("@"):
            return Tensor(dtype, inside[1:])
        axes = [axis.strip().lower() for axis in inside.removesuffix(",").split(",") if inside]
        if all(_AXIS.fullmatch(axis) for axis in axes):
            return Tensor(dtype, [int(axis) if axis.isdigit() else None for axis in axes])
    raise SchemaError(
        f"{text!r} is not a field type. Write a dtype and shape, such as int64, float16[10], "
        f"int8[2,?] or float32[@shape_feature]; or bytes, text, json, image, audio or list<TYPE>."
    )


def _format_media(field: Media) -> str:
    """As in `image(size=224x224,crop=random,flip=true)`."""
    options = ",".join(
        f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in field.options().items()
        if name not in WRITING_OPTIONS
    )
    return (type(field).__name__ + (f"({options})" if options else "")).lower()


def _parse_media(kind: type[Kind], text: str) -> Kind:
    options: dict[str, Any] = {}
    for option in filter(None, "".join(text.split()).split(",")):
        name, _, value = option.partition("=")
        parts = tuple(map(_parse_option, (value or "true").split("x")))
        options[name] = parts if len(parts) > 1 else parts[0]
    try:
        return kind(**options)
    except TypeError:
        raise SchemaError(
            f"{text!r} are not options of rb.{kind.__name__}. Write them as in {_EXAMPLES[kind]}."
        ) from None


def _parse_option(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text == "none" else text


def format_schema(schema: Schema) -> dict[str, str]:
    return {name: format_field(field) for name, field in schema.items()}


def parse_schema(types: Any) -> Schema:
    """Read `format_schema`'s mapping, as a file gave it."""
    if not isinstance(types, Mapping) or not all(isinstance(t, str) for t in types.values()):
        raise SchemaError("a stored schema must map names to field types.")
    return {name: parse_field(text) for name, text in types.items()}
