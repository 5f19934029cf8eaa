"""Hive's partitions: a folder such as `year=2024` gives the records in it a field."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from ragbag.errors import SchemaError, place
from ragbag.reader.fields import Nulls, unfilled_nulls
from ragbag.schema import Field, Tensor, Text
from ragbag.schema.dtypes import convert, is_integer
from ragbag.schema.merge import cannot_read_as, default_needed
from ragbag.storage.files import File

NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")
_LAST_PARTITIONS = re.compile("(?<=/)([^/=]+=[^/]*/)+$")


class Partition(NamedTuple):
    field: Field
    values: Any
    """A column, with a value for each file."""


def with_partitions_above(file: File) -> File:
    """For a list of paths, which shows no root: the partitions right above each path count too."""
    above = "=" in file.name and _LAST_PARTITIONS.search(file.name.removesuffix(file.relative))
    return file.replace(relative=above[0] + file.relative) if above else file


def partition_texts(files: Sequence[File]) -> dict[str, list[str | None]]:
    """For each name that the folders of all the files give, its text in each."""
    if not files or "=" not in files[0].relative:
        return {}
    pairs = ((folder.partition("=") for folder in file.relative.split("/")[:-1]) for file in files)
    found = [
        {unquote(key): unquote(text) for key, sign, text in each if key and sign} for each in pairs
    ]
    shared = (name for name in found[0] if all(name in each for each in found))
    return {name: [None if each[name] == NULL else each[name] for each in found] for name in shared}


def partition_of(
    name: str, texts: list[str | None], wanted: Field | None, files: Sequence[File]
) -> Partition:
    """Whole numbers are int64, unless that would lose a leading zero or there is a null."""
    are_numbers = all(text is not None and _WHOLE_NUMBER.fullmatch(text) for text in texts)
    field = wanted or (Tensor("int64") if are_numbers else Text())
    if isinstance(field, Text):
        return Partition(field, [field.default if text is None else text for text in texts])
    if not isinstance(field, Tensor) or field.shape:
        raise cannot_read_as(files[0].name, name, Text(), field)
    values = np.empty(len(files), field.dtype)
    for number, (file, text) in enumerate(zip(files, texts, strict=True)):
        where = place(file.name, field=name)
        if text is None and unfilled_nulls(field, Nulls(1)):
            raise SchemaError(f"{where}: its folder says null. {default_needed(field)}")
        try:
            values[number] = _number(text, field)
        except (ValueError, OverflowError):
            raise SchemaError(
                f"{where}: {text!r} is no {field.dtype}. Declare rb.Text()."
            ) from None
    return Partition(field, values)


def _number(text: str | None, field: Tensor) -> Any:
    if text is None:
        return np.nan if field.default is None else field.default_array()
    if field.dtype == bool and text.lower() in ("true", "false"):
        return text.lower() == "true"
    value = int(text) if is_integer(field.dtype) else float(text)
    return convert(np.array(value), field.dtype, rounding=True)
