"""JSON Lines and JSON, against Python's json and pyarrow."""

import gzip
import json
import pickle
import random

import numpy as np
import pyarrow.json
import pytest
from support import plain_records, saved

import ragbag as rb
from ragbag.formats.jsonl import records as scanning
from ragbag.formats.text import backend, content
from ragbag.formats.text.convert import convert

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RECORDS = [
    {
        "id": n,
        "text": f'é "{n}" \\' + "世\n" * (n % 30),
        "day": "2024-01-02",
        "score": n / 7,
        "is_odd": n % 2 == 1,
        "tokens": [k * 997 - 50 for k in range(n % 40)],
        "tags": ["[a]", "{b"][: n % 3],
        "meta": {"url": f"u{n}", "rank": n} | ({"more": [1, "x"]} if n % 2 else {}),
        "messages": [{"role": "user", "content": "hi"}, {"role": "tool", "calls": 1.0}][: n % 3],
    }
    for n in range(60)
]


def lines(records, end="\n", **options):
    return "".join(json.dumps(record, **options) + end for record in records)


@pytest.fixture(params=["whole", "chunks"])
def save(request, tmp_path, monkeypatch):
    """Writes a file. With "chunks", a few records fill a chunk, and the copy is in the cache."""
    if request.param == "chunks":
        monkeypatch.setattr(scanning, "CHUNK_BYTES", 1024)
        monkeypatch.setattr(content, "MOST_CHUNK_BYTES", 1024)
        monkeypatch.setattr(backend, "SMALL_BYTES", 0)

    return lambda text, name="data.jsonl": saved(tmp_path / name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "plain.jsonl": lines(RECORDS),
        "unescaped.ndjson": lines(RECORDS, ensure_ascii=False, separators=",:").rstrip(),
        "windows.JSONL": "\ufeff" + lines(RECORDS, "\r\n \r\n"),
        "old-mac.jsonl": lines(RECORDS, "\r"),
        "lines.json.gz": lines(RECORDS),
        "lines.jsonl.zst": lines(RECORDS),
        "indented.jsonl": lines(RECORDS, indent=2),
        "array.json": json.dumps(RECORDS),
        "array.json.zst": json.dumps(RECORDS, indent=1) + "\n\n",
        "no-suffix": lines(RECORDS),
    }.items(),
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_spelling_gives_the_same_records(save, name, text):
    ds = rb.open(save(text, name))
    assert plain_records(ds) == RECORDS
    assert ds.schema == {
        "id": rb.Tensor("int64"),
        "text": rb.Text(),
        "day": rb.Text(),
        "score": rb.Tensor("float64"),
        "is_odd": rb.Tensor("bool"),
        "tokens": rb.Tensor("int64", (None,)),
        "tags": rb.List(rb.Text()),
        "meta": rb.Json(),
        "messages": rb.Json(),
    }


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_long_strings_of_any_characters(tmp_path, ensure_ascii):
    draw, edges = random.Random(0), [0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000]
    letters = [*map(chr, [*range(128), *edges, 0x10FFFF]), "plain words " * 5]
    records = [{"text": "".join(draw.choices(letters, k=draw.randrange(300)))} for _ in range(900)]
    text = lines(records, ensure_ascii=ensure_ascii).replace("/", r"\/")
    assert plain_records(rb.open(saved(tmp_path / "a.jsonl", text))) == records


def test_values_equal_those_of_pyarrow(save):
    path, names = save(lines(RECORDS)), ["id", "text", "score", "tokens", "tags"]
    flat = save(lines({name: each[name] for name in names} for each in RECORDS), "flat.jsonl")
    assert plain_records(rb.open(path, names)) == pyarrow.json.read_json(flat).to_pylist()


@pytest.mark.parametrize(
    ("usual", "last", "field"),
    [
        (1, 1.5, rb.Tensor("float64")),
        (1, 2**64 - 1, rb.Tensor("uint64")),
        (0.5, float("inf"), rb.Tensor("float64")),
        (None, "a", rb.Text()),
        ("2024-01-02", "then", rb.Text()),
        ([], ["2024-01-02 03:04:05"], rb.List(rb.Text())),
        ([1, 2], [0.5], rb.Tensor("float64", (None,))),
        ([1, 2], [2**63 - 1, -(2**63)], rb.Tensor("int64", (None,))),
        ([[1]], [[], [2, 3]], rb.List(rb.Tensor("int64", (None,)))),
        (1, "1", rb.Json()),
        (1, True, rb.Json()),
        (0.5, 2**53 + 1, rb.Json()),
        (2**53 + 1, 0.5, rb.Json()),
        (-1, 2**64 - 1, rb.Json()),
        (1, 10**30, rb.Json()),
        ([1], [[1]], rb.Json()),
        ([], [{"a": 1}], rb.Json()),
        ({}, {"a": {}}, rb.Json()),
    ],
)
def test_types_are_settled_over_the_whole_file(save, usual, last, field):
    records = [{"x": usual}] * 200 + [{"x": last}, {"x": usual}]
    ds = rb.open(save(lines(records)))
    assert ds.schema == {"x": field}
    assert plain_records(ds) == records


def test_types_are_settled_over_all_files(save, tmp_path):
    records = [
        {"n": 1, "mixed": 1, "calls": [], "note": None},
        {"n": 0.5, "mixed": "a", "calls": [{"f": 1}], "note": "b"},
        {"n": 2, "mixed": [2], "calls": None},
    ]
    for number, record in enumerate(records):
        save(lines([record]), f"{number}.jsonl")
    save("", "3.jsonl")
    ds = pickle.loads(pickle.dumps(rb.open(tmp_path)))
    assert plain_records(ds) == [{"note": None} | record for record in records]
    assert ds[:]["mixed"] == [1, "a", [2]]


def test_other_tables_are_not_joined(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}')
    (tmp_path / "log.jsonl").write_text('{"loss": 0.5}')
    with pytest.raises(rb.SchemaError, match=r"log\.jsonl' has no field in common"):
        rb.open(tmp_path)


def test_missing_keys_are_nulls(save):
    path = save(lines([{"a": 1, "b": 0.5, "c": "x", "d": {}}] * 100 + [{"e": "late"}] * 2))
    with pytest.raises(rb.SchemaError, match=r"field 'a': 2 values are missing.*default="):
        rb.open(path)
    ds = rb.open(path, {"a": rb.Tensor("int8", default=-1)} | dict.fromkeys("bcde"))
    assert (ds[101]["a"], ds[101]["c"], ds[101]["d"], ds[0]["e"]) == (-1, None, None, None)
    assert np.isnan(ds[101]["b"])


def test_integers_nulls_floats_and_an_absent_key_join_across_files(save):
    files = [[{"x": 1}, {"x": None}], [{"x": 0.5, "y": "a"}], [{"y": "b"}]]
    paths = [save(lines(records), f"{number}.jsonl") for number, records in enumerate(files)]
    np.testing.assert_array_equal(rb.open(paths)[:]["x"], [1, np.nan, 0.5, np.nan])


def test_null_gets_a_json_fields_default_as_a_missing_key_does(save):
    path = save('{"a": {"b": [null]}}\n{"a":  null }\n{"a": {"b": null}}\n{"c": 1}\n')
    batch = rb.open(path, dict.fromkeys(["a", "a/b"], rb.Json(default=0)))[:]
    assert batch == {"a": [{"b": [None]}, 0, {"b": None}, 0], "a/b": [[None], 0, 0, 0]}


def test_declarations(save):
    rows = [{"zip": 1234, "n": 12.0, "x": [0.1], "tags": ["a"]}, {"zip": "01234", "n": 3, "x": []}]
    fields = {
        "zip": rb.Text(),
        "n": rb.Tensor("int16"),
        "x": rb.Tensor("float32", (None,)),
        "tags": rb.Json(),
    }
    batch = rb.open(save(lines(rows)), fields)[:]
    assert (batch["zip"], batch["tags"]) == (["1234", "01234"], [["a"], None])
    assert (batch["n"].tolist(), batch["n"].dtype) == ([12, 3], np.int16)
    assert batch["x"].values.tolist() == [np.float32(0.1)]


@pytest.mark.parametrize(("value", "dtype"), [(1.5, "int32"), (1e300, "float32"), ("n/a", "int64")])
def test_a_value_that_does_not_fit_its_declaration_is_named(save, value, dtype):
    path = save(lines([{"x": 1}] * 300 + [{"x": value}, {"x": 1}]))
    with pytest.raises(rb.SchemaError, match="record 300, field 'x'"):
        rb.open(path, {"x": rb.Tensor(dtype)})


def test_members_of_objects_can_be_named(save):
    path = save(lines(RECORDS))
    batch = rb.open(path, ["meta/rank", "meta/url"])[[3, 1]]
    assert (batch["meta/rank"].tolist(), batch["meta/url"]) == ([3, 1], ["u3", "u1"])
    assert rb.open(path, ["messages/role"])[2]["messages/role"] == ["user", "tool"]
    with pytest.raises(rb.SchemaError, match=r"txet.*'text'"):
        rb.open(path, ["txet"])


@pytest.mark.parametrize(
    ("text", "values"),
    [('["a", "b,]"]', ["a", "b,]"]), ("[1, 2]\n[3]\n", [[1, 2], [3]]), ("1\n2.5", [1, 2.5])],
)
def test_records_that_are_not_objects_have_one_field(save, text, values):
    assert plain_records(rb.open(save(text))) == [{"value": value} for value in values]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": [1], "b": "cut', "not valid JSON"),
        (b'{"a": [1, 2', "not valid JSON"),
        (b'{"a": [1,, 2]}', r"expecting value at ', 2\]\}'"),
        (b'{"a": [01]}', "not valid JSON"),
        (b'{"a": [1], "b": {"c": tru}}', "not valid JSON"),
        (b"{'a': [1]}", "double quotes"),
        (b"// a note", "no comments"),
        (b"[1]", "not an object"),
        (rb'{"a": [1], "b": ["\ud800"]}', "half of a surrogate pair"),
        (rb'{"\udc00": 1}', "half of a surrogate pair"),
        (b'{"a": [1], "b": "caf\xe9"}', "0xe9 is not UTF-8"),
        pytest.param(b'{"a": ' + b"[" * 5000, "nested more than 256 deep", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(save, line, message):
    sound = [{"a": [n]} for n in range(200)]
    path = save(lines(sound[:150], "\n\n").encode() + line + b"\n" + lines(sound[150:]).encode())
    with pytest.raises(rb.CorruptFileError, match=rf"jsonl', record 150, line 301: .*{message}"):
        rb.open(path)
    with pytest.warns(UserWarning, match="skipped 1 damaged.*record 150"):
        assert plain_records(rb.open(path, on_corrupt="skip")) == sound


def test_a_file_whose_only_record_has_a_broken_key_is_empty_when_that_is_skipped(save):
    with pytest.warns(UserWarning, match="half of a surrogate pair"):
        assert len(rb.open(save(rb'{"a": 1, "\udc00": 1}'), on_corrupt="skip")) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2}', "not closed"),
        ('[{"a": 1}, {"a": 2', "record 1, line 1: the file ends within"),
        ('[{"a": 1}] {"a": 2}', "follows the end of the array"),
        ('[\n  {\n    "a": 1,\n    "b" 2\n  }\n]', "record 0, line 4"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        ("{}\n{}", "no fields"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
    ],
)
def test_a_bad_file_says_why(save, text, message):
    with pytest.raises(rb.Error, match=message):
        rb.open(save(text, "data.json"))


def test_a_cut_download_is_an_error_or_gives_its_first_records(tmp_path):
    draw = random.Random(0)
    data = gzip.compress(lines({"x": draw.random()} for _ in range(500)).encode())
    (path := tmp_path / "cut.jsonl.gz").write_bytes(data[: len(data) // 2])
    with pytest.raises(rb.CorruptFileError, match="cut short"):
        rb.open(path)
    with pytest.warns(UserWarning, match="skipped"):
        assert 100 < len(rb.open(path, on_corrupt="skip")) < 300


def test_bombs_meet_the_limits(save, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "1MB")
    with pytest.raises(rb.Error, match="past the cache's limit"):
        rb.open(save(b'{"a": 1}' + b" " * 4_000_000, "spaces.jsonl.zst"))
    monkeypatch.setattr(content, "MAX_TEXT_RECORD_BYTES", 200_000)
    with pytest.raises(rb.Error, match=r"record 0, line 1: it is past the limit"):
        rb.open(save(b'{"a": "' + b"x" * 600_000, "long.jsonl"))


def test_records_that_share_few_keys_take_no_square_table(tmp_path):
    path = tmp_path / "keys.jsonl"
    path.write_text(lines({"id": n, f"k{n}": 1} for n in range(20_000)))
    with pytest.raises(rb.Error, match="different keys"):
        rb.open(path)
    assert rb.open(path, ["id"])[19_999]["id"] == 19_999
    path.write_text(lines({"counts": {f"k{n}": 1}} for n in range(20_000)))
    assert rb.open(path)[19_999]["counts"] == {"k19999": 1}


def test_a_file_is_parsed_once(tmp_path, cache, monkeypatch):
    (path := tmp_path / "data.jsonl").write_text(lines(RECORDS * 10))
    calls = []
    monkeypatch.setattr(backend, "convert", lambda *given: calls.append(1) or convert(*given))
    rb.open(path)
    assert rb.open(path, ["id"])[:]["id"].tolist() == list(range(60)) * 10 and len(calls) == 1
    path.write_text(lines(RECORDS * 9))
    assert len(rb.open(path)) == 540


def test_an_index_serves_other_declarations(save, tmp_path):
    paths = [save(lines([{"zip": number}]), f"{number}.jsonl") for number in (1, 2)]
    assert rb.open(paths, index=tmp_path / "index")[:]["zip"].tolist() == [1, 2]
    assert rb.open(paths, {"zip": rb.Text()}, index=tmp_path / "index")[:]["zip"] == ["1", "2"]
