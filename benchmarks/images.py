"""Shuffled epochs of JPEGs, decoded, cropped and resized to 224 x 224 uint8, in batches of 64.
Random crops are Inception's, with a flip. The pictures are made up, with ImageNet's sizes (mostly
500 x 375, a few much larger) and about 100 kB each. Every library reads the same JPEG bytes:
ragbag from the peer's own file, a TFRecord beside tf.data and a `.beton` beside FFCV. tf.data
decodes only the crop and resizes without antialiasing; FFCV is timed after its first epoch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import ragbag as rb
from benchmarks import photographs
from benchmarks.harness import (
    CPUS,
    FFCV,
    Contender,
    Outside,
    Row,
    drain,
    prepared,
    race,
    scaled,
    wanted,
    warm,
)
from benchmarks.peers import tensorflow_images
from benchmarks.photographs import BATCH, CENTRE_FRACTION, SIDE

TITLE = "JPEG"

RECORDS, DISTINCT = 4096, 256
FIELDS = {
    "random": rb.Image(SIDE, crop="random", flip=True),
    "centre": rb.Image(SIDE, crop="center", fraction=CENTRE_FRACTION),
}


def run() -> Iterator[Row]:
    count = scaled(RECORDS)
    folder = prepared("photographs", lambda path: photographs.save(path, min(count, DISTINCT)))
    records = prepared("photographs.tfrecord", lambda path: _write(folder, path, count))
    with Outside(FFCV, "benchmarks.peers.ffcv_images") as ffcv:
        beton = records
        if ffcv:
            beton = prepared("photographs.beton", lambda to: ffcv.call("write", folder, to, count))
        warm(records, beton)
        for crop, field in FIELDS.items():
            if not wanted(case := f"JPEG to {SIDE} x {SIDE}, {crop} crop"):
                continue
            pipeline = tensorflow_images.pipeline(records, crop)
            rates = race(
                {
                    "TFRecord": _epochs(records, field),
                    "tf.data": functools.partial(drain, pipeline, BATCH, count),
                    "beton": _epochs(beton, field),
                    "FFCV": ffcv.contender("epoch", beton, crop, CPUS),
                }
            )
            is_main = crop == "random"
            for ours, peer, target in (("TFRecord", "tf.data", 1.5), ("beton", "FFCV", 1)):
                goal = target if is_main else None
                yield Row(case, rates[ours], peer, rates[peer], target=goal, headline=is_main)


def _write(folder: Path, path: Path, count: int) -> None:
    jpegs = [jpeg for jpeg, _ in photographs.load(folder)]
    rb.write(path, ({"image": jpegs[n % len(jpegs)], "label": n} for n in range(count)))


def _epochs(path: Path, field: rb.Image) -> Contender:
    ds = rb.open(path, {"image": field, "label": None})
    return functools.partial(drain, rb.Loader(ds, BATCH, shuffle=True), BATCH, len(ds))
