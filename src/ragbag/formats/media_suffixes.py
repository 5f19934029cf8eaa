"""The suffixes by which files are taken for pictures or sounds. Their content decides the rest."""

from __future__ import annotations

from ragbag.schema import Audio, Image

PICTURES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif"),
    *("jp2", "j2k", "ppm", "pgm", "pbm", "pnm", "qoi", "pcx", "tga"),
)
SOUNDS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "caf", "w64", "rf64")


def media_type(name: str) -> type[Image | Audio] | None:
    suffix = name.rpartition(".")[2].lower()
    return Image if suffix in PICTURES else Audio if suffix in SOUNDS else None
