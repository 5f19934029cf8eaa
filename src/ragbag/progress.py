"""A progress bar that shows only when work turns out to be slow."""

from __future__ import annotations

import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

PATIENCE_SECONDS = 1.0


class Progress:
    """Counts work done by any thread. Draws on a terminal or notebook; elsewhere logs one line."""

    def __init__(self, title: str, total: int | None = None, unit: str = "bytes") -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = 0
        self._show_at = time.monotonic() + PATIENCE_SECONDS
        self._lock = threading.Lock()
        self._bar: rich.progress.Progress | None = None

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            if time.monotonic() > self._show_at:
                self._show_at = float("inf")
                self._show()
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self._done)

    def _show(self) -> None:
        from rich import console, progress

        stderr = console.Console(stderr=True)
        if not (stderr.is_terminal or stderr.is_jupyter):
            print(f"ragbag: {self._title}...", file=sys.stderr)
            return
        in_bytes = self._unit == "bytes"
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=stderr,
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(self._title, total=self._total, completed=self._done)
        self._bar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._bar is not None:
            self._bar.stop()


class Unseen(Progress):
    """For work that goes on beside something else, and so should draw no bar."""

    def __init__(self) -> None:
        super().__init__("")

    def advance(self, amount: int) -> None:
        pass
