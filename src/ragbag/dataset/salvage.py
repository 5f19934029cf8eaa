"""Finding the records that cannot be read, in formats whose checksums cover blocks of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ragbag.dataset.views import Selected
from ragbag.errors import CorruptFileError, SchemaError
from ragbag.formats.files import FileSource
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Source


def salvage(source: FileSource) -> Source:
    """The sound records. Each damaged stretch is added to `source.skipped`."""
    is_sound = np.ones(len(source), bool)
    for number in range(len(source.files)):
        stretches: list[tuple[str, list[int]]] = []
        for indices in source.steps_through(number):
            for index, problem in _damaged(source, indices):
                if not stretches or stretches[-1][1][-1] != index - 1:
                    stretches.append((problem, []))
                stretches[-1][1].append(index)
        for problem, lost in stretches:
            is_sound[lost] = False
            source.skipped.append(f"{problem} Skipped {len(lost)} record(s) from here on.")
    return source if is_sound.all() else Selected(source, np.flatnonzero(is_sound))


def _damaged(source: FileSource, indices: Int64Array) -> Iterator[tuple[int, str]]:
    try:
        source.gather(source.plan, indices)
        return
    except CorruptFileError as error:
        problem = str(error)
    except SchemaError:  # that is no damage, and reading will report it
        return
    if len(indices) == 1:
        yield int(indices[0]), problem
    else:
        for half in np.array_split(indices, 2):
            yield from _damaged(source, half)
