"""CSV and TSV."""

from ragbag.formats.csv.parser import CsvParser
from ragbag.formats.text.backend import TextBackend
from ragbag.schema import Text


class CsvBackend(TextBackend):
    parser, as_written = CsvParser, Text()


def recognises(head: bytes) -> bool:
    """Any text could be CSV, so only the name tells."""
    return False


BACKEND = CsvBackend
