"""Shuffled epochs of a folder of JPEGs with a subfolder for each class, with a random crop to 224 x
224 and a flip, in batches of 64. The pictures are those of the JPEG suite. The peer is torch's
DataLoader with a persistent worker for each CPU, in which Pillow decodes each file and resizes its
crop in one call, as torchvision's `ImageFolder` with `RandomResizedCrop` would."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

import ragbag as rb
from benchmarks import jobs, photographs
from benchmarks.harness import CPUS, Row, drain, prepared, race, scaled, wanted, warm
from benchmarks.photographs import BATCH, SIDE

TITLE = "Folders of pictures"

RECORDS, DISTINCT, CLASSES = 4096, 256, 16


def run() -> Iterator[Row]:
    if not wanted(case := f"Folder of JPEGs to {SIDE} x {SIDE}, random crop"):
        return
    count = scaled(RECORDS)
    distinct = prepared("photographs", lambda path: photographs.save(path, min(count, DISTINCT)))
    folder = prepared("photographs-by-class", functools.partial(_write, distinct, count))
    warm(folder)
    fields = {"image": rb.Image(SIDE, crop="random", flip=True), "label": None}
    ours = jobs.new_epoch(folder, {"fields": fields}, BATCH)
    theirs = DataLoader(_Pictures(folder), BATCH, True, num_workers=CPUS, persistent_workers=True)
    rates = race({"ragbag": ours, "Pillow": functools.partial(drain, theirs, BATCH, count)})
    yield Row(
        case, rates["ragbag"], "DataLoader, Pillow", rates["Pillow"], target=2.5, headline=True
    )


def _write(distinct: Path, count: int, folder: Path) -> None:
    jpegs = [jpeg for jpeg, _ in photographs.load(distinct)]
    for number in range(count):
        path = folder / f"class{number % CLASSES:02}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpegs[number % len(jpegs)])


class _Pictures:
    def __init__(self, folder: Path) -> None:
        classes = enumerate(sorted(folder.iterdir()))
        self._files = [(path, label) for label, each in classes for path in each.iterdir()]

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self._files[index]
        with Image.open(path) as picture:
            box = photographs.random_box(*picture.size)
            crop = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(crop.convert("RGB")), label
