"""Parquet, which is read by decoding it to Arrow."""

from ragbag.formats.parquet.backend import ParquetBackend as BACKEND
from ragbag.formats.parquet.footer import recognises
from ragbag.formats.parquet.sink import ParquetSink as SINK

__all__ = ["BACKEND", "SINK", "recognises"]
