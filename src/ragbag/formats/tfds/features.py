"""TFDS's features.json, in any of its three forms, as a flat list of leaves."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.schema import Bytes, Field, Image, List, Shape, Tensor, Text, Video
from ragbag.schema.dtypes import DType

ENCODINGS = NONE, BYTES, ZLIB = "none", "bytes", "zlib"

# Today's files name a node's kind by a key. Older ones name only its Python class.
_KINDS = {
    "featuresDict": ["FeaturesDict"],
    "sequence": ["Sequence", "Dataset"],
    "tensor": ["Tensor", "Scalar"],
    "image": ["Image", "LabeledImage"],
    "video": ["Video"],
    "audio": ["Audio"],
    "text": ["Text"],
    "classLabel": ["ClassLabel"],
    "boundingBox": ["BBoxFeature"],
    "translation": ["Translation", "TranslationVariableLanguages"],
}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A feature that is not made of others."""

    name: str = ""
    """Its parents' names and its own, joined by `/`."""

    file_stem: str = ""
    """How the names of the files about it begin."""

    lengths: Shape = ()
    """Those of the sequences that it is in, outermost first."""

    item: Field | None = None
    """One value, inside all the sequences. None for a class that only its author's code knows."""

    encoding: str = NONE
    string_shape: Shape = ()
    """For a tensor of strings, whose `item` is one string."""

    is_video: bool = False
    classes: int | None = None

    @property
    def is_stacked(self) -> bool:
        """Whether the innermost sequence makes one array with a leading axis."""
        if not self.lengths:
            return False
        if isinstance(self.item, Image):
            return self.is_video or self.item.size is not None
        return isinstance(self.item, Tensor) and not self.item.varying_axes

    @property
    def field(self) -> Field:
        field, depth = self.item, len(self.lengths) + len(self.string_shape)
        assert field is not None
        if self.is_stacked:
            length, depth = self.lengths[-1], depth - 1
            if isinstance(field, Tensor):
                field = Tensor(field.dtype, (length, *field.shape))
            elif isinstance(field, Image):
                field = Video(field, length)
        for _ in range(depth):
            field = List(field)
        return field


def leaves_of(node: Any, parent: Leaf | None = None) -> Iterator[Leaf]:
    """Malformed JSON raises the built-in errors, which the caller words."""
    leaf = parent or Leaf()
    class_name, kind, content = _unwrap(node)
    if kind == "featuresDict":
        is_old = "type" in node and "proto_cls" not in node
        for name, child in (content if is_old else content.get("features", {})).items():
            yield from leaves_of(child, _child(leaf, name))
    elif kind == "sequence":
        length = _size(content.get("length", 0))
        yield from leaves_of(content["feature"], _inside(leaf, length or None))
    elif kind == "translation":
        names = content.get("languages") or ()
        if class_name.endswith("VariableLanguages") or get(content, "variableLanguagesPerExample"):
            leaf, names = _inside(leaf, None), ("language", "translation")
        yield from (dataclasses.replace(_child(leaf, name), item=Text()) for name in names)
    elif kind == "video":
        length, *shape = _shape(content)
        frame = _image(content, tuple(shape))
        yield dataclasses.replace(_inside(leaf, length), item=frame, is_video=True)
    else:
        yield _simple(leaf, kind, content)


def get(node: dict[str, Any], name: str, default: Any = None) -> Any:
    """Protobuf's JSON has camelCase keys, and Python's own has snake_case."""
    snake = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
    return node.get(name, node.get(snake, default))


def _unwrap(node: dict[str, Any]) -> tuple[str, str | None, Any]:
    """A node's class name, kind and content."""
    class_name = (node.get("type") or get(node, "pythonClassName", "")).rpartition(".")[2]
    for kind in _KINDS:
        if (content := get(node, kind)) is not None:
            return class_name, kind, content
    content = node["content"] if "type" in node else get(node, "jsonFeature", {}).get("json", "{}")
    content = json.loads(content) if isinstance(content, str) else content
    known = (kind for kind, classes in _KINDS.items() if class_name in classes)
    return class_name, next(known, None), content


def _child(parent: Leaf, name: str) -> Leaf:
    return dataclasses.replace(
        parent,
        name=f"{parent.name}/{name}" if parent.name else name,
        file_stem="-".join(filter(None, [parent.file_stem, name.replace("/", ".")])),
    )


def _inside(leaf: Leaf, length: int | None) -> Leaf:
    return dataclasses.replace(leaf, lengths=(*leaf.lengths, length))


def _size(size: Any) -> int | None:
    return None if size is None or int(size) == -1 else int(size)


def _shape(content: dict[str, Any]) -> Shape:
    shape = content.get("shape") or ()
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _simple(leaf: Leaf, kind: str | None, content: dict[str, Any]) -> Leaf:
    item: Field | None = None
    classes = None
    if kind == "audio" and get(content, "lazyDecode"):
        item = Bytes()  # a whole sound file
    elif kind in ("tensor", "audio"):
        return _tensor(leaf, content)
    elif kind == "text":
        item = Tensor("int64", (None,)) if get(content, "useEncoder") else Text()
    elif kind == "classLabel":
        item, classes = Tensor("int64"), int(get(content, "numClasses") or 0)
    elif kind == "boundingBox":
        item = Tensor("float32", (4,))
    elif kind == "image":
        item = _image(content, _shape(content))
        if "label" in content:
            classes = int(get(content["label"], "numClasses") or 0)
        if classes is not None or get(content, "useColormap"):
            item = item.replace(nearest=True)  # its pixels are classes
    return dataclasses.replace(leaf, item=item, classes=classes)


def _image(content: dict[str, Any], shape: Shape) -> Image:
    height, width, channels = shape[-3:]
    size = (height, width) if height and width else None
    return Image(size, channels=channels or 3, dtype=content.get("dtype") or "uint8")


def _tensor(leaf: Leaf, content: dict[str, Any]) -> Leaf:
    shape, dtype = _shape(content), content["dtype"]
    encoding = (content.get("encoding") or NONE).lower()
    if encoding not in ENCODINGS:
        raise ValueError(f"{leaf.name!r} has the unknown encoding {encoding!r}")
    is_optional = content.get("optional") and not leaf.lengths
    if dtype in ("string", "object", "str", "bytes"):
        # Strings are stored flat, so they can be nested again only if their count tells how.
        shape = shape if all(shape[1:]) and not (leaf.lengths and None in shape) else ()
        if _shape(content) and not shape:
            return dataclasses.replace(leaf, item=None)
        default = b"" if is_optional and not shape else None
        return dataclasses.replace(leaf, item=Bytes(default=default), string_shape=shape)
    item = Tensor(dtype, shape)
    if encoding == NONE and (item.needs_shapes or (leaf.lengths and item.varying_axes)):
        return dataclasses.replace(leaf, item=None)  # TFDS did not store these shapes
    if is_optional and not item.varying_axes:
        item = item.replace(default=_absent_value(item.dtype))
    return dataclasses.replace(leaf, item=item, encoding=encoding)


def _absent_value(dtype: DType) -> Any:
    """What TFDS gives for an optional tensor that is None."""
    if dtype.kind == "b":
        return False
    if dtype.kind in "iu":
        return np.iinfo(dtype).min
    import ml_dtypes

    return float(ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype).min)  # type: ignore[no-untyped-call]
