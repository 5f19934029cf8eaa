"""Compressed files as other tools write them."""

import bz2
import gzip
import struct

import pyarrow as pa
import pytest

import ragbag as rb

HALVES = b'{"n": 1}\n', b'{"n": 2}\n'


def as_pzstd(content):
    """Each frame follows one that readers skip, which holds its size."""
    frame = pa.compress(content, "zstd", asbytes=True)
    return struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame


FILES = {
    "fastest.jsonl.bz2": bz2.compress(b"".join(HALVES), 1),
    "parallel.jsonl.zst": b"".join(map(as_pzstd, HALVES)),
    "whole-blocks.jsonl.gz": b"".join(map(gzip.compress, HALVES)).ljust(10_240, b"\0"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_tools_variant_reads_whole(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert rb.open(tmp_path / name)["n"].tolist() == [1, 2]


def test_data_after_zeros_is_not_dropped(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(bytes(100).join(map(gzip.compress, HALVES)))
    with pytest.raises(rb.CorruptFileError, match="gzip stream is damaged"):
        rb.open(tmp_path / "a.jsonl.gz")
