"""What a record holds: fields, their dtypes and their written form."""

from ragbag.schema.fields import Bytes, Field, Json, List, Schema, Shape, Tensor, Text

__all__ = ["Bytes", "Field", "Json", "List", "Schema", "Shape", "Tensor", "Text"]
