"""Made-up JPEGs with the sizes and the bits per pixel of ImageNet's photographs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

BATCH, SIDE, CENTRE_FRACTION = 64, 224, 224 / 256
SIZES = [(500, 375)] * 5 + [(375, 500)] * 2 + [(500, 333)] * 2 + [(333, 500), (300, 225)]
LARGE = (1600, 1200)
ONE_LARGE_IN = 64


def photograph(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Overlapping shapes of all sizes, with texture at all scales and a little sensor noise."""
    scene = Image.new("RGB", (width, height), "grey")
    draw = ImageDraw.Draw(scene)
    for radius in np.sort(width / 3 / (1 + 40 * rng.random(200)))[::-1]:
        x, y = rng.random(2) * (width, height)
        colour = np.clip(rng.normal(120, 45) + rng.normal(0, 22, 3), 0, 255).astype(int)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour))
    pixels = np.asarray(scene.filter(ImageFilter.GaussianBlur(0.8)), np.float32)
    for grain in (1, 2, 4, 8, 16):
        noise = rng.standard_normal((height // grain, width // grain), np.float32)
        texture = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
        pixels = pixels + rng.uniform(2, 8) * np.asarray(texture)[..., None]
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def save(folder: Path, count: int) -> None:
    """Half keep all their colour at quality 96, and half are subsampled at quality 90."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        size = LARGE if number % ONE_LARGE_IN == 1 else SIZES[rng.integers(len(SIZES))]
        quality, subsampling = (90, "4:2:0") if number % 2 else (96, "4:4:4")
        picture = photograph(rng, *size)
        picture.save(folder / f"{number:05}.jpg", quality=quality, subsampling=subsampling)


def load(folder: Path | str) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Each file's bytes, and its height and width."""
    for path in sorted(Path(folder).iterdir()):
        with Image.open(path) as picture:
            yield path.read_bytes(), (picture.height, picture.width)
