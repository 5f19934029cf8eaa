"""One conformance suite for every kind of store. docs/scale.md claims only what it covers."""

import contextlib
import gzip
import io
import json
import os
import pickle
import re
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pytest

import ragbag as rb
from ragbag.storage.find import location_of
from ragbag.storage.remote import client, retries
from ragbag.storage.remote.location import RemoteLocation
from ragbag.storage.remote.services import azure
from storage import stores
from storage.records import checked_ids, entries_in, ids_in, start_python, wide

OVER_HTTP = ["s3", "gcs", "azure", "hub", "http"]
OBJECT_STORES = ["s3", "gcs", "azure"]
WRITABLE = [*OBJECT_STORES, "sftp", "ftp"]
ODD_NAMES = ["run[1]", "a b+c&d=e", "50%41", "why?*", "#1::x", "{0..1}", "é@ü"]
NOISE = np.random.default_rng(0).bytes(400_000)

pytestmark = pytest.mark.usefixtures("pauses")


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


everywhere = only(*stores.STORES)


@pytest.fixture(scope="module")
def running(request, tmp_path_factory):
    """Gives the store of a kind, and starts it if need be."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in started:
                server = stores.STORES[kind](request, tmp_path_factory.mktemp(kind))
                started[kind] = stack.enter_context(server)
            return started[kind]

        yield get


@pytest.fixture
def store(request, running, cache, monkeypatch):
    monkeypatch.setattr(azure, "PIECE_BYTES", 150_000)
    store = running(request.param)
    store.begin_test()
    yield store
    store.server.resumed.set()


def arrow(count, first=0):
    """Another writer's file, which has no checksums of its own."""
    batch = wide(count, first=first)
    table = pa.table(batch | {"x": pa.FixedSizeListArray.from_arrays(batch["x"].ravel(), 128)})
    with pa.ipc.new_file(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def ids(store, path, **options):
    return ids_in(path, storage_options=store.options | options)


def file_at(store, url, **options):
    return location_of(url, store.options | options).file()


def with_short_stalls(store, monkeypatch):
    """Options that have the store connected afresh, to give up on a silent connection quickly."""
    monkeypatch.setattr(retries, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(client, "_services", {})
    return {"config_kwargs": {"read_timeout": 0.5}} if store.root.startswith("s3") else {}


@everywhere
def test_files_folders_lists_and_patterns_open(store):
    urls = [store.put(f"data/{n}.arrow", arrow(5, 5 * n)) for n in range(3)]
    store.put("data/more/3.arrow", arrow(5, 15))
    store.put("data2.arrow", arrow(1))
    assert ids(store, urls[1]) == list(range(5, 10))
    assert (
        ids(store, store.folder + "data/") == ids(store, store.folder + "data") == list(range(20))
    )
    for pattern in (urls, store.folder + "data/*.arrow", store.folder + "data/{0..2}.arrow"):
        assert ids(store, pattern) == list(range(15))
    copy = pickle.loads(pickle.dumps(rb.open(urls, storage_options=store.options)))
    assert checked_ids(copy[:]) == list(range(15))
    for absent in ("absent.arrow", "absent/", "data/0.arrow/below.arrow"):
        with pytest.raises(FileNotFoundError):
            ids(store, store.folder + absent)


@everywhere
def test_any_name_opens_as_itself(store):
    for number, name in enumerate(ODD_NAMES):
        url = store.put(f"{name}/{name}.arrow", arrow(1, number))
        assert ids(store, url) == ids(store, store.url(name + "/")) == [number]
    if not store.root.startswith("gs"):  # whose emulator cannot store an empty object
        assert file_at(store, store.put("empty", b"")).map().size == 0


@everywhere
def test_ranges_are_exact_and_fetch_little(store):
    file = file_at(store, store.put("a.bin", NOISE * 10))
    for start, size in [(0, 4), (399_990, 20), (3_999_000, 5000), (10**7, 5), (7, 1_200_000)]:
        assert file.read(start, size) == (NOISE * 10)[start : start + size]
    if not store.root.startswith("ftp"):  # whose server sends on until it is hung up on
        assert sum(store.downloads()) == 1_201_024


@everywhere
def test_a_second_open_fetches_nothing_but_sees_a_change(store):
    url = store.put("a.arrow", arrow(5))
    store.put("b.arrow", arrow(5, 5))
    assert ids(store, store.folder) == list(range(10))
    tail = file_at(store, store.put("other/c.txt", NOISE)).read(399_000, 1000)
    store.server.requests.clear()
    assert ids(store, url) == list(range(5))
    assert file_at(store, store.url("other/c.txt")).read(399_000, 1000) == tail
    assert not store.downloads()
    store.put("a.arrow", arrow(5, 100))
    assert ids(store, url) == ids(store, store.folder + "*.arrow")[:5] == list(range(100, 105))


@everywhere
def test_named_files_need_no_listing(store):
    urls = [store.put(f"{n}.arrow", arrow(5, 5 * n)) for n in range(3)]
    assert ids(store, urls) == list(range(15))
    assert not any(store.is_listing(path) for _, path, _ in store.server.requests)


@only(*OBJECT_STORES)
def test_permission_to_get_is_enough(store):
    urls = [store.put(name, arrow(5)) for name in ("0.arrow", "1.arrow", "no suffix")]

    def policy(method, path):
        """Without permission to list, S3 does not say which objects are missing."""
        return 403 if store.is_listing(path) or "%7B" in path else None

    store.server.fault = policy
    assert ids(store, urls) == list(range(5)) * 3
    assert ids(store, store.folder + "{0..1}.arrow") == list(range(5)) * 2


@everywhere
def test_a_file_that_is_replaced_while_open_is_never_a_blend(store):
    file = file_at(store, store.put("a.bin", NOISE))
    assert file.read(0, 100) == NOISE[:100]
    store.put("a.bin", NOISE[::-1])
    for use in (lambda: file.read(100, 100), file.map):
        with pytest.raises(rb.CorruptFileError, match="changed since it was opened"):
            use()


@everywhere
def test_a_download_that_breaks_as_its_file_is_replaced_is_not_continued(store):
    file, faults = file_at(store, store.put("a.bin", NOISE)), iter(["drop"])

    def fault(method, path):
        if method == "GET" and store.is_download(path) and store.server.failures:
            store.put("a.bin", NOISE[::-1])
        return next(faults, None) if store.is_download(path) else None

    store.server.fault = fault
    with pytest.raises(rb.CorruptFileError, match="changed since it was opened"):
        file.map()


@everywhere
def test_a_broken_download_goes_on_from_where_it_broke(store):
    file = file_at(store, store.put("a.bin", NOISE))
    store.fail_downloads(None if store.root.startswith("az") else "drop", "drop")
    assert file.map().tobytes() == NOISE
    assert store.server.failures and store.downloads()[-1] < len(NOISE) / 2
    assert store.downloads().count(len(NOISE)) <= 1


@everywhere
def test_a_stall_is_noticed(store, monkeypatch):
    file = file_at(store, store.put("a.bin", NOISE), **with_short_stalls(store, monkeypatch))
    store.fail_downloads("stall")
    assert file.map().tobytes() == NOISE
    assert store.server.stalled.is_set() and not store.server.resumed.is_set()


@only("s3", "gcs", "azure", "hub")
@pytest.mark.parametrize("name", ["a.arrow", "a.txt"])
def test_a_bad_download_is_made_again(store, name):
    file = file_at(store, store.put(name, NOISE))
    store.fail_downloads("flip")
    assert file.map().tobytes() == NOISE
    assert store.server.failures


@only("gcs", "azure", "hub")
def test_a_download_that_is_always_bad_is_an_error_and_is_not_kept(store):
    url = store.put("a.arrow", arrow(100))
    store.fail_downloads(*["flip"] * 99)
    with pytest.raises(rb.CorruptFileError, match="matched the checksum"):
        file_at(store, url).map()
    store.fail_downloads()
    assert ids(store, url) == list(range(100))


@only(*OVER_HTTP)
def test_failures_are_retried_for_a_minute_and_by_ragbag_alone(store, pauses):
    file = file_at(store, store.put("a.bin", NOISE))
    store.fail_downloads(500, 502, 408, (429, {"Retry-After": "20"}), (503, {"Retry-After": "90"}))
    assert file.read(0, 9) == NOISE[:9]
    assert len(pauses) == 5 and pauses[3:] == [20, 90]
    pauses.clear(), store.server.failures.clear()
    store.fail_downloads(*[503] * 99)
    with pytest.raises(rb.Error, match=r"a\.bin.*attempts") as caught:
        file.map()
    assert sum(pauses) == pytest.approx(60)
    assert f"attempts: {len(store.server.failures)})" in str(caught.value)


@everywhere
def test_a_refusal_is_not_retried(store, pauses):
    file = file_at(store, store.put("a.bin", NOISE))
    for status in [403] if "ftp" in store.root else [400, 401, 403]:
        store.server.failures.clear()
        store.fail_downloads(*[status] * 99)
        with pytest.raises(rb.Error, match="credentials"):
            file.map()
        assert (len(store.server.failures), pauses) == (1, [])


@only("s3", "azure", "sftp", "ftp")
def test_a_wrong_secret_is_refused_at_once_and_not_shown(store, pauses):
    wrong = "d3Jvbmctc2VjcmV0"
    url = store.put("a.arrow", arrow(1)).replace(stores.PASSWORD, wrong)
    options = store.options | ({"secret": wrong} if "secret" in store.options else {})
    if text := options.get("connection_string"):
        options["connection_string"] = re.sub("(?<=AccountKey=)[^;]*", wrong, text)
    with pytest.raises(rb.Error, match=r"attempts: 1\)") as caught:
        rb.open(url, storage_options=options)
    assert wrong not in "".join(traceback.format_exception(caught.value)) and not pauses


@only(*OBJECT_STORES)
def test_objects_that_are_stored_with_a_content_encoding(store, tmp_path):
    urls = [
        store.put(f"a/{n}.arrow", gzip.compress(arrow(9, 9 * n)), encoding="gzip") for n in (0, 1)
    ]
    assert ids(store, store.folder + "a/") == ids(store, urls) == list(range(18))
    assert file_at(store, urls[0]).read(100, 50) == arrow(9)[100:150]
    assert len(store.downloads()) == 2
    packed = gzip.compress(NOISE)
    assert file_at(store, store.put("b.gz", packed, encoding="gzip")).map().tobytes() == packed


@only(*WRITABLE)
def test_files_and_folders_are_written_appended_to_and_replaced(store):
    options, file, folder = (
        {"storage_options": store.options},
        store.url("a.arrow"),
        store.url("b/c/"),
    )
    for url in (file, folder):
        rb.write(url, wide(5), **options)
        with pytest.raises(FileExistsError):
            rb.write(url, wide(1), **options)
        rb.write(url, wide(5, first=5), overwrite=True, **options)
    rb.write(folder, wide(5, first=10), append=True, **options)
    assert ids(store, [file, folder]) == [*range(5, 10), *range(5, 15)]


@only(*WRITABLE)
def test_what_is_written_under_any_name_opens_as_itself(store):
    urls = [store.url(f"{name}/{name}.arrow") for name in ODD_NAMES]
    for number, url in enumerate(urls):
        rb.write(url, wide(1, first=number), storage_options=store.options)
    assert ids(store, urls) == list(range(len(urls)))
    assert sorted(location_of(store.folder, store.options).listing().folders) == sorted(ODD_NAMES)


@only(*OBJECT_STORES, "sftp")
def test_only_one_of_several_writers_makes_a_file(store, monkeypatch):
    all_have_looked, look = threading.Barrier(3), RemoteLocation.refuse_existing
    monkeypatch.setattr(
        RemoteLocation, "refuse_existing", lambda self: (look(self), all_have_looked.wait(60))
    )
    location = location_of(store.url("a.bin"), store.options)
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(location.put_bytes, b"%d" % n, overwrite=False) for n in range(3)]
    winner = int(location.file().read(0, 9))
    assert writers.pop(winner).exception() is None
    assert all(isinstance(writer.exception(), FileExistsError) for writer in writers)
    assert list(location.parent.listing().files) == ["a.bin"]


@only(*OBJECT_STORES)
@pytest.mark.parametrize("fault", [503, "lose"])
def test_an_upload_is_retried_and_is_not_its_own_rival(store, fault):
    faults = iter([fault])
    store.server.fault = lambda method, path: next(faults, None) if method[0] == "P" else None
    rb.write(store.url("a.arrow"), wide(5), storage_options=store.options)
    assert store.server.failures and ids(store, store.url("a.arrow")) == list(range(5))


@only("gcs")
def test_a_long_upload_repeats_only_the_piece_that_failed(store):
    failed = store.server.fail_each_once(503, "POST", "upload_id")
    location_of(store.url("a.bin"), store.options).put_bytes(NOISE * 14, overwrite=False)
    assert len(failed) == 1 and file_at(store, store.url("a.bin")).map().tobytes() == NOISE * 14


@only("azure")
def test_the_ways_to_spell_an_azure_url(store):
    """The connection string decides where requests go, whatever account a URL names."""
    store.put("a/0.arrow", arrow(2))
    for root in ("abfs://data@test.dfs.core.windows.net", "abfss://test.dfs.core.windows.net/data"):
        assert ids(store, f"{root}/{store.prefix}a") == [0, 1]


@only("ftp")
def test_an_ftp_server_without_mlsd(store, monkeypatch):
    from pyftpdlib.handlers import FTPHandler

    monkeypatch.delitem(FTPHandler.proto_cmds, "MLSD")
    store.put("a/0.arrow", arrow(2)), store.put("a/b/1.arrow", arrow(2, 2))
    assert ids(store, store.folder + "a/") == [0, 1, 2, 3]


@only("hub")
def test_the_hubs_own_client_agrees_with_the_stand_in(store):
    from huggingface_hub import HfFileSystem

    urls = [store.put(f"{n}.arrow", arrow(1, n)) for n in range(3)]
    system = HfFileSystem(**store.options, skip_instance_cache=True)
    assert [f"hf://{name}" for name in system.ls(store.folder, detail=False)] == urls
    assert system.cat_file(urls[2]) == arrow(1, 2)
    assert system.info(urls[0])["lfs"].sha256 == file_at(store, urls[0]).version


def test_forked_workers_read_and_ctrl_c_ends_stalled_downloads(running, cache):
    """One process tries every store, as the libraries are slow to import."""
    code = """
        import json, multiprocessing, signal
        from ragbag.storage.find import location_of
        from ragbag.storage.remote import retries
        from ragbag.storage.threads import in_parallel
        retries.STALL_SECONDS = 3600  # so that only Ctrl-C can end the downloads
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stores = json.loads(sys.argv[1])
        files = lambda name: [location_of(url + name, options).file() for url, options in stores]
        first, second = files("0.bin"), files("1.bin")
        assert len({file.read(0, 9) for file in first}) == 1
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=lambda: [f.map() for f in first])
        worker.start()
        worker.join()
        print(worker.exitcode, len({file.read(9, 9) for file in second}), flush=True)
        open(sys.argv[2]).read()
        list(in_parallel(lambda file: file.map(), second, remote=True))
    """
    every = list(map(running, stores.STORES))
    for store in every:
        store.begin_test()
        store.put("0.bin", NOISE), store.put("1.bin", NOISE)
    os.mkfifo(cache / "go")
    process = start_python(code, json.dumps([(s.folder, s.options) for s in every]), cache / "go")
    try:
        assert process.stdout.readline() == "0 1\n", process.communicate()
        for store in every:
            store.fail_downloads("stall")
        (cache / "go").write_text("")
        assert all(store.server.stalled.wait(60) for store in every)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == -signal.SIGINT, errors
    finally:
        process.kill()
        for store in every:
            store.server.resumed.set()
    assert len([name for name in entries_in(cache) if name.endswith("download")]) == len(every)


@only("azure")
def test_a_sas_token_in_the_url_is_not_shown(store):
    with pytest.raises(rb.Error, match="as sas_token") as caught:
        rb.open(store.url("a.arrow?sv=2024&sig=SIGNED"), storage_options=store.options)
    assert "SIGNED" not in str(caught.value)


@only("sftp")
def test_a_host_whose_key_has_changed_gets_no_password(store, tmp_path, monkeypatch, pauses):
    url = store.put("a.arrow", arrow(1))
    key = pytest.importorskip("asyncssh").generate_private_key("ssh-ed25519").export_public_key()
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_bytes(b"[127.0.0.1]:%d " % urlsplit(url).port + key)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(client, "_services", {})
    with pytest.raises(rb.Error, match="BadHostKey"):
        rb.open(url, storage_options=store.options)
    assert not pauses
