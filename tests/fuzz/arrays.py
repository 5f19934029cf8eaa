"""Targets for Parquet, .npy, token files and FASTA, each beside a plain reading of its bytes."""

import io
import struct

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from token_files import write_megatron

import ragbag as rb
from fuzz.mutation import mutate, overwrite
from fuzz.reading import opened, readable


def parquet_files(folder):
    """Footers and pages. What is read is what pyarrow reads."""
    columns = {"id": [7, 8, 9], "text": ["a", "", "é" * 40], "tokens": [[1, 2], [], [3]]}
    seeds = []
    for codec in ("none", "zstd"):
        parquet.write_table(pa.table(columns), file := io.BytesIO(), 2, compression=codec)
        seeds.append(file.getvalue())

    def case(random):
        seed = random.choice(seeds)
        data = random.choice([seed, mutate(random, seed), *[overwrite(random, seed)] * 6])
        with opened(folder, data, "case.parquet") as dataset:
            records = readable(random, dataset)
        assert data != seed or len(records) == 3
        try:
            rows = parquet.ParquetFile(io.BytesIO(data)).read().to_pylist()
        except (pa.ArrowException, OSError, ValueError):
            return
        for number, record in records.items():
            for name in columns.keys() & record.keys():
                assert np.array(record[name], object).tolist() == rows[number][name]

    return case


def npy_files(folder):
    """What is read is what NumPy loads."""
    grid = np.arange(12, dtype="int16").reshape(3, 2, 2)
    members = np.ones(2, [("a", ">i4"), ("b", "f4", (2,)), ("c", "S3"), ("d", "U2")])
    seeds = []
    for array in (grid, np.asfortranarray(grid), grid[:, :0], grid > 3, members):
        np.save(file := io.BytesIO(), array)
        seeds.append(file.getvalue())

    def case(random):
        seed = random.choice(seeds)
        data = bytearray(seed)
        data[random.randrange(6, seed.index(b"}"))] = random.choice(b"01239-,() <>|bifSUVOM'")
        data = bytes(random.choice([seed, data, data, data, mutate(random, seed)]))
        with opened(folder, data, "case.npy") as dataset:
            records = readable(random, dataset)
        assert records or data != seed
        for number, record in records.items():
            row = np.atleast_1d(np.load(io.BytesIO(data)))[number]
            for name, value in record.items():
                expected = row[name] if row.dtype.names else row
                if expected.dtype.kind in "biuf":
                    np.testing.assert_array_equal(value, expected)

    return case


def megatron_indexes(folder):
    """A sequence is the bytes that its row of the index names, and those lie in the file."""
    tokens = write_megatron(folder / "seed", [[1, 2, 3], [], [400, 5]]).read_bytes()
    seed = (folder / "seed.idx").read_bytes()

    def case(random):
        index = random.choice([seed, mutate(random, seed), *[overwrite(random, seed, 17)] * 4])
        (folder / "case.idx").unlink(missing_ok=True)
        (folder / "case.idx").write_bytes(index)
        with opened(folder, tokens, "case.bin") as dataset:
            records = readable(random, dataset)
        assert index != seed or len(records) == 3
        for number, record in records.items():
            (length,) = struct.unpack_from("<i", index, 34 + 4 * number)
            (start,) = struct.unpack_from("<q", index, 34 + 4 * len(dataset) + 8 * number)
            found = record["tokens"]
            assert len(found) == length and found.tobytes() == tokens[start:][: found.nbytes]

    return case


def bare_tokens(folder):
    """With llm.c's header or with none, the tokens are bytes of the file."""
    tokens = np.arange(6, dtype="uint16").tobytes()
    headed = struct.pack("<iii", 20240520, 1, 6).ljust(1024, b"\0") + tokens
    declared = [{"tokens": rb.Tensor("uint16", shape)} for shape in [(None,), (2,), ()]]

    def case(random):
        data = random.choice([mutate(random, tokens), overwrite(random, headed, 4, 12)])
        with opened(folder, data, "case.bin", fields=random.choice([None, *declared])) as dataset:
            for record in readable(random, dataset).values():
                assert record["tokens"].tobytes() in data

    return case


def _fasta_records(data):
    blanks, records = bytes(range(33)), []
    as_spaces = bytes.maketrans(blanks, b" " * len(blanks))
    for line in data.splitlines():
        if line.startswith(b">"):
            records.append([[*line[1:].translate(as_spaces).split(), b""][0], b""])
        elif records and not line.startswith(b";"):
            records[-1][1] += line.translate(None, blanks)
    return records


def fasta_files(folder):
    """Names and sequences are those that a loop over the lines finds."""
    seed = b";note\n>sp|P1 A protein > \xc3\xa9\r\nMKV\r\nLA*\n\n>empty\n> p3\nac gt"

    def case(random):
        data = bytearray(seed)
        for _ in range(random.randrange(4)):
            data[random.randrange(len(data))] = random.choice(b">;\n\r \t\0A")
        data = bytes(random.choice([data, mutate(random, seed)]))
        with opened(folder, data, "case.fasta") as dataset:
            records = readable(random, dataset)
        assert data != seed or len(records) == 3
        expected = _fasta_records(data)
        assert dataset is None or len(dataset) == len(expected)
        for number, record in records.items():
            assert [record["name"].encode(), record["sequence"].encode()] == expected[number]

    return case
