"""The `ragbag` command."""

from __future__ import annotations

import functools
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import ragbag
from ragbag.cli import bench, convert, head, index, info, verify
from ragbag.cli.compile import compile_kernels
from ragbag.cli.opening import with_shared_options
from ragbag.cli.output import say
from ragbag.errors import Error
from ragbag.genomics import command as genomics

# Errors are worded for Python callers. These are the same remedies as options.
REMEDIES = {
    "append=True": "--append",
    "config=": "--config NAME",
    "default=": "--default NAME=VALUE",
    "fields=": "--field NAME:TYPE, or --field NAME for each field to keep",
    "format=": "--format NAME",
    "overwrite=True": "--overwrite",
    "raw=True": "--raw",
    "split=": "--split NAME",
    "storage_options": "--storage-option KEY=VALUE",
    "on_corrupt=": "ragbag convert --skip-corrupt",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (info.info, head.head, verify.verify, convert.convert, index.index, bench.bench):
    app.command(no_args_is_help=True)(with_shared_options(command))
app.command("compile")(compile_kernels)
app.add_typer(genomics.app, name="genomics")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"ragbag {ragbag.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Inspect, check, convert, index and time datasets.

    The commands read Arrow, Parquet, TFRecord, JSON Lines, JSON, CSV, TSV, WebDataset tar,
    folders of pictures or sounds, .npy, Megatron and bare token files, FASTA and FFCV's .beton.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A user's mistake or a bad file is a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some of the letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # A command may open the data more than once, so the cache keeps a warning from repeating.
    warn_once = functools.cache(lambda text: say(f"ragbag: warning: {text}", err=True))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            app(arguments, prog_name="ragbag")
    except (Error, OSError) as error:
        say(f"ragbag: {error}", err=True)
        if options := [option for word, option in REMEDIES.items() if word in str(error)]:
            say(f"On the command line, use {' or '.join(options)}.", err=True)
        sys.exit(1)
