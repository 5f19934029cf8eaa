"""What the fuzzing has found, each in its smallest form."""

import lzma
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ragbag as rb


def test_one_zero_in_a_beton_table_does_not_empty_every_array(tmp_path):
    packed = Path(__file__).parents[1] / "formats/data/beton/mixed.beton.xz"
    data = bytearray(lzma.decompress(packed.read_bytes()))
    (table,) = struct.unpack_from("<Q", data, 16)
    size_of_half = table + 3 * 24 + 16  # the fourth blob of the first record
    assert struct.unpack_from("<q", data, size_of_half) == (12,)
    struct.pack_into("<q", data, size_of_half, 0)
    (tmp_path / "a.beton").write_bytes(data)
    with pytest.raises(rb.CorruptFileError, match=r"field 'half'.*cannot take 0 bytes"):
        rb.open(tmp_path / "a.beton")


UNCHECKED = pytest.mark.xfail(
    strict=True, reason="pyarrow does not say that an LZ4 frame fell short"
)


@pytest.mark.parametrize("codec", ["zstd", pytest.param("lz4", marks=UNCHECKED)])
def test_a_frame_shorter_than_its_value_is_not_filled_up_with_stray_memory(tmp_path, codec):
    metadata = {"ragbag.type": "bytes", "ragbag.compression": codec}
    schema = pa.schema([pa.field("x", pa.large_binary(), metadata=metadata)])
    frame = pa.compress(np.ones(100, np.uint8), codec, asbytes=True)
    values = [struct.pack("<q", size) + frame for size in (100, 4000)]
    with pa.ipc.new_file(tmp_path / "a.arrow", schema) as writer:
        writer.write_table(pa.table([values], schema=schema))
    dataset = rb.open(tmp_path / "a.arrow")
    assert dataset[0]["x"] == b"\1" * 100
    with pytest.raises(rb.CorruptFileError, match="record 1, field 'x'"):
        dataset[1]
