"""`ragbag verify`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import typer

from ragbag.cli.files import counted_files, describe, total_size
from ragbag.cli.opening import Opener
from ragbag.cli.output import counted, say
from ragbag.dataset.dataset import Dataset
from ragbag.errors import CorruptFileError, Error
from ragbag.reader import checking


def verify(opener: Opener) -> None:
    """Read everything and check it. Say where each damaged place is, and exit 1 if there is one."""
    problems: dict[str, None] = {}

    def report(messages: Iterable[str]) -> None:
        for message in messages:
            if message not in problems:
                problems[message] = None
                say(message)

    try:
        try:
            ds, _ = opener.open_or_raw()
            files = describe(ds)
        except CorruptFileError as error:
            ds = _open_past_damage(opener, error)
            places = tuple(message.partition(": ")[0] for message in ds.skipped)
            if not str(error).startswith(places):  # such as a missing shard
                report([str(error)])
        report(ds.skipped)
        for source in ds.source.facts.files:
            report(checking.verify(source))
    except CorruptFileError as error:
        report([str(error)])
    if problems:
        say(f"Not OK: found {counted(len(problems), 'problem')}.")
        raise typer.Exit(1)
    say(f"OK: {counted(len(ds), 'record')} in {counted_files(files)}, {total_size(files)}.")
    if unchecked := [file for file in files if not file.get("checksums", True)]:
        say(f"No checksums in {counted_files(unchecked)}, so only the structure was checked.")


def _open_past_damage(opener: Opener, first: CorruptFileError) -> Dataset:
    """Skip what is damaged, so that the check can go on and find the rest."""
    try:
        ds, _ = dataclasses.replace(opener, skip_corrupt=True).open_or_raw()
    except Error:
        raise first from None
    return ds
