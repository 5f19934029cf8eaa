"""`ragbag convert`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import ragbag
from ragbag.cli.opening import Defaults, Fields, Only, Opener, Paths, Raw, Split, Storage, files_of
from ragbag.cli.output import counted, say
from ragbag.errors import UsageError


def convert(
    paths: Paths,
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="Ends in `.arrow`, `.tfrecord` or `.tfrecord.gz`, or in `/` for shards.",
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the target.")] = False,
    format: Annotated[
        str | None, typer.Option(metavar="arrow|tfrecord", help="If the name does not tell it.")
    ] = None,
    compression: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]CODEC",
            help="`gzip` for TFRecord. `zstd` or `lz4` for Arrow, for all fields or a named one.",
        ),
    ] = None,
    skip_corrupt: Annotated[
        bool,
        typer.Option("--skip-corrupt", help="Salvage the sound records, and list what was lost."),
    ] = False,
    fields: Fields = None,
    only: Only = False,
    defaults: Defaults = None,
    raw: Raw = False,
    split: Split = None,
    storage: Storage = None,
) -> None:
    """Copy any readable data to Arrow or TFRecord. The target appears only when it is complete."""
    opener = Opener(paths, fields, only, defaults, raw, split, storage, skip_corrupt)
    options: dict[str, Any] = {"format": format, "compression": _codecs(compression or [])}
    ds = opener.open()
    count = ragbag.write(target, ds, overwrite=overwrite, **options)
    skipped = files_of(ds).skipped
    for message in skipped:
        say(f"Skipped: {message}", err=True)
    losses = f", and skipped {counted(len(skipped), 'damaged place')}" if skipped else ""
    say(f"Wrote {counted(count, 'record')} to {target}{losses}.")


def _codecs(texts: list[str]) -> str | dict[str, str] | None:
    parts = [text.rpartition("=") for text in texts]
    if all(equals for _, equals, _ in parts):
        return {name: codec for name, _, codec in parts} or None
    if len(texts) > 1:
        raise UsageError("--compression takes one CODEC, or NAME=CODEC for each field to compress.")
    return texts[0]
