"""Hugging Face's Image and Audio columns, in its Arrow folders and in Parquet."""

import numpy as np
import pytest
from pictures import saved
from sounds import by_soundfile, sound_file, tones

import ragbag as rb

datasets = pytest.importorskip("datasets")
PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype="u1")


@pytest.fixture(params=["arrow", "parquet"])
def store(request, tmp_path):
    """Saves columns as they are, with no embedding of files. Gives the dataset and its path."""

    def save(columns, **features):
        import pyarrow as pa

        schema = datasets.Features(features).arrow_schema
        table, path = pa.table(columns, schema), tmp_path / f"a.{request.param}"
        writer = pa.ipc.new_stream if request.param == "arrow" else pa.parquet.ParquetWriter
        with writer(str(path), schema) as file:
            file.write_table(table)
        return datasets.Dataset(table), path

    return save


def embedded(file):
    return {"bytes": file, "path": "name"}


def test_pictures_are_turned_as_datasets_turns_them(store, tmp_path):
    values = [embedded(saved(PIXELS, "JPEG", orientation=number)) for number in range(1, 9)]
    columns = {"image": values, "pages": [{"all": [each]} for each in values]}
    theirs, path = store(
        columns, image=datasets.Image(), pages={"all": datasets.List(datasets.Image())}
    )
    assert rb.open(path).schema == {"image": rb.Bytes(), "pages/all": rb.List(rb.Bytes())}
    fields = {"image": rb.Image(), "pages/all": rb.List(rb.Image())}
    rb.write(tmp_path / "copy.tfrecord", rb.open(path, fields))
    rb.write(tmp_path / "direct.arrow", theirs)
    for each in (path, tmp_path / "copy.tfrecord", tmp_path / "direct.arrow"):
        wanted = {"image": rb.Image()} if "direct" in each.name else fields
        for found, expected in zip(rb.open(each, wanted), theirs, strict=True):
            np.testing.assert_array_equal(found["image"], expected["image"])
            for page in found.get("pages/all", ()):
                np.testing.assert_array_equal(page, expected["image"])
    assert rb.open(path, {"image": rb.Image(orient=False)})[5]["image"].shape == (4, 6, 3)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int16", "int32", "float32"])
def test_arrays_of_every_dtype_that_datasets_stores(store, dtype):
    array = (np.arange(-12, 12).reshape(4, 6) * 1234.5).astype("int64").astype(dtype)
    theirs, path = store({"x": [datasets.Image().encode_example(array)]}, x=datasets.Image())
    field = rb.Image(channels=1, nearest=True, dtype="float32" if dtype == "float32" else "int32")
    np.testing.assert_array_equal(rb.open(path, {"x": field})[0]["x"][..., 0], theirs[0]["x"])


def test_sounds_get_the_rate_of_their_feature(store):
    file = sound_file(tones(4800), 48_000, "flac")
    columns = {"low": [embedded(file)], "own": [embedded(file)]}
    _, path = store(columns, low=datasets.Audio(8000), own=datasets.Audio())
    ds = rb.open(path, {"low": rb.Audio(), "own": rb.Audio()})
    assert ds.schema == {"low": rb.Audio(8000), "own": rb.Audio()} and len(ds[0]["low"]) == 800
    np.testing.assert_array_equal(ds[0]["own"], by_soundfile(file)[:, 0])
    assert len(rb.open(path, {"low": rb.Audio(16_000)})[0]["low"]) == 1600


def test_values_that_are_only_paths_are_neither_blanked_nor_followed(store, tmp_path):
    (tmp_path / "cat.png").write_bytes(file := saved(PIXELS, "PNG"))
    values = [embedded(file), {"bytes": None, "path": str(tmp_path / "cat.png")}]
    _, path = store({"image": values}, image=datasets.Image())
    for fields in (None, {"image": rb.Image()}, {"image": rb.Image(default=file)}):
        with pytest.raises(rb.SchemaError, match=r"1 value.*only the path.*'image/path'"):
            rb.open(path, fields)
    batch = rb.open(path, ["image", "image/path"])[:]
    assert batch == {"image": [file, None], "image/path": [each["path"] for each in values]}


def test_values_that_are_missing_take_a_default(store):
    file = saved(PIXELS, "PNG")
    _, path = store({"image": [embedded(file), None]}, image=datasets.Image())
    assert rb.open(path)[:] == {"image": [file, None]}
    np.testing.assert_array_equal(
        rb.open(path, {"image": rb.Image(default=file)})[1]["image"], PIXELS
    )
