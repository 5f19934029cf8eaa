import io
import struct

import numpy as np
import pytest
from pictures import png

import ragbag as rb
from ragbag.images import codecs, jpeg
from ragbag.images.decode import Headers
from ragbag.images.jobs import fill_together
from ragbag.images.kernels import baseline, fill
from ragbag.images.pillow import MODES
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import address_of

pytest.importorskip("simplejpeg")
PIL = pytest.importorskip("PIL.Image")


def scene(height, width, seed=0, noise=6):
    rng = np.random.default_rng(seed)
    coarse = PIL.fromarray(
        rng.integers(256, size=(2 + height // 24, 2 + width // 24, 3), dtype="u1")
    )
    smooth = np.asarray(coarse.resize((width, height), PIL.Resampling.BICUBIC))
    return np.clip(smooth + rng.normal(0, noise, (height, width, 1)), 0, 255).astype(np.uint8)


def encoded(pixels, format, mode=None, **options):
    picture, file = PIL.fromarray(pixels), io.BytesIO()
    (picture.convert(mode) if mode else picture).save(file, format, **options)
    return file.getvalue()


def by_pillow(data, mode="RGB"):
    return np.atleast_3d(PIL.open(io.BytesIO(data)).convert(mode))


def gap(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_kind_of_file_decodes_as_in_pillow(opened, channels):
    pixels = scene(37, 53)
    files = [encoded(pixels, "JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    files += [encoded(pixels, "JPEG", progressive=True), encoded(pixels[:1, :1], "JPEG")]
    files += [encoded(pixels, "PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    files += [encoded(pixels, format) for format in ("WEBP", "GIF", "BMP", "TIFF", "PPM", "TGA")]
    column = opened(files, rb.Image(channels=channels))[:]["image"]
    assert column.record_shape == (None, None, channels) and column.dtype == np.uint8
    for file, image in zip(files, column, strict=True):
        # A JPEG's own grey is its luma, which Pillow computes again from RGB.
        allowed = 8 if channels == 1 and file.startswith(jpeg.MAGIC) else 0
        assert gap(image, by_pillow(file, MODES[channels])).max() <= allowed


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_pngs_keep_every_bit(opened, channels):
    pixels = np.random.default_rng(0).integers(2**16, size=(5, 7, channels), dtype="u2")
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    file = png(7, 5, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows)
    deep = opened([file], rb.Image(channels=channels, dtype="uint16"))[0]["image"]
    np.testing.assert_array_equal(deep, pixels, strict=True)
    assert (opened([file], rb.Image(channels=channels))[0]["image"] == pixels >> 8).all()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_png_filter_decodes_as_in_pillow(channels):
    rows = np.random.default_rng(0).integers(256, size=(60, 1 + 17 * channels), dtype="u1")
    for first in range(5):
        rows[:, 0] = (first + np.arange(60)) % 5
        file = png(17, 60, 8, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows.tobytes())
        expected = by_pillow(file, MODES[channels])
        np.testing.assert_array_equal(codecs.decode(file, rb.Image(channels=channels)), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (5, 90), (32, 32), (64, 47), (150, 200)])
def test_resizing_is_pillows_antialiased_bilinear(opened, size, channels):
    rng = np.random.default_rng(channels)
    shapes = (1, 1), (2, 3), (32, 32), (61, 47), (100, 333)
    sources = [rng.integers(256, size=(*shape, channels), dtype="u1") for shape in shapes]
    files = [encoded(source[..., 0] if channels == 1 else source, "PNG") for source in sources]
    column = opened(files, rb.Image(size, channels=channels))[:]["image"]
    for source, image in zip(sources, column, strict=True):
        planes = [PIL.fromarray(plane) for plane in source.transpose(2, 0, 1)]
        expected = np.dstack(
            [plane.resize(size[::-1], PIL.Resampling.BILINEAR) for plane in planes]
        )
        assert gap(image, expected).max() <= 3


@pytest.mark.parametrize("side", [224, 100, 60, 25])
def test_scaled_jpeg_decoding_stays_close_to_a_full_one(opened, side):
    file = encoded(scene(611, 803), "JPEG", quality=92)
    image = opened([file], rb.Image(side, crop="center", fraction=0.8))[0]["image"]
    whole = PIL.open(io.BytesIO(file)).crop((157, 61, 157 + 489, 61 + 489))
    errors = gap(image, np.asarray(whole.resize((side, side), PIL.Resampling.BILINEAR)))
    assert errors.mean() < 3


@pytest.mark.parametrize("side", [32, 150, 500])
def test_random_crops_of_a_jpeg_are_those_of_its_pixels(opened, side):
    photo = encoded(scene(375, 500), "JPEG", quality=92)
    field = rb.Image(side, crop="random", flip=True)
    crops = [
        next(iter(rb.Loader(opened([file] * 24, field), 24)))["image"]
        for file in (photo, encoded(by_pillow(photo), "PNG"))
    ]
    assert gap(*crops).mean((1, 2, 3)).max() < (0.01 if side == 500 else 3.5)


def test_a_centre_crop_at_its_own_size_copies_pixels(opened):
    pixels = scene(256, 300)
    files = [encoded(pixels, "PNG"), encoded(pixels, "JPEG", quality=95)]
    column = opened(files, rb.Image(224, crop="center", fraction=0.875))[:]["image"]
    for file, image in zip(files, column, strict=True):
        np.testing.assert_array_equal(image, by_pillow(file)[16:240, 38:262])


def test_nearest_invents_no_class_and_deep_pixels_resize(opened):
    mask = np.random.default_rng(0).choice(np.uint8([0, 7, 200]), (40, 60))
    field = rb.Image(25, channels=1, nearest=True)
    assert set(opened([encoded(mask, "PNG")], field)[0]["image"].flat) == {0, 7, 200}
    ramp = np.tile(np.arange(0, 60_000, 1000, dtype="u2"), (4, 1))
    halved = opened([encoded(ramp, "PNG")], rb.Image((2, 30), channels=1, dtype="uint16"))[0]
    np.testing.assert_array_equal(halved["image"][0, 1:-1, 0], np.arange(2500, 58_000, 2000))


prepare = kernel(baseline.prepare)
LONG_COMMENT = bytes(fill.FEW_BYTES)


def is_accepted(file, box):
    data, room = np.frombuffer(file, np.uint8), np.zeros(baseline.scratch_bytes(len(file)), "u1")
    return prepare(address_of(data), len(data), address_of(room), *box)[0] != baseline.DECLINED


@pytest.mark.parametrize("mode", ["4:4:4", "4:2:2", "4:2:0", "L"])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 100},
        {"quality": 30, "optimize": True},
        {"quality": 97, "optimize": True, "restart_marker_blocks": 5},
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": 1},
    ],
    ids=str,
)
def test_a_box_of_a_jpeg_has_exactly_the_pixels_of_the_whole(mode, options):
    """One batch has all the files, so those with the same tables share them and no others do."""
    rng, files, boxes = np.random.default_rng(0), [], []
    style = {"mode": "L"} if mode == "L" else {"subsampling": mode}
    for seed in range(6):
        size = rng.integers(20, 200, 2)
        pixels = scene(*size, seed, noise=15 * seed)
        files += [encoded(pixels, "JPEG", comment=LONG_COMMENT, **style, **options)] * 12
        for height, width in [size, *rng.integers(5, size + 1, (11, 2))]:
            boxes.append((*rng.integers(0, size - (height, width) + 1), height, width))
    assert all(map(is_accepted, files, boxes))
    expected = [
        by_pillow(file)[top:, left:][:height, :width].reshape(-1)
        for file, (top, left, height, width) in zip(files, boxes, strict=True)
    ]
    found, headers = np.zeros(sum(map(len, expected)), np.uint8), Headers(rb.Image(), files)
    assert not fill_together(found, 3, headers.sources, np.array(boxes), np.zeros(72, bool), None)
    np.testing.assert_array_equal(found, np.concatenate(expected))


def test_only_whole_baseline_files_have_their_blocks_decoded_apart():
    pixels, box = scene(64, 80), (20, 20, 30, 30)
    sound = encoded(pixels, "JPEG", restart_marker_blocks=3, optimize=True)
    for file in (encoded(pixels, "JPEG", progressive=True), encoded(pixels, "JPEG", "CMYK")):
        assert not is_accepted(file, box)
    assert not any(is_accepted(sound[:size], box) for size in range(0, len(sound), 7))


def claiming(file, side):
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", side, side) + file[at + 4 :]


@pytest.mark.parametrize("field", [rb.Image(), rb.Image(16, crop="random")], ids=["own", "crop"])
def test_bad_images_are_refused_by_record(opened, field):
    file, good = encoded(scene(200, 200), "JPEG", quality=95), encoded(scene(40, 40), "PNG")
    for bad, words in [
        (b"", "expected a JPEG or PNG"),
        (b"%!PS-Adobe-3.0", "expected a JPEG or PNG"),
        (file[: len(file) // 2], "cannot be decoded"),
        (file[:30], "cannot be decoded"),
        (good[: len(good) // 2], "cannot be decoded"),
        (claiming(file, 2000), "cannot be decoded"),
        (claiming(file, 60_000), "60000 x 60000 pixels"),
        (png(2**31 - 1, 2**31 - 1, 8, 2, b"\0"), "pixels, but must have"),
    ]:
        with pytest.raises(
            rb.SchemaError, match=f"a.tfrecord', record 2, field 'image'.*({words})"
        ):
            opened([good, file, bad], field)[:]


def test_stray_bytes_between_segments_are_harmless(opened):
    file = encoded(scene(40, 40), "JPEG")
    stray = file.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    np.testing.assert_array_equal(opened([stray], rb.Image())[0]["image"], by_pillow(file))
