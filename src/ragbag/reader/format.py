"""`rb.Format`: a file format is a way to recognise a file, and an index of its values."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ragbag.schema import Field
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File


@dataclasses.dataclass(frozen=True)
class Spans:
    """Where one field's values lie, when each record has its own place and size.

    Args:
        field: the type of the values. A Tensor's are raw, little-endian and in C order.
        starts: for each record, the offset of its value in bytes.
        sizes: for each record, the bytes in its value, or -1 if it has none. One number is for all.
        shapes: `(records, axes)`, for a Tensor whose shapes do not follow from the sizes.
        data: bytes that the format has made and that the offsets count in, in place of the file's.
            They may come as an iterator of pieces, so that they need not all be in memory.

    Examples:
        >>> words = rb.Spans(rb.Text(), starts=[0, 4], sizes=[3, 5])  # in b"one three"
    """

    field: Field
    starts: Any
    sizes: Any
    shapes: Any = None
    data: Any = None

    @classmethod
    def of(cls, field: Field, values: Sequence[bytes]) -> Spans:
        """Values that the format has made, and that do not lie in the file as they are.

        Args:
            field: the type of the values.
            values: the bytes of each record's value.

        Examples:
            >>> names = rb.Spans.of(rb.Text(), [b"first", b"second"])
        """
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        return cls(field, sizes.cumsum() - sizes, sizes, data=b"".join(values))


@dataclasses.dataclass(frozen=True)
class Strided:
    """Where one field's values lie, when they have one shape and are evenly spaced.

    Args:
        field: a Tensor with no varying axis. Its values are raw, little-endian and in C order.
        count: the number of records.
        start: the offset of the first value in bytes.
        stride: the bytes from the start of one value to that of the next; by default, its size.
        data: an array that the format has made and that holds the values, in place of the file.

    Examples:
        >>> pictures = rb.Strided(rb.Tensor("uint8", (28, 28)), count=60_000, start=16)  # MNIST
    """

    field: Field
    count: int
    start: int = 0
    stride: int | None = None
    data: Any = None


Places: TypeAlias = Mapping[str, Spans | Strided]


@dataclasses.dataclass(frozen=True)
class Index:
    """The places of a file's fields, with more than most formats have to say."""

    places: Places
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    digest: str | None = None
    """Tells this file from others. By default it covers the places and samples of the data."""

    skipped: Sequence[str] = ()
    """With on_corrupt="skip", a message for each damaged place that was left out."""

    type_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The format's own names for the types that their fields do not tell apart, as of times."""


class Format(abc.ABC):
    """A file format. Subclass it, and call `register()` on an instance.

    ragbag does the rest: it finds, fetches and decompresses files, caches the index, checks every
    place against the file's size, and builds batches. docs/your-own-format.md has an example.

    Examples:
        >>> class Pairs(rb.Format):
        ...     name, suffixes = "pairs", [".pairs"]
        ...
        ...     def index(self, data, file):
        ...         return {"pair": rb.Strided(rb.Tensor("uint8", (2,)), len(data) // 2)}
        >>> Pairs().register()
        >>> _ = Path("a.pairs").write_bytes(bytes([1, 2, 3, 4]))
        >>> rb.open("a.pairs")["pair"].tolist()
        [[1, 2], [3, 4]]
    """

    name: ClassVar[str]
    """For messages, such as "npy"."""

    suffixes: ClassVar[Sequence[str]] = ()
    """How the names of its files end, such as `[".npy"]`. ".gz" or ".zst" may follow."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is of this format, whatever its name.

        A format whose files have no such mark leaves this as it is, and is known by its suffixes.

        Args:
            head: the first bytes of the file.

        Examples:
            >>> def recognises(self, head):
            ...     return head.startswith(b"CLIPS1")
        """
        return False

    @abc.abstractmethod
    def index(self, data: Array, file: File) -> Places | Index:
        r"""Say where each field's values lie. Raise `rb.CorruptFileError` if the file is damaged.

        Args:
            data: the whole file as a read-only uint8 array, decompressed if need be.
            file: has the file's `name`, for messages, and `beside(name)` for a file next to it.

        Examples:
            >>> def index(self, data, file):  # a record for each line
            ...     ends = np.flatnonzero(data == ord("\n"))
            ...     starts = np.append(0, ends + 1)[:-1]
            ...     return {"line": rb.Spans(rb.Text(), starts, ends - starts)}
        """

    def register(self) -> None:
        """Let `rb.open` read this format in this process. It is asked before the built-in ones.

        Examples:
            >>> class Whole(rb.Format):
            ...     name, suffixes = "whole", [".whole"]
            ...
            ...     def index(self, data, file):
            ...         return {"content": rb.Spans(rb.Bytes(), [0], len(data))}
            >>> Whole().register()
        """
        USERS_FORMATS[self.name] = self


USERS_FORMATS: dict[str, Format] = {}
