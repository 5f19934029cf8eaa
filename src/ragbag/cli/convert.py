"""`ragbag convert`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

import ragbag
from ragbag.cli.opening import Opener, parse_storage_options
from ragbag.cli.output import counted, say
from ragbag.cli.pictures import picture_fields
from ragbag.credentials import without_credentials
from ragbag.errors import CorruptFileError, UsageError
from ragbag.writing.writer import keeps_metadata


def convert(
    opener: Opener,
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="Ends in `.arrow`, `.parquet`, `.tfrecord[.gz]`, or in `/` for shards.",
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the target.")] = False,
    format: Annotated[
        str | None,
        typer.Option(metavar="arrow|parquet|tfrecord", help="If the name does not tell it."),
    ] = None,
    compression: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]CODEC",
            help="`zstd` or `lz4` for Arrow, for all fields or a named one. `gzip` or `zlib` for "
            "TFRecord. `snappy`, `gzip`, `lz4`, `brotli` or `none` for Parquet, in place of "
            "`zstd`.",
        ),
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add shards to a folder.")] = False,
    shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each shard in a folder, such as `1GB`.")
    ] = None,
    max_side: Annotated[
        int | None,
        typer.Option(min=1, metavar="PIXELS", help="Shrink pictures whose longer side is larger."),
    ] = None,
    image_format: Annotated[
        str | None,
        typer.Option(metavar="jpeg|png|raw", help="For pictures. `raw` is read with no decoding."),
    ] = None,
    quality: Annotated[
        int | None, typer.Option(min=1, max=100, help="Of the JPEGs that are written, such as 90.")
    ] = None,
    workers: Annotated[int, typer.Option(min=0, help="Processes that read in parallel.")] = 0,
    target_storage: Annotated[
        list[str] | None,
        typer.Option(
            "--target-option",
            metavar="KEY=VALUE",
            help="An fsspec option for the target, in place of `--storage-option`.",
        ),
    ] = None,
    skip_corrupt: Annotated[
        bool,
        typer.Option("--skip-corrupt", help="Keep the undamaged records, and list what was lost."),
    ] = False,
) -> None:
    """Copy any readable data to Arrow, Parquet or TFRecord. The target appears once complete."""
    opener = dataclasses.replace(opener, skip_corrupt=skip_corrupt)
    options: dict[str, Any] = {
        "format": format,
        "compression": _codecs(compression or []),
        "append": append,
        "shard_size": shard_size,
        "workers": workers,
        "storage_options": parse_storage_options(target_storage or opener.storage),
    }
    ds = opener.open(refuse_nulls=True)
    if skip_corrupt and not len(ds) and ds.skipped:
        raise CorruptFileError(f"no sound record was found, so nothing is written. {ds.skipped[0]}")
    if ds.metadata and not keeps_metadata(target, options):
        say("The metadata is not copied: a TFRecord file has no place for it.", err=True)
    fields = None
    if max_side or image_format or quality:
        fields = picture_fields(opener, ds, max_side, image_format, quality)
    count = ragbag.write(target, ds, fields, overwrite, **options)
    skipped = ds.skipped
    for message in skipped:
        say(f"Skipped: {message}", err=True)
    losses = f", and skipped {counted(len(skipped), 'damaged place')}" if skipped else ""
    say(f"Wrote {counted(count, 'record')} to {without_credentials(target)}{losses}.")


def _codecs(texts: list[str]) -> str | dict[str, str] | None:
    parts = [text.rpartition("=") for text in texts]
    if all(equals for _, equals, _ in parts):
        return {name: codec for name, _, codec in parts} or None
    if len(texts) > 1:
        raise UsageError("--compression takes one CODEC, or NAME=CODEC for each field to compress.")
    return texts[0]
