"""What WebDataset needs beyond an index: counts from beside the shards, and classes as text."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.formats.webdataset.arrays import npy_reading
from ragbag.formats.webdataset.counts import with_counts
from ragbag.formats.webdataset.format import INTEGER, WebDataset
from ragbag.formats.webdataset.kernels.integers import parse_integers
from ragbag.kernels.memory import address_of
from ragbag.reader.backend import ReadOptions
from ragbag.reader.decode import Reading
from ragbag.reader.fields import Stored
from ragbag.reader.spans import Loaded, SpanBackend
from ragbag.schema import Field, Tensor, Text
from ragbag.schema.dtypes import Array, DType, convert
from ragbag.source import Request
from ragbag.storage.files import File, Summary

BYTES_SHOWN = 40


class TarBackend(SpanBackend):
    checks_lazily = True
    bad_values_are_damage = True

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        counted = files if options.skip_corrupt else with_counts(files)
        super().__init__(WebDataset(options.skip_corrupt), counted, options)
        self._has_warned = False

    def variant(self, file: File) -> str:
        return f"{super().variant(file)}|{self.options.skip_corrupt}"

    def add(self, file: File, summary: Summary) -> int:
        if (links := super().metadata(summary).get("links")) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{place(file.name)}: {links} link(s) are left out, as WebDataset leaves them. To "
                "read them, make the tar with --dereference --hard-dereference.",
                stacklevel=2,
            )
        return super().add(file, summary)

    def is_settled(self) -> bool:
        """A suffix has the same type in every shard."""
        wanted = self.options.fields or {}
        return bool(wanted) and all(
            wanted[name] or name in self.kinds[0].columns for name in wanted
        )

    def metadata(self, summary: Summary) -> dict[str, Any]:
        return {}

    def columns(self, summary: Summary) -> Mapping[str, Stored]:
        """A shard that has only been counted is taken to be like the first."""
        return super().columns(summary) if summary.facts else self.kinds[0].columns

    def load(self, file: File, summary: Summary, part: int) -> Loaded:
        loaded = super().load(file, summary, part)
        if not summary.facts and not self.options.fields:
            known = {name for kind in self.kinds for name in kind.columns}
            for name in self.columns(loaded.summary).keys() - known:
                raise SchemaError(
                    f"{place(file.name, field=name)}: the first shard has no such member, so it "
                    "is not among the fields. Name the fields that you want in fields=, or have "
                    "every shard examined with index=."
                )
        return loaded

    def reading(self, name: str, stored: Field, wanted: Field) -> Reading | None:
        if isinstance(wanted, Tensor) and name.lower().rpartition(".")[2] == "npy":
            return npy_reading(wanted)
        is_scalar = isinstance(wanted, Tensor) and not wanted.shape
        if stored != INTEGER or not is_scalar:
            return super().reading(name, Text() if stored == INTEGER else stored, wanted)
        assert isinstance(wanted, Tensor)
        default = None
        if wanted.default is not None:
            number = convert(wanted.default_array(), INTEGER.dtype)
            default = np.frombuffer(b"%d" % number, np.uint8)
        text = Tensor("uint8", (None,), default=default)
        return Reading(wanted, text, functools.partial(_parse_integers, wanted.dtype))


def _parse_integers(dtype: DType, texts: Ragged, request: Request) -> Array:
    values = np.empty(len(texts), np.int64)
    status, row = parse_integers(
        address_of(texts.values), address_of(texts.offsets), len(texts), address_of(values)
    )
    if status:
        found = texts[row][:BYTES_SHOWN].tobytes()
        raise BadValueError(f"expected an integer, but found {found!r}. Declare rb.Text().", row)
    return convert(values, dtype)
