"""`ragbag info`."""

from __future__ import annotations

import json
from typing import Any

from rich.filesize import decimal

from ragbag.cli import hints, lengths
from ragbag.cli.files import counted_files, describe, total_size
from ragbag.cli.opening import AsJson, Opener
from ragbag.cli.output import counted, say, say_json, say_table
from ragbag.schema import Field, Schema, Tensor
from ragbag.schema.notation import format_field, format_schema

METADATA_CHARACTERS = 200


def info(opener: Opener, as_json: AsJson = False) -> None:
    """Show a dataset's records, size, fields and lengths."""
    ds, why_raw = opener.open_or_raw()
    files, schema, fitting = describe(ds), ds.schema, hints.fitting_types(ds)
    size = sum(file["bytes"] for file in files)
    report = {
        "records": len(ds),
        "bytes": size,
        "schema": format_schema(schema),
        "lengths": lengths.measure(ds, size),
        "hints": {name: list(map(format_field, types)) for name, types in fitting.items()},
        "raw_because": why_raw,
        "metadata": ds.metadata,
        "files": files,
    }
    if as_json:
        say_json(report)
        return
    _say_totals(report)
    _say_fields(report, schema)
    if why_raw:
        say()
        say(f"These are shown as raw records: {why_raw}")
    elif fitting:
        hints.say_hints(fitting, opener.declared() or dict.fromkeys(schema))


def _say_totals(report: dict[str, Any]) -> None:
    files, records, size = report["files"], report["records"], report["bytes"]
    each = f", {decimal(round(size / records))} a record" if records else ""
    rows = [
        ["records", f"{records:,}"],
        ["format", "; ".join(sorted(set(map(_format_of, files))))],
        ["size", f"{total_size(files)} in {counted_files(files)}{each}"],
    ]
    if report["metadata"]:
        text = json.dumps(report["metadata"], ensure_ascii=False)
        cut = "... (--json shows all)" if len(text) > METADATA_CHARACTERS else ""
        rows.append(["metadata", text[:METADATA_CHARACTERS] + cut])
    say_table(rows)


def _format_of(file: dict[str, Any]) -> str:
    compression = file.get("compression") or {}  # of the whole file, or by field
    codecs = [compression] if isinstance(compression, str) else sorted(set(compression.values()))
    return ", ".join([file["format"], *codecs])


def _say_fields(report: dict[str, Any], schema: Schema) -> None:
    rows, problems, measured = [], {}, []
    blank = [""] * (1 + len(lengths.PERCENTILES))
    for name, field in schema.items():
        label = [name, report["schema"][name], _size_of(field)]
        for summary in report["lengths"].get(name, [{}]):
            figures = blank
            if "problem" in summary:
                problems[summary["problem"]] = True
            elif summary:
                figures = [summary["of"], *(f"{summary[key]:,}" for key in lengths.PERCENTILES)]
                measured.append(summary["records"])
            rows.append([*label, *figures])
            label = [""] * len(label)
    header = ["field", "type", "size"]
    header += ["length in", *lengths.PERCENTILES] if measured else blank
    say()
    if rows:
        say_table(rows, header, numbers=(2, *range(4, len(header))))
    else:
        say("There are no fields.")
    if measured and min(measured) < report["records"]:
        say(f"Lengths are from a sample of at least {counted(min(measured), 'record')}.")
    for problem in problems:
        say(f"Not measured: {problem}")


def _size_of(field: Field) -> str:
    if isinstance(field, Tensor) and not field.varying_axes:
        return decimal(field.fixed_size * field.dtype.itemsize)
    return ""
