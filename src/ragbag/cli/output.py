"""Printing. Names and values come from files, so none may act on the terminal."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any

import typer
from rich.cells import cell_len


def printable(text: str) -> str:
    """Spell out control characters, line breaks and changes of direction as escapes."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def say(line: str = "", *, bold: bool = False, err: bool = False) -> None:
    """Print one line, never wrapped, so that it can be pasted and searched."""
    typer.secho(printable(line), bold=bold or None, err=err)


def say_json(value: Any, *, indent: int | None = 2) -> None:
    typer.echo(json.dumps(value, indent=indent))


def say_table(
    rows: Sequence[Sequence[str]], header: Sequence[str] = (), numbers: Collection[int] = ()
) -> None:
    """Print aligned columns. Those listed in `numbers` are set to the right."""
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        aligned = [
            gap + cell if column in numbers else cell + gap
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        say("  ".join(aligned).rstrip(), bold=bool(header) and number == 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
