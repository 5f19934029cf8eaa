"""A server of each kind on loopback, all with the same handles for putting files and failing.

S3 is SeaweedFS, GCS is gcp-storage-emulator, Azure is Azurite, HTTP is aiohttp, SFTP is asyncssh
and FTP is pyftpdlib. No package imitates the Hub, so that one is written here from its API's docs.
"""

import asyncio
import base64
import contextlib
import dataclasses
import errno
import functools
import hashlib
import io
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from fsspec.asyn import get_loop, sync

from storage.proxy import Proxy, Server

PASSWORD = "the-test-password"
_ages = itertools.count(int(time.time()) - 10**6)


@dataclasses.dataclass
class Store:
    root: str
    """The URL of the server's top folder, which ends with a slash."""

    options: dict
    server: Server
    """Counts and spoils the requests."""

    put_at: Callable
    """Takes a path from the root and bytes, and goes past ragbag and the server above."""

    is_download: Callable[[str], bool]
    is_listing: Callable[[str], bool]
    prefix: str = ""

    @property
    def folder(self):
        return self.root + self.prefix

    def url(self, name):
        return self.folder + (quote(name) if self.root.startswith("http") else name)

    def put(self, name, data, **properties):
        self.put_at(self.prefix + name, data, **properties)
        return self.url(name)

    def begin_test(self):
        self.prefix = f"{secrets.token_hex(4)}/"
        self.server.fault = lambda method, path: None
        self.server.requests.clear()
        self.server.failures.clear()
        self.server.stalled.clear()
        self.server.resumed = threading.Event()

    def downloads(self):
        """The size of each reply with content."""
        gets = (request for request in self.server.requests if request[0] == "GET")
        return [size for _, path, size in gets if self.is_download(path)]

    def fail_downloads(self, *faults):
        """Spoil the next downloads, one with each of these."""
        rest = iter(faults)
        self.server.fault = lambda method, path: (
            next(rest, None) if method == "GET" and self.is_download(path) else None
        )


def put_on_disk(root, name, data):
    """Each file gets a time of its own, which is long past."""
    path = Path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(".new").write_bytes(data)
    os.utime(path.with_name(".new"), (next(_ages),) * 2)
    path.with_name(".new").replace(path)


def matcher(pattern):
    return lambda path: bool(re.search(pattern, path))


@contextlib.contextmanager
def s3(request, root):
    import s3fs

    options = request.getfixturevalue("s3_options")
    direct = s3fs.S3FileSystem(**options)

    def put(name, data, encoding=None):
        more = {"ContentEncoding": encoding} if encoding else {}
        direct.call_s3("put_object", Bucket="data", Key=name, Body=data, **more)

    with Server(Proxy, options["endpoint_url"]) as proxy:
        options = options | {"endpoint_url": proxy.url}
        yield Store("s3://data/", options, proxy, put, matcher("^[^?]*$"), matcher("list-type"))


class GcsFront(Proxy):
    """Adds what Google documents and the emulator lacks: conditions, and stored encodings."""

    turn = threading.Lock()

    def answer(self, body):
        query = parse_qs(urlsplit(self.path).query)
        with self.turn:
            if query.get("ifGenerationMatch") == ["0"] and "upload_id" not in query:
                name = quote(re.search(rb'"name": "(.*?)"', body)[1].decode("unicode_escape"), "")
                if self.ask_upstream("GET", f"/storage/v1/b/data/o/{name}")[0] == 200:
                    return 412, [], b'{"error": {"code": 412, "message": "Precondition Failed"}}'
            if "upload_id" in query:
                self.command = "PUT"  # Google takes gcsfs's POST as well
            status, headers, data = super().answer(body)
            if "alt" in query and status < 300:
                about = json.loads(self.ask_upstream("GET", urlsplit(self.path).path[9:])[2])
                headers.append(("x-goog-generation", about["generation"]))
                if about.get("contentEncoding"):
                    assert about["contentEncoding"] in self.headers["Accept-Encoding"]
                    headers.append(("Content-Encoding", about["contentEncoding"]))
            return status, headers, data


@contextlib.contextmanager
def gcs(request, root):
    GCSFileSystem = pytest.importorskip("gcsfs.core").GCSFileSystem
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    with emulator.create_server("127.0.0.1", 0, in_memory=True, default_bucket="data") as server:
        upstream = f"http://127.0.0.1:{server._api._httpd.server_port}"

        options = {"endpoint_url": upstream, "token": "anon", "project": "test"}

        def put(name, data, encoding=None):
            about = {"content_encoding": encoding} if encoding else None
            GCSFileSystem(**options).pipe_file(f"data/{name}", data, fixed_key_metadata=about)

        with Server(GcsFront, upstream) as proxy:
            proxied = options | {"endpoint_url": proxy.url}
            yield Store("gs://data/", proxied, proxy, put, matcher("alt=media"), matcher(r"/o\?"))


@contextlib.contextmanager
def azure(request, root):
    pytest.importorskip("adlfs")
    from azure.storage.blob import BlobServiceClient, ContentSettings

    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite (`azurite-blob`) on PATH")
    key = base64.b64encode(PASSWORD.encode()).decode()
    flags = "--inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
    command = ["azurite-blob", *flags.split(), "--blobHost", "127.0.0.1", "--blobPort", "0"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"test:{key}"}
    process = subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True
    )

    def connection(url):
        account = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key}"
        return f"{account};BlobEndpoint={url}/test"

    try:
        upstream = next(line for line in process.stdout if "listens on" in line).split()[-1]
        container = BlobServiceClient.from_connection_string(connection(upstream)).create_container(
            "data"
        )

        def put(name, data, encoding=None):
            settings = ContentSettings(content_encoding=encoding)
            container.upload_blob(name, data, overwrite=True, content_settings=settings)

        with Server(Proxy, upstream) as proxy:
            options = {"connection_string": connection(proxy.url)}
            yield Store("az://data/", options, proxy, put, matcher("^[^?]*$"), matcher("comp=list"))
    finally:
        process.kill()
        process.communicate()


@contextlib.contextmanager
def behind_proxy(routes):
    web = pytest.importorskip("aiohttp.web")
    application = web.Application()
    application.add_routes(routes)

    async def start():
        await (runner := web.AppRunner(application, shutdown_timeout=0)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = sync(get_loop(), start)
    with Server(Proxy, f"http://127.0.0.1:{runner.addresses[0][1]}") as proxy:
        yield proxy
    sync(get_loop(), runner.cleanup)


@contextlib.contextmanager
def http(request, root):
    web = pytest.importorskip("aiohttp.web")
    with behind_proxy([web.static("/", root, show_index=True)]) as proxy:
        put = functools.partial(put_on_disk, root)
        yield Store(f"{proxy.url}/", {}, proxy, put, matcher("[^/]$"), matcher("/$"))


@contextlib.contextmanager
def hub(request, root):
    """The repository `user/name`. Arrow files are kept as large files are, behind a redirect."""
    pytest.importorskip("huggingface_hub")
    web = pytest.importorskip("aiohttp.web")

    def row(path):
        about = {"path": str(path.relative_to(root)), "type": "directory", "oid": "0" * 40}
        if path.is_file():
            data = path.read_bytes()
            oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            about |= {"type": "file", "size": len(data), "oid": oid}
            if path.suffix == ".arrow":
                large = {
                    "oid": hashlib.sha256(data).hexdigest(),
                    "size": len(data),
                    "pointerSize": 130,
                }
                about |= {"lfs": large, "oid": "1" * 40}
        return about

    def find(request, is_right):
        if not is_right(path := root / request.match_info.get("path", "")):
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound"})
        return path

    async def repository(request):
        return web.json_response({"id": "user/name", "sha": "0" * 40})

    async def tree(request):
        paths, first = (
            sorted(find(request, Path.is_dir).iterdir()),
            int(request.query.get("cursor", 0)),
        )
        link = f'<{request.url.update_query(cursor=first + 2)}>; rel="next"'
        headers = {"Link": link} if paths[first + 2 :] else {}
        return web.json_response(list(map(row, paths[first : first + 2])), headers=headers)

    async def paths_info(request):
        paths = [root / name for name in (await request.post()).getall("paths")]
        return web.json_response([row(path) for path in paths if path.exists()])

    async def resolve(request):
        about = row(find(request, Path.is_file))
        tag = {"X-Linked-Etag": f'"{about.get("lfs", about)["oid"]}"'}
        raise web.HTTPFound(f"/store/{quote(about['path'])}", headers=tag)

    api = "/api/datasets/user/name"
    routes = [
        web.get(api, repository),
        web.get(api + "/tree/main", tree),
        web.get(api + "/tree/main/{path:.+}", tree),
        web.post(api + "/paths-info/main", paths_info),
        web.get("/datasets/user/name/resolve/main/{path:.+}", resolve),
        web.static("/store", root),
    ]
    with behind_proxy(routes) as proxy:
        options, put = {"endpoint": proxy.url, "token": False}, functools.partial(put_on_disk, root)
        yield Store(
            "hf://datasets/user/name/", options, proxy, put, matcher("^/store/"), matcher("/tree/")
        )


class SpoiltFile(io.FileIO):
    """A file that an SFTP or FTP server is sending, with the faults of `Server`."""

    def __init__(self, path, server, hang_up):
        super().__init__(os.fsdecode(path))
        self._server, self._hang_up = server, hang_up
        self._fault, self._sent = server.fault("GET", self.name), 0
        if self._fault:
            server.failures.append(("GET", self.name))
        if self._fault == 403:
            self.close()
            raise PermissionError(errno.EACCES, "Permission denied")
        self._number = len(server.requests)
        server.requests.append(("GET", self.name, 0))

    def read(self, size):
        rest = os.fstat(self.fileno()).st_size - self.tell()
        if self._fault and self._sent >= rest:
            if self._fault == "stall":
                self._server.stalled.set()
                self._server.resumed.wait()
            self._hang_up()
            return b""
        data = super().read(size)
        self._sent += len(data)
        self._server.requests[self._number : self._number + 1] = [("GET", self.name, self._sent)]
        return data


@contextlib.contextmanager
def sftp(request, root):
    pytest.importorskip("paramiko")
    asyncssh = pytest.importorskip("asyncssh")
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == PASSWORD

    class Files(asyncssh.SFTPServer):
        def open(self, path, flags, attributes):
            if flags != asyncssh.FXF_READ:
                return super().open(path, flags, attributes)
            hang_up = functools.partial(loop.call_soon_threadsafe, self.connection.close)
            return SpoiltFile(self.map_path(path), counter, hang_up)

        async def read(self, file, offset, size):
            file.seek(offset)
            return await asyncio.to_thread(file.read, size)

        def scandir(self, path):
            counter.requests.append(("GET", "listing", 0))
            return super().scandir(path)

    async def start():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        files = functools.partial(Files, chroot=os.fsencode(root))
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Login, server_host_keys=keys, sftp_factory=files
        )

    listener = sync(loop, start)
    with Server(Proxy) as counter:
        url = f"sftp://me:{PASSWORD}@127.0.0.1:{listener.get_port()}/"
        options, put = (
            {"allow_agent": False, "look_for_keys": False},
            functools.partial(put_on_disk, root),
        )
        yield Store(url, options, counter, put, matcher("^/"), matcher("^listing"))
    loop.call_soon_threadsafe(listener.close)


@contextlib.contextmanager
def ftp(request, root):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, filesystems, handlers, ioloop, servers

    def break_off():
        raise OSError(errno.EIO, "the disk is away")

    class Files(filesystems.AbstractedFS):
        def open(self, path, mode):
            return (
                SpoiltFile(path, counter, break_off) if mode == "rb" else super().open(path, mode)
            )

        def listdir(self, path):
            counter.requests.append(("GET", "listing", 0))
            return super().listdir(path)

        def chdir(self, path):  # pyftpdlib's own changes the working folder of the whole process
            os.scandir(path).close()
            self.cwd = self.fs2ftp(path)

    class Handler(handlers.FTPHandler):
        authorizer, abstracted_fs = authorizers.DummyAuthorizer(), Files
        use_sendfile, auth_failed_timeout = False, 0

    Handler.authorizer.add_user("me", PASSWORD, str(root), perm="elradfmw")
    server = servers.ThreadedFTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop())
    threading.Thread(target=server.serve_forever, args=(0.05, True, False), daemon=True).start()
    with Server(Proxy) as counter:
        url, put = (
            f"ftp://me:{PASSWORD}@127.0.0.1:{server.address[1]}/",
            functools.partial(put_on_disk, root),
        )
        yield Store(url, {}, counter, put, matcher("^/"), matcher("^listing"))
    server.close_all()


STORES = {each.__name__: each for each in (s3, gcs, azure, hub, http, sftp, ftp)}
