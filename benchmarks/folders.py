"""Shuffled epochs of a folder of JPEGs with a subfolder for each class, with a random crop to 224 x
224 and a flip, in batches of 64. The pictures are those of the JPEG suite. The peer is torch's
DataLoader with a persistent worker for each CPU, in which Pillow decodes each file and resizes its
crop in one call, as torchvision's `ImageFolder` with `RandomResizedCrop` would."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

import ragbag as rb
from benchmarks import photographs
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
    ds = rb.open(folder, {"image": rb.Image(SIDE, crop="random", flip=True), "label": None})
    ours = rb.Loader(ds, BATCH, shuffle=True)
    theirs = DataLoader(_Pictures(folder), BATCH, True, num_workers=CPUS, persistent_workers=True)
    loaders = {"ragbag": ours, "Pillow": theirs}
    rates = race({name: functools.partial(drain, x, BATCH, count) for name, x in loaders.items()})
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
            box = _random_box(*picture.size)
            crop = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(crop.convert("RGB")), label


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height
