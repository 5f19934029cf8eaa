"""Who is in a cohort, and which column of each file is whose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike, plain_contig_name, sample_numbers, some
from ragbag.genomics.kernels.sites import NOT_KEPT
from ragbag.genomics.variant_files.sites import VariantFile
from ragbag.schema.dtypes import Int64Array


def is_of_one_sex(contig: str) -> bool:
    return plain_contig_name(contig) in ("y", "w")


class Samples:
    def __init__(self, files: Sequence[VariantFile], wanted: PathLike | Iterable[str] | None):
        self._files = files
        lists: list[list[str]] = []  # thousands of files usually share one
        self._list_of_file = []
        for file in files:
            if not (names := file.read_samples()):
                raise UsageError(
                    f"{place(file.path)}: it lists sites but has no samples' genotypes."
                )
            if names not in lists:
                lists.append(names)
            self._list_of_file.append(lists.index(names))
        self._fullest = max(range(len(files)), key=lambda n: len(lists[self._list_of_file[n]]))
        everyone = lists[self._list_of_file[self._fullest]]
        if len(lists) > 1:
            everyone = list(dict.fromkeys([*everyone, *(name for each in lists for name in each)]))
        holder = place(files[self._fullest].path)
        chosen = None if wanted is None else sample_numbers(wanted, everyone, holder)
        self.names = everyone if chosen is None else [everyone[number] for number in chosen]
        if chosen is None and len(lists) == 1:
            self._columns = [np.arange(len(everyone))]
        else:
            numbers = {name: number for number, name in enumerate(self.names)}
            self._columns = [np.array([numbers.get(n, NOT_KEPT) for n in each]) for each in lists]

    def columns(self, file: int, contig: str) -> Int64Array:
        """For each column of a file, its sample or NOT_KEPT."""
        columns = self._columns[self._list_of_file[file]]
        if len(lacking := self._files[file].lacking(contig)):
            columns = columns.copy()
            columns[lacking] = NOT_KEPT
        return columns

    def absent(self, columns: dict[int, Int64Array], contig: str) -> Int64Array:
        """The people who have no copy of a contig, given the columns of each file that has it.

        A file for chrY may have only the males. Any other must have everyone.
        """
        absent, first = None, self._fullest
        for file, own in columns.items():
            is_there = np.zeros(len(self.names), bool)
            is_there[own[own != NOT_KEPT]] = True
            lacking = np.flatnonzero(~is_there)
            if absent is None and is_of_one_sex(contig):
                absent, first = lacking, file
            if len(odd := lacking if absent is None else np.setxor1d(lacking, absent)):
                other = first if first != file else self._file_with(odd[0])
                raise UsageError(
                    f"{place(self._files[file].path)} and {place(self._files[other].path)} differ "
                    f"in their samples: {some(self.names[n] for n in odd)}. Choose the ones that "
                    "they share with samples=."
                )
        return np.zeros(0, np.int64) if absent is None else absent

    def _file_with(self, sample: int) -> int:
        return next(n for n, own in enumerate(self._list_of_file) if sample in self._columns[own])
