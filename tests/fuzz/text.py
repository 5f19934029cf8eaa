"""Targets for text. The values of JSON and CSV must be those that Python itself reads."""

import contextlib
import csv
import io
import json
import re
from unittest import mock

import pyarrow as pa

import ragbag as rb
from fuzz.mutation import Arena, edit_text
from ragbag.formats.csv import cells as csv_cells
from ragbag.formats.csv import parser as csv_parser
from ragbag.formats.jsonl import parser as json_parser
from ragbag.formats.jsonl import records as json_records
from ragbag.formats.text import content as text_content
from ragbag.formats.text.column_types import JSON
from ragbag.formats.text.convert import convert
from ragbag.progress import Unseen
from ragbag.schema.notation import format_field, parse_field

RECORDS = [
    {
        "n": n,
        "text": 'é"\\\n]' * n,
        "ids": list(range(-2, 9 * n)),
        "meta": {"a": [{"b": n / 2}]},
    }
    for n in (2, 0, 3, 1)
]
JSON_BITS = [*'{}[]:,"\\\n\r -0.e', "null", "1e400", "NaN", "9" * 19, '"n":', '"2024-01-02"', "[]"]
JSON_BITS += [r"\u00e9", r"\u4E16", r"\ud83d\ude00", r"\ud83d", r"\ude00", r"\u", r"\/", "\t"]
CSV_BITS = [*',;\t"\n\r ', '""', "\r\n", "\ufeff", "\0"]


def _chunks_of(size):
    return mock.patch.object(text_content, "MOST_CHUNK_BYTES", size)


def _rows(parser):
    """None after an rb.Error."""
    try:
        stream = convert(parser, pa.BufferOutputStream, [], 1, {}, Unseen())
    except rb.Error:
        return None
    table = pa.ipc.open_file(stream.getvalue()).read_all()
    table.validate(full=True)
    written = {field.name for field in table.schema if field.type == JSON}
    return [
        {
            name: json.loads(value) if value and name in written else value
            for name, value in row.items()
        }
        for row in table.to_pylist()
    ]


def _json_values(text):
    """Values with only spaces and commas between them, in an array or not."""
    text = text.strip(" \t\r\n")
    if text.startswith("[") and not re.match(r".*\]\s*\n\s*\[", text):
        assert text.endswith("]")
        text = text[1:-1]
    while text := text.lstrip(" \t\r\n,"):
        value, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield value


def _plain(value):
    """With no NaN, which equals nothing."""
    return json.loads(json.dumps(value), parse_constant=str)


def json_files(folder):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
    seeds, arena = [lines, lines, json.dumps(RECORDS), json.dumps(RECORDS, indent=1)], Arena(2**14)

    def case(random):
        text = edit_text(random, random.choice(seeds), JSON_BITS)
        data, skips = arena.copy(random, text), random.random() < 0.2
        size = random.choice([32, 256, 2**20])
        with mock.patch.object(json_records, "CHUNK_BYTES", size), _chunks_of(size):
            rows = _rows(json_parser.JsonParser(data, "case.json", None, skips=skips))
        if rows is None:
            with contextlib.suppress(ValueError):  # then it is not sound
                sound = [json.loads(line) for line in text.decode().splitlines()]
                json.dumps(sound, ensure_ascii=False).encode()
                assert not all(isinstance(value, dict) and value for value in sound)
        elif not skips:
            values = list(_json_values(text.decode("utf-8-sig")))
            are_objects = all(isinstance(value, dict) for value in values)
            for row, value in zip(rows, values, strict=True):
                record = value if are_objects else {"value": value}
                assert _plain(row) == _plain(dict.fromkeys(row) | record)

    return case


def csv_files(folder):
    rows = ["x,1,", '"a,b","""",' + "y" * 40, '"two\nlines",é,3'] * 3
    seed, arena = "".join(f"{row}\n" for row in rows), Arena(2**14)
    fields = dict.fromkeys("abc", rb.Text())

    def case(random):
        # With any header and separator there is no reference, but the only errors are ragbag's.
        whole = f"a,b,c\n{seed}".replace(",", random.choice([",", ", ", "\t", ";"]))
        data = arena.copy(random, edit_text(random, whole, CSV_BITS))
        _rows(csv_parser.CsvParser(data, "case.csv", None, skips=random.random() < 0.5))
        body = edit_text(random, seed, CSV_BITS)
        data, skips = arena.copy(random, b"sep=,\na,b,c\n" + body), random.random() < 0.2
        size = random.choice([8, 64, 2**20])
        with _chunks_of(size):
            typed = _rows(csv_parser.CsvParser(data, "case.csv", None, skips=skips))
            found = _rows(csv_parser.CsvParser(data, "case.csv", fields, skips=skips))
        assert (typed is None) == (found is None)
        if skips:
            return
        try:
            expected = list(csv.reader(io.StringIO(body.decode(), newline=""), strict=True))
        except (csv.Error, UnicodeDecodeError):
            assert found is None
            return
        expected = [row for row in expected if "".join(row).strip(" \t")]
        if found is None:  # a row of empty quotes is not blank
            assert any(len(row) != 3 for row in expected) or re.search(rb'"[ \t]*"', body)
        else:
            cells = [[value or "" for value in row.values()] for row in found]
            assert [row for row in cells if "".join(row).strip(" \t")] == expected

    return case


NUMBERS = ["12", "-7", "0", "2.5", "-1e-3", "6.02E+23", "9" * 15, "9" * 18]
NUMBER_BITS = [*"0189+-.eE x", "nan", "inf", "9" * 4]


def csv_numbers(folder):
    """A column has the same type and values whether or not the kernel has looked at it."""
    arena = Arena(2**12)

    def case(random):
        edited = (edit_text(random, each, NUMBER_BITS) for each in random.sample(NUMBERS, 2))
        texts = [each.decode(errors="replace") for each in edited] + [None] * random.randrange(2)
        valid, offsets, data = pa.array(texts, pa.string()).buffers()
        buffers = [valid, offsets, pa.py_buffer(arena.copy(random, data))]
        cells = pa.Array.from_buffers(pa.string(), len(texts), buffers)
        found = csv_cells.typed(cells, is_declared=False)
        with mock.patch.object(csv_cells, "_evident_type", return_value=None):
            expected = csv_cells.typed(cells, is_declared=False)
        assert str(found) == str(expected) and (found is None or found.type == expected.type)
        for value, text in zip([] if found is None else found.to_pylist(), texts, strict=False):
            assert value is None or repr(value) == repr(type(value)(text))

    return case


FIELD_TYPES = [
    "steps list<list<int8[2,?]>>",
    "float32[@shape]",
    "image(size=224x224,crop=random,scale=0.5x1,flip,channels=1,dtype=uint16)",
    "video[8]<image(size=64,crop=center,fraction=0.875,orient=false)>",
    "audio(rate=16000,mono=false,channels=2,report)",
]
FIELD_BITS = [*"<>[](),=x?@ -.", "list<", "steps ", "nan", "1e999", "9" * 400, "[]", "{}", "²"]


def field_types(folder):
    """Files hold these. One that can be read is written back as the same field."""

    def case(random):
        text = edit_text(random, random.choice(FIELD_TYPES), FIELD_BITS).decode(errors="replace")
        try:
            field = parse_field(text)
        except rb.Error:
            assert text not in FIELD_TYPES
            return
        assert parse_field(format_field(field)) == field

    return case
