"""Reading any `rb.Format`: its index is checked and cached, and one kernel follows it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import json
import marshal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.gather import Fault, Gather
from ragbag.errors import CorruptFileError, Error, place
from ragbag.kernels.gather import VARIES
from ragbag.kernels.memory import WORD, address_of
from ragbag.progress import Progress
from ragbag.reader import index_cache
from ragbag.reader.backend import Derive, Found, Locator, Place, ReadOptions, Shard
from ragbag.reader.compression import plain_content
from ragbag.reader.decode import Reading
from ragbag.reader.fields import ColumnBackend, Stored
from ragbag.reader.format import Format, Index
from ragbag.reader.index_cache import Emit, Scanned
from ragbag.reader.kernels import spans as kernels
from ragbag.reader.span_index import REMEDY, store_index
from ragbag.schema import Bytes, Field, Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.notation import parse_field
from ragbag.storage.files import File, Summary

INDEX_VERSION = 2
SMALL_BYTES = 2**17
"""A local file this small is indexed at each open, which is quicker than finding an index."""


class Loaded(NamedTuple):
    data: Array
    words: Int64Array
    summary: Summary


class IndexedColumn(NamedTuple):
    field: Field
    type_name: str = ""


class SpanBackend(ColumnBackend):
    absent_is_null = True

    def __init__(self, format: Format, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.format = format

    def variant(self, file: File) -> str:
        """All but the file itself that its index depends on."""
        return f"{INDEX_VERSION}|{self.format.name}|{_code_digest(type(self.format))}"

    def index(self, data: Array, file: File) -> Index:
        found = self.format.index(data, file)
        return found if isinstance(found, Index) else Index(found)

    def is_quick(self, file: File) -> bool:
        return _is_small(file) or index_cache.is_cached(file, self.variant(file))

    def look(self, file: File, progress: Progress) -> Found:
        content = functools.cache(lambda: plain_content(file))  # keeps the pages that a scan maps
        words, summary = self._scanned(file, content)
        progress.advance(file.size)
        is_in_place = not (file.is_remote or summary.facts["compression"])
        return Found(summary, Loaded(content()[0], words, summary) if is_in_place else None)

    def _scanned(self, file: File, content: Callable[[], tuple[Array, str | None]]) -> Scanned:
        def scan(emit: Emit) -> Summary:
            data, codec = content()
            summary = store_index(self.index(data, file), data, file.name, emit)
            return dataclasses.replace(summary, facts=summary.facts | {"compression": codec})

        if _is_small(file):
            return index_cache.scan_in_memory(scan)
        return index_cache.cached_scan(file, self.variant(file), scan)

    def load(self, file: File, summary: Summary, part: int) -> Loaded:
        data, codec = plain_content(file)
        words, found = self._scanned(file, lambda: (data, codec))
        if found.count != summary.count:
            raise file.miscounted(found.count, summary.count)
        if (summary.facts and found.digest != summary.digest) or len(data) != found.size:
            raise file.changed()
        return Loaded(data, words, found)

    def skipped(self, file: File, summary: Summary) -> list[str]:
        return list(summary.facts.get("skipped", ()))

    def columns(self, summary: Summary) -> Mapping[str, Stored]:
        return _parse_columns(summary.facts["columns"])

    def locator(self, readings: dict[str, Reading]) -> Locator:
        is_bytes = (
            n for n in readings for k in self.kinds if k.columns.get(n) == IndexedColumn(Bytes())
        )
        return SpanLocator(readings, list(readings), frozenset(is_bytes))

    def shard(self, loaded: Loaded, locator: Locator) -> Shard:
        assert isinstance(locator, SpanLocator)
        columns, places = (
            _parse_columns(loaded.summary.facts["columns"]),
            loaded.summary.facts["places"],
        )
        slots, shapes = np.zeros(len(locator.slots), kernels.SLOT), []
        for slot, name in zip(slots, locator.slots, strict=True):
            if name not in places:
                slot["size"] = kernels.NO_VALUE
                continue
            _fill_slot(slot, places[name], loaded)
            field = columns[name].field
            if isinstance(field, Tensor) and len(field.shape) > 1 and not slot["shapes"]:
                shapes.append(np.array([VARIES if n is None else n for n in field.shape]))
                slot["shapes"], slot["rank"] = address_of(shapes[-1]), len(field.shape)
        wanted = [places[name] for name in locator.slots if name in places]
        return SpanShard(slots, loaded.data, (loaded.words, shapes), wanted)


def _fill_slot(slot: Any, facts: dict[str, Any], loaded: Loaded) -> None:
    words = address_of(loaded.words)
    slot["data"], slot["data_size"] = address_of(loaded.data), len(loaded.data)
    if "data" in facts:
        slot["data"], slot["data_size"] = words + facts["data"][0], facts["data"][1]
    if "spans" in facts:
        slot["spans"] = words + facts["spans"]
    if "shapes" in facts:
        slot["shapes"], slot["rank"] = words + facts["shapes"], facts["rank"]
        slot["shape_stride"] = WORD * facts["rank"]
    for name in facts.keys() & {"start", "stride", "size"}:
        slot[name] = facts[name]


@dataclasses.dataclass
class SpanShard(Shard):
    places: list[dict[str, Any]]

    def extents(self, first: int, stop: int) -> list[tuple[int, int]]:
        extents = []
        for facts in (each for each in self.places if "data" not in each):
            if "spans" not in facts:
                start, stride = facts["start"], facts["stride"]
                extents.append(
                    (start + first * stride, start + (stop - 1) * stride + facts["size"])
                )
                continue
            spans = self.held[0][facts["spans"] // WORD :][2 * first : 2 * stop].reshape(-1, 2)
            if len(present := spans[spans[:, 1] > 0]):
                extents.append((int(present[0, 0]), int(present[-1].sum())))
        return extents


class SpanLocator(Locator):
    def __init__(
        self,
        readings: dict[str, Reading],
        slots: list[str],
        raw: frozenset[str] = frozenset(),
        derived: dict[str, Derive] | None = None,
        schema: Schema | None = None,
    ) -> None:
        """`slots` names the fields that each shard's descriptor has, in order."""
        super().__init__(readings, derived, schema)
        self.slots, self._raw = slots, raw
        numbers = {name: number for number, name in enumerate(slots)}
        columns = zip(self.layout.roots, readings, strict=True)
        self._wanted = np.array([(c.number, numbers[name]) for c, name in columns], kernels.WANTED)

    def locate(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        wanted = address_of(self._wanted), len(self._wanted)
        return kernels.locate(gather.address, *wanted, shards, indices, rows, count)

    def ask_for_pages(
        self, gather: Gather, shards: int, indices: Int64Array, first: int, stop: int
    ) -> None:
        wanted = address_of(self._wanted), len(self._wanted)
        kernels.ask_for_records(gather.address, *wanted, shards, address_of(indices), first, stop)

    def explain(self, status: int, fault: Fault, where: Place) -> Error:
        at = place(where.file, where.record, fault.field)
        return CorruptFileError(f"{at}: its value lies outside the file. {REMEDY}")

    def only(self, name: str) -> Locator:
        return SpanLocator({name: self.readings[name]}, self.slots, self._raw)

    def is_raw(self, name: str) -> bool:
        return name in self._raw


def _is_small(file: File) -> bool:
    return file.size <= SMALL_BYTES and not file.is_remote


@functools.lru_cache(maxsize=256)
def _parse_columns(text: str) -> dict[str, IndexedColumn]:
    return {
        name: IndexedColumn(parse_field(field), type_name)
        for name, (field, type_name) in json.loads(text).items()
    }


@functools.cache
def _code_digest(format: type[Format]) -> str:
    """An index that other code made must not be reused, as while a format is being written."""
    code = format.index.__code__
    source = Path(inspect.getfile(code))
    content = source.read_bytes() if source.is_file() else marshal.dumps(code)
    return hashlib.sha256(content).hexdigest()
