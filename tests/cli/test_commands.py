import datetime
import decimal
import io
import json
import os
import re
import shutil
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ragbag as rb
from ragbag.cli import files, lengths
from ragbag.cli.opening import parse_storage_options


def flip(path, *offsets):
    data = bytearray(path.read_bytes())
    for offset in offsets:
        data[offset] ^= 1
    path.write_bytes(data)


def json_lines(result):
    assert result.code == 0, result.err
    return [json.loads(line, parse_constant=pytest.fail) for line in result.out.splitlines()]


def test_head_shows_short_previews(ragbag, sample):
    out = ragbag("head", sample, "-n", 2, "--start", 98).out
    assert re.findall(r"^record (\d+)", out, re.M) == ["98", "99"]
    assert re.search(r"tokens +int32\[100\] +\[0 1 2 3 4 5 6 7 8 9 10 11 \.\.\.\]", out)
    assert "'n°99'" in out
    assert ragbag("head", sample).out.count("record ") == 5


def test_head_json_is_whole_and_strict(ragbag, tmp_path):
    record = {
        "f": np.array([1.5, np.nan, -np.inf], ml_dtypes.bfloat16),
        "c": np.complex64(1 + 2j),
        "big": np.uint64(2**64 - 1),
        "b": b"\xff\0",
        "t": "é" * 200,
        "list": ["a", "b"],
    }
    rb.write(path := tmp_path / "kinds.tfrecord", [record])
    assert json_lines(ragbag("head", path, "--json")) == [
        {
            "f": [1.5, "nan", "-inf"],
            "c": [1, 2],
            "big": 2**64 - 1,
            "b": {"base64": "/wA="},
            "t": "é" * 200,
            "list": ["a", "b"],
        }
    ]
    assert "[1.5 nan -inf]" in ragbag("head", path).out


def test_verify_passes_a_sound_file(ragbag, sample):
    result = ragbag("verify", sample)
    assert (result.code, result.out.split(" in ")[0]) == (0, "OK: 100 records")
    assert "No checksums" not in result.out


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_verify_finds_damage(ragbag, sample, damage):
    assert ragbag("verify", sample).code == 0  # a cached index must hide nothing
    if damage == "flip":
        flip(sample, sample.read_bytes().index(np.arange(70, dtype=np.int32).tobytes()) + 9)
    else:
        sample.write_bytes(sample.read_bytes()[:-5])
    result = ragbag("verify", sample)
    assert result.code == 1
    assert sample.name in result.out and "Not OK" in result.out


@pytest.fixture
def damaged(foreign):
    """Records 3 and 11 of 20 are damaged."""
    size = foreign.stat().st_size // 20
    flip(foreign, 3 * size + 20, 11 * size + 2)
    return foreign


def test_verify_lists_each_damaged_place_once(ragbag, damaged):
    size = damaged.stat().st_size // 20
    result = ragbag("verify", damaged)
    assert result.code == 1
    assert re.findall(r"offset (\d+)", result.out) == [str(3 * size), str(11 * size)]


def test_verify_refuses_what_is_not_data(ragbag, tmp_path):
    (path := tmp_path / "notes.tfrecord").write_text("these are not records")
    assert ragbag("verify", path).code == 1


def test_convert_publishes_nothing_from_a_damaged_file_unless_asked(ragbag, damaged, tmp_path):
    target = tmp_path / "saved.tfrecord"
    result = ragbag("convert", damaged, target)
    assert result.code == 1 and "--skip-corrupt" in result.err and not target.exists()
    result = ragbag("convert", damaged, target, "--skip-corrupt")
    assert result.code == 0 and result.err.count("Skipped:") == 2
    assert "18 records" in result.out and "2 damaged places" in result.out
    assert rb.open(target)[:]["label"].tolist() == sorted(set(range(20)) - {3, 11})


@pytest.mark.parametrize(
    "name", ["out.arrow", "out.parquet", "out.tfrecord", "out.tfrecord.gz", "shards/"]
)
def test_convert_keeps_every_value(ragbag, sample, tmp_path, name):
    target = f"{tmp_path}/{name}"
    assert "100 records" in ragbag("convert", sample, target).out
    assert rb.open(target).schema == rb.open(sample).schema
    before, after = (ragbag("head", path, "-n", 100, "--json") for path in (sample, target))
    assert json_lines(before) == json_lines(after)


def test_convert_declares_raw_bytes_and_keeps_the_other_fields(ragbag, foreign, tmp_path):
    target = tmp_path / "typed.tfrecord"
    assert ragbag("convert", foreign, target, "--field", "x:float16[10]").code == 0
    batch = rb.open(target)[:]
    assert batch["x"].dtype == np.float16 and batch["x"][6].tolist() == [1.5] * 10
    assert list(batch) == ["x", "label", "a:b/c"]


def test_convert_joins_sources_and_replaces_only_when_asked(ragbag, sample, foreign):
    before = foreign.read_bytes()
    result = ragbag("convert", sample, sample, foreign)
    assert result.code == 1 and "--overwrite" in result.err and foreign.read_bytes() == before
    assert ragbag("convert", sample, sample, foreign, "--overwrite").code == 0
    assert len(rb.open(foreign)) == 200


def test_convert_keeps_metadata_and_compresses(ragbag, tmp_path):
    source, target = tmp_path / "zeros.arrow", tmp_path / "small.arrow"
    rb.write(source, {"x": np.zeros((20, 10_000))}, metadata={"version": 3})
    assert ragbag("convert", source, target, "--compression", "x=zstd").code == 0
    assert target.stat().st_size < source.stat().st_size / 10
    assert rb.open(target).metadata == {"version": 3}
    assert "arrow, zstd" in ragbag("info", target).out
    result = ragbag("convert", target, tmp_path / "plain.tfrecord")
    assert result.code == 0 and "metadata is not copied" in result.err


def test_convert_to_shards_in_parallel_and_append(ragbag, sample, tmp_path):
    folder = f"{tmp_path}/train/"
    assert ragbag("convert", sample, folder, "--shard-size", "4KB", "--workers", 2).code == 0
    assert len(rb.open(folder).source.files) > 1
    assert ragbag("convert", sample, folder).code == 1
    assert ragbag("convert", sample, folder, "--append").code == 0
    assert rb.open(folder)[:]["id"].tolist() == [*range(100)] * 2


def test_images_are_suggested_measured_drawn_and_copied_untouched(ragbag, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    pytest.importorskip("simplejpeg")
    source, target, sheet = (tmp_path / name for name in ("a.tfrecord", "b.arrow", "sheet.png"))
    pixels = [np.full((8 + i, 20, 3), (200, 0, 0), np.uint8) for i in range(3)]
    rb.write(source, pixels, {"photo": rb.Image(format="jpeg")}, describe=False)
    assert "fields={'photo': rb.Image()}" in ragbag("info", source).out
    assert ragbag("convert", source, target, "-f", "photo:image").code == 0
    assert rb.open(target, {"photo": rb.Bytes()})[:] == rb.open(source)[:]
    height, width = json.loads(ragbag("info", target, "--json").out)["lengths"]["photo"]
    assert (height["min"], height["max"], width["max"]) == (8, 10, 20)
    for path in (source, target):
        assert "3 images" in ragbag("head", path, "--plot", sheet).out
        red, green, _ = np.asarray(pillow.open(sheet)).T
        assert ((red > 190) & (green < 10)).any()


def test_several_formats_at_once(ragbag, sample, tmp_path):
    paths = [tmp_path / "copy.arrow", tmp_path / "copy.tfrecord"]
    assert [ragbag("convert", sample, path).code for path in paths] == [0, 0]
    assert "arrow; tfrecord" in ragbag("info", *paths).out
    assert "200 records in 2 files" in ragbag("verify", *paths).out
    assert "200 records" in ragbag("convert", *paths, tmp_path / "both.arrow").out


def test_verify_finds_a_missing_shard(ragbag, sample, tmp_path):
    assert ragbag("convert", sample, f"{tmp_path}/train/", "--shard-size", "4KB").code == 0
    (shard := sorted((tmp_path / "train").glob("*.arrow"))[1]).unlink()
    result = ragbag("verify", tmp_path / "train")
    assert result.code == 1 and shard.name in result.out + result.err


def test_a_url_is_sampled_from_its_first_files(ragbag, sample, tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "FETCHED_BYTES", 1)
    assert ragbag("convert", sample, f"{tmp_path}/train/", "--shard-size", "4KB").code == 0
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path, "train")
    url, option = "zip://train/", ("--storage-option", f"fo={archive}")
    report = json.loads(ragbag("info", url, "--json", *option).out)
    assert report["records"] == 100
    assert report["lengths"]["tokens"][0]["records"] == report["files"][0]["records"] < 100
    assert ragbag("verify", url, *option).code == 0


def test_bench_times_each_way(ragbag, sample):
    report = json.loads(ragbag("bench", sample, "--seconds", 0.01, "-b", 8, "--json").out)
    assert report["records"] == 100 and report["batch_size"] == 8
    assert {"shuffled", "in order", "shuffled, padded"} < report["rates"].keys()
    assert all(min(rate.values()) > 0 for rate in report["rates"].values())
    assert "records/s" in ragbag("bench", sample, "--seconds", 0).out


def test_convert_keeps_metadata_in_a_folder_of_tfrecords(ragbag, tmp_path):
    rb.write(tmp_path / "a.arrow", {"id": np.arange(3)}, metadata={"by": "me"})
    result = ragbag("convert", tmp_path / "a.arrow", f"{tmp_path}/out/", "--format", "tfrecord")
    assert (result.code, result.err) == (0, "")
    assert rb.open(tmp_path / "out").metadata == {"by": "me"}


def test_verify_checks_parquet_itself_and_takes_no_null_for_damage(ragbag, tmp_path, monkeypatch):
    path = tmp_path / "table.parquet"
    table = pa.table({"x": [None, *range(5000)]})
    parquet.write_table(table, path, write_page_checksum=True, compression=None)
    # Bits that rot change no time stamp.
    monkeypatch.setattr("ragbag.storage.files.stamp_of", lambda stat: "")
    assert ragbag("verify", path).code == 0
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"\xff")
    result = ragbag("verify", path)
    assert result.code == 1
    assert "table.parquet" in result.out


def test_salvaging_nothing_is_a_failure(ragbag, tmp_path):
    (tmp_path / "a.tfrecord").write_text("id,label\n" * 10)
    result = ragbag("convert", tmp_path / "a.tfrecord", tmp_path / "out.arrow", "--skip-corrupt")
    assert (result.code, (tmp_path / "out.arrow").exists()) == (1, False)
    assert "no sound record" in result.err


@pytest.fixture
def photos(tmp_path):
    """A folder of six pictures, whose paths have 7 characters."""
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "photos/a").mkdir(parents=True)
    for number in range(6):
        image.new("RGB", (20, 30)).save(tmp_path / f"photos/a/{number}.png")
    return tmp_path / "photos"


def test_info_gives_the_files_and_bytes_of_a_folder_of_pictures(ragbag, photos, monkeypatch):
    size = sum(path.stat().st_size for path in photos.rglob("*.png"))
    assert f" {size} bytes in 6 files" in ragbag("info", photos).out
    assert json.loads(ragbag("info", photos, "--json").out)["lengths"]["path"][0]["max"] == 7
    monkeypatch.setattr(files, "SIZED_FILES", 2)
    assert f"about {size} bytes in 6 files" in ragbag("info", photos).out


def test_verify_names_every_bad_picture(ragbag, photos):
    for number in (1, 2, 5):
        os.truncate(photos / f"a/{number}.png", 45)
    result = ragbag("verify", photos)
    assert result.code == 1 and re.findall(r"(\d)\.png", result.out) == ["1", "2", "5"]


def test_head_json_spells_out_times_and_decimals(ragbag, tmp_path):
    value = {"day": datetime.date(2020, 1, 2), "price": decimal.Decimal("1.50")}
    parquet.write_table(pa.table({"x": [[value]]}), tmp_path / "a.parquet")
    assert "add --only" in ragbag("head", tmp_path / "a.parquet", "-f", "x:json").err
    out = ragbag("head", tmp_path / "a.parquet", "-f", "x:json", "--only", "--json").out
    assert json.loads(out) == {"x": [{"day": "2020-01-02", "price": "1.50"}]}


def test_letters_that_the_terminal_lacks_are_escaped(ragbag, tmp_path, monkeypatch):
    rb.write(tmp_path / "a.arrow", [{"x": "é漢"}])
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert ragbag("head", tmp_path / "a.arrow").code == 0
    assert b"'\xe9\\u6f22'" in terminal.buffer.getvalue()


def test_a_warning_is_one_plain_line(ragbag, sample):
    sample.with_name("other.jsonl").write_text("{}")
    (line,) = ragbag("info", sample.parent, "-f", "id:int64").err.splitlines()
    assert line.startswith("ragbag: warning: left out") and "other.jsonl" in line


def test_a_password_of_digits_stays_text():
    options = parse_storage_options(["password=123456", "port=22", "anon=true"])
    assert options == {"password": "123456", "port": 22, "anon": True}


@pytest.mark.parametrize("sample", ["arrow"], indirect=True)
def test_a_plugin_may_be_given_by_its_path(ragbag, sample, tmp_path):
    (tmp_path / "plugin_by_path.py").write_text("print('imported')")
    assert "imported" in ragbag("info", sample, "--plugin", tmp_path / "plugin_by_path.py").out
    for wrong in ("", "./absent.py", ".hidden"):
        assert "the path of a module" in ragbag("info", sample, "--plugin", wrong).err
    for taken in (tmp_path / "csv.py", tmp_path / "time.py"):
        taken.touch()
        assert "another module" in ragbag("info", sample, "--plugin", taken).err
