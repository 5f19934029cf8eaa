"""What ragbag asks of a store, and the parts that several stores share."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import fsspec
from fsspec.asyn import get_loop

from ragbag.storage.remote.checksums import Checksum
from ragbag.storage.remote.headers import Reply
from ragbag.storage.remote.retries import StatusError
from ragbag.storage.threads import result_of

UPLOAD_MARK = "ragbag"
"""Names a random value in an object's metadata. aiohttp silently repeats a PUT whose answer was
lost, so a conditional write must be able to tell that the object in its way is its own."""

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, slots=True)
class Info:
    """A stored file. `size` is None if only a download can tell."""

    size: int | None
    version: str
    """Changes with the content. It is empty if the store keeps no such mark."""

    modified: float | None = None
    """In whole seconds. An object that was put back has its old version, but not this."""

    encoding: str = ""
    checksum: Checksum | None = None
    settles_at: float = 0.0
    """If the version is a time in seconds, it may not change with the content until then."""


@dataclasses.dataclass
class FolderEntries:
    """A folder's entries. A file whose Info is None must be asked about, and may be a folder."""

    files: dict[str, Info | None] = dataclasses.field(default_factory=dict)
    folders: list[str] = dataclasses.field(default_factory=list)


class Receiver(Protocol):
    def begin(self, reply: Reply) -> None: ...

    def write(self, data: bytes) -> None: ...


class Service(abc.ABC):
    """One bucket or host, for all the threads of a process.

    A path is what follows the host in a URL, and no character in it but "/" is special. Each
    method makes one attempt, and raises its library's own errors.
    """

    is_blocking: ClassVar[bool] = True
    """Whether its methods block on sockets, rather than wait for fsspec's event loop."""

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        """`address` is a URL without its path. No request is made yet."""
        self.address, self.options = address, options
        self.wrong_guesses: set[str] = set()
        """The checksums that this store's versions look like, and have turned out not to be."""

    @abc.abstractmethod
    def stat(self, path: str) -> Info:
        """Raises FileNotFoundError or IsADirectoryError if there is no such file."""

    @abc.abstractmethod
    def contents(self, path: str) -> FolderEntries | None:
        """None or FileNotFoundError if there is no such folder."""

    @abc.abstractmethod
    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        """Send a file's bytes from `start` up to `stop`, or else to its end."""

    def checksum(self, path: str, info: Info, reply: Reply) -> Checksum | None:
        """For a whole download that began with `reply`."""
        stored = info.checksum if reply.encoding == info.encoding else None
        return min(filter(None, (stored, reply.checksum)), key=lambda c: c.is_guess, default=None)

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        """Without `overwrite`, raises FileExistsError or an error with the status 412."""
        raise NotImplementedError

    def delete(self, path: str) -> None:
        raise NotImplementedError

    def new_file_system(self, **defaults: Any) -> Any:
        """fsspec's client, with its settings and credentials. Nobody else has this instance."""
        options = defaults | self.options
        system, _ = fsspec.url_to_fs(self.address, **options, skip_instance_cache=True)
        return system


def wait(request: Coroutine[Any, Any, Result]) -> Result:
    """Run a request on fsspec's event loop. Unlike fsspec's own wait, Ctrl-C cancels it."""

    async def guarded() -> Result:
        try:
            return await request
        except SystemExit:  # it would stop the loop, which exit handlers still need
            raise asyncio.CancelledError from None

    return result_of(asyncio.run_coroutine_threadsafe(guarded(), get_loop()))


async def refuse_failure(response: Any) -> None:
    """For a response of aiohttp's."""
    if response.status >= 300:
        text = (await response.content.read(1000)).decode(errors="replace")
        is_page = response.content_type == "text/html" or "Content-Encoding" in response.headers
        raise StatusError(response.status, response.headers, response.reason if is_page else text)


async def pass_on(response: Any, reply: Reply, to: Receiver) -> None:
    to.begin(reply)
    async for chunk in response.content.iter_any():
        to.write(chunk)


class Connections:
    """For protocols whose connections serve one request at a time."""

    def __init__(self, connect: Callable[[], Any], close: Callable[[Any], None]) -> None:
        self._connect, self._close = connect, close
        self._idle: list[Any] = []

    @contextlib.contextmanager
    def take(self) -> Iterator[Any]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except (FileExistsError, FileNotFoundError, IsADirectoryError):
            self._idle.append(connection)
            raise
        except BaseException:
            # If the server has dropped this one for being idle, it has dropped the others too.
            with contextlib.suppress(IndexError):
                while True:
                    self._close(connection)
                    connection = self._idle.pop()
            raise
        self._idle.append(connection)
