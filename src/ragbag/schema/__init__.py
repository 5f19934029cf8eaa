"""What a record holds: fields, their dtypes and their written form."""

from ragbag.schema.audio import Audio
from ragbag.schema.fields import Bytes, Field, Json, List, Schema, Shape, Tensor, Text
from ragbag.schema.image import Image, Video

__all__ = [
    "Audio",
    "Bytes",
    "Field",
    "Image",
    "Json",
    "List",
    "Schema",
    "Shape",
    "Tensor",
    "Text",
    "Video",
]
