"""Writing records: checking them, collecting them into columns, and publishing files."""

from ragbag.writing.writer import Writer, write

__all__ = ["Writer", "write"]
