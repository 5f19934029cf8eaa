"""The one call of a kernel that decodes and resizes a whole batch."""

import io

import numpy as np
import PIL.Image
import pytest

import ragbag as rb
from ragbag.errors import BadValueError
from ragbag.images import jpeg
from ragbag.images.decode import Headers, decode_images
from ragbag.images.jobs import fill_together
from ragbag.images.kernels import fill

NO_DRAWS, NO_FLIPS = np.empty((8, 0)), np.zeros(8, bool)


def noise(format, height=64, width=80, **options):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_batch_of_jpegs_is_one_call_that_leaves_none_over(monkeypatch, channels):
    calls, kernel = [], fill.fill_pictures
    monkeypatch.setattr(fill, "fill_pictures", lambda *given: calls.append(kernel(*given)))
    monkeypatch.setattr(jpeg, "decode", None)
    files = [noise("JPEG", 200, 300, progressive=bool(number % 2)) for number in range(8)]
    field = rb.Image(32, crop="center", fraction=0.5, channels=channels)
    assert decode_images(field, files, NO_DRAWS).shape == (8, 32, 32, channels)
    assert len(calls) == 1


def test_the_kernel_writes_nothing_for_a_jpeg_of_another_size():
    headers = Headers(rb.Image(), [noise("JPEG")])
    headers.sources[["source_rows", "source_columns"]] = 32, 40
    out = np.zeros((32, 40, 3), np.uint8)
    assert fill_together(out, 3, headers.sources, np.array([0, 0, 32, 40]), NO_FLIPS, None) == [0]
    assert not out.any()


def test_errors_and_warnings_of_libjpeg_spare_the_rest_of_the_batch(capfd):
    sound = noise("JPEG")
    files = [sound[:-500], sound, sound.replace(b"\xff\xdb", b"\xff\xfe"), sound]
    out, headers = np.zeros((4, 64, 80, 3), np.uint8), Headers(rb.Image(), files)
    # The third file has lost its quantisation tables, and must not be given the second's.
    left = fill_together(out, 3, headers.sources, np.tile((0, 0, 64, 80), (4, 1)), NO_FLIPS, None)
    assert left == [0, 2]
    assert (out[1::2] == np.asarray(PIL.Image.open(io.BytesIO(sound)))).all()
    assert not capfd.readouterr().err


@pytest.mark.parametrize("hidden", [True, False], ids=["hidden", "of another layout"])
def test_jpegs_are_decoded_where_pillows_libjpeg_cannot_be_used(monkeypatch, hidden):
    files = [noise("JPEG")] * 8
    expected = decode_images(rb.Image((64, 80)), files, NO_DRAWS)
    library = jpeg.kernel_library(3).copy()
    library[1] += 8  # the size of the decoder's state
    monkeypatch.setattr(jpeg, "kernel_library", lambda _: None if hidden else library)
    assert np.array_equal(decode_images(rb.Image((64, 80)), files, NO_DRAWS), expected)


def test_a_later_libjpeg_reads_the_codes_itself(monkeypatch):
    """That shows in its noticing that a file is damaged below the box."""
    sound, box = noise("JPEG"), np.array([0, 0, 8, 80])
    monkeypatch.setattr("PIL._imaging.libjpeg_turbo_version", "4.0.0")
    monkeypatch.setattr(jpeg, "kernel_library", jpeg.kernel_library.__wrapped__)
    out, headers = (
        np.zeros((2, 8, 80, 3), np.uint8),
        Headers(rb.Image(), [sound, sound[:-900] + sound[-2:]]),
    )
    assert fill_together(out, 3, headers.sources, np.tile(box, (2, 1)), NO_FLIPS, None) == [1]
    assert np.array_equal(out[0], np.asarray(PIL.Image.open(io.BytesIO(sound)))[:8])


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}], ids=str)
def test_a_marker_amid_the_coded_data_is_damage(options):
    sound = noise("JPEG", **options)
    for at in range(len(sound) - 600, len(sound) - 100, 25):
        with pytest.raises(BadValueError, match="cannot be decoded"):
            decode_images(rb.Image(), [sound[:at] + b"\xff\xd5" + sound[at:]], NO_DRAWS[:1])


@pytest.mark.parametrize("width", [82, 83, 84, 85])
def test_a_narrow_box_at_the_right_edge_has_the_pixels_of_the_whole(width):
    file, out = noise("JPEG", 64, width), np.zeros((64, 1, 3), np.uint8)
    headers, box = Headers(rb.Image(), [file]), np.array([0, width - 1, 64, 1])
    assert not fill_together(out, 3, headers.sources, box, NO_FLIPS, None)
    assert np.array_equal(out, np.asarray(PIL.Image.open(io.BytesIO(file)))[:, -1:])


def test_a_damaged_jpeg_is_an_error_or_has_the_pixels_that_pillow_gives():
    rng, decoded = np.random.default_rng(0), 0
    for number in range(300):
        file = bytearray(noise("JPEG", 48, 80, progressive=bool(number % 2)))
        file[rng.integers(2, len(file))] = rng.integers(256)
        try:
            ours = decode_images(rb.Image(), [bytes(file)], NO_DRAWS[:1])[0]
        except BadValueError:
            continue
        assert np.array_equal(ours, np.asarray(PIL.Image.open(io.BytesIO(file)).convert("RGB")))
        decoded += 1
    assert 30 < decoded < 300


@pytest.mark.parametrize(
    ("name", "compression"),
    [("a.arrow", None), ("a.arrow", "zstd"), ("a.tfrecord", None), ("a.parquet", None)],
)
def test_pictures_are_read_in_place_from_any_kind_of_file(tmp_path, name, compression):
    pixels = np.random.default_rng(0).integers(4, size=(40, 2, 100, 120, 3), dtype=np.uint8)
    columns, raw = {"left": pixels[:, 0], "right": pixels[:, 1]}, rb.Image(format="raw")
    columns["number"] = np.arange(40)
    rb.write(tmp_path / name, columns, {"left": raw, "right": raw}, compression=compression)
    whole = rb.Image((100, 120))
    ds = rb.open(tmp_path / name, {"left": whole, "right": whole, "number": None})
    for batch in rb.Loader(ds, 8, shuffle=True):
        found = np.stack([batch["left"], batch["right"]], 1)
        assert np.array_equal(found, pixels[batch["number"].reshape(-1)])
