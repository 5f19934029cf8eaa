"""CSV and TSV, against Python's csv, pandas and pyarrow."""

import csv
import io
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from support import plain_records, saved

import ragbag as rb
from ragbag.formats.csv import cells
from ragbag.formats.text import backend, content

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RECORDS = [
    {
        "id": n - 3,
        "name": ["Zoë", "Bob, Jr", 'a "b";\tc', "two\nlines", "NA"][n % 5],
        "score": n / 7,
        "zip": f"{n * 1000:05}",
        "day": "2024-01-02",
        "is_odd": n % 2 == 1,
    }
    for n in range(40)
]


def table(rows=RECORDS, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **({"lineterminator": "\n"} | dialect))
    writer.writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture(params=["whole", "chunks"])
def save(request, tmp_path, monkeypatch):
    """Writes a file. With "chunks", a few rows fill a chunk, and the copy is in the cache."""
    if request.param == "chunks":
        monkeypatch.setattr(content, "MOST_CHUNK_BYTES", 200)
        monkeypatch.setattr(backend, "SMALL_BYTES", 0)

    return lambda text, name="data.csv": saved(tmp_path / name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "plain.csv.gz": table().rstrip(),
        "tabs.tsv.zst": table(delimiter="\t"),
        "tabs.csv": table(delimiter="\t"),
        "windows.CSV": "\ufeff" + table(lineterminator="\r\n"),
        "old-mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
        "semicolons.csv": table(delimiter=";"),
        "hint.csv": "sep=|\r\n" + table(delimiter="|"),
        "empty-rows.csv": "\n,,\n" + table(lineterminator="\n \n,,,,,\n\n"),
        "trailing.csv": table(lineterminator=",\n"),
        "typed.csv": table(delimiter="\1", quoting=csv.QUOTE_NONNUMERIC).replace("\1", ", "),
    }.items(),
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_spelling_gives_the_same_records(save, name, text):
    ds = rb.open(save(text, name))
    assert plain_records(ds) == RECORDS
    assert [ds.schema[name] for name in ("id", "score", "is_odd")] == [
        rb.Tensor(dtype) for dtype in ("int64", "float64", "bool")
    ]


def test_files_of_pyarrow_and_pandas(tmp_path):
    rows = [*RECORDS, RECORDS[0] | {"name": None}, RECORDS[0] | {"name": ""}]
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "arrow.csv")
    assert plain_records(rb.open(tmp_path / "arrow.csv")) == rows
    pytest.importorskip("pandas").DataFrame(RECORDS).to_csv(tmp_path / "pandas.csv")
    expected = [{"Unnamed: 0": number} | record for number, record in enumerate(RECORDS)]
    assert plain_records(rb.open(tmp_path / "pandas.csv")) == expected


@pytest.mark.parametrize(
    ("usual", "last", "values"),
    [
        ("1", "1.5", (1.0, 1.5)),
        (" 1 ", "+2", (1, 2)),
        ("1", str(2**64 - 1), (1, 2**64 - 1)),
        ("0.5", "-inf", (0.5, -np.inf)),
        ("1.0", "01234", ("1.0", "01234")),
        ("1", "+4420794600", ("1", "+4420794600")),
        ("0.5", str(2**53 + 1), ("0.5", str(2**53 + 1))),
        ("1", str(10**30), ("1", str(10**30))),
        ("NA", "Namibia", ("NA", "Namibia")),
        ("TRUE", "false", (True, False)),
        ("true", "maybe", ("true", "maybe")),
        ("", "a", (None, "a")),
    ],
)
def test_types_are_settled_over_the_whole_file(save, usual, last, values):
    rows = [{"x": usual, "y": 0}] * 100 + [{"x": last, "y": 0}]
    found = [record["x"] for record in plain_records(rb.open(save(table(rows))))]
    assert list(map(repr, found)) == list(map(repr, [values[0]] * 100 + [values[1]]))


def test_types_are_settled_over_all_files(save, tmp_path):
    save("zip,country,n\n12340,NA,1\n", "0.csv")
    save("country,zip,n\nFR,01234,0.5\n", "1.csv")
    save("zip,country,n\n", "2.csv")
    batch = pickle.loads(pickle.dumps(rb.open(tmp_path)))[:]
    assert (batch["zip"], batch["country"]) == (["12340", "01234"], ["NA", "FR"])
    assert batch["n"].tolist() == [1, 0.5]
    save("zip,country\n1,DE\n", "3.csv")
    with pytest.raises(rb.SchemaError, match=r"3\.csv.*'n'"):
        rb.open(tmp_path)


def test_declarations_and_nulls(save):
    path = save('a,b,c,d,e\n1.50,007,0.1,,"{""k"": 1}"\n2,8.0,n/a,4,[]\n')
    with pytest.raises(rb.SchemaError, match="field 'd': 1 value is missing"):
        rb.open(path)
    fields = {
        "a": rb.Text(),
        "b": rb.Tensor("uint8"),
        "c": rb.Tensor("float32"),
        "d": rb.Tensor("int64", default=0),
        "e": rb.Json(),
    }
    batch = rb.open(path, fields)[:]
    assert (batch["a"], batch["e"]) == (["1.50", "2"], [{"k": 1}, []])
    assert (batch["b"].tolist(), batch["d"].tolist()) == ([7, 8], [0, 4])
    np.testing.assert_array_equal(batch["c"], np.array([0.1, np.nan], "float32"), strict=True)
    with pytest.raises(rb.SchemaError, match=r"'z'.*'a'"):
        rb.open(path, ["z"])


@pytest.mark.parametrize("cell", ["1,5", "1 234.5", "(2)", "#DIV/0!", "Total"])
def test_a_cell_that_spoils_a_column_of_numbers_is_named(save, cell):
    path = save(table([{"x": 1, "y": 0}] * 70 + [{"x": cell, "y": 0}], delimiter=";"))
    with pytest.warns(UserWarning, match="record 70, field 'x', line 72.*read as text"):
        assert rb.open(path)[70]["x"] == cell
    with pytest.raises(rb.SchemaError, match="record 70, field 'x', line 72"):
        rb.open(path, {"x": rb.Tensor("float64")})
    assert rb.open(path, {"x": rb.Text()})[0]["x"] == "1"


@pytest.mark.parametrize(
    "cells", [['"Hi," he said', "b"], ['"a', "b"], ['"a', 'b"'], ["a", 'five "']]
)
def test_quotes_are_text_in_tsv_that_has_no_quoting(save, cells):
    cells = ["plain"] * 50 + cells
    path = save("id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells), "data.tsv")
    assert rb.open(path)[:]["text"] == cells


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1", r"has 1 cell\(s\), but the header 'a,b' has 2"),
        (b"1,x,y", r"has 3 cell\(s\)"),
        (b'1,"x', "begins with a quote"),
        (b'1,"x" y', "begins with a quote"),
        (b"1,caf\xe9", "0xe9 is not UTF-8"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(save, row, message):
    path = save(b"a,b\n" + b'1,"x\ny"\n' * 50 + row + b"\n" + b'2,"z"\n' * 50)
    with pytest.raises(rb.CorruptFileError, match=rf"csv', record 50, line 102: .*{message}"):
        rb.open(path)
    with pytest.warns(UserWarning, match="skipped 1 damaged"):
        assert rb.open(path, on_corrupt="skip")[:]["b"] == ["x\ny"] * 50 + ["z"] * 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Report\n\n" + table(), "title"),
        ("Report\n" + table(delimiter=";"), "title"),
        ("Report, final\n" + table(delimiter=";"), "title"),
        ("Report,,,,,\n" + table(), "title"),
        ("1,2.5\n3,4\n", "row of numbers"),
        ("a,b,a\n1,2,3\n", "2 columns are named 'a'"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-16"),
        ("a,b\n1,2\n".encode("utf-16-le"), "NUL bytes"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_header_that_is_not_one_is_refused(save, text, message):
    with pytest.raises(rb.Error, match=message):
        rb.open(save(text), on_corrupt="skip")


@pytest.mark.parametrize("name", ["BMI", "ID3", ">5", "RIFF"])
def test_a_header_is_not_taken_for_another_formats_mark(save, name):
    assert plain_records(rb.open(save(f"{name},b\nA,2\n"))) == [{name: "A", "b": 2}]


def test_one_column_keeps_the_separators_of_other_dialects(save):
    cells = ["a; b", "plain", "c | d; e; f", "g" * 1000]
    assert rb.open(save("text\n" + "\n".join(cells)))[:]["text"] == cells


def test_the_quick_look_at_numbers_agrees_with_the_patterns(monkeypatch):
    texts = [
        None,
        "",
        "0",
        "-0",
        "01",
        "-",
        "1.",
        "1.5",
        "-0.5e-3",
        "1E+5",
        "1e",
        "1e+",
        "0x1F",
        ".5",
    ]
    texts += ["1.2.3", "1e5x", "9" * 15, str(2**53 + 1), "9" * 19]
    columns = [pa.array(pair, pa.string()) for pair in itertools.combinations(texts, 2)]
    quick = [cells.typed(column, is_declared=False) for column in columns]
    monkeypatch.setattr(cells, "_evident_type", lambda column: None)
    assert quick == [cells.typed(column, is_declared=False) for column in columns]


def test_points_that_may_separate_thousands_are_refused(tmp_path):
    text = "count;share;size\n7;0.125;1.200\n1.200;1.500;2.5\n"
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'count'.*'1\.200' may separate"):
        rb.open(path)
    assert rb.open(path, {"share": None, "size": None})[1] == {"share": 1.5, "size": 2.5}
    assert rb.open(path, {"count": rb.Tensor("float64")})["count"].tolist() == [7, 1.2]
    (path := tmp_path / "b.csv").write_text(text.replace(";", ","))
    assert rb.open(path)["count"].tolist() == [7, 1.2]
