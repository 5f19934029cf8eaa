"""What is particular to S3, and folders of shards in it, against a real server."""

import json
import pickle
import zipfile
from functools import partialmethod

import pytest

import ragbag as rb
from ragbag.storage.remote import download
from ragbag.storage.remote.services import s3 as service
from storage.records import (
    bytes_in,
    checked_ids,
    entries_in,
    epoch,
    ids_in,
    output_of,
    records,
    run_python,
    start_python,
    wide,
)

OPEN = "import json; ds = rb.open(sys.argv[1], **json.loads(sys.argv[2]))\n"

pytestmark = pytest.mark.usefixtures("pauses")


def fill(s3, shards=4, each=100, **options):
    rb.write(s3.folder, wide(shards * each), shard_size=each * 1032, **s3.options, **options)
    s3.requests.clear()
    return list(range(shards * each))


def objects(s3):
    return sorted(s3.direct.find(s3.folder))


@pytest.mark.parametrize(
    "kind", [{}, {"format": "tfrecord"}, {"format": "tfrecord", "compression": "gzip"}]
)
def test_length_and_schema_need_no_shard_and_each_downloads_once(s3, kind):
    ids = fill(s3, metadata={"a": 1}, **kind)
    ds = rb.open(s3.folder.rstrip("/"), **s3.options)
    assert (len(ds), ds.schema["x"], ds.metadata) == (400, rb.Tensor("int64", (128,)), {"a": 1})
    copy = pickle.loads(pickle.dumps(ds))
    assert not s3.downloads()
    assert ds[250]["id"] == 250
    assert len(s3.downloads()) == 1
    assert sorted(epoch(rb.Loader(ds, 32, shuffle=True))) == checked_ids(copy[:]) == ids
    assert len(s3.downloads()) == 4


@pytest.mark.parametrize("one_stream", [10**9, 50_000])
def test_a_large_file_goes_in_parts_and_is_checked_by_their_etag(s3, monkeypatch, one_stream):
    monkeypatch.setattr(service, "PART_BYTES", 5 * 2**20)
    monkeypatch.setattr(download, "ONE_STREAM_BYTES", one_stream)
    failed = s3.fail_each_once(500, "PUT", "partNumber=2")
    rb.write(s3.folder + "a.arrow", wide(11_000), **s3.options)
    assert failed and sum(path.endswith("?uploads") for _, path, _ in s3.requests) == 1
    s3.fail_each_once("flip", word="a.arrow")
    assert ids_in(s3.folder + "a.arrow", **s3.options) == list(range(11_000))
    assert sum(size > 2**20 for _, size in s3.downloads("a.arrow")) == (
        16 if one_stream < 10**6 else 2
    )


def test_a_store_without_conditional_writes_is_still_written(s3):
    s3.fail_each_once(501, "PUT", "a.arrow")
    rb.write(s3.folder + "a.arrow", wide(3), **s3.options)
    assert ids_in(s3.folder + "a.arrow", **s3.options) == [0, 1, 2]


def test_an_old_version_opens_by_its_id(s3):
    bucket = s3.folder.split("/")[3] + "-versions"
    s3.direct.mkdir(bucket)
    s3.direct.make_bucket_versioned(bucket)
    url, options = f"s3://{bucket}/a.arrow", s3.options["storage_options"] | {"version_aware": True}
    rb.write(url, wide(3), **s3.options)
    version = s3.direct.info(url)["VersionId"]
    rb.write(url, wide(5), overwrite=True, **s3.options)
    assert len(ids_in(url, storage_options=options)) == 5
    assert len(ids_in(f"{url}?versionId={version}", storage_options=options)) == 3


def test_append_overwrite_workers_and_failure(s3):
    fill(s3, 2)
    rb.write(s3.folder, rb.open(s3.folder, **s3.options), append=True, workers=2, **s3.options)
    assert ids_in(s3.folder, **s3.options) == 2 * list(range(200))
    before = objects(s3)
    options = {"overwrite": True, "shard_size": "1MB", **s3.options}
    with pytest.raises(KeyError), rb.Writer(s3.folder, **options) as writer:
        writer.extend(wide(5000))
        assert len(objects(s3)) > len(before) + 1
        assert len(rb.open(s3.folder + "*.arrow", **s3.options)) == 400
        raise KeyError
    assert objects(s3) == before
    rb.write(s3.folder, wide(3), **options)
    assert ids_in(s3.folder, **s3.options) == [0, 1, 2]
    assert len(objects(s3)) == 2


def test_a_killed_job_does_not_open(s3):
    code = """
        import json
        writer = rb.Writer(sys.argv[1], shard_size="1MB", **json.loads(sys.argv[2]))
        writer.extend(wide(8000))
        os._exit(0)
    """
    run_python(code, s3.folder, json.dumps(s3.options))
    assert len(objects(s3)) > 2
    for path in (s3.folder, s3.folder + "*.arrow"):
        with pytest.raises(rb.CorruptFileError, match="has not finished"):
            rb.open(path, **s3.options)


def test_a_listing_of_several_pages(s3, tmp_path, monkeypatch):
    rb.write(tmp_path, wide(25, 8), shard_size=1)
    s3.direct.put(f"{tmp_path}/*", s3.folder)
    monkeypatch.setattr(service.S3, "_insist", partialmethod(service.S3._insist, MaxKeys=10))
    ds = rb.open(s3.folder, **s3.options)
    assert (len(ds), ds[24]["id"]) == (25, 24)
    assert len(s3.downloads("list-type")) == 3 and len(s3.requests) < 10


def test_a_changed_or_short_object_is_detected(s3):
    fill(s3)
    ds = rb.open(s3.folder, **s3.options)
    _, first, second, third, _ = objects(s3)
    s3.direct.pipe(second, s3.direct.cat(first))
    for stale_or_fresh in (ds, rb.open(s3.folder, **s3.options)):
        with pytest.raises(rb.CorruptFileError, match="changed"):
            stale_or_fresh[150]
    s3.direct.pipe(third, s3.direct.cat(third)[:-9])
    with pytest.raises(rb.CorruptFileError, match="bytes, not"):
        rb.open(s3.folder, **s3.options)
    assert ds[0]["id"] == 0


def test_processes_share_downloads(s3):
    fill(s3, 6)
    code = OPEN + "assert sorted(epoch(rb.Loader(ds, 50, shuffle=True))) == list(range(600))"
    for process in [start_python(code, s3.folder, json.dumps(s3.options)) for _ in range(2)]:
        output_of(process)
    assert len(s3.downloads()) == 6


def test_torch_workers_share_downloads(s3, torch):
    ids = fill(s3)
    ds = rb.open(s3.folder, **s3.options)
    ds[0]
    batches = torch.utils.data.DataLoader(ds, batch_size=50, num_workers=2)
    assert [number for batch in batches for number in batch["id"].tolist()] == ids
    assert len(s3.downloads()) == 4


def test_a_killed_download_leaves_nothing(s3, cache):
    ids = fill(s3, 1)
    s3.fail_each_once("stall")
    process = start_python(OPEN + "ds[0]", s3.folder, json.dumps(s3.options))
    assert s3.stalled.wait(60)
    process.kill()
    process.communicate()
    assert ids_in(s3.folder, **s3.options) == ids
    assert {name.rpartition(".")[2] for name in entries_in(cache)} == {"download"}


def test_a_full_disk_is_a_clear_error(s3, small_disk):
    fill(s3, 1, each=6000)
    prefix, disk = small_disk
    code = OPEN + "try: ds[0]\nexcept rb.Error as e: print(e, len(entries_in(Path(sys.argv[3]))))"
    arguments = s3.folder, json.dumps(s3.options), disk
    said = run_python(code, *arguments, prefix=prefix, RAGBAG_CACHE=str(disk))
    assert (
        "No space left" in said and "RAGBAG_CACHE" in said and said.endswith(" 1")
    )  # the manifest


@pytest.mark.parametrize("shuffle", ["window", False])
def test_five_times_the_cache_streams_within_it(s3, cache, monkeypatch, shuffle):
    ids = fill(s3, 80)
    total = s3.direct.du(s3.folder)
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", str(total // 5))
    ds = rb.open(s3.folder, **s3.options)
    with pytest.raises(rb.Error, match='shuffle="window"'):
        list(rb.Loader(ds, 20, shuffle=True))
    seen, peak = [], 0
    for batch in rb.Loader(ds, 20, shuffle=shuffle):
        seen += checked_ids(batch)
        peak = max(peak, bytes_in(cache))
    assert sorted(seen) == ids
    assert total // 10 < peak <= total // 5
    assert sum(size for _, size in s3.downloads()) <= 1.1 * total


def test_a_rank_fetches_only_its_share(s3):
    fill(s3, 20)
    ds = rb.open(s3.folder, **s3.options)
    assert len(epoch(rb.Loader(ds, 20, shuffle="window", rank=1, world_size=4))) == 500
    assert len(s3.downloads()) <= 6


@pytest.mark.parametrize("suffix", ["tfrecord", "tfrecord.gz", "arrow"])
def test_an_index_spares_other_machines_the_scan(s3, tmp_path, monkeypatch, suffix):
    for first in (0, 10, 20):
        rb.write(f"{s3.folder}part-{first}.{suffix}", records(first, first + 10), **s3.options)
    options = {"index": s3.folder + "all.index", **s3.options}
    schema = rb.open(s3.folder, **options).schema
    assert len(s3.downloads()) == 3

    monkeypatch.setenv("RAGBAG_CACHE", str(tmp_path / "another machine"))
    ds = rb.open(s3.folder, **options)
    assert (len(ds), ds.schema, len(s3.downloads())) == (30, schema, 3)
    assert checked_ids(ds[:]) == list(range(30))
    rb.write(f"{s3.folder}part-20.{suffix}", records(20, 25), overwrite=True, **s3.options)
    assert ids_in(s3.folder, **options) == list(range(25))


def test_a_wrong_secret_is_refused_at_once_and_not_shown(s3):
    options = s3.options["storage_options"] | {"secret": "a-wrong-secret"}
    with pytest.raises(rb.Error, match=r"attempts: 1\)") as caught:
        rb.open(s3.folder, storage_options=options)
    assert options["secret"] not in str(caught.value)


def test_any_fsspec_file_system_serves(tmp_path, cache):
    url = f"memory://{tmp_path.name}/train/"
    rb.write(url, records(40), shard_size=500)
    assert ids_in(url) == list(range(40))


def test_file_systems_may_be_chained(tmp_path, cache):
    for first in (0, 5):
        rb.write(tmp_path / "a.arrow", wide(5, first=first), overwrite=True)
        with zipfile.ZipFile(tmp_path / f"{first}.zip", "w") as archive:
            archive.write(tmp_path / "a.arrow", "a.arrow")
        assert ids_in(f"zip://a.arrow::file://{tmp_path}/{first}.zip")[0] == first
