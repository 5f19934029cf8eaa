"""The fields that `report=True` adds: what was done to each picture, and each sound's own rate."""

from __future__ import annotations

import numpy as np

from ragbag.audio.codecs import header_of
from ragbag.batch.columns import Batch, split_batch
from ragbag.dataset.views import View
from ragbag.errors import BadValueError, SchemaError, for_each_row, place
from ragbag.images.crops import choose_crops, choose_flips, draw_numbers
from ragbag.images.decode import Headers
from ragbag.schema import Audio, Image, Schema, Tensor
from ragbag.schema.fields import leaf_of
from ragbag.source import Change, Facts, Request, Source, where

REPORTS: dict[type, Schema] = {
    Image: {"size": Tensor("int64", (2,)), "crop": Tensor("int64", (4,)), "flip": Tensor("bool")},
    Audio: {"rate": Tensor("int64")},
}


def with_reports(source: Source) -> Source:
    fields = {}
    for name, field in source.schema.items():
        if isinstance(leaf := leaf_of(field), Image | Audio) and leaf.report:
            if leaf is not field:
                raise SchemaError(f"{place(field=name)}: report=True cannot be used in a list.")
            fields[name] = leaf
    return Reported(source, fields) if fields else source


class Reported(View):
    """A crop follows from a file's header and the request, so it is simply worked out again.

    A report replaces a stored field of its name, which a copy of such a dataset has.
    """

    def __init__(self, inner: Source, fields: dict[str, Image | Audio]) -> None:
        super().__init__(inner)
        self._fields, self._stored = fields, inner.rebuilt(Change(list(fields)))
        self._reports = {
            f"{name}/{part}": tensor
            for name, field in fields.items()
            for part, tensor in REPORTS[type(field)].items()
        }

    @property
    def schema(self) -> Schema:
        return self.inner.schema | self._reports

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        is_random = inner.is_random or self._stored.facts.is_random
        return inner.replace(layout=None, is_random=is_random)

    def rebuilt(self, change: Change) -> Source:
        if not change.names:
            return super().rebuilt(change)
        stored = [name for name in change.names if name not in self._reports]
        narrow = self.inner.rebuilt(change.replace(names=stored or list(self._fields)))
        return narrow if len(stored) == len(change.names) else self.over(narrow)

    def read(self, request: Request) -> list[Batch]:
        whole = request.replace(bounds=(0, len(request.indices)), encoded=True, pad=False)
        stored = self._stored.read(whole)[0]
        reports: Batch = {}
        for name, field in self._fields.items():
            try:
                parts = _report(field, stored[name], request)
            except BadValueError as error:
                at = where(self, int(request.indices[error.row]), name)
                raise SchemaError(f"{at}: {error}") from None
            reports |= {f"{name}/{part}": column for part, column in parts.items()}
        pairs = zip(self.inner.read(request), split_batch(reports, request.bounds), strict=True)
        return [batch | added for batch, added in pairs]


def _report(field: Image | Audio, files: list[bytes], request: Request) -> Batch:
    if isinstance(field, Audio):
        return {"rate": np.array([each.rate for each in for_each_row(header_of, files)], np.int64)}
    sizes, draws = Headers(field, files).sizes, draw_numbers(field, request)
    crops, flips = choose_crops(field, sizes, draws), choose_flips(field, draws)
    return {"size": sizes, "crop": crops, "flip": flips}
