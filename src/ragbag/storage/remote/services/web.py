"""Web servers. A folder is a page that links to its files. Paths keep their escapes and query."""

from __future__ import annotations

import contextlib
import dataclasses
import html.parser
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp

from ragbag.storage.remote import retries
from ragbag.storage.remote.checksums import guessed_from
from ragbag.storage.remote.headers import Reply, range_header, reply_of, time_in
from ragbag.storage.remote.services.base import (
    FolderEntries,
    Info,
    Receiver,
    Service,
    pass_on,
    refuse_failure,
    wait,
)

RANGE_NOT_SATISFIABLE = 416
PAGE_TYPES = ("text/html", "application/xhtml+xml")
TRUSTED_AGE_SECONDS = 60
"""A Last-Modified that is this much older than the reply identifies the content (RFC 9110)."""

REPLICA_ATTEMPTS = 24


class Web(Service):
    is_blocking: ClassVar[bool] = False

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._system = system = self.new_file_system()
        stall = retries.STALL_SECONDS
        # aiohttp's default would end even a healthy download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
        system.client_kwargs = {"timeout": timeout} | system.client_kwargs
        self._unreliable_etags: set[str] = set()
        """The paths whose ETag has been seen to differ while the file stayed the same."""

    @contextlib.asynccontextmanager
    async def _open(self, method: str, path: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        options: dict[str, Any] = {"allow_redirects": True, "auto_decompress": _is_folder(path)}
        options |= self._system.kwargs
        headers = {"Accept-Encoding": "identity", **options.pop("headers", {}), **headers}
        session = await self._system.set_session()
        url = self._system.encode_url(self.address + path)
        async with session.request(method, url, headers=headers, **options) as response:
            await refuse_failure(response)
            yield response

    def stat(self, path: str) -> Info:
        if _is_folder(path):
            raise IsADirectoryError
        return wait(self._stat(path))

    async def _stat(self, path: str) -> Info:
        try:
            async with self._open("HEAD", path, {}) as response:
                info, is_page = _info(response), response.content_type in PAGE_TYPES
            # Some servers show a folder's page without first adding the slash to its URL.
            if is_page and not {".", "?"} & set(path.rpartition("/")[2]):
                with contextlib.suppress(retries.StatusError):
                    async with self._open("HEAD", path + "/", {}) as response:
                        _info(response)
            if info.size:
                return info
        except retries.StatusError as error:
            # A signed URL allows only GET, and some servers know no other method.
            if retries.is_transient(error):
                raise
        try:
            async with self._open("GET", path, range_header(0, 1)) as response:
                return _info(response)
        except retries.StatusError as error:
            if error.status != RANGE_NOT_SATISFIABLE:
                raise
            return Info(0, "empty")

    def contents(self, path: str) -> FolderEntries | None:
        if not _is_folder(path):
            with contextlib.suppress(IsADirectoryError):
                self.stat(path)
                return None
            before, mark, query = path.partition("?")
            path = f"{before}/{mark}{query}"

        async def read() -> tuple[str, str]:
            async with self._open("GET", path, {}) as response:
                kind = response.headers.get("Content-Type", PAGE_TYPES[0])
                is_page = kind.lower().startswith(PAGE_TYPES)
                return str(response.url), await response.text(errors="replace") if is_page else ""

        return _linked_from(*wait(read()))

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        wait(self._fetch(path, info, range_header(start, stop), to))

    async def _fetch(self, path: str, info: Info, headers: dict[str, str], to: Receiver) -> None:
        """Replicas may each have their own ETag, so another ETag does not yet mean another file.

        The request is repeated until it reaches the replica that was first asked. If that never
        happens the file has changed, unless the server's ETags are seen to mean nothing.
        """
        others: list[Info] = []
        while True:
            async with self._open("GET", path, headers) as response:
                now, reply = _info(response), reply_of(response.status, response.headers)
                is_same = self._is_same(path, info, now)
                others.append(now)
                is_last = len(others) == REPLICA_ATTEMPTS
                if is_last and not is_same and await self._etags_vary(path, info, others):
                    self._unreliable_etags.add(path)
                    is_same = self._is_same(path, info, now)
                if is_same or is_last or now.size not in (info.size, None):
                    version = info.version if is_same and now.version else now.version or None
                    return await pass_on(response, dataclasses.replace(reply, version=version), to)
            headers = headers | {"Connection": "close"}  # a connection stays with its replica

    def _is_same(self, path: str, known: Info, now: Info) -> bool:
        if now.version == known.version or not (now.version and known.version):
            return True
        if known.modified is None or now.modified is None:
            return path in self._unreliable_etags
        is_hash = guessed_from(known.version[:32]) is not None
        return known.modified == now.modified and (not is_hash or path in self._unreliable_etags)

    async def _etags_vary(self, path: str, info: Info, seen: list[Info]) -> bool:
        is_always_new = len({each.version for each in seen}) == len(seen)
        return is_always_new or (await self._stat(path)).version == info.version


def _is_folder(path: str) -> bool:
    return path.partition("?")[0].endswith("/")


def _info(response: Any) -> Info:
    if response.url.path.endswith("/") and response.content_type in PAGE_TYPES:
        raise IsADirectoryError
    reply: Reply = reply_of(response.status, response.headers)
    stamp = response.headers.get("Last-Modified", "")
    modified, now = time_in(stamp), time_in(response.headers.get("Date")) or time.time()
    age = now - (modified or 0)
    return Info(
        None if reply.encoding else reply.size,
        reply.version or stamp,
        modified if age >= TRUSTED_AGE_SECONDS else None,
        reply.encoding,
        reply.checksum,
        settles_at=time.time() + 1 if age < 1 and not reply.version else 0,
    )


class _Links(html.parser.HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.base, self.urls = url, list[str]()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("a", "base") and (link := dict(attrs).get("href")):
            with contextlib.suppress(ValueError):  # such as a host in unmatched brackets
                url = urljoin(self.base, link.strip())
                if tag == "a":
                    self.urls.append(url)
                else:
                    self.base = url


def _linked_from(url: str, page: str) -> FolderEntries:
    """Of a page's links, those that lead one step down from it."""
    links, contents, here = _Links(url), FolderEntries(), urlsplit(url)
    links.feed(page.replace("<![", "<!_"))  # browsers skip this markup, but Python may fail on it
    folder = unquote(here.path.rpartition("/")[0], errors="surrogateescape")
    for link in map(urlsplit, links.urls):
        path = unquote(link.path, errors="surrogateescape")
        above, _, name = path.removesuffix("/").rpartition("/")
        if link.hostname == here.hostname and above == folder and name.strip("."):
            if path.endswith("/"):
                contents.folders.append(name)
            else:
                contents.files[name] = None
    return contents
