import io
import pickle

import numpy as np
import pytest

import ragbag as rb
from ragbag.images import contact_sheet
from ragbag.images.crops import DRAWS, choose_crops
from ragbag.schema.notation import format_field, parse_field
from ragbag.source import Request

pytest.importorskip("simplejpeg")
PIL = pytest.importorskip("PIL.Image")


@pytest.fixture(params=[".arrow", ".tfrecord"])
def path(request, tmp_path):
    return tmp_path / f"images{request.param}"


def noise(*shape, dtype="uint8"):
    data = np.random.default_rng(shape).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def jpeg(*shape):
    file = io.BytesIO()
    PIL.fromarray(noise(*shape, 3)).save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(1, "uint8"), (2, "uint8"), (3, "uint8"), (4, "uint8"), (1, "uint16"), (1, "float32")],
)
def test_arrays_come_back_exactly(path, channels, dtype):
    field = rb.Image(channels=channels, dtype=dtype)
    arrays = [noise(height, 9, channels, dtype=dtype) for height in (1, 4, 30)]
    rb.write(path, [{"x": array} for array in arrays], {"x": field})
    ds = rb.open(path)
    assert ds.schema == {"x": field}
    for array, record in zip(arrays, ds, strict=True):
        assert (record["x"].shape, record["x"].tobytes()) == (array.shape, array.tobytes())


def test_files_are_kept_and_jpeg_is_only_by_choice(path, tmp_path):
    file = tmp_path / "cat.jpg"
    file.write_bytes(jpeg(8, 8))
    values = [file, jpeg(9, 9), noise(8, 8, 3)]
    rb.write(path, {"x": values}, {"x": rb.Image(format="jpeg", quality=50)})
    stored = rb.open(path, {"x": rb.Bytes()})[:]["x"]
    assert stored[:2] == [jpeg(8, 8), jpeg(9, 9)] and stored[2].startswith(b"\xff\xd8")


def test_undeclared_pil_images_widen_to_hold_them_all(path):
    pictures = [PIL.fromarray(noise(6, 7, 4)).convert(mode) for mode in ("L", "P", "RGB", "RGBA")]
    rb.write(path, [{"x": picture, "xs": [picture]} for picture in pictures])
    ds = rb.open(path)
    assert ds.schema == {"x": rb.Image(channels=4), "xs": rb.List(rb.Image(channels=4))}
    for picture, record in zip(pictures, ds, strict=True):
        np.testing.assert_array_equal(record["x"], picture.convert("RGBA"))
        np.testing.assert_array_equal(record["xs"][0], record["x"])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (noise(5, 5, 4), "channels=4"),
        (noise(3, 8, 8), "channels last"),
        (np.full((5, 5, 3), 0.5), "does not fit uint8"),
        (np.zeros((0, 5, 3), "u1"), "0 x 5 pixels"),
        ("cat.jpg", "pathlib.Path"),
        (b"words", "expected a JPEG or PNG"),
    ],
)
def test_writing_refuses_what_would_be_lost(tmp_path, value, words):
    with pytest.raises(rb.SchemaError, match=f"record 1, field 'x'.*{words}"):
        rb.write(tmp_path / "a.arrow", [{"x": jpeg(8, 8)}, {"x": value}], {"x": rb.Image()})


@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize("size", [None, (6, 7)])
def test_lists_and_videos(path, size, steps):
    videos = [noise(count, 6, 7, 3) for count in (2, 0, 3)]
    fields = {
        "video": rb.Video(rb.Image(size), steps=steps),
        "list": rb.List(rb.Image(size), steps=steps),
    }
    rb.write(path, [{"video": video, "list": list(video)} for video in videos], fields)
    ds = rb.open(path)
    assert ds.schema == fields
    for video, record in zip(videos, ds, strict=True):
        assert len(record["video"]) == len(record["list"]) == len(video)
        assert record["video"].tobytes() == np.array(record["list"]).tobytes() == video.tobytes()
    assert ds[0]["video"].shape == (2, 6, 7, 3)
    assert ds.source.lengths("list", np.arange(3)).tolist() == [2, 0, 3]


def test_frames_of_two_sizes_are_no_video(path):
    rb.write(path, [{"x": [jpeg(8, 8)]}, {"x": [jpeg(8, 8), jpeg(8, 9)]}])
    with pytest.raises(rb.SchemaError, match=r"record 1.*rb.List\(rb.Image\(\)\)"):
        rb.open(path, {"x": rb.Video()})[:]
    assert rb.open(path, {"x": rb.Video(rb.Image(4), frames=1)})[:1]["x"].shape == (1, 1, 4, 4, 3)


def test_copying_keeps_the_stored_bytes(path, tmp_path):
    records = [{"x": jpeg(20, 30 + n), "v": [jpeg(8, 8)] * n} for n in range(4)]
    rb.write(path, records)
    ds = rb.open(path, {"x": rb.Image(8, crop="random"), "v": rb.Video()})
    for name in ("copy.arrow", "copy.tfrecord"):
        rb.write(tmp_path / name, rb.concat([ds.select([0, 1]), ds.select([2, 3])]))
        assert rb.open(tmp_path / name).schema == ds.schema
        copied = rb.open(tmp_path / name, {"x": rb.Bytes(), "v": rb.List(rb.Bytes())})
        assert [dict(record) for record in copied] == records


def test_a_mapped_image_is_written_as_the_pixels_it_became(path, tmp_path):
    rb.write(path, [{"x": jpeg(20, 30)}] * 3)
    rb.write(tmp_path / "b.arrow", rb.open(path, {"x": rb.Image(8, crop="random")}).map(dict))
    assert rb.open(tmp_path / "b.arrow").schema == {"x": rb.Tensor("uint8", (8, 8, 3))}


@pytest.fixture
def augmented(path):
    """Twelve copies of one picture in each of several forms."""
    pixels = noise(40, 50, 3)
    record = {"a": pixels, "b": pixels, "list": [pixels] * 2, "video": [pixels] * 2}
    image = rb.Image(16, crop="random", flip=True)
    fields = {"a": image, "b": image, "list": rb.List(image), "video": rb.Video(image)}
    rb.write(path, [record] * 12, fields)
    return rb.open(path)


def test_crops_follow_from_seed_epoch_and_position(augmented):
    def epochs(ds, seed):
        loader = rb.Loader(ds, 4, seed=seed)
        return [np.concatenate([batch["a"] for batch in loader]) for _ in range(2)]

    first, second = epochs(augmented, 1)
    np.testing.assert_array_equal(epochs(pickle.loads(pickle.dumps(augmented)), 1), [first, second])
    crops = np.concatenate([first, second, epochs(augmented, 2)[0], augmented[:]["a"]])
    assert len({crop.tobytes() for crop in [*crops, *augmented[:]["a"]]}) >= 58


def test_crops_do_not_depend_on_how_batches_are_grouped(augmented):
    together = augmented.source.read(Request(np.arange(12), (0, 5, 12), 3, 1, (8, 9)))[1]
    alone = augmented.source.read(Request(np.arange(5, 12), (0, 7), 3, 1, (9,)))[0]
    for name in augmented.schema:
        np.testing.assert_array_equal(list(together[name]), list(alone[name]))


def test_fields_and_frames_share_a_crop_but_list_items_do_not(augmented):
    batch = next(iter(rb.Loader(augmented, 12)))
    np.testing.assert_array_equal(batch["a"], batch["b"])
    np.testing.assert_array_equal(list(batch["video"]), np.stack([batch["a"]] * 2, 1))
    assert all((first != second).any() for first, second in batch["list"])


def test_flip_mirrors_about_half(path):
    rb.write(path, {"x": [jpeg(9, 11)] * 200})
    plain = rb.open(path, {"x": rb.Image()})[0]["x"]
    column = next(iter(rb.Loader(rb.open(path, {"x": rb.Image(flip=True)}), 200)))["x"]
    mirrored = sum((image == plain[:, ::-1]).all() for image in column)
    assert 70 < mirrored < 130 and mirrored + sum((image == plain).all() for image in column) == 200


def test_random_boxes_obey_their_ranges():
    field = rb.Image(8, crop="random", scale=(0.2, 0.5), ratio=(0.5, 1))
    draws = np.random.default_rng(0).random((2000, DRAWS))
    top, left, height, width = choose_crops(field, np.tile((600, 500), (2000, 1)), draws).T
    assert (top.min(), left.min(), max(top + height), max(left + width)) == (0, 0, 600, 500)
    areas, ratios = height * width / 300_000, width / height
    extremes = areas.min(), areas.max(), ratios.min(), ratios.max()
    np.testing.assert_allclose(extremes, (0.2, 0.5, 0.5, 1), atol=0.01)
    strip = choose_crops(field, np.array([(10, 1000)]), draws[:1])
    assert strip.tolist() == [[0, 495, 10, 10]]


def test_notation():
    field = rb.Image(
        (3, 4), crop="random", scale=(1e-5, 0.5), flip=True, channels=1, dtype="uint16"
    )
    for each in (rb.Image(), field, rb.List(field), rb.Video(field, frames=1, steps=True)):
        assert parse_field(format_field(each)) == each == eval(repr(each))
    typed = parse_field(" Image( size=224, crop=center, flip )")
    assert typed == rb.Image(224, crop="center", flip=True)
    for text in ("image(sise=3)", "image(size=big)", "image(crop=random)", "image(size=1x2x3)"):
        with pytest.raises(rb.SchemaError):
            parse_field(text)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 8, "crop": "centre"},
        {"size": 8, "scale": (0.5, 1)},
        {"size": 8, "crop": "center", "fraction": 2},
        {"channels": 5},
        {"dtype": "float32"},
        {"quality": 50},
        {"format": "jpeg", "channels": 4},
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(rb.SchemaError):
        rb.Image(**options)


def test_contact_sheet(tmp_path):
    red = np.full((10, 10, 3), (255, 0, 0), np.uint8)
    record = {"a": red, "b": jpeg(9, 20), "frames": [jpeg(8, 8)] * 30, "boxes": np.ones((9, 4))}
    assert contact_sheet([record, {"depth": np.ones((8, 8, 1))}], tmp_path / "sheet.png") == 7
    assert PIL.open(tmp_path / "sheet.png").getpixel((100, 100)) == (255, 0, 0)
    with pytest.raises(rb.Error, match="no images"):
        contact_sheet([{"x": b"words", "y": np.zeros(4)}], tmp_path / "none.png")
    with pytest.raises(rb.Error, match="cannot be saved"):
        contact_sheet([record], tmp_path / "sheet.xyz")


@pytest.mark.parametrize("transparency", [{}, {"transparency": 0}])
def test_a_palette_gives_classes_to_a_mask_and_colours_to_the_rest(path, transparency):
    classes, colours = np.array([[0, 1, 2]], "uint8"), [[0, 0, 0], [128, 0, 0], [0, 128, 0]]
    picture, grey = (PIL.frombytes("P", (3, 1), classes.tobytes()) for _ in "12")
    picture.putpalette(np.ravel(colours).tolist())
    picture.info |= transparency
    grey.putpalette([9] * 3 + [5] * 3 + [7] * 3)
    mask = rb.Image(channels=1, nearest=True)
    rb.write(path, [{"a": picture, "b": picture, "grey": grey}], {"b": mask, "grey": mask})
    record = rb.open(path, {"a": mask, "b": None, "grey": None})[0]
    assert record["a"].ravel().tolist() == record["b"].ravel().tolist() == [0, 1, 2]
    assert record["grey"].ravel().tolist() == [0, 1, 2]
    assert rb.open(path, {"a": rb.Image()})[0]["a"].tolist() == [colours]


@pytest.mark.parametrize("options", [{"crop": "random", "flip": True}, {"crop": "center"}, {}])
def test_reports_say_which_pixels_each_picture_shows(path, tmp_path, options):
    """Each pixel holds its own row and column."""
    places = [np.dstack(np.indices((30 + n, 50 - n, 1))[..., 0]).astype("u1") for n in range(12)]
    rb.write(path, {"x": places, "n": np.arange(12)}, {"x": rb.Image()})
    ds = rb.open(path, {"x": rb.Image(64, nearest=True, report=True, **options), "n": None})
    rb.write(tmp_path / "copy.arrow", ds)
    for each in (ds, rb.open(tmp_path / "copy.arrow"), rb.concat([ds.select([3, 1]), ds])):
        assert list(each.schema) == ["x", "n", "x/size", "x/crop", "x/flip"]
        for batch in rb.Loader(each, 5, shuffle=True, pad=True):
            for pixels, n, size, crop, flip in zip(*batch.values(), strict=True):
                (top, left, height, width), pixels = crop, pixels[:, ::-1] if flip else pixels
                assert size.tolist() == [30 + n, 50 - n]
                assert pixels[0, 0].tolist() == [top, left, 0]
                assert pixels[-1, -1].tolist() == [top + height - 1, left + width - 1, 0]
    with pytest.raises(rb.SchemaError, match="in a list"):
        rb.write(tmp_path / "b.arrow", [{"x": places}], {"x": rb.List(rb.Image(report=True))})
        rb.open(tmp_path / "b.arrow")


@pytest.mark.parametrize("field", [rb.Image(), rb.Image(8, crop="random", scale=(0.01, 0.02))])
def test_skipping_leaves_out_pictures_that_cannot_be_decoded(path, field):
    good = jpeg(99, 99)
    files = [b"<html>404</html>", good, good[:-999], good, b"", good]
    rb.write(path, [{"x": file, "xs": [good, files[n - 2]]} for n, file in enumerate(files)])
    for fields in ({"x": field}, {"xs": rb.List(field)}):
        with pytest.warns(UserWarning, match="skipped 3 damaged"):
            ds = rb.open(path, fields, on_corrupt="skip")
        assert len(list(ds)) == 3 and "record 2, field 'x" in ds.skipped[1]


def test_skipping_keeps_pictures_that_are_only_declared_wrongly(path):
    rb.write(path, [{"x": jpeg(9, 9)}])
    ds = rb.open(path, {"x": rb.Image(channels=1, nearest=True)}, on_corrupt="skip")
    with pytest.raises(rb.SchemaError, match="has colours"):
        ds[0]
