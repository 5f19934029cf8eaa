"""Pictures that are stored shrunk or raw, because the user asked for that."""

import io
import os

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from typer.testing import CliRunner

import ragbag as rb
from ragbag.cli import app
from ragbag.images import encode

MASK = {"channels": 1, "nearest": True}


def scene(height, width):
    down, across = np.mgrid[:height, :width]
    planes = [
        255 * down / height,
        255 * across / width,
        128 + 100 * np.sin(down / 23 + across / 31),
    ]
    return np.dstack(planes).astype(np.uint8)


def classes(height, width):
    return np.random.default_rng(0).choice(np.uint8([0, 7, 200]), (height, width))


def saved(pixels, format, orientation=1):
    picture = PIL.Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[274] = orientation
    picture.save(file, format, quality=95, exif=exif)
    return file.getvalue()


def stored(path, name="image"):
    return rb.open(path, {name: rb.Bytes()})[:][name]


def opened_by_pillow(file):
    return PIL.Image.open(io.BytesIO(file))


def is_close(ours, theirs):
    return ours.shape == theirs.shape and np.abs(ours.astype(int) - theirs).mean() < 3


def convert(*arguments):
    result = CliRunner().invoke(app, ["convert", *map(str, arguments)])
    return result.exit_code, f"{result.output} {result.exception}"


@pytest.mark.parametrize(
    ("format", "kinds"),
    [
        (None, ["JPEG", "PNG", "PNG", "PNG", "JPEG"]),
        ("jpeg", ["JPEG"] * 5),
        ("png", ["PNG"] * 5),
        ("raw", ["PPM"] * 5),
    ],
)
def test_large_pictures_are_shrunk_and_small_ones_are_not_enlarged(tmp_path, format, kinds):
    large, small = scene(300, 400), saved(scene(40, 64), "JPEG")
    values = [saved(large, "JPEG"), saved(large, "PNG"), large, PIL.Image.fromarray(large), small]
    field = rb.Image(max_side=64, format=format)
    rb.write(path := tmp_path / "a.arrow", {"image": values}, {"image": field})

    pictures = list(map(opened_by_pillow, stored(path)))
    assert [each.format for each in pictures] == kinds
    assert [each.size for each in pictures] == [(64, 48)] * 4 + [(64, 40)]
    assert (stored(path)[-1] == small) == (kinds[-1] == "JPEG")
    expected = np.asarray(PIL.Image.fromarray(large).resize((64, 48), PIL.Image.BILINEAR))
    assert all(is_close(np.asarray(each), expected) for each in pictures[:4])
    assert rb.open(path).schema["image"].options() == {}


def test_files_are_kept_unless_shrinking_or_raw_is_asked_for(tmp_path):
    files = [saved(scene(300, 400), "PNG")]
    rb.write(path := tmp_path / "a.arrow", {"image": files}, {"image": rb.Image(8, format="jpeg")})
    assert stored(path) == files


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"flip": True}, {"size": 24, "crop": "random", "flip": True}, {"size": 9, **MASK}],
    ids=["whole", "flipped", "random", "mask"],
)
def test_raw_pictures_read_exactly_as_the_same_pixels_in_a_png(tmp_path, channels, options):
    grey = [classes(*size) for size in [(50, 70), (1, 1), (90, 3), (33, 22), (24, 24)] * 4]
    columns, field = {"raw": grey, "png": grey}, rb.Image(channels=channels)
    rb.write(
        path := tmp_path / "a.arrow", columns, {"raw": field.replace(format="raw"), "png": field}
    )
    fields = dict.fromkeys(columns, field.replace(**options))
    batch = next(iter(rb.Loader(rb.open(path, fields), len(grey))))
    assert all(np.array_equal(*pair) for pair in zip(batch["raw"], batch["png"], strict=True))


def test_a_raw_picture_that_is_cut_short_is_an_error(tmp_path):
    rb.write(path := tmp_path / "a.arrow", {"image": [b"P6\n40 30\n255\n" + bytes(3599)]})
    with pytest.raises(rb.SchemaError, match=r"record 0.*cannot be decoded"):
        rb.open(path, {"image": rb.Image(8)})[0]


@pytest.mark.parametrize("format", [None, "raw"])
def test_masks_keep_their_class_numbers(tmp_path, format):
    numbers = classes(90, 120)
    with_palette = PIL.Image.fromarray(numbers)
    with_palette.putpalette(np.random.default_rng(0).bytes(768))
    values = [numbers, saved(numbers, "PNG"), with_palette, saved(with_palette, "PNG")]
    field = rb.Image(**MASK, max_side=40, format=format)
    rb.write(path := tmp_path / "a.arrow", {"image": values}, {"image": field})
    assert all(np.array_equal(each["image"][..., 0], numbers[1::3, 1::3]) for each in rb.open(path))


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_wide_numbers_are_shrunk_exactly(tmp_path, dtype):
    numbers = classes(90, 120).astype(dtype) * 300
    field = rb.Image(**MASK, dtype=dtype, max_side=40)
    rb.write(path := tmp_path / "a.arrow", {"image": [numbers]}, {"image": field})
    assert np.array_equal(rb.open(path)[0]["image"][..., 0], numbers[1::3, 1::3])


@pytest.mark.parametrize("format", ["jpeg", "png", "raw"])
@pytest.mark.parametrize("orient", [None, True])
def test_orientation_is_not_lost(tmp_path, format, orient):
    files = [saved(scene(120, 160), "JPEG", orientation) for orientation in range(1, 9)]
    values = files + list(map(opened_by_pillow, files))
    field = rb.Image(max_side=80, format=format, orient=orient)
    rb.write(path := tmp_path / "a.arrow", {"image": values}, {"image": field})
    upright = rb.open(path, {"image": rb.Image(orient=True)})
    for file, turned, plain in zip(files * 2, upright, rb.open(path), strict=True):
        expected = np.asarray(PIL.ImageOps.exif_transpose(opened_by_pillow(file)).reduce(2))
        assert is_close(turned["image"], expected)
        assert is_close(plain["image"], expected if orient else scene(120, 160)[::2, ::2])


@pytest.fixture
def folder(tmp_path):
    for number in range(6):
        (path := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (path / f"{number}.jpg").write_bytes(saved(scene(120, 160 + number), "JPEG", 6))
    return tmp_path / "photos"


def test_every_way_of_writing_gives_the_same_files(tmp_path, folder):
    ds, fields = rb.open(folder), {"image": rb.Image(max_side=40, format="jpeg", quality=80)}
    rb.write(tmp_path / "alone.arrow", ds, fields)
    rb.write(tmp_path / "workers.arrow", ds, fields, workers=2)
    rb.write(tmp_path / "transform.arrow", ds, fields, transform=dict)
    columns, turning = {"image": sorted(folder.glob("*/*"))}, fields["image"].replace(orient=True)
    rb.write(tmp_path / "paths.arrow", columns, {"image": turning}, workers=2)
    assert convert(folder, tmp_path / "command.arrow", "--max-side=40", "--quality=80")[0] == 0

    expected = stored(tmp_path / "alone.arrow")
    assert opened_by_pillow(expected[0]).size == (30, 40)
    for name in ("workers", "transform", "paths", "command"):
        assert stored(tmp_path / f"{name}.arrow") == expected, name


@pytest.mark.parametrize("kind", ["generator", "pyarrow", "pandas", "datasets"])
def test_workers_shrink_the_pictures_of_a_stream(tmp_path, monkeypatch, kind):
    files = [saved(scene(60 + n, 80), "JPEG") for n in range(9)]
    columns = {"image": files, "tags": [[n] * n for n in range(9)], "n": np.arange(9, dtype="i2")}
    fields = {"image": rb.Image(max_side=40), "tags": None, "n": None}

    def generator():
        number = np.zeros((), "i2")  # which every record uses again
        for number[...], (file, tags) in enumerate(zip(files, columns["tags"], strict=True)):
            yield file, np.array(tags, int), number

    stream = {
        "generator": generator,
        "pyarrow": lambda: pytest.importorskip(kind).table(columns).to_reader(4),
        "pandas": lambda: pytest.importorskip(kind).DataFrame(columns),
        "datasets": lambda: pytest.importorskip(kind).Dataset.from_dict(columns),
    }[kind]
    rb.write(tmp_path / "alone.arrow", stream(), fields)
    parent, shrink = os.getpid(), encode._shrunk_pixels

    def shrink_in_a_worker(*arguments):
        assert os.getpid() != parent
        return shrink(*arguments)

    monkeypatch.setattr(encode, "_shrunk_pixels", shrink_in_a_worker)
    rb.write(tmp_path / "workers.arrow", stream(), fields, workers=2)

    alone, shared = (rb.open(tmp_path / name) for name in ("alone.arrow", "workers.arrow"))
    assert shared.schema == alone.schema and shared["n"].tolist() == list(range(9))
    assert [each.tolist() for each in shared["tags"]] == columns["tags"]
    assert stored(tmp_path / "workers.arrow") == stored(tmp_path / "alone.arrow")


def test_workers_keep_the_fields_of_an_input_with_no_records(tmp_path):
    pyarrow, columns = pytest.importorskip("pyarrow"), {"image": [], "n": np.zeros(0, "i2")}
    table = pyarrow.table(columns | {"image": pyarrow.array([], pyarrow.binary())})
    for empty in (columns, table, table.to_reader()):
        rb.write(tmp_path / "a.arrow", empty, {"image": rb.Image(max_side=40)}, True, workers=2)
        assert rb.open(tmp_path / "a.arrow").schema["n"] == rb.Tensor("int16")


def test_the_pictures_of_a_hugging_face_dataset_stay_upright(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = datasets.Dataset.from_dict({"image": [saved(scene(120, 160), "JPEG", 6)]})
    pictures = files.cast_column("image", datasets.Image())
    rb.write(path := tmp_path / "a.arrow", pictures, {"image": rb.Image(max_side=40)})
    assert rb.open(path)[0]["image"].shape == (40, 30, 3)


def test_convert_never_blends_a_mask(tmp_path):
    numbers, source, target = classes(90, 120), tmp_path / "a.arrow", tmp_path / "b.arrow"
    columns = {"image": [scene(90, 120)], "mask": [numbers]}
    rb.write(source, columns, dict.fromkeys(columns, rb.Image()))
    arguments = source, target, "--max-side=40", "--image-format=jpeg"
    status, message = convert(*arguments)
    assert status and "may be masks" in message and not target.exists()

    assert convert(*arguments, "-f", "mask:image(channels=1,nearest)")[0] == 0
    assert opened_by_pillow(stored(target)[0]).format == "JPEG"
    assert np.array_equal(rb.open(target)[0]["mask"][..., 0], numbers[1::3, 1::3])


@pytest.mark.parametrize(
    "options",
    [
        {"max_side": 0},
        {"max_side": 1.5},
        {"format": "raw", "channels": 4},
        {"format": "raw", "quality": 50},
        {"format": "jpeg", "nearest": True, "max_side": 9},
    ],
    ids=str,
)
def test_options_that_cannot_be_met_are_refused(options):
    with pytest.raises(rb.SchemaError):
        rb.Image(**options)
