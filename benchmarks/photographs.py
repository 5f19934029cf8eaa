"""JPEGs with the sizes of ImageNet's, cut from the real photographs that come with scikit-image."""

from __future__ import annotations

import importlib.metadata
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

BATCH, SIDE, CENTRE_FRACTION = 64, 224, 224 / 256
SIZES = [(500, 375)] * 5 + [(375, 500)] * 2 + [(500, 333)] * 2 + [(333, 500), (300, 225)]
ORIGINALS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png"),
    *("motorcycle_left.png", "motorcycle_right.png", "rocket.jpg"),
)
LARGE_ORIGINAL, ONE_LARGE_IN = "retina.jpg", 64


def _original(name: str) -> Image.Image:
    path = importlib.metadata.distribution("scikit-image").locate_file(f"skimage/data/{name}")
    with Image.open(str(path)) as picture:
        return picture.convert("RGB")


def _view(rng: np.random.Generator, picture: Image.Image) -> Image.Image:
    """A large part of a picture, at one of the usual sizes."""
    size = np.array(SIZES[rng.integers(len(SIZES))])
    part = size * min(picture.size / size) * rng.uniform(0.85, 1)
    corner = rng.random(2) * (picture.size - part)
    return picture.resize(size.tolist(), Image.Resampling.LANCZOS, (*corner, *corner + part))


def save(folder: Path, count: int) -> None:
    """At quality 96. Three quarters keep all their colour, and the others are subsampled."""
    rng, originals = np.random.default_rng(0), list(map(_original, ORIGINALS))
    folder.mkdir()
    for number in range(count):
        if number % ONE_LARGE_IN == 1:
            picture = _original(LARGE_ORIGINAL)
        else:
            picture = _view(rng, originals[rng.integers(len(originals))])
        subsampling = "4:2:0" if number % 4 == 1 else "4:4:4"
        picture.save(folder / f"{number:05}.jpg", quality=96, subsampling=subsampling)


def load(folder: Path | str) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Each file's bytes, and its height and width."""
    for path in sorted(Path(folder).iterdir()):
        with Image.open(path) as picture:
            yield path.read_bytes(), (picture.height, picture.width)


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """Inception's crop as left, top, right and bottom, for peers that have none of their own."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height
