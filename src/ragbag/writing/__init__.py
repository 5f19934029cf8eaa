"""Writing records: checking them, collecting them into columns, and publishing files."""

from ragbag.writing.write_all import write
from ragbag.writing.writer import Writer

__all__ = ["Writer", "write"]
