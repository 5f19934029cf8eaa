"""JSON Lines and JSON."""

import re

from ragbag.errors import SchemaError, place
from ragbag.formats.jsonl.parser import JsonParser
from ragbag.formats.text.backend import TextBackend
from ragbag.reader.fields import SameColumns
from ragbag.schema import Json

_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


class JsonBackend(TextBackend):
    parser, as_written = JsonParser, Json()
    absent_is_null = True

    def names(self, kinds: list[SameColumns]) -> list[str]:
        """Any key may be missing, but a file that has none of the others' is some other table."""
        seen = set(kinds[0].columns)
        for kind in kinds[1:]:
            if kind.records and seen.isdisjoint(kind.columns):
                raise SchemaError(
                    f"{place(kind.file)} has no field in common with {place(kinds[0].file)}. Name "
                    "the files of one table with a glob."
                )
            seen.update(kind.columns)
        return super().names(kinds)


def recognises(head: bytes) -> bool:
    return bool(_START.match(head))


BACKEND = JsonBackend
