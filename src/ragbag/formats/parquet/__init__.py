"""Parquet, which is read by decoding it to Arrow."""

from ragbag.formats.parquet.sink import ParquetSink as SINK

__all__ = ["SINK"]
