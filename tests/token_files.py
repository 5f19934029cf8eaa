"""Token files, as Megatron's IndexedDatasetBuilder lays them out."""

import struct

import numpy as np

CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}


def write_megatron(stem, sequences, dtype="uint16"):
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    documents = np.arange(len(sequences) + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, CODES[dtype], len(lengths), len(documents))
    tables = (table.tobytes() for table in (lengths, pointers, documents))
    stem.with_suffix(".idx").write_bytes(header + b"".join(tables))
    stem.with_suffix(".bin").write_bytes(b"".join(np.array(s, dtype).tobytes() for s in sequences))
    return stem.with_suffix(".bin")
