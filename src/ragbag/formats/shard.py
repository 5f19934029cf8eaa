"""One file of a dataset, ready to read."""

from __future__ import annotations

import dataclasses

from ragbag.progress import Progress
from ragbag.schema.dtypes import Array


@dataclasses.dataclass
class Shard:
    count: int
    digest: str
    """Follows from the content, and not from where the file lies."""

    descriptor: Array
    """What the format's kernel needs to find a record in this file."""

    data: Array
    """The mapped bytes."""

    def distrust(self) -> bool:
        """Forget what has been checked. Returns whether checksums will catch any damage."""
        return False


class Unseen(Progress):
    """For work on one shard that goes on beside something else, and so should draw no bar."""

    def __init__(self) -> None:
        super().__init__("")

    def advance(self, amount: int) -> None:
        pass
