"""Getting some of a file's bytes, over as many requests as that takes."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from ragbag.errors import Error
from ragbag.storage.remote.client import Client
from ragbag.storage.remote.headers import Reply
from ragbag.storage.remote.retries import Retries
from ragbag.storage.remote.services.base import Info, Service
from ragbag.storage.threads import pause

BUFFER_BYTES = 2**20
"""Each write lets go of the GIL, which a busy program is slow to give back, so small pieces are
joined first. A larger buffer would not stay in the CPU's cache while it is joined and written."""


class WholeOnlyError(Error):
    """The server cannot send a part of this file."""


@dataclasses.dataclass(frozen=True)
class RemoteObject:
    """A remote file, as it was when it was found."""

    client: Client
    path: str
    name: str
    info: Info


class Transfer:
    """It goes on from where a connection broke, and never joins two versions of a file."""

    def __init__(
        self,
        origin: RemoteObject,
        changed: Callable[[], Error],
        store: Callable[[int, bytes], None],
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        """`store` takes a position in the file and its bytes. No `stop` means the whole file."""
        self._origin, self._changed, self._store = origin, changed, store
        self._start, self._stop = start, stop
        self.position = self._furthest = start
        self._buffer: list[bytes] = []
        self._buffered = 0
        self._first: Reply | None = None
        self._is_confirmed = True
        self._retries = Retries()

    def run(self) -> Reply:
        """Returns the reply that began what was kept."""
        if 0 < (unsettled := self._origin.info.settles_at - time.time()) <= 1:
            pause(unsettled)
        return self._origin.client.call(self._origin.name, self._attempt, self._retries)

    @property
    def _end(self) -> int | None:
        return self._first.size if self._stop is None and self._first else self._stop

    def _attempt(self, service: Service) -> Reply:
        path, info = self._origin.path, self._origin.info
        if self._end is None or not (info.version or self.position == self._end):
            self._go_back()  # nothing would show that the rest belongs to the same bytes
        if self.position != self._end:
            try:
                service.fetch(path, info, self.position, self._stop, self)
            except Exception:
                self._flush()
                raise
            self._flush()
        if info.version and not self._is_confirmed:
            try:
                now = service.stat(path)
            except FileNotFoundError:
                raise self._changed() from None
            if (now.version, now.size) != (info.version, info.size):
                raise self._changed()
        if self._first is None or self._end not in (None, self.position):
            raise ConnectionError(f"the download ended at byte {self.position} of {self._end}")
        return self._first

    def _go_back(self) -> None:
        self.position, self._first = self._start, None

    def begin(self, reply: Reply) -> None:
        self._flush()
        info, first = self._origin.info, self._first
        if reply.size is None and not reply.encoding:  # a body may end only with its connection
            reply = dataclasses.replace(reply, size=info.size)
        sizes = {info.size, None if reply.encoding else reply.size} - {None}
        if len(sizes) > 1 or (info.version and reply.version not in (None, info.version)):
            raise self._changed()
        self._is_confirmed &= reply.version is not None
        if self._stop is not None and (reply.start is None or reply.encoding):
            raise WholeOnlyError
        if reply.start is None:
            self.position, self._first = 0, reply
        elif first is None and reply.start == self.position:
            self._first = reply
        elif first is None or reply.start != self.position or not _are_alike(reply, first):
            self._go_back()
            raise ConnectionError("the server sent another part of the file than was asked for")

    def write(self, data: bytes) -> None:
        self._buffer.append(data)
        self._buffered += len(data)
        if self.position + self._buffered > self._furthest:
            self._furthest = self.position + self._buffered
            self._retries.begin_again()
        if self._buffered >= BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        data, self._buffer, self._buffered = b"".join(self._buffer), [], 0
        if self._end is not None and self.position + len(data) > self._end:
            if self._stop is None:
                raise self._changed()
            data = data[: self._end - self.position]  # a server may send more than was asked for
        if data:
            self._store(self.position, data)
            self.position += len(data)


def _are_alike(one: Reply, other: Reply) -> bool:
    return (one.size, one.encoding) == (other.size, other.encoding)
