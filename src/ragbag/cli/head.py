"""`ragbag head`."""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ragbag.cli.opening import Opener
from ragbag.cli.output import counted, say, say_json, say_table
from ragbag.dataset.preview import preview
from ragbag.images import contact_sheet
from ragbag.schema.dtypes import is_ml_dtype

PRINTED_RECORDS, PLOTTED_RECORDS = 5, 16


def head(
    opener: Opener,
    count: Annotated[
        int | None,
        typer.Option(
            "--records",
            "-n",
            min=0,
            help=f"How many: {PRINTED_RECORDS} by default, or {PLOTTED_RECORDS} in a plot.",
        ),
    ] = None,
    start: Annotated[int, typer.Option(min=0, help="The first record to show.")] = 0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print whole records, one line of JSON each.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Draw the images as a contact sheet.")
    ] = None,
) -> None:
    """Show the first records."""
    ds, why_raw = opener.open_or_raw()
    if why_raw:
        say(f"These are shown as raw records: {why_raw}", err=True)
    if count is None:
        count = PLOTTED_RECORDS if plot else PRINTED_RECORDS
    chosen = ds.select(slice(start, start + count))
    if count and not len(chosen):
        say(f"Nothing to show: the data has {counted(len(ds), 'record')}.", err=True)
    elif plot:
        drawn = contact_sheet(list(chosen), plot)
        say(f"Drew {counted(drawn, 'image')} from {counted(len(chosen), 'record')} in {plot}")
    else:
        for number in range(start, start + len(chosen)):
            record = ds[number]  # alone, since sounds of different rates are not read together
            if as_json:
                say_json(_plain(record), indent=None)
            else:
                say(f"record {number}", bold=True)
                say_table([["", name, _kind(v), preview(v)] for name, v in record.items()])


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]".removesuffix("[]")
    if isinstance(value, bytes | str | list):
        noun = {bytes: "byte", str: "character", list: "item"}[type(value)]
        return counted(len(value), noun)
    return "null" if value is None else "json"


def _plain(value: Any) -> Any:
    """As strict JSON, which has no bytes, complex numbers, NaN, infinity, times or decimals."""
    if isinstance(value, np.ndarray | np.generic):
        array = value.astype(np.float32) if is_ml_dtype(value.dtype) else value
        is_plain = array.dtype.kind != "c" and np.isfinite(array).all()
        return array.tolist() if is_plain else _plain(array.tolist())
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)
