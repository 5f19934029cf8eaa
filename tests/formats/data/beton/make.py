"""Writes the files beside it. Run it with an interpreter that has FFCV 1.0.2.

The tests import `RECIPES` to know what each file holds.
"""

import lzma
from pathlib import Path

import numpy as np

PAGE_SIZE = 2**21


def image(i, grow=1):
    shape = (2 + i * grow % 5, 3 + i * grow % 4, 3)
    return (np.arange(np.prod(shape)) + i).astype(np.uint8).reshape(shape)


# For each file: its number of records, and for each field its FFCV type and record i's value.
RECIPES = {
    "mixed": (
        40,
        {
            "image": ("image", image),
            "blob": ("bytes", lambda i: bytes(range(i % 4 * 3))),
            "label": ("int", lambda i: np.int64(i * 2**40 - 7)),
            "meta": ("json", lambda i: {"i": i, "name": "é" * (i % 3), "none": None}),
            "half": ("array", lambda i: np.full((2, 3), i / 3, np.float16)),
            "sixteen_letters_": ("float", lambda i: np.float64(i / 7)),
            "mask": ("tensor", lambda i: np.arange(5) < i % 6),
        },
    ),
    # Three workers fill several pages, and some records start again on a new one.
    "pages": (
        60,
        {
            "head": ("array", lambda i: np.arange(3, dtype=np.int32) + i),
            "blob": ("bytes", lambda i: bytes([i]) * (i % 7 * 60_001)),
        },
    ),
    "numbers": (9, {"i": ("int", np.int64), "f": ("float", lambda i: np.float64(-i / 3))}),
    "unaligned": (7, {"image": ("image", image), "blob": ("bytes", lambda i: b"x" * i)}),
    "some_jpegs": (20, {"image": ("jpeg", lambda i: image(i) // 8), "i": ("int", np.int64)}),
    "two_images": (
        7,
        {"a": ("image", image), "b": ("image", lambda i: image(i, 0)), "i": ("int", np.int64)},
    ),
    "odd": (
        3,
        {
            "big_endian": ("array", lambda i: np.array([i, 1], ">f4")),
            "a_name_that_is_cut_1": ("int", np.int64),
            "a_name_that_is_cut_2": ("int", lambda i: np.int64(-i)),
        },
    ),
    "empty_axis": (
        3,
        {"x": ("array", lambda i: np.zeros((3, 0), np.int8)), "i": ("int", np.int64)},
    ),
    "custom": (3, {"mine": ("custom", np.int64), "i": ("int", np.int64)}),
}


def main():
    import torch
    from ffcv import DatasetWriter, fields

    class Custom(fields.IntField):
        pass

    plain = {
        "image": fields.RGBImageField,
        "jpeg": lambda: fields.RGBImageField("smart", smart_threshold=40, jpeg_quality=98),
        "bytes": fields.BytesField,
        "int": fields.IntField,
        "float": fields.FloatField,
        "json": fields.JSONField,
        "custom": Custom,
    }
    given = {"bytes": lambda value: np.frombuffer(value, np.uint8), "tensor": torch.from_numpy}

    def field(kind, value):
        if kind == "tensor":
            return fields.TorchTensorField(torch.from_numpy(value).dtype, value.shape)
        return fields.NDArrayField(value.dtype, value.shape) if kind == "array" else plain[kind]()

    for name, (count, recipe) in RECIPES.items():
        path = Path(__file__).with_name(f"{name}.beton")
        types = {key: field(kind, value(0)) for key, (kind, value) in recipe.items()}
        records = [
            tuple(given.get(kind, lambda same: same)(value(i)) for kind, value in recipe.values())
            for i in range(count)
        ]
        writer = DatasetWriter(str(path), types, page_size=PAGE_SIZE, num_workers=3)
        writer.from_indexed_dataset(records, chunksize=4)
        path.with_suffix(".beton.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()


if __name__ == "__main__":
    main()
