"""The index of a WebDataset shard: "__key__", and a field for each suffix."""

from __future__ import annotations

import dataclasses

import numpy as np

from ragbag.errors import CorruptFileError, SchemaError, place
from ragbag.formats.media_suffixes import media_type
from ragbag.formats.webdataset.kernels.members import MAGIC
from ragbag.formats.webdataset.members import Gap, list_members
from ragbag.formats.webdataset.records import ABSENT, Records, group
from ragbag.reader.format import Format, Index, Spans
from ragbag.schema import Bytes, Field, Json, Tensor, Text
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File

KEY = "__key__"
INTEGER = Tensor("int64")
"""Its spans hold decimal text, which the backend has parsed."""

FIELDS: dict[str, Field] = {
    **dict.fromkeys(["txt", "text", "transcript"], Text()),
    **dict.fromkeys(["cls", "cls2"], INTEGER),
    **dict.fromkeys(["json", "jsn"], Json()),
}
"""By the last part of a suffix. All else but pictures and sounds is bytes, pickles included."""


@dataclasses.dataclass(frozen=True)
class WebDataset(Format):
    name = "webdataset"
    skip_corrupt: bool = False

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"ustar", MAGIC)

    def index(self, data: Array, file: File) -> Index:
        members = list_members(data, past_damage=self.skip_corrupt)
        records = group(file.name, members)
        problems = _problems(file, records, members.gaps)
        if problems and not self.skip_corrupt:
            raise CorruptFileError(problems[0])
        if KEY in records.suffixes:
            raise SchemaError(f"{place(file.name)}: a member has the suffix {KEY!r}. Rename it.")
        records = _without_torn(records, members.gaps)
        places = {KEY: Spans(Text(), records.key_starts, records.key_sizes, data=records.keys)}
        for suffix, numbers in zip(records.suffixes, records.members, strict=True):
            sizes = np.where(numbers == ABSENT, -1, members.sizes[numbers])
            places[suffix] = Spans(_field_of(suffix), members.starts[numbers], sizes)
        return Index(places, {"links": members.links}, skipped=problems)


def _field_of(suffix: str) -> Field:
    media = media_type(suffix)
    return media() if media else FIELDS.get(suffix.rpartition(".")[2], Bytes())


def _problems(file: File, records: Records, gaps: list[Gap]) -> list[str]:
    """Each names the last record that begins before the gap."""
    if not gaps:
        return []
    lasts = np.sort(records.members.max(0, initial=ABSENT))
    before = np.searchsorted(lasts, [gap.member for gap in gaps]).tolist()
    pairs = zip(gaps, before, strict=True)
    return [f"{place(file.name, max(count - 1, 0))}: {gap.problem}." for gap, count in pairs]


def _without_torn(records: Records, gaps: list[Gap]) -> Records:
    """A record beside a gap may have lost members to it, unless it has every suffix."""
    if not gaps:
        return records
    neighbours = [gap.member + side for gap in gaps for side in (-1, 0) if gap.member + side >= 0]
    is_beside = np.isin(records.members, neighbours).any(0)
    is_whole = (records.members != ABSENT).all(0) & (len(records.key_starts) > 1)
    return records.take(np.flatnonzero(is_whole | ~is_beside))
