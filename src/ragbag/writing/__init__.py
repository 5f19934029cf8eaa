"""Writing records: checking them, collecting them into columns, and publishing files."""

from ragbag.writing.whole import write
from ragbag.writing.writer import Writer

__all__ = ["Writer", "write"]
