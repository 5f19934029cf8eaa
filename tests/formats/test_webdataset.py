import bz2
import gzip
import io
import json
import lzma
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pictures import saved
from sounds import by_soundfile, sound_file, tones
from tars import tar_of

import ragbag as rb
from ragbag.formats.webdataset import members


@pytest.fixture
def opened(tmp_path):
    def open_tar(content, *arguments, name="a.tar", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else tar_of(content))
        return rb.open(tmp_path / name, *arguments, **options)

    return open_tar


def numbered(count, first=0):
    return [
        member
        for n in range(first, first + count)
        for member in ((f"{n:04}.txt", b"text %d" % n), (f"{n:04}.cls", b"%d" % n))
    ]


def test_an_npy_member_that_is_declared_as_a_tensor_gives_its_array(opened):
    def members(*arrays):
        files = [io.BytesIO() for _ in arrays]
        for file, array in zip(files, arrays, strict=True):
            np.save(file, array)
        return [(f"{number}.x.npy", file.getvalue()) for number, file in enumerate(files)]

    arrays = np.arange(6).reshape(2, 3).T, np.ones((1, 2), ">i2")
    ds = opened(members(*arrays), {"x.npy": rb.Tensor("int64", (None, 2))})
    assert [each.tolist() for each in ds["x.npy"]] == [each.tolist() for each in arrays]
    assert len(ds[[]]["x.npy"]) == 0
    for number, bad in enumerate([np.ones(2), np.full((3, 2), 0.5), np.array([{}])]):
        with pytest.raises(rb.SchemaError, match=r"record 1.*'x.npy'"):
            fields = {"x.npy": rb.Tensor("int64", (3, 2))}
            opened(members(arrays[0], bad), fields, name=f"{number}.tar")[:]


def test_values_equal_those_that_webdataset_reads(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    rng = np.random.default_rng(0)
    with webdataset.ShardWriter(str(tmp_path / "train-%06d.tar"), maxcount=4, verbose=0) as writer:
        for n in range(10):
            pixels = rng.integers(256, size=(9 + n, 12, 3), dtype="u1")
            record = {"__key__": f"v1.0/é{n}", "txt": "é世" * n, "cls": n - 3, "json": {"n": [n]}}
            record |= {"jpg": pixels, "left.PNG": saved(pixels, "PNG"), "npy": pixels}
            writer.write(record | {"flac": sound_file(tones(50 + n), kind="flac")})
    pattern = str(tmp_path / "train-{000000..000002}.tar")
    ds = rb.open(pattern)
    assert ds.schema == {
        "__key__": rb.Text(),
        "cls": rb.Tensor("int64"),
        "flac": rb.Audio(),
        "jpg": rb.Image(),
        "json": rb.Json(),
        "left.png": rb.Image(),
        "npy": rb.Bytes(),
        "txt": rb.Text(),
    }
    theirs = webdataset.WebDataset(pattern, shardshuffle=False).decode("rgb8")
    for found, expected in zip(ds, theirs, strict=True):
        for name in ("__key__", "txt", "cls", "json", "jpg", "left.png"):
            np.testing.assert_array_equal(found[name], expected[name])
        np.testing.assert_array_equal(np.load(io.BytesIO(found["npy"])), expected["npy"])
        np.testing.assert_array_equal(found["flac"], by_soundfile(expected["flac"])[:, 0])


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names(opened, format, monkeypatch):
    monkeypatch.setattr(members, "MEMBERS_AT_ONCE", 3)
    keys = ["a" * 96, f"{'d' * 155}/{'a' * 96}", "./a.b/世 界"]
    keys += [] if format == tarfile.USTAR_FORMAT else ["a" * 97, "世/" * 700 + "a"]
    names = [(f"{key}.{suffix}", key.encode()) for key in keys for suffix in ("txt", "bin")]
    batch = opened(tar_of(names, format))[:]
    assert batch["__key__"] == batch["txt"] == keys


def test_sizes_that_octal_digits_cannot_hold(opened):
    binary = bytearray(tar_of([("a.txt", b"hello")]))
    binary[124:136], binary[148:156] = b"\x80" + (5).to_bytes(11), b" " * 8
    binary[148:155] = b"%06o\0" % sum(binary[:512])
    by_pax = tarfile.TarInfo("b.txt")
    by_pax.pax_headers = {"size": "5"}
    whole = binary[:1024] + by_pax.tobuf() + b"world".ljust(2048, b"\0")
    assert opened(bytes(whole))[:]["txt"] == ["hello", "world"]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_a_folder_that_tar_packs_in_any_order(tmp_path):
    names = ["x/1.txt", "x/2.cls", "x/README", "x/._1.txt", "x/2.txt", "x/.DS_Store", "x/1.cls"]
    (tmp_path / "x").mkdir()
    for name in names:
        (tmp_path / name).write_text(f" {name[2]}\r\n")
    command = ["tar", "-czf", "a.tgz", "--no-recursion", "x", *names]
    subprocess.run(command, cwd=tmp_path, check=True)
    batch = rb.open(tmp_path / "a.tgz")[:]
    assert list(batch) == ["__key__", "txt", "cls"]
    assert (batch["__key__"], batch["cls"].tolist()) == (["x/1", "x/2"], [1, 2])


def test_notes_and_links_are_left_out(opened):
    link = tarfile.TarInfo("c.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
    content = tar_of([("__meta__/x.txt", b""), ("__a.b__", b""), ("a.txt", b""), ("__b.txt", b"")])
    with pytest.warns(UserWarning, match="1 link"):
        assert opened(link.tobuf() + content)[:]["__key__"] == ["a", "__b"]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.zst", "a.tar.xz", "a.tar.bz2", "no-suffix"])
def test_compressed_shards(opened, name):
    content = tar_of(numbered(5))
    codecs = {"zst": pa.Codec("zstd"), "xz": lzma, "bz2": bz2}
    packed = bytes(codecs.get(name.rpartition(".")[2], gzip).compress(content))
    assert opened(packed, name=name)[:]["cls"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(rb.CorruptFileError, match="cut short"):
        opened(packed[:-9], name=name)


def test_missing_members_are_nulls(opened):
    content = [("a.txt", b"a"), ("a.cls", b"1"), ("b.json", b"[]"), ("a.txt", b"again")]
    with pytest.raises(rb.SchemaError, match=r"field 'cls': 2 values are missing.*default="):
        opened(content)
    batch = opened(content, {"txt": None, "json": None, "cls": rb.Tensor("i1", default=-7)})[:]
    assert (batch["txt"], batch["json"]) == (["a", None, "again"], [None, [], None])
    np.testing.assert_array_equal(batch["cls"], np.int8([1, -7, -7]), strict=True)


def test_a_class_may_be_declared_as_what_it_is(opened):
    content = [("a.cls", b"+007"), ("b.cls", b"cat"), ("c.cls", b"1" * 19), ("d.cls", b"")]
    assert opened(content, {"cls": rb.Text()})[:2]["cls"] == ["+007", "cat"]
    ds = opened(content)
    assert ds[0]["cls"] == 7
    for record in (1, 2, 3):
        with pytest.raises(rb.SchemaError, match=f"record {record}, field 'cls'.*rb.Text"):
            ds[record]


def test_pickles_stay_bytes(opened):
    payload = pickle.dumps({"a": 1})
    record = opened([(f"a.{suffix}", payload) for suffix in ("pkl", "pyd", "pth", "pickle")])[0]
    assert list(record.values()) == ["a", *[payload] * 4]


def test_a_tar_that_is_cut_anywhere_is_an_error(opened):
    content = tar_of(numbered(3))
    for size in [0, 300, *range(512, 6 * 1024 + 512, 256)]:
        with pytest.raises(rb.CorruptFileError, match=r"a.tar', record \d.*cut short.*again"):
            opened(content[:size])
    assert len(opened(content[: 6 * 1024 + 512])) == 3
    assert len(opened(tar_of([]))) == 0


def test_bad_tars_are_refused(opened):
    good, sparse, huge = tar_of(numbered(3)), tarfile.TarInfo("a.bin"), tarfile.TarInfo("a.bin")
    sparse.type, huge.size = tarfile.GNUTYPE_SPARSE, 2**60
    for content, words in [
        (good[:4097] + b"x" + good[4098:], "record 1: the header at byte 4096 is damaged"),
        (good[:2048] + bytes(2048) + good[4096:], "ends at byte 2048, but more data follows"),
        (good + good, "joined with cat"),
        (sparse.tobuf(tarfile.GNU_FORMAT) + good, "is sparse"),
        (huge.tobuf(tarfile.GNU_FORMAT) + good, "cut short"),
        ([("a" * 20_000 + ".txt", b"")], "name past the limit"),
        ([("a.txt", b""), ("a.TXT", b"")], "record 0: it has two members named 'a.txt'"),
        ([(f"day.{n}.txt", b"") for n in range(1025)], "too many different suffixes"),
    ]:
        with pytest.raises(rb.Error, match=words):
            opened(content)


def test_a_compression_bomb_meets_the_caches_limit(opened, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "1MB")
    with pytest.raises(rb.Error, match="past the cache's limit"):
        opened(gzip.compress(tar_of([("a.bin", bytes(2**22))])), name="a.tar.gz")


def test_skipping_keeps_every_whole_record(opened):
    records = numbered(8)
    records[11] = ("0005.cls", b"five")
    content = bytearray(tar_of(records)[: 15 * 1024 + 100])
    content[5 * 1024] ^= 1  # the header of record 2's class
    with pytest.warns(UserWarning, match="skipped 3 damaged"):
        ds = opened(bytes(content), on_corrupt="skip")
    assert ds[:]["cls"].tolist() == [0, 1, 3, 4, 6]


@pytest.fixture
def remote(tmp_path):
    """Three shards of 2, 3 and 4 records."""
    import fsspec

    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/"
    for number in range(3):
        system.pipe(f"{url}{number:05}.tar", tar_of(numbered(2 + number, 10 * number)))
    yield system, url
    system.rm(url, recursive=True)


NAMES, COUNTS = ["00000.tar", "00001.tar", "00002.tar"], [2, 3, 4]
PAIRS = list(zip(NAMES, COUNTS, strict=True))


@pytest.mark.parametrize(
    "notes",
    [
        {"sizes.json": dict(PAIRS)},
        {"shardindex.json": {"shardlist": [{"url": f"x/{a}", "nsamples": n} for a, n in PAIRS]}},
        {"_info.json": {"splits": {"train": {"filenames": NAMES, "shard_lengths": COUNTS}}}},
        {name.replace(".tar", "_stats.json"): {"successes": count} for name, count in PAIRS},
    ],
    ids=lambda notes: next(iter(notes)),
)
@pytest.mark.filterwarnings("error")
def test_counts_beside_remote_shards_save_fetching_them(remote, notes, cache):
    system, url = remote
    for name, content in notes.items():
        system.pipe(url + name, json.dumps(content).encode())
    ds = rb.open(url)
    assert len(ds) == 9 and fetched_shards(cache) == 1
    assert pickle.loads(pickle.dumps(ds))[:]["cls"].tolist() == [0, 1, 10, 11, 12, 20, 21, 22, 23]


def test_counts_that_are_wrong_or_hide_a_field_are_errors(remote):
    system, url = remote
    system.pipe(url + "sizes.json", b'{"00001.tar": 2, "00002.tar": 1}')
    system.pipe(url + "00002.tar", tar_of([*numbered(1), ("0000.json", b"1")]))
    ds = rb.open(url + "{00000..00002}.tar")
    with pytest.raises(rb.CorruptFileError, match=r"00001.tar"):
        ds[2]
    with pytest.raises(rb.SchemaError, match=r"00002.tar', field 'json'.*fields="):
        ds[4]
    system.pipe(url + "sizes.json", b"[1, 2")
    assert len(rb.open(url + "*.tar")) == 6


def fetched_shards(cache):
    return sum(path.stat().st_size > 9999 for path in cache.rglob("*.download"))


def test_opening_named_fields_fetches_only_the_first_shard(remote, cache):
    ds = rb.open(remote[1], ["cls"])
    assert fetched_shards(cache) == 1 and ds[8]["cls"] == 23


def test_a_shared_index_saves_fetching_any_shard(remote, cache, tmp_path):
    rb.open(remote[1], index=tmp_path / "index.json")
    shutil.rmtree(cache)
    ds = rb.open(remote[1], index=tmp_path / "index.json")
    assert len(ds) == 9 and not fetched_shards(cache)
    assert ds[8]["cls"] == 23
