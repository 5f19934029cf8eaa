"""Parquet that ragbag writes, as other libraries read it. The conformance suite covers the rest."""

import io
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet
from support import assert_records

import ragbag as rb
from ragbag.writing import collector


def png(shade):
    pytest.importorskip("PIL.Image").new("RGB", (3, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def records(count):
    return [
        {
            "id": np.int32(n),
            "half": np.float16(n / 2),
            "text": "é" * n,
            "blob": b"\0" * n,
            "mask": np.arange(n % 3) > 0,
            "grid": np.full((2, 3), n, "float32"),
            "pairs": np.full((2, n % 3), n, "int8"),
            "boxes": np.full((n % 2, 4), n, "uint16"),
            "words": ["w"] * (1 + n % 2),
        }
        for n in range(count)
    ]


def as_python(records):
    return [
        {name: value.tolist() if hasattr(value, "dtype") else value for name, value in each.items()}
        for each in records
    ]


@pytest.mark.parametrize("options", [{}, {"format": "parquet", "shard_size": 500}])
def test_other_libraries_read_the_same_values(tmp_path, options):
    polars, datasets = pytest.importorskip("polars"), pytest.importorskip("datasets")
    path = tmp_path / "data" / ("" if options else "a.parquet")
    (tmp_path / "data").mkdir()
    rb.write(path, records(30), metadata={"by": "test"}, **options)
    expected, pattern = as_python(records(30)), f"{tmp_path}/data/*.parquet"
    assert len(list(tmp_path.glob("data/*.parquet"))) > bool(options)
    assert parquet.read_table(path).to_pylist() == expected
    assert polars.read_parquet(pattern).to_dicts() == expected
    assert datasets.Dataset.from_parquet(pattern, cache_dir=tmp_path / "hf").to_list() == expected
    assert_records(rb.open(path), records(30))
    assert rb.open(path).metadata == {"by": "test"}


def test_hugging_face_decodes_pictures_and_json(tmp_path):
    datasets, path = pytest.importorskip("datasets"), str(tmp_path / "a.parquet")
    fields = {"image": rb.Image(), "frames": rb.List(rb.Image()), "note": rb.Json()}
    rb.write(path, [{"image": png("red"), "frames": [png("blue")], "note": {"a": [1]}}], fields)
    record = datasets.Dataset.from_parquet(path, cache_dir=tmp_path / "hf")[0]
    assert record["image"].getpixel((0, 0)) == (255, 0, 0)
    assert record["frames"][0].getpixel((0, 0)) == (0, 0, 255)
    assert record["note"] == {"a": [1]}
    assert rb.open(path).schema == fields
    assert rb.open(path, {"image": rb.Bytes()})[0]["image"] == png("red")


def test_class_names_go_from_hugging_face_and_back(tmp_path):
    datasets, path = pytest.importorskip("datasets"), str(tmp_path / "a.parquet")
    features = datasets.Features({"label": datasets.ClassLabel(names=["cat", "dog"])})
    rb.write(path, datasets.Dataset.from_dict({"label": [1, 0]}, features))
    assert rb.open(path).metadata == {"class_names": {"label": ["cat", "dog"]}}
    assert datasets.Dataset.from_parquet(path, cache_dir=tmp_path / "hf").features == features


def test_an_empty_value_keeps_its_shape_when_a_later_shard_widens_the_field(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "CHUNK_BYTES", 1)
    monkeypatch.setattr(collector, "MAX_CHUNK_BYTES", 2)
    values = [{"x": np.ones(shape, "int8")} for shape in [(1, 4), (0, 4), (2, 5), (0, 3)]]
    rb.write(tmp_path, values, format="parquet", shard_size=1)
    assert_records(rb.open(tmp_path), values)


def test_a_stored_file_opens():
    assert_records(rb.open(Path(__file__).parent / "data/golden/v2/plain.parquet"), records(4))


def test_an_append_takes_the_folders_format(tmp_path):
    rb.write(tmp_path, records(3), format="parquet")
    rb.write(tmp_path, records(3), append=True)
    assert len(list(tmp_path.glob("*.parquet"))) == 2
    assert_records(rb.open(tmp_path), records(3) * 2)


@pytest.mark.parametrize(("given", "stored"), [(None, "ZSTD"), ("none", "UNCOMPRESSED")])
def test_compression(tmp_path, given, stored):
    rb.write(tmp_path / "a.parquet", records(3), compression=given)
    assert (
        parquet.read_metadata(tmp_path / "a.parquet").row_group(0).column(0).compression == stored
    )
    with pytest.raises(rb.Error, match="Parquet compression is one of"):
        rb.write(tmp_path / "b.parquet", records(3), compression={"text": "zstd"})


def test_a_damaged_page_is_noticed(tmp_path):
    path = tmp_path / "a.parquet"
    rb.write(path, {"text": ["first", "second", "third"]}, compression="none")
    path.write_bytes(path.read_bytes().replace(b"second", b"secant"))
    with pytest.raises(rb.CorruptFileError):
        rb.open(path)[:]


def test_a_value_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ragbag.formats.parquet.sink.MAX_PARQUET_VALUE_BYTES", 100)
    with pytest.raises(rb.Error, match=r"record 1, field 'x'.*limit.*\.arrow"):
        rb.write(tmp_path / "a.parquet", {"x": [b"", bytes(200)]})
    assert not list(tmp_path.iterdir())
