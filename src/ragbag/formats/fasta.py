"""FASTA: a line of `>name description`, then the sequence on any number of lines."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

import numpy as np

from ragbag.errors import CorruptFileError, place
from ragbag.reader.format import Format, Places, Spans
from ragbag.schema import Text
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.files import File

STEP_BYTES = 2**22
HEADER, COMMENT, SPACE, LINE_FEED, RETURN, LAST_LETTER = b">; \n\r~"
_START = re.compile(rb"(\xef\xbb\xbf)?\s*>[^\n\r]*[\n\r]+[A-Za-z*.-]{4}")


class Fasta(Format):
    name, suffixes = "fasta", (".fa", ".fasta", ".faa", ".fna", ".ffn", ".fas")

    def recognises(self, head: bytes) -> bool:
        return bool(_START.match(head))

    def index(self, data: Array, file: File) -> Places:
        """Sequences are copied without their line breaks, so that they can be cut and measured."""
        headers, letters = [np.zeros((0, 5), np.int64)], 0  # as `_Lines.headers` gives them
        strays: list[int] = []
        for lines in _steps(data):
            headers.append(lines.headers() + np.array([*[lines.offset] * 4, letters]))
            strays.extend(lines.offset + lines.strays()[:1])
            letters += int(np.count_nonzero(lines.is_letter))
        name, name_end, description, end, starts = np.concatenate(headers).T
        if (starts[0] if len(starts) else letters) > 0:
            raise CorruptFileError(
                f"{place(file.name, 0)}: there is text before the first line that begins with '>', "
                "so this is not FASTA. Remove that text, or save the file as plain UTF-8."
            )
        if strays:
            record = int(name.searchsorted(strays[0])) - 1
            raise CorruptFileError(f"{place(file.name, record)}: {_stray_problem(data, strays[0])}")
        sequences = (lines.data[lines.is_letter] for lines in _steps(data))
        return {
            "name": Spans(Text(), name, name_end - name),
            "description": Spans(Text(), description, end - description),
            "sequence": Spans(Text(), starts, np.diff(starts, append=letters), data=sequences),
        }


def _stray_problem(data: Array, offset: int) -> str:
    if data[offset] == HEADER:
        return (
            "there is a '>' within a line of the sequence, as when files are joined and one lacks "
            "its last line break. Make that '>' begin a line."
        )
    character = data[offset:][:4].tobytes().decode(errors="replace")[0]
    return f"the sequence has the character {character!a} at byte {offset}. Remove it."


class _Lines:
    """Some whole lines. Each ends with its line break, of any system's kind."""

    def __init__(self, data: Array, offset: int) -> None:
        self.data, self.offset = data, offset
        self._starts = np.append(0, np.flatnonzero(_is_break(data[:-1])) + 1)
        firsts, sizes = data[self._starts], np.diff(self._starts, append=len(data))
        self._is_header = firsts == HEADER
        self._header_ends = (self._starts + sizes)[self._is_header]
        self._in_header = np.repeat(self._is_header, sizes)
        self.is_letter = np.repeat(~self._is_header & (firsts != COMMENT), sizes) & (data > SPACE)

    def strays(self) -> Int64Array:
        """Where a '>' is among the letters, or a character that is not ASCII and may not show."""
        return np.flatnonzero(self.is_letter & ((self.data == HEADER) | (self.data > LAST_LETTER)))

    def headers(self) -> Int64Array:
        """For each: where its name and its description start and end, and the letters before it."""
        marks, stops = self._starts[self._is_header], self._header_ends
        is_blank, past = self.data <= SPACE, len(self.data)
        words = np.append(np.flatnonzero(self._in_header & ~is_blank), past)
        blanks = np.append(np.flatnonzero(self._in_header & is_blank), past)
        # Each search finds the next such byte. A missing name or description is empty, at `end`.
        end = words[words.searchsorted(stops) - 1] + 1
        name = np.minimum(words[words.searchsorted(marks + 1)], end)
        name_end = np.minimum(blanks[blanks.searchsorted(name)], end)
        description = np.minimum(words[words.searchsorted(name_end)], end)
        in_lines = np.add.reduceat(self.is_letter, self._starts, dtype=np.int64)
        return np.stack([name, name_end, description, end, in_lines.cumsum()[self._is_header]], 1)


def _is_break(data: Array) -> Array:
    is_break: Array = (data == LINE_FEED) | (data == RETURN)
    return is_break


def _steps(data: Array) -> Iterator[_Lines]:
    start = len(codecs.BOM_UTF8) * data[:3].tobytes().startswith(codecs.BOM_UTF8)
    while start < len(data):
        stop = start + STEP_BYTES
        while stop < len(data) and not (is_break := _is_break(data[stop:][:STEP_BYTES])).any():
            stop += STEP_BYTES
        if stop < len(data):
            stop += int(is_break.argmax()) + 1
        yield _Lines(data[start:stop], start)
        start = stop


FORMAT = Fasta()
