"""Filling batches straight from several origins, with no second copy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.gather import Gather, Layout
from ragbag.source import Request, Source

MANY_ORIGINS = 32
SECONDS_FOR_EACH_ORIGIN = 50e-6
"""More than it takes to ask an origin for a few records that are in memory."""

_turn = threading.Lock()


def gather_across(source: Source, layout: Layout, request: Request) -> list[Batch]:
    """The requested batches of a source that has this layout."""
    routes = list(source.route(request.indices))
    if len({route.origin for route in routes}) == 1:  # as in a mix of filters of one dataset
        indices = np.empty_like(request.indices)
        for route in routes:
            indices[route.rows] = route.indices
        return routes[0].origin.read(request.replace(indices=indices))
    with _in_turn(len(routes)):
        while True:
            gather = Gather(layout, len(request.indices))
            if all(origin.locate(gather, indices, rows) for origin, indices, rows in routes):
                break
    columns = gather.finish(layout.padded(request.pad), request.bounds)
    return layout.batches(columns, request.bounds, request.pad)


@contextlib.contextmanager
def _in_turn(origins: int) -> Iterator[None]:
    """Asking many origins is mostly Python, and threads that do so together fight over the GIL.

    The wait is limited, as the thread whose turn it is may be waiting for a disk or a download.
    """
    has_turn = origins >= MANY_ORIGINS and _turn.acquire(timeout=origins * SECONDS_FOR_EACH_ORIGIN)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()
