"""Class numbers, depths, orientations and rare files: each comes out right, or is refused."""

import io
import struct

import numpy as np
import pytest
from pictures import lossless_jpeg, png_of, rare_images, saved, tiff_of

import ragbag as rb
from ragbag.images import codecs, pillow
from ragbag.images.kernels.frame import usual_frame
from ragbag.kernels.memory import address_of

pytest.importorskip("simplejpeg")
PIL, ImageOps = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")


def mask(dtype="uint8", **options):
    return rb.Image(channels=1, nearest=True, dtype=dtype, **options)


def numbers(limit, *shape, dtype="u1"):
    return np.random.default_rng(limit).integers(limit, size=shape or (9, 11), dtype=dtype)


def with_palette(classes, format, colours):
    picture = PIL.frombytes("P", classes.shape[::-1], classes.tobytes())
    picture.putpalette(colours)
    return saved(picture, format)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float32"])
def test_a_mask_gives_the_stored_numbers_from_every_kind_of_file(opened, dtype):
    classes, two, four = numbers(16), numbers(2), numbers(4)
    greys, colours = bytes(np.repeat(np.arange(0, 256, 16, dtype="u1"), 3)), bytes(range(48))
    cases = [(png_of(two, 1), two), (png_of(four, 2, interlaced=True), four)]
    cases += [(saved(two > 0, format), two) for format in ("PNG", "TIFF", "BMP")]
    cases += [(saved(classes * 3, "GIF"), classes * 3)]
    files = [png_of(classes, depth) for depth in (4, 8, 16)]
    files += [png_of(np.dstack([classes] * 3), depth) for depth in (8, 16)]
    files += [png_of(np.dstack([classes, classes + 200]), 8)]
    files += [png_of(classes, 4, b"PLTE" + palette) for palette in (greys, colours)]
    files += [with_palette(classes, format, colours) for format in ("TIFF", "BMP")]
    files += [tiff_of(classes.astype(each)) for each in ("u1", "u2", "i2", "u4", "i4", "f4")]
    files += [tiff_of(classes, photometric=0), saved(classes, "WEBP", lossless=True)]
    files += [saved(classes, "PPM"), b"P5 11 9 15 " + classes.tobytes()]
    files += [b"P5 11 9 1000 " + classes.astype(">u2").tobytes()]
    files, expected = zip(*cases, *((file, classes) for file in files), strict=True)
    for found, stored in zip(opened(files, mask(dtype))[:]["image"], expected, strict=True):
        np.testing.assert_array_equal(found[..., 0], stored.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("file", "field", "words"),
    [
        (png_of(np.array([[1, 300]]), 16), mask(), "number 300.*uint16"),
        (png_of(np.array([[1, 19]]), 16), rb.Image(channels=1), "all black.*nearest=True"),
        (png_of(np.full((1, 1, 3), 300), 16), rb.Image(nearest=True), "number 300"),
        (png_of(np.array([[[128, 0, 0]]]), 8), mask(), "has colours"),
        (tiff_of(np.array([[-1]], "i1")), mask(), "number -1.*int32"),
        (tiff_of(np.array([[70_000]], "i4")), mask("uint16"), "number 70000.*int32"),
        (tiff_of(np.array([[2**31]], "u4")), mask("int32"), "number 2147483648"),
        (tiff_of(np.array([[0.5]], "f4")), rb.Image(), "number 0.5.*float32"),
        (tiff_of(np.ones((2, 2, 3), "u2"), 2), rb.Image(dtype="uint16"), "exactly as"),
    ],
    ids=range(9),
)
def test_numbers_that_a_field_would_change_are_refused(opened, file, field, words):
    with pytest.raises(rb.SchemaError, match=f"record 0, field 'image'.*{words}"):
        opened([file], field)[0]


def test_masks_are_written_as_their_numbers(tmp_path):
    wide = numbers(2**31, dtype="i4") - 2**30
    record = {"wide": wide, "bits": PIL.fromarray(numbers(2) > 0)}
    rb.write(tmp_path / "a.arrow", [record], {"wide": mask("int32"), "bits": mask()})
    found = rb.open(tmp_path / "a.arrow")[0]
    np.testing.assert_array_equal(found["wide"][..., 0], wide, strict=True)
    np.testing.assert_array_equal(found["bits"][..., 0], numbers(2))
    with pytest.raises(rb.SchemaError, match="JPEG would change"):
        rb.write(tmp_path / "b.arrow", [{"x": numbers(9)}], {"x": mask(format="jpeg")})


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_interlaced_16_bit_pngs_of_any_size_keep_every_bit(opened, channels):
    arrays = [numbers(2**16, *size, channels, dtype="u2") for size in ((1, 1), (2, 5), (17, 9))]
    files = [png_of(array, 16, interlaced=True) for array in arrays]
    column = opened(files, rb.Image(channels=channels, dtype="uint16"))[:]["image"]
    for found, array in zip(column, arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(("channels", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 16)])
def test_the_transparent_colour_of_a_png_gives_alpha(opened, channels, depth):
    top = 2**depth - 1
    samples = np.repeat([[[top], [top - 1], [top]]], channels, 2)
    file = png_of(samples, depth, b"tRNS" + samples[0, 0].astype(">u2").tobytes())
    found = opened([file], rb.Image(channels=4, dtype="uint16"))[0]["image"]
    assert found[0, :, 3].tolist() == [0, 65535, 0]
    assert found[0, :, 0].tolist() == [65535, (top - 1) * (65535 // top), 65535]


@pytest.mark.parametrize("field", [rb.Image(), rb.Image(16), rb.Image(16, crop="center")], ids=str)
def test_rare_files_decode_as_in_pillow(opened, field):
    files = {name: file for name, file in rare_images().items() if "16-bit" not in name}
    plain = [saved(PIL.open(io.BytesIO(file)).convert("RGB"), "BMP") for file in files.values()]
    found, expected = (opened(each, field)[:]["image"] for each in (files.values(), plain))
    for name, ours, theirs in zip(files, found, expected, strict=True):
        assert np.abs(ours.astype(int) - theirs).mean() <= (8 if field.size else 0), name


def frame_of(file):
    return usual_frame(address_of(data := np.frombuffer(file, np.uint8)), len(data))


def test_libjpeg_gets_only_files_whose_output_size_is_known():
    baseline = saved(numbers(256, 64, 64, 3), "JPEG")
    assert frame_of(baseline) == (64, 64, 1)
    lossless = lossless_jpeg(64, 64)
    for file in (lossless, lossless[:21] + baseline[2:], baseline[:20] + b"\0" + lossless[2:]):
        assert frame_of(file) == (0, 0, 0)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("xmp", [b"", b'<x tiff:Orientation="3"/>'], ids=["alone", "beside XMP"])
def test_a_jpegs_orientation_is_the_one_that_pillow_reads(endian, xmp):
    def exif(*entries):
        start = b"Exif\0\0" + (b"II*\0" if endian == "<" else b"MM\0*")
        packed = [struct.pack(f"{endian}HHI{form}", *entry) for form, *entry in entries]
        return start + struct.pack(f"{endian}IH", 8, len(entries)) + b"".join(packed) + bytes(4)

    width = "I", 256, 4, 1, 640
    usual = [exif(width, ("H2x", 274, 3, 1, number)) for number in range(1, 9)]
    rare = [exif(width), exif(("I", 274, 4, 1, 6)), exif(("H2x", 274, 3, 1, 9))]
    for notes in usual + rare:
        file = saved(numbers(256, 4, 6, 3), "JPEG", exif=notes, xmp=xmp)
        expected = pillow.orientation_of(PIL.open(io.BytesIO(file)))
        assert codecs.header_of(file, orient=True).orientation == expected
        assert notes in rare or frame_of(file) == (4, 6, expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "options",
    [{}, {"size": (50, 30), "crop": "random", "flip": True}, {"size": 9, "nearest": True}],
    ids=["whole", "random", "nearest"],
)
def test_every_orientation_is_turned_as_pillow_does_before_cropping(opened, format, options):
    scene = PIL.fromarray(numbers(256, 6, 8, 3)).resize((170, 130), PIL.Resampling.BICUBIC)
    style = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    files = [saved(scene, format, orientation=number, **style) for number in range(1, 9)]
    upright = [ImageOps.exif_transpose(PIL.open(io.BytesIO(file))) for file in files]
    plain = [saved(np.asarray(picture), "BMP") for picture in upright]
    found, expected = (
        next(iter(rb.Loader(opened(each, rb.Image(**options, orient=True)), 8)))["image"]
        for each in (files, plain)
    )
    allowed = 2 if format == "JPEG" and "crop" in options else 0  # it is decoded at half size
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours.astype(int) - theirs).mean() <= allowed


def test_plain_bytes_are_turned_only_when_asked(opened):
    pixels = numbers(256, 4, 6, 3)
    xmp = saved(pixels, "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    unreadable = saved(pixels, "JPEG", exif=b"Exif\0\0nonsense")
    files = [saved(pixels, "JPEG", orientation=6), xmp, unreadable]
    for orient, heights in ((None, [4, 4, 4]), (False, [4, 4, 4]), (True, [6, 6, 4])):
        assert list(map(len, opened(files, rb.Image(orient=orient))[:]["image"])) == heights
