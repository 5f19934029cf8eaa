"""FFCV on pictures that it shrinks itself. This runs in FFCV's own interpreter."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import cv2
from ffcv.fields import IntField, RGBImageField
from ffcv.writer import DatasetWriter

from benchmarks.harness import Timed
from benchmarks.peers.ffcv_images import epoch

__all__ = ["epoch", "write"]


class _Photographs:
    def __init__(self, folder: str, count: int) -> None:
        self._files, self._count = sorted(Path(folder).iterdir()), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> tuple[Any, int]:
        pixels = cv2.imread(str(self._files[number % len(self._files)]))
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), number


def write(folder: str, path: str, count: int, format: str, max_side: int, workers: int) -> Timed:
    image = RGBImageField("raw" if format == "raw" else "jpg", max_side, jpeg_quality=90)
    start = time.perf_counter()
    writer = DatasetWriter(path, {"image": image, "label": IntField()}, num_workers=workers)
    writer.from_indexed_dataset(_Photographs(folder, count))
    return Timed(count, time.perf_counter() - start)
