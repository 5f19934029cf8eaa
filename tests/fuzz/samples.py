"""Records with a field of every kind, from which several targets make their sound files."""

import numpy as np

import ragbag as rb

RECORDS = [
    {
        "id": np.int64(n),
        "flag": np.bool_(n % 2),
        "pair": np.full(2, n, "float16"),
        "tokens": np.arange(5 * n) * 1000,
        "grid": np.ones((n, n + 1), "int8"),
        "text": "é" * 9 * n,
        "words": ["w" * n] * n,
        "steps": [np.ones((k, n), "int16") for k in range(n)],
    }
    for n in (2, 0, 3)
]
FIELDS = {"steps": rb.List(rb.Tensor("int16", (None, None)))}


def written(folder, name, **options):
    rb.write(folder / name, RECORDS, FIELDS, overwrite=True, **options)
    return (folder / name).read_bytes()
