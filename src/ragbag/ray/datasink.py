"""Writing a folder of shards with Ray tasks."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from typing import Any

import ray

from ragbag.ray.blocks import from_block
from ragbag.schema.merge import FieldsArgument, parse_fields
from ragbag.storage.files import PathArgument
from ragbag.writing.folder import FolderTarget
from ragbag.writing.shards import ShardTarget, WrittenShards
from ragbag.writing.writer import BaseWriter, Writer


class Datasink(ray.data.Datasink[tuple[int, WrittenShards]]):
    """A sink for Ray's `write_datasink`, which writes one folder of shards.

    Each attempt at a task stores shards under names of its own, and the driver commits only those
    of the attempts that Ray accepted. So a retry duplicates nothing, and a failure shows nothing.

    Args:
        path: a folder or URL that every node can reach.
        fields: the types of some or all of the fields. The rest are inferred from the records.
        overwrite: whether to replace what is at the path.
        options: the other arguments of `rb.Writer`.

    Examples:
        >>> import ray
        >>> ray.data.from_items([{"n": 7}]).write_datasink(rb.ray.Datasink("shards/"))
        >>> rb.open("shards/")["n"]
        array([7])
    """

    def __init__(
        self,
        path: PathArgument,
        fields: FieldsArgument = None,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        self._declared, self.count = parse_fields(fields), 0
        self._writer = Writer(f"{os.fspath(path).rstrip('/')}/", fields, overwrite, **options)
        assert isinstance(self._writer.target, FolderTarget)
        self._folder = self._writer.target
        self._sharding = self._folder.sharding

    def __getstate__(self) -> dict[str, Any]:
        """The job itself stays with the driver."""
        return {"_declared": self._declared, "_sharding": self._sharding}

    def get_name(self) -> str:
        return "Ragbag"

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, WrittenShards]:
        shards = ShardTarget(self._sharding, f"-{ctx.task_idx:06d}-{secrets.token_hex(4)}")
        with BaseWriter(self._sharding.staging.folder.name, self._declared, shards) as writer:
            for block in blocks:
                writer.extend(from_block(block))
        return ctx.task_idx, shards.part

    def on_write_complete(self, write_result: Any) -> None:
        parts = [part for _, part in sorted(write_result.write_returns, key=lambda each: each[0])]
        self._folder.parts += parts
        self._writer.close()
        self.count = sum(part.count for part in parts)

    def on_write_failed(self, error: BaseException) -> None:
        self._folder.abort(writers_have_stopped=False)
        self._writer.__exit__(type(error), error, None)


def write(
    path: PathArgument,
    dataset: Any,
    fields: FieldsArgument = None,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Write a Ray dataset to a folder of shards, in its order, and return the number of records.

    Args:
        path: a folder or URL that every node can reach.
        dataset: a `ray.data.Dataset`.
        fields: the types of some or all of the fields. The rest are inferred from the records.
        overwrite: whether to replace what is at the path.
        options: the other arguments of `rb.Writer`.

    Examples:
        >>> import ray
        >>> rb.ray.write("shards/", ray.data.from_items([{"n": 7}, {"n": 8}]))
        2
    """
    sink = Datasink(path, fields, overwrite, **options)
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        dataset.write_datasink(sink)
    except BaseException as error:  # Ray tells the sink of errors, but not of Ctrl-C
        sink.on_write_failed(error)
        raise
    finally:
        execution.preserve_order = before
    return sink.count
