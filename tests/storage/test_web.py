"""The habits of web servers: index pages, encodings, replicas, checksums and signed URLs."""

import base64
import ftplib
import gzip
import hashlib
import itertools
import os
import re
import socket
import ssl
import traceback
import zlib

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import ragbag as rb
from ragbag.kernels.crc import checksum
from ragbag.storage.cache_folder import cache_folder
from ragbag.storage.find import location_of
from ragbag.storage.remote import client, retries, transfer
from storage.proxy import Proxy, Server
from storage.records import entries_in, flip_byte, ids_in, wide

DATA = np.random.default_rng(0).bytes(100_000)
LONG_AGO = "Thu, 01 Jan 2015 00:00:00 GMT"

pytestmark = pytest.mark.usefixtures("pauses")


class Site(Proxy):
    """Serves `files`. `habit(request, body)` gives the headers and the body of a whole reply."""

    def answer(self, body):
        site = self.server
        if (stored := site.files.get(self.path.partition("?")[0])) is None:
            return 404, [], b""
        headers, data = site.habit(self, stored)
        if not (site.has_ranges and "Range" in self.headers):
            return 200, list(headers.items()), data
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        where = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return 206, [*headers.items(), ("Content-Range", where)], part


@pytest.fixture
def site(cache, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(client, "_services", {})
    with Server(Site) as server:
        server.files, server.has_ranges = {"/a": DATA}, True
        server.habit = lambda request, data: ({"ETag": '"1"'}, data)
        server.file = lambda: location_of(f"{server.url}/a").file()
        yield server


@pytest.fixture
def shard(tmp_path):
    rb.write(tmp_path / "a.arrow", wide(2))
    return (tmp_path / "a.arrow").read_bytes()


PAGES = {
    "Caddy": '<a href="..">up</a><a href="./a%26b.arrow">a</a><a href="?sort=size#top">size</a>',
    "Apache": '<a href="?C=N;O=D">Name</a><a href="/">Parent</a><a href="a&amp;b.arrow"><img></a>'
    '<a href="a&amp;b.arrow">a</a><address><a href="mailto:root@localhost">x</a></address>',
    "IIS": '<A HREF="/">[To Parent Directory]</A><A HREF="/d/a&b.arrow">a&amp;b.arrow</A>',
    "by hand": '<link href="style.css"><!-- <a href="old.arrow"> --><a name=x><a href="//[bad">'
    '<a href="javascript:go()">go</a><a href="/other/b.arrow">b</a><a href=a%26b.arrow?dl=1>a</a>',
    "with a base": '<base href="/"><a href="d/a%26b.arrow">a</a><a href="b.arrow">b</a>',
}


@pytest.mark.parametrize("page", PAGES)
def test_index_pages(site, shard, page):
    site.files = {"/d/": PAGES[page].encode(), "/d/a&b.arrow": shard, "/d/a%26b.arrow": shard}
    assert ids_in(f"{site.url}/d/") == [0, 1]


def test_a_dead_link_is_an_error_only_if_it_is_to_data(site, shard):
    site.files = {"/d/": b'<a href="a.arrow"><a href="LICENSE">', "/d/a.arrow": shard}
    assert ids_in(f"{site.url}/d/") == [0, 1]
    site.files["/d/"] += b'<a href="b.arrow">'
    with pytest.raises(FileNotFoundError, match=r"b\.arrow"):
        ids_in(f"{site.url}/d/")
    with pytest.raises(rb.Error, match="read-only"):
        rb.write(f"{site.url}/new.arrow", wide(1))


def compressing(methods):
    def habit(request, data):
        if request.command not in methods:
            return {"ETag": '"1"'}, data
        return {"ETag": 'W/"1-gzip"', "Content-Encoding": "gzip"}, gzip.compress(data, 1, mtime=0)

    return habit


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("methods", [[], ["GET"], ["GET", "HEAD"]])
def test_encoded_bodies_and_ignored_ranges(site, methods, has_ranges):
    site.habit, site.has_ranges = compressing(methods), has_ranges
    file = site.file()
    assert (file.size, file.read(500, 10), file.read(9, 9)) == (
        len(DATA),
        DATA[500:510],
        DATA[9:18],
    )
    file.discard_copies()
    failed = site.fail_each_once("drop", word="/a")
    assert file.map().tobytes() == DATA and failed
    site.requests.clear()
    assert site.file().map().tobytes() == DATA
    assert sum(size for _, size in site.downloads("/a") if size > 1) == 0 or (
        len(methods) == 2 and not has_ranges
    )


def test_a_gz_file_is_kept_packed_however_it_is_labelled(site):
    packed = gzip.compress(DATA)
    site.files = {"/once.gz": packed, "/twice.gz": gzip.compress(packed)}
    site.habit = lambda request, data: ({"Content-Encoding": "gzip"}, data)
    for name in site.files:
        assert location_of(site.url + name).file().map().tobytes() == packed
    site.habit = lambda request, data: ({"Content-Encoding": "br"}, data)
    with pytest.raises(rb.Error, match="Content-Encoding: br"):
        location_of(site.url + "/once.gz").file()


REPLICAS = {
    "in turn": lambda: itertools.cycle({"ETag": f'"{n}"'} for n in "abc"),
    "never the same": lambda: ({"ETag": f'"{n}"'} for n in itertools.count()),
    "one time": lambda: (
        {"ETag": f'"{min(n, 1)}"', "Last-Modified": LONG_AGO} for n in itertools.count()
    ),
}


@pytest.mark.parametrize("kind", REPLICAS)
def test_replicas_whose_etags_differ_are_not_a_change(site, kind):
    headers = REPLICAS[kind]()
    site.habit = lambda request, data: (next(headers), data)
    file = site.file()
    assert (file.read(5, 5), file.map().tobytes()) == (DATA[5:10], DATA)
    file.discard_copies()
    site.files["/a"] = DATA + b"more"
    with pytest.raises(rb.CorruptFileError, match="changed since"):
        file.map()


def test_a_server_that_marks_no_version_is_asked_again_at_each_open(site):
    site.habit = lambda request, data: ({}, data)
    first = site.file()
    assert first.read(0, 5) == DATA[:5]
    site.files["/a"] = DATA[::-1]
    assert (first.read(5, 5), site.file().read(0, 5)) == (DATA[5:10], DATA[::-1][:5])


def test_a_version_in_whole_seconds_is_let_settle_before_a_download(site, monkeypatch):
    waits = []
    monkeypatch.setattr(transfer, "pause", waits.append)
    monkeypatch.setattr(transfer.time, "time", lambda: 2e9)
    site.habit = lambda request, data: ({"Last-Modified": LONG_AGO, "Date": LONG_AGO}, data)
    assert site.file().map().tobytes() == DATA and waits == [1]


def encoded(digest):
    return base64.b64encode(digest).decode()


@pytest.mark.parametrize(
    "header",
    [
        {"ETag": f'"{hashlib.md5(DATA).hexdigest()}"'},
        {"Content-MD5": encoded(hashlib.md5(DATA).digest())},
        {"Digest": f"unixsum=3, SHA-256={encoded(hashlib.sha256(DATA).digest())}"},
        {"Repr-Digest": f"sha-512=:{encoded(hashlib.sha512(DATA).digest())}:"},
        {"x-amz-checksum-crc32": encoded(zlib.crc32(DATA).to_bytes(4))},
        {"x-goog-hash": "crc32c={}"},
    ],
    ids=lambda header: next(iter(header)),
)
def test_a_download_is_checked_against_any_checksum_in_its_headers(site, header):
    header = {name: v.format(encoded(checksum(DATA).to_bytes(4))) for name, v in header.items()}
    site.habit = lambda request, data: (header, data)
    site.fail_each_once("flip", word="/a")
    assert site.file().map().tobytes() == DATA
    assert len(site.downloads("/a")) == 2


@pytest.mark.parametrize(
    ("more", "downloads"), [({}, 3), ({"x-amz-server-side-encryption": "aws:kms"}, 2)]
)
def test_an_etag_that_only_looks_like_an_md5(site, more, downloads):
    site.files["/b"] = DATA
    site.habit = lambda request, data: ({"ETag": f'"{"a" * 32}"'} | more, data)
    for name in site.files:
        assert location_of(site.url + name).file().map().tobytes() == DATA
    assert len(site.downloads("/")) == downloads


@pytest.mark.parametrize("damaged", ["_manifest", "part-"])
def test_with_no_checksum_from_the_server_ragbags_own_notice_a_bad_download(
    site, tmp_path, damaged
):
    rb.write(f"{tmp_path}/d/", wide(300))
    site.files = {f"/d/{path.name}": path.read_bytes() for path in (tmp_path / "d").iterdir()}
    site.files["/d/"] = "".join(f'<a href="{name}">' for name in site.files).encode()
    failed = site.fail_each_once("flip", word=damaged)
    assert ids_in(f"{site.url}/d/") == list(range(300)) and failed


@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("name", ["a.feather", "a.parquet"])
def test_a_copy_that_is_damaged_while_in_use_is_made_again(site, tmp_path, name, damage):
    values = np.random.default_rng(0).random(200_000)
    write = parquet.write_table if name == "a.parquet" else feather.write_feather
    write(
        pa.table({"x": values}),
        tmp_path / name,
        compression="none" if name == "a.parquet" else "uncompressed",
    )
    site.files = {f"/{name}": (tmp_path / name).read_bytes()}
    ds = rb.open(f"{site.url}/{name}")
    assert np.array_equal(ds[:]["x"], values)
    for path in cache_folder().iterdir():
        if path.stat().st_size > values.nbytes:
            damage(path)
    assert np.array_equal(ds[:]["x"], values)


def test_no_time_limit_ends_a_download_that_makes_progress(site, pauses, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    file, faults = site.file(), iter(["drop"] * 10)
    site.fault = lambda method, path: next(faults, None)
    assert file.map().tobytes() == DATA and len(pauses) == 10
    assert file.origin.client.service()._system.client_kwargs["timeout"].total is None


@pytest.mark.parametrize(
    ("headers", "waits"),
    [
        ({"Retry-After": "Thu, 01 Jan 2015 00:00:30 GMT", "Date": LONG_AGO}, [30]),
        ({"RateLimit": '"resolvers";r=0;t=250'}, [250]),
        ({"Retry-After": "86400"}, []),
    ],
)
def test_a_server_says_how_long_to_wait(site, pauses, headers, waits):
    site.fail_each_once((429, headers), "HEAD", "/a")
    if waits:
        assert site.file().size == len(DATA)
    else:
        with pytest.raises(rb.Error, match="429"):
            site.file()
    assert pauses == waits


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (ConnectionResetError(), True),
        (TimeoutError(), True),
        (ftplib.error_temp("421 too many"), True),
        (socket.gaierror(socket.EAI_AGAIN, "busy"), True),
        (socket.gaierror(socket.EAI_NONAME, "no such host"), False),
        (ssl.SSLCertVerificationError(), False),
        (type("NoCredentialsError", (Exception,), {})(), False),
        (type("CredentialRetrievalError", (Exception,), {})(), True),
    ],
)
def test_failures_without_a_status(error, is_transient):
    wrapper = OSError("a library's own wording")
    wrapper.__cause__ = error
    assert retries.is_transient(error) == retries.is_transient(wrapper) == is_transient


def test_a_signed_url_needs_no_head_and_its_secrets_show_nowhere(site, shard, cache):
    password, signature = "pass-word-1", "SIGNED-12345"
    site.files["/a.arrow"] = shard
    site.fault = lambda method, path: 403 if method == "HEAD" or signature not in path else None
    url = site.url.replace("//", f"//me:{password}@") + f"/a.arrow?Signature={signature}"
    assert ids_in(url) == [0, 1]
    file = location_of(url).file()
    site.fault = lambda method, path: 503
    with pytest.raises(rb.Error, match=r"a\.arrow.*503") as caught:
        rb.open(url)
    shown = repr([traceback.format_exception(caught.value), entries_in(cache), file])
    assert password not in shown and signature not in shown


@pytest.mark.parametrize("password", ["pass/word", "pass?word", "pass#word", "pass word"])
def test_a_password_that_was_not_escaped_shows_nowhere(site, password):
    url = site.url.replace("//", f"//me:{password}@") + "/absent.arrow"
    for use in (lambda: rb.open(url), lambda: rb.write(url, wide(1))):
        with pytest.raises(rb.Error) as caught:
            use()
        assert not re.search("me:|[^s]word", "".join(traceback.format_exception_only(caught.value)))


def test_a_signed_url_within_a_chain_shows_nowhere(site):
    signature = "SIGNED-12345"
    with pytest.raises(FileNotFoundError, match=r"absent\.zip") as caught:
        rb.open(f"zip://a.arrow::{site.url}/absent.zip?Signature={signature}")
    assert signature not in "".join(traceback.format_exception(caught.value))


def test_pictures_whose_urls_differ_only_in_their_queries_stay_apart(site):
    site.files["/a.png"] = b""
    site.habit = lambda request, data: ({"ETag": '"1"'}, b"\x89PNG" + request.path[-1].encode())
    ds = rb.open([f"{site.url}/a.png?id={number}" for number in "121"], {"image": rb.Bytes()})
    assert [each[-1:] for each in ds[:]["image"]] == [b"1", b"2", b"1"]
