"""Write ragged records to TFRecord and Arrow, load them shuffled, and print the rate."""

import tempfile
import time
from pathlib import Path

import numpy as np

import ragbag as rb

RECORDS = 100_000

rng = np.random.default_rng(0)
offsets = np.concatenate([[0], np.cumsum(rng.integers(8, 400, RECORDS))])
columns = {
    "tokens": rb.Ragged(rng.integers(50_000, size=offsets[-1]), offsets),
    "embedding": rng.random((RECORDS, 64)).astype(np.float16),
}

with tempfile.TemporaryDirectory() as folder:
    for name in ("train.tfrecord", "train.arrow"):
        rb.write(Path(folder, name), columns)
        dataset = rb.open(Path(folder, name))
        assert np.array_equal(dataset[7]["tokens"], columns["tokens"][7])
        print(f"{name}: {dataset}")

        loader = rb.Loader(dataset, 256, shuffle=True)
        for epoch in range(3):
            start = time.perf_counter()
            count = sum(len(batch["tokens"]) for batch in loader)
            print(f"  epoch {epoch}: {count / (time.perf_counter() - start):,.0f} records/s")
