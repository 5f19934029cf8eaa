"""Gets every part of a build made: here, in several processes, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ragbag.errors import Error, import_extra, place
from ragbag.genomics.building.boundaries import NO_CLAIMS, claims_after, is_touched_by
from ragbag.genomics.building.parts import BuildTask, BuiltPart, PartBuilder
from ragbag.genomics.building.planning import Stretch
from ragbag.progress import Progress
from ragbag.workers import WorkerPool

ON_RAY = "ray"


def build_parts(
    builder: PartBuilder, parts: list[list[Stretch]], workers: int | str
) -> list[BuildTask]:
    """The tasks whose files make up the store, in order, once they are all done.

    Each part is first built as if no deletion reached into it. The few for which that turns out to
    matter are built again.
    """
    tasks = [BuildTask(stretches) for stretches in parts]
    missing = [task for task in tasks if not builder.path(task).exists()]
    while True:
        with Progress("reading variants", sum(map(_size, missing))) as progress:
            for task in _run(builder, missing, workers):
                progress.advance(_size(task))
        tasks, missing = _with_claims(builder, parts)
        if not missing:
            return tasks


def _size(task: BuildTask) -> int:
    return sum(stretch.size for stretch in task.stretches)


def _with_claims(
    builder: PartBuilder, parts: list[list[Stretch]]
) -> tuple[list[BuildTask], list[BuildTask]]:
    """Each part's task given the parts before it, and those of the tasks that are not yet done."""
    tasks, missing, claims = [], [], NO_CLAIMS
    for stretches, following in zip(parts, [*parts[1:], None], strict=False):
        task = done = BuildTask(stretches)
        if len(claims) and is_touched_by(claims, BuiltPart(builder.path(task)).boundary(0)):
            task = BuildTask(stretches, claims)
            if builder.path(task).exists():
                done = task
            else:
                missing.append(task)
        tasks.append(task)
        if following is None or following[0].low < 0:
            claims = NO_CLAIMS
        else:
            own = claims if len(stretches) == 1 else NO_CLAIMS
            boundary = BuiltPart(builder.path(done)).boundary(len(stretches) - 1)
            claims = claims_after(own, boundary, following[0].low)
    return tasks, missing


def _run(
    builder: PartBuilder, tasks: Sequence[BuildTask], workers: int | str
) -> Iterator[BuildTask]:
    """Gives each task when it is done. Of several that fail, the first one's error is raised."""
    if isinstance(workers, str):
        yield from _run_on_ray(builder, tasks)
    elif min(workers, len(tasks)) < 2:
        for task in tasks:
            builder(task)
            yield task
    else:
        with WorkerPool(builder, min(workers, len(tasks))) as pool:
            for task, _ in zip(tasks, pool.map(tasks), strict=True):
                yield task


def _run_on_ray(builder: PartBuilder, tasks: Sequence[BuildTask]) -> Iterator[BuildTask]:
    ray = import_extra("ray", "ray")
    shared, remote = ray.put(builder), ray.remote(_build_remotely)
    results = [remote.remote(shared, task) for task in tasks]
    try:
        for task, result in zip(tasks, results, strict=True):
            if error := ray.get(result):
                raise error
            yield task
    finally:
        for result in results:
            ray.cancel(result, force=True)


def _build_remotely(builder: PartBuilder, task: BuildTask) -> Error | None:
    """An error is returned, as Ray would wrap one that is raised."""
    if not builder.folder.is_dir():
        return Error(
            f"{place(builder.folder)} is not there on one of Ray's nodes. The variants and the "
            "store must be on a file system that every node shares."
        )
    try:
        builder(task)
    except Error as error:
        return error
    return None
