"""Targets for .beton, .npy, token files and FASTA, each beside a plain reading of its bytes."""

import contextlib
import io
import lzma
import os
import struct
from pathlib import Path
from unittest import mock

import numpy as np
from support import assert_same
from token_files import write_megatron

import ragbag as rb
from fuzz import oracles
from fuzz.mutation import guarded, mutate, overwrite
from fuzz.oracles import NoAnswerError
from fuzz.reading import opened, readable
from ragbag.storage import files


def beton_files(folder):
    """Only the parts that are parsed: most of a file is padding."""
    seed = lzma.decompress(
        (Path(__file__).parents[1] / "formats/data/beton/mixed.beton.xz").read_bytes()
    )
    _, field_count, _, _, table = struct.unpack_from("<HHIQQ", seed)
    rows = 24 + 1041 * field_count
    descriptors = [
        (start + skip, start + skip + 40) for start in range(24, rows, 1041) for skip in (0, 273)
    ]
    regions = [(0, 24), (rows, rows + 400), (rows, rows + 400), (table, len(seed)), *descriptors]
    regions.append((table, table + 120))  # the first record's blobs, which vouch for array shapes
    memory, path = guarded(seed), folder / "case.beton"
    path.write_bytes(seed)

    def case(random):
        start, stop = random.choice(regions)
        memory[start:stop] = np.frombuffer(overwrite(random, seed[start:stop]), np.uint8)
        os.utime(path, (0, random.randrange(2**31)))  # or another case's index would be used
        try:
            with (
                mock.patch.object(files, "map_descriptor", lambda descriptor: memory),
                contextlib.suppress(rb.Error),
            ):
                for number, record in readable(random, rb.open(path)).items():
                    with contextlib.suppress(NoAnswerError):
                        assert_same([*record.values()], oracles.beton_values(memory.data, number))
        finally:
            memory[start:stop] = np.frombuffer(seed[start:stop], np.uint8)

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
