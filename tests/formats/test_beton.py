"""Every file here was written by FFCV: see data/beton/make.py."""

import json
import lzma
import pickle
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

import ragbag as rb
from ragbag.reader import checking

DATA = Path(__file__).parent / "data" / "beton"
RECIPES = runpy.run_path(str(DATA / "make.py"))["RECIPES"]
READABLE = ["mixed", "pages", "numbers", "unaligned", "two_images", "empty_axis"]
HEADER_BYTES, DESCRIPTOR_BYTES = 24, 1041
# In "mixed": where the rows begin, their size, and where each field's entry is.
ROWS, ROW = HEADER_BYTES + 7 * DESCRIPTOR_BYTES, 80
IMAGE, BLOB, META, HALF = 0, 13, 40, 56


@pytest.fixture
def unpack(tmp_path):
    def unpack(name, folder=DATA, to=None):
        path = tmp_path / (to or f"{name}.beton")
        path.write_bytes(lzma.decompress((folder / f"{name}.beton.xz").read_bytes()))
        return path

    return unpack


def patch(path, offset, form, value):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack(form, value))


def assert_record(record, name, index):
    recipe = RECIPES[name][1]
    assert list(record) == list(recipe)
    for key, (kind, value) in recipe.items():
        if kind in ("bytes", "json"):
            assert record[key] == value(index)
        else:
            np.testing.assert_array_equal(record[key], value(index), strict=True)


@pytest.mark.parametrize("name", READABLE)
def test_reads_what_ffcv_was_given(unpack, name):
    ds = rb.open(unpack(name, to="no-suffix"))
    assert len(ds) == RECIPES[name][0]
    for index, record in enumerate(ds):
        assert_record(record, name, index)
    order = np.random.default_rng(0).integers(len(ds), size=75)
    batch = ds[order]
    for row, index in enumerate(order.tolist()):
        assert_record({key: column[row] for key, column in batch.items()}, name, index)
    assert not list(checking.verify(ds.source))


def test_schema(unpack):
    assert rb.open(unpack("mixed")).schema == {
        "image": rb.Tensor("uint8", (None, None, 3)),
        "blob": rb.Bytes(),
        "label": rb.Tensor("int64"),
        "meta": rb.Json(),
        "half": rb.Tensor("float16", (2, 3)),
        "sixteen_letters_": rb.Tensor("float64"),
        "mask": rb.Tensor("bool", (5,)),
    }


def test_shared_files(shared, unpack):
    folder = shared / "beton"
    batch = rb.open(unpack("fixed", folder))[:]
    for name, values in np.load(folder / "fixed.npz").items():
        np.testing.assert_array_equal(batch[name], values, strict=True)
    batch = rb.open(unpack("bytes_json", folder))[:]
    for name, values in json.loads((folder / "bytes_json.json").read_text()).items():
        assert [list(v) if isinstance(v, bytes) else v for v in batch[name]] == values
    images = np.load(folder / "rgb_raw.npz")
    for index, record in enumerate(rb.open(unpack("rgb_raw", folder))):
        np.testing.assert_array_equal(record["image"], images[f"image_{index}"], strict=True)
        assert record["label"] == images["label"][index]


def test_shared_jpegs(shared, unpack):
    pytest.importorskip("simplejpeg")
    ds = rb.open(unpack("rgb_jpg", shared / "beton"))
    expected = np.load(shared / "beton" / "rgb_jpg.npz")
    assert ds.schema["image"] == rb.Image()
    for index, record in enumerate(ds):
        assert np.abs(record["image"] - expected[f"image_{index}"].astype(int)).max() <= 7
        assert record["label"] == expected["label"][index]


def test_jpegs_and_raw_images_mix(unpack, tmp_path):
    pytest.importorskip("simplejpeg")
    path, make = unpack("some_jpegs"), RECIPES["some_jpegs"][1]["image"][1]
    ds, stored = rb.open(path), rb.open(path, {"image": rb.Bytes()})[:]["image"]
    are_jpegs = [data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9") for data in stored]
    assert 0 < sum(are_jpegs) < len(ds) and not list(checking.verify(ds.source))
    for index, image in enumerate(ds[:]["image"]):
        assert np.abs(image - make(index).astype(int)).max() <= (7 if are_jpegs[index] else 0)
    with pytest.raises(rb.SchemaError, match=r"rb.Image"):
        rb.open(path, {"image": rb.Tensor("uint8", (None, None, 3))})[:]

    both = rb.open([path, unpack("unaligned")], {"image": rb.Image(4, crop="center")})
    assert both[:]["image"].shape == (len(ds) + 7, 4, 4, 3)
    rb.write(tmp_path / "copy.arrow", ds)
    copy = rb.open(tmp_path / "copy.arrow")
    np.testing.assert_array_equal(copy[:]["image"].values, ds[:]["image"].values)
    copied = rb.open(tmp_path / "copy.arrow", {"image": rb.Bytes()})[:]["image"]
    assert [a == b for a, b in zip(copied, stored, strict=True)] == are_jpegs


def test_foreign_dtypes_are_bytes_and_cut_names_stay_apart(unpack):
    assert rb.open(unpack("odd"))[2] == {
        "big_endian": struct.pack(">ff", 2, 1),
        "a_name_that_is_c": 2,
        "a_name_that_is_c#2": -2,
    }


def test_fields_select_and_declare(unpack):
    fields = {
        "blob": rb.Tensor("uint8", (None, 3)),
        "label": rb.Tensor("int64", (1,)),
        "half": rb.Tensor("float32", (None, None)),
        "meta": rb.Text(),
        "extra": rb.Tensor("int8", default=4),
    }
    ds = rb.open(unpack("mixed"), fields)
    record = ds[2]
    assert list(record) == list(fields)
    assert record["blob"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert record["label"].tolist() == [2**41 - 7]
    assert record["half"].dtype == np.float32 and record["half"].shape == (2, 3)
    assert json.loads(record["meta"])["i"] == 2
    assert record["extra"] == 4
    assert ds.source.lengths("blob", np.arange(5)).tolist() == [0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["nope"], "no such field"),
        ({"half": rb.Tensor("float16", (3, 2))}, "cannot be read as"),
        ({"label": rb.Text()}, "cannot be read as"),
        ({"blob": rb.Tensor("int32", (None,))}, "record 1, field 'blob'.*3 bytes"),
        ({"blob": rb.Tensor("uint8", (None, None))}, "field 'blob'"),
        ({"image": rb.Tensor("uint8", (2, 3, 3))}, r"record 1, field 'image'.*\(3, 4, 3\)"),
    ],
)
def test_wrong_declarations(unpack, fields, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.open(unpack("mixed"), fields)[:]


def test_files_with_different_layouts_join(unpack):
    paths = [unpack("mixed"), unpack("unaligned")]
    ds = rb.open(paths, {"blob": None, "label": rb.Tensor("int64", default=-1)})
    batch = ds[[43, 1, 46]]
    assert batch["blob"] == [b"xxx", b"\0\1\2", b"x" * 6]
    assert batch["label"].tolist() == [-1, 2**40 - 7, -1]
    with pytest.raises(rb.SchemaError, match=r"unaligned\.beton', field 'label'"):
        rb.open(paths)


def test_loader_and_pickle(unpack):
    ds = pickle.loads(pickle.dumps(rb.open(unpack("mixed"))))
    seen = []
    for batch in rb.Loader(ds, 7, shuffle=True, pad=True):
        for meta, image, shape in zip(
            batch["meta"], batch["image"], batch["image_shape"], strict=True
        ):
            expected = RECIPES["mixed"][1]["image"][1](meta["i"])
            np.testing.assert_array_equal(image[: shape[0], : shape[1]], expected)
            assert image.sum() == expected.sum()
            seen.append(meta["i"])
    assert sorted(seen) == list(range(40)) != seen


def test_a_custom_field_is_a_clear_error(unpack):
    with pytest.raises(rb.SchemaError, match=r"field 'mine'.*custom FFCV field"):
        rb.open(unpack("custom"))


def test_an_unfinished_file(unpack):
    patch(path := unpack("mixed"), 16, "<Q", 0)
    with pytest.raises(rb.CorruptFileError, match="never finished"):
        rb.open(path)


@pytest.mark.parametrize("size", [0, 10, 24, 3000, ROWS + 100, 2**21 + 50, -4800, -24, -1])
def test_a_cut_file(unpack, size):
    path = unpack("mixed")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(rb.CorruptFileError, match=r"mixed\.beton', offset"):
        rb.open(path)


def test_skipping_leaves_out_a_damaged_file(unpack):
    patch(bad := unpack("numbers", to="bad.beton"), 8, "<Q", 2**63)
    ds = rb.open([bad, unpack("numbers"), bad], on_corrupt="skip")
    assert ds[:]["i"].tolist() == list(range(9))
    assert len(ds.skipped) == 2 and "bad.beton" in ds.skipped[0]


@pytest.mark.parametrize(
    ("field", "offset", "form", "value"),
    [
        ("half", HALF, "<Q", 0),
        ("half", HALF, "<Q", 2**23 - 11),
        ("half", HALF, "<Q", 2**63 - 1),
        ("half", HALF, "<Q", 2**64 - 1),
        ("blob", BLOB, "<Q", 2**40),
        ("blob", BLOB + 8, "<Q", 2**63 - 1),
        ("blob", BLOB + 8, "<Q", 2**64 - 1),
        ("meta", META + 8, "<Q", 0),
        ("meta", META + 8, "<Q", 5),
        ("image", IMAGE, "<B", 7),
        ("image", IMAGE + 1, "<I", 2**32 - 1),
    ],
)
def test_a_bad_row_names_its_record_and_field(unpack, field, offset, form, value):
    patch(path := unpack("mixed"), ROWS + 5 * ROW + offset, form, value)
    with pytest.raises(rb.CorruptFileError, match=f"record 5, field '{field}'"):
        rb.open(path)


def test_verify_finds_a_wrong_pointer_that_stays_inside_the_file(unpack):
    patch(path := unpack("mixed"), ROWS + 9 * ROW + HALF, "<Q", 2**21)
    (message,) = checking.verify(rb.open(path).source)
    assert "record 9, field 'half'" in message


def test_a_damaged_shape_is_caught_by_the_table(unpack):
    patch(path := unpack("mixed"), HEADER_BYTES + 4 * DESCRIPTOR_BYTES + 17, "<Q", 3)
    with pytest.raises(rb.CorruptFileError, match=r"field 'half'.*cannot take 12 bytes"):
        rb.open(path)


def test_damage_anywhere_in_the_metadata_never_escapes_as_another_error(unpack):
    path, rng = unpack("mixed"), np.random.default_rng(0)
    original = path.read_bytes()
    descriptors = HEADER_BYTES + DESCRIPTOR_BYTES * np.arange(7)[:, None]
    used = np.r_[0:40, 273:295]  # the type, name, first axes and dtype
    offsets = np.r_[:HEADER_BYTES, (descriptors + used).ravel(), ROWS : ROWS + 2 * ROW, -48:0]
    refused = 0
    for offset in (offsets % len(original)).tolist():
        patch(path, offset, "<B", original[offset] ^ int(rng.integers(1, 256)))
        try:
            ds = rb.open(path)
            ds[:]
            refused += bool(list(checking.verify(ds.source)))
        except rb.Error:
            refused += 1
        patch(path, offset, "<B", original[offset])
    assert refused > 200
