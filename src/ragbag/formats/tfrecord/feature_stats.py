"""What scanning learned about files' features: enough to infer a schema without reading again."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

from ragbag.formats.tfrecord.kernels import example
from ragbag.formats.tfrecord.kernels.scan import MIXED, STATISTICS, UNSET
from ragbag.formats.tfrecord.kernels.tensor_proto import PROTO_DTYPES, STRINGS
from ragbag.reader.compression import MAGICS, WINDOW_BITS
from ragbag.schema import Shape

Key: TypeAlias = tuple[str, int]
"""A name, and whether it is a feature's or a feature list's."""

KIND_NAMES = {example.BYTES: "bytes", example.FLOATS: "float", example.INT64S: "int64"}
_WORD_NAMES = [name for name in STATISTICS.names or () if not name.startswith("axis_")]


@dataclasses.dataclass(slots=True)
class Usage:
    """How one key is used. For a feature list, the counts are over its steps."""

    first_records: dict[int, tuple[str, int]]
    """For each kind met, the file and record where it first was."""

    axes: list[int | None]
    # The rest are as in STATISTICS, and in that order.
    present: int
    kindless: int
    min_count: int
    max_count: int
    min_size: int
    max_size: int
    size_bits: int
    proto_lead: int
    proto_dtype: int
    rank: int

    @classmethod
    def from_words(cls, words: list[int], file: str) -> Usage:
        """From the scan kernel's STATISTICS."""
        kinds, varying, sizes = words[0], words[len(_WORD_NAMES) - 1], words[len(_WORD_NAMES) :]
        firsts = sorted([(words[kind], kind) for kind in KIND_NAMES if kinds >> kind & 1])
        return cls(
            {kind: (file, record) for record, kind in firsts},
            [None if varying >> axis & 1 or n < 0 else n for axis, n in enumerate(sizes)],
            *words[_WORD_NAMES.index("present") : _WORD_NAMES.index("varying")],
        )

    @property
    def kind(self) -> int:
        return next(iter(self.first_records), example.NO_KIND)

    @property
    def shape(self) -> Shape | None:
        """The shape that short int64 lists spell, or that serialized tensors have."""
        return tuple(self.axes) if self.rank >= 0 else None

    @property
    def is_proto(self) -> bool:
        """Whether most values are serialized tensors, which raw numbers never are by chance."""
        return self.proto_lead >= 0 and self.proto_dtype > 0

    def add(self, other: Usage) -> None:
        for kind, first in other.first_records.items():
            self.first_records.setdefault(kind, first)
        self.present += other.present
        self.kindless += other.kindless
        self.min_count = min(self.min_count, other.min_count)
        self.max_count = max(self.max_count, other.max_count)
        self.min_size = min(self.min_size, other.min_size)
        self.max_size = max(self.max_size, other.max_size)
        self.size_bits |= other.size_bits
        if other.is_proto or not self.proto_dtype:  # one file of tensors speaks for all
            self.proto_lead = other.proto_lead
        self.proto_dtype = self.proto_dtype or other.proto_dtype
        if other.proto_dtype not in (0, self.proto_dtype):
            self.rank = MIXED
        if self.rank == UNSET:
            self.axes = other.axes
        elif self.rank == other.rank >= 0 and self.axes != other.axes:
            self.axes = [a if a == b else None for a, b in zip(self.axes, other.axes, strict=True)]
        self.rank = _agreed(self.rank, other.rank)


def check_facts(facts: dict[str, Any]) -> None:
    """Raise ValueError, TypeError or LookupError unless a scan could have found these facts."""
    counts = [facts[name] for name in ("records", "tagged", "digest")]
    counts += [facts["first_other"] + 1, *(n for note in facts["skipped"] for n in note[:2])]
    texts = [*facts["tags"], *(name for name, _, _ in facts["keys"])]
    texts += [problem for _, _, problem in facts["skipped"]]
    "".join(texts).encode(), "".join(facts["tags"]).encode("latin-1")
    is_sound = (
        facts["compression"] in (None, *WINDOW_BITS, *MAGICS)
        and len(facts["tags"]) <= facts["tagged"]
    )
    for _, space, words in [*facts["keys"], ("", 0, facts["whole"])]:
        named = dict(zip(_WORD_NAMES, words, strict=False))
        counts += [named["min_count"], named["max_count"]]
        is_sound &= set(map(type, [space, *words])) == {int} and space in (0, 1)
        is_sound &= len(words) == len(_WORD_NAMES) + max(named["rank"], 0)
        is_sound &= named["proto_dtype"] in (0, STRINGS, *PROTO_DTYPES)
    if not is_sound or set(map(type, counts)) != {int} or min(counts) < 0:
        raise ValueError("no scan gives these facts")


def _agreed(first: int, second: int) -> int:
    return second if first == UNSET else first if second in (UNSET, first) else MIXED


@dataclasses.dataclass
class FeatureStats:
    records: int = 0
    tagged: int = 0
    usages: dict[Key, Usage] = dataclasses.field(default_factory=dict)
    whole: Usage | None = None
    """Whole records, seen as bytes values."""

    tags: dict[bytes, str] = dataclasses.field(default_factory=dict)
    """Each distinct schema tag, and the first file with it."""

    other: tuple[str, int] | None = None
    """The first file and record that hold something other than an Example."""

    def add(self, file: str, facts: dict[str, Any]) -> None:
        """Take in one file's facts, as its index keeps them."""
        self.records += facts["records"]
        self.tagged += facts["tagged"]
        for name, space, words in facts["keys"]:
            usage = Usage.from_words(words, file)
            if self.usages.setdefault((name, space), usage) is not usage:
                self.usages[name, space].add(usage)
        whole = Usage.from_words(facts["whole"], file)
        if self.whole is None:
            self.whole = whole
        else:
            self.whole.add(whole)
        for tag in facts["tags"]:
            self.tags.setdefault(tag.encode("latin-1"), file)
        if self.other is None and facts["first_other"] >= 0:
            self.other = file, facts["first_other"]
