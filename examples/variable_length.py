"""Write records of different lengths, and read them back one by one, padded and as a Ragged."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import ragbag as rb


class Short(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.array([0, 1, 2] if index == 0 else [3, 4], np.uint8)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "bytes.tfrecord")
    rb.write(path, Short(), fields={"bytes": rb.Tensor("uint8", (None,))})
    print([record["bytes"] for record in rb.open(path)])
    print(next(iter(rb.Loader(rb.open(path), 2, pad=True))))

    path = Path(folder, "people.tfrecord")
    people = (
        {"genotypes": np.ones((2, sites), np.int8), "positions": np.arange(sites, dtype=np.uintp)}
        for sites in (3, 0, 5)
    )
    rb.write(path, people)

    # torch cannot index with uint64. Declaring int64 converts, and refuses a value that won't fit.
    dataset = rb.open(path, fields={"genotypes": None, "positions": rb.Tensor("int64", (None,))})
    batch = next(iter(rb.Loader(dataset, 3, to="torch")))
    reference = torch.arange(100, 110)
    print(batch["genotypes"].lengths, reference[batch["positions"][0]])
