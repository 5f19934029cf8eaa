"""Files of each format version, which every later release must open whole.

Never rewrite one. For a new version, add a folder: `python tests/formats/test_golden.py FOLDER`.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ragbag as rb
from ragbag.reader import checking

GOLDEN = Path(__file__).parent / "data" / "golden"
METADATA = {"note": "é"}
FIELDS = {
    "frames": rb.Tensor("float32", (None, 2), steps=True),
    "arrays": rb.List(rb.Tensor("int16", (None, None))),
    "lists": rb.List(rb.List(rb.Bytes())),
}
RECORDS = [
    {
        "id": np.int64(-n),
        "flag": np.bool_(n % 2),
        "half": np.full((2, 2), n / 3, ml_dtypes.bfloat16),
        "wave": np.full(n, n + 1j, "complex64"),
        "tokens": np.arange(100 * n) % 3,
        "grid": np.full((n, n + 1), n, "uint8"),
        "blob": b"\0" * n,
        "text": "é" * n,
        "json": {"n": [n, None]},
        "none": [],
        "frames": np.full((n, 2), 0.5, "float32"),
        "arrays": [np.ones((k, n), "int16") for k in range(n)],
        "lists": [[b"a"] * k for k in range(n)],
    }
    for n in (2, 0, 3)
]
FILES = {
    "plain.arrow": {"metadata": METADATA},
    "packed.arrow": {"compression": {"tokens": "zstd", "grid": "lz4", "text": "zstd"}},
    "plain.tfrecord": {},
    "folder/": {"metadata": METADATA},
    "records/": {"format": "tfrecord", "compression": "gzip"},
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("version", ["v1"])
def test_it_opens_whole(version, name):
    from support import assert_records

    dataset = rb.open(GOLDEN / version / name)
    assert_records(dataset, RECORDS)
    assert dataset.metadata == FILES[name].get("metadata", {})
    assert not list(checking.verify(dataset.source))


if __name__ == "__main__":
    for name, options in FILES.items():
        rb.write(f"{sys.argv[1]}/{name}", RECORDS, FIELDS, **options)
