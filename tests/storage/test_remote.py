"""URLs, against a real S3 server and a plain web server."""

import functools
import http.server
import json
import pickle
import traceback

import pytest

import ragbag as rb
from ragbag.formats.catalog import CATALOG
from ragbag.reader import checking
from ragbag.storage import client, remote
from ragbag.storage.find import find_files
from storage.proxy import Proxy, Server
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


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.001)


def fill(s3, shards=4, each=100, **options):
    rb.write(s3.folder, wide(shards * each), shard_size=each * 1032, **s3.options, **options)
    s3.requests.clear()
    return list(range(shards * each))


def objects(s3):
    return sorted(s3.direct.find(s3.folder))


@pytest.mark.parametrize("name", ["a.arrow", "a.tfrecord", "a.tfrecord.gz", "a b%.arrow"])
def test_one_file(s3, name):
    rb.write(s3.folder + name, records(20), **s3.options)
    assert ids_in(s3.folder + name, **s3.options) == list(range(20))
    with pytest.raises(FileExistsError):
        rb.write(s3.folder + name, records(1), **s3.options)
    rb.write(s3.folder + name, records(5, 25), overwrite=True, **s3.options)
    assert ids_in(s3.folder + "a*", **s3.options) == list(range(5, 25))
    with pytest.raises(FileNotFoundError):
        rb.open(s3.folder + "absent.arrow", **s3.options)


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


def test_a_large_file_comes_in_pieces(s3, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 10_000)
    monkeypatch.setattr(remote, "ONE_STREAM_BYTES", 50_000)
    ids = fill(s3, 1)
    assert ids_in(s3.folder, **s3.options) == ids
    assert len(s3.downloads()) > 10


def test_another_writers_object_that_changes_is_detected(s3):
    for first in (0, 1):
        rb.write(f"{s3.folder}{first}.arrow", wide(5, first=first), **s3.options)
    (file,) = find_files(s3.folder + "0.arrow", **s3.options, catalog=CATALOG)
    s3.direct.copy(s3.folder + "1.arrow", s3.folder + "0.arrow")
    with pytest.raises(rb.CorruptFileError, match="changed since it was opened"):
        file.map()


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


def test_a_listing_of_over_1000_objects(s3, tmp_path):
    rb.write(tmp_path, wide(1050, 8), shard_size=1)
    s3.direct.put(f"{tmp_path}/*", s3.folder)
    ds = rb.open(s3.folder, **s3.options)
    assert (len(ds), ds[1049]["id"]) == (1050, 1049)
    assert len(s3.requests) < 10


@pytest.mark.parametrize("fault", ["drop", "503"])
@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_transient_failures_are_retried(s3, fault, method):
    failed = s3.fail_each_once(fault, method, word="/")
    ids = fill(s3, 2)
    assert ids_in(s3.folder, **s3.options) == ids
    assert len(failed) >= 4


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


def test_processes_share_downloads(s3, cache):
    fill(s3, 6)
    code = OPEN + "assert sorted(epoch(rb.Loader(ds, 50, shuffle=True))) == list(range(600))"
    for process in [start_python(code, s3.folder, json.dumps(s3.options)) for _ in range(2)]:
        output_of(process)
    assert len(s3.downloads()) == len(entries_in(cache)) == 6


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
    assert len(entries_in(cache)) == 1


def test_a_full_disk_is_a_clear_error(s3, small_disk):
    fill(s3, 1, each=6000)
    prefix, disk = small_disk
    code = OPEN + "try: ds[0]\nexcept rb.Error as e: print(e, os.listdir(sys.argv[3]))"
    arguments = s3.folder, json.dumps(s3.options), disk
    said = run_python(code, *arguments, prefix=prefix, RAGBAG_CACHE=str(disk))
    assert "No space left" in said and "RAGBAG_CACHE" in said and said.endswith("[]")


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


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path, cache):
    """Serves `tmp_path`, and honours no range."""
    pytest.importorskip("aiohttp")
    with (
        Server(functools.partial(Quiet, directory=tmp_path)) as origin,
        Server(Proxy, origin.url) as proxy,
    ):
        yield proxy


def test_files_folders_and_globs_on_a_web_server(web, tmp_path):
    rb.write(f"{tmp_path}/train/", records(60), shard_size=1000)
    rb.write(tmp_path / "no suffix", records(5), format="tfrecord")
    assert ids_in(f"{web.url}/no%20suffix") == list(range(5))
    assert ids_in(f"{web.url}/train/") == ids_in(f"{web.url}/train/*.arrow") == list(range(60))
    with pytest.raises(FileNotFoundError):
        rb.open(f"{web.url}/absent.arrow")
    with pytest.raises(rb.Error, match="read-only"):
        rb.write(f"{web.url}/new.arrow", records(1))


@pytest.mark.parametrize("fault", ["drop", "503"])
def test_a_web_servers_failures_are_retried(web, tmp_path, fault):
    rb.write(tmp_path / "part-0.arrow", records(50))
    failed = web.fail_each_once(fault)
    assert ids_in(f"{web.url}/part-0.arrow") == list(range(50))
    assert failed


def test_credentials_in_a_url_show_nowhere(web, tmp_path, cache):
    rb.write(tmp_path / "a.arrow", records(5))
    password, signature = "pass-word-1", "SIGNED-12345"
    url = web.url.replace("//", f"//me:{password}@") + f"/a.arrow?Signature={signature}"
    ds = rb.open(url)
    assert checked_ids(ds[:]) == list(range(5))
    web.fault = lambda method, path: "503"
    with pytest.raises(rb.Error, match=r"a\.arrow.*503") as caught:
        rb.open(url)
    shown = [traceback.format_exception(caught.value), entries_in(cache), ds.source.files]
    shown += [checking.describe(ds.source), ds.source.where(0)]
    assert password not in repr(shown) and signature not in repr(shown)


def test_any_fsspec_file_system_serves(tmp_path, cache):
    url = f"memory://{tmp_path.name}/train/"
    rb.write(url, records(40), shard_size=500)
    assert ids_in(url) == list(range(40))
