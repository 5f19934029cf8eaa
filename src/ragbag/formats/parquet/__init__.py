"""Parquet, which is read by decoding it to Arrow."""
