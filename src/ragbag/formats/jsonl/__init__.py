"""JSON Lines and JSON."""

import re

from ragbag.formats.jsonl.parser import JsonParser
from ragbag.formats.text.backend import TextBackend
from ragbag.schema import Json

_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


class JsonBackend(TextBackend):
    parser, as_written = JsonParser, Json()


def recognises(head: bytes) -> bool:
    return bool(_START.match(head))


BACKEND = JsonBackend
