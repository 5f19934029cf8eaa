"""Feed a PyTorch DataLoader from TFRecords that hold raw arrays and their shapes, but no dtype."""

import tempfile
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import ragbag as rb

FIELDS = {"arr_0": rb.Tensor("float32", "shape_0"), "arr_1": rb.Tensor("float32", "shape_1")}


def make_up_a_file(path):
    """570 records as another program left them: raw bytes, shapes, and nothing more."""
    rng = np.random.default_rng(0)
    records = (
        {
            "arr_0": rng.integers(20, size=56).astype(np.float32).tobytes(),
            "shape_0": [56],
            "arr_1": rng.random(1, np.float32).tobytes(),
            "shape_1": [1],
        }
        for _ in range(570)
    )
    rb.write(path, records, describe=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "proteins.tfrecords"), Path(folder, "typed.tfrecord")
        make_up_a_file(theirs)

        dataset = rb.open(theirs, fields=FIELDS)
        for batch in DataLoader(dataset, batch_size=64, num_workers=2):
            print([list(value.shape) for value in batch.values()])

        rb.write(ours, dataset)
        print("Written by ragbag, it needs no fields:", rb.open(ours).schema)

        try:
            rb.open(theirs, fields={"arr_0": rb.Tensor("float64", "shape_0")})
        except rb.SchemaError as error:
            print("A wrong dtype is refused:", error)
