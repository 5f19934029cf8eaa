"""Calling a user's function on batches, with only the fields that it uses."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ragbag.batch import allowance
from ragbag.batch.columns import Batch, column_bytes
from ragbag.dataset.deferred import Deferred, FieldReader
from ragbag.dataset.lazy_batch import LazyBatch, register_as_tree, unread
from ragbag.dataset.records import Records
from ragbag.dataset.results import checked_batch
from ragbag.dataset.reused_arrays import copy_reused_arrays
from ragbag.errors import Error, SchemaError, UsageError, place
from ragbag.source import Request, Source, where
from ragbag.turns import call_in_turn, call_out_of_turn


class Calls:
    """A function of a source's batches or records, and what it has been seen to ask for."""

    def __init__(
        self,
        source: Source,
        function: Callable[..., Any],
        *,
        batched: bool,
        threads: bool = False,
        stream: int | None = None,
    ) -> None:
        """With a `stream`, the function also takes a generator of that stream's numbers."""
        if not callable(function):
            raise UsageError(
                f"a function is needed here, not a {type(function).__name__}. To keep records by "
                "a mask or by their numbers, use ds.select()."
            )
        self.reader, self._function, self.is_batched = FieldReader(source), function, batched
        self._is_thread_safe, self._stream, self.is_random = threads, stream, stream is not None
        self.used: frozenset[str] = frozenset()
        """The fields that the function has asked for."""
        self.passed_on: dict[str, str] = {}
        """For each result that has been seen to be an input, that input's name."""
        self._needs_plain_dict: bool | None = None

    def over(self, source: Source) -> Calls:
        """The same function of other records with the same fields. Both share `passed_on`."""
        calls = copy.copy(self)
        calls.reader = FieldReader(source)
        return calls

    def batches(self, request: Request, also: Collection[str] = ()) -> list[Batch]:
        """The `results` of a map, checked. An input that the function passes on is Deferred."""
        batches = []
        for number, (given, result) in enumerate(self.results(request, also)):
            count = request.bounds[number + 1] - request.bounds[number]
            batches.append(batch := checked_batch(result, count, is_batched=self.is_batched))
            names = {id(column): name for name, column in given.items()}
            self.passed_on |= {n: names[id(c)] for n, c in batch.items() if type(c) is Deferred}
            allowance.charge(sum(map(column_bytes, batch.values())))
        return batches

    def results(
        self, request: Request, also: Collection[str] = ()
    ) -> Iterator[tuple[dict[str, Deferred], Any]]:
        """Each batch, and what the function gives for it: for records, a list with one result each.

        The fields in `also` are read together with those that the function is known to use.
        """
        return self.results_for(request, self.read(request, also))

    def read(self, request: Request, also: Collection[str] = ()) -> list[dict[str, Deferred]]:
        """The first half of `results`, which another thread may do ahead of time."""
        names = self.reader.source.schema if self._needs_plain_dict else self.used.union(also)
        return self.reader.read(request, names)

    def results_for(
        self, request: Request, batches: list[dict[str, Deferred]]
    ) -> Iterator[tuple[dict[str, Deferred], Any]]:
        is_plain = self._needs_plain_dict
        for number, batch in enumerate(batches):
            try:
                result = self._result(batch, request, number, is_plain=bool(is_plain))
            except (TypeError, AttributeError, ValueError) as error:
                if is_plain is not None or number or isinstance(error, Error):
                    raise
                yield from self._with_plain_dicts(request, error)
                return
            self._needs_plain_dict = bool(self._needs_plain_dict)
            yield batch, result

    def _with_plain_dicts(self, request: Request, error: Exception) -> list[Any]:
        """Some compiled libraries take no subclass of dict. That shows in the first call."""
        try:
            batches = self.reader.read(request, self.reader.source.schema)
        except Error:
            raise error from None
        results = [
            (batch, self._result(batch, request, number, is_plain=True))
            for number, batch in enumerate(batches)
        ]
        self._needs_plain_dict = True
        return results

    def _result(
        self, batch: dict[str, Deferred], request: Request, number: int, *, is_plain: bool
    ) -> Any:
        known = batch.keys() if is_plain else self.used
        ready = {name: batch[name].value() for name in batch if name in known}
        rest = {name: Deferred(functools.partial(self._use, batch, name)) for name in batch}
        if len(ready) < len(batch):
            register_as_tree()
        more = () if self._stream is None else (request.rng(number, self._stream),)
        call = call_out_of_turn if self._is_thread_safe else call_in_turn
        if self.is_batched:
            result = call(self._call_with_batch, ready, rest, batch.values(), more)
            return _with_inputs(result, batch, ready, rest)
        start, stop = request.bounds[number : number + 2]
        records = Records(ready, rest, stop - start)
        results = call(self._call_with_records, records, more)
        if not results or not all(type(each) is dict for each in results):
            return results
        columns = self._columns(results, request.indices[start:stop])
        return _with_inputs(records.with_whole_columns(columns), batch, ready, rest)

    def _call_with_batch(
        self,
        ready: dict[str, Any],
        rest: dict[str, Deferred],
        inputs: Iterable[Deferred],
        more: tuple[Any, ...],
    ) -> Any:
        # The function may assign to the dict that it gets, so that is never `ready` itself.
        is_lazy = len(ready) < len(rest)
        result = self._function(LazyBatch(rest | ready) if is_lazy else ready.copy(), *more)
        if isinstance(result, Mapping):
            result = unread(result)
            copy_reused_arrays(result, (each.column for each in inputs))
        return result

    def _call_with_records(self, records: Records, more: tuple[Any, ...]) -> list[Any]:
        results = []
        for row, record in enumerate(records.given()):
            result = self._function(record, *more)
            if isinstance(result, Mapping):
                result = unread(result, row)
                copy_reused_arrays(result, records.values_in(row))
            results.append(result)
        return results

    def _use(self, batch: dict[str, Deferred], name: str) -> Any:
        self.used |= {name}
        return batch[name].value()

    def _columns(self, records: list[dict[str, Any]], indices: Any) -> dict[str, list[Any]]:
        for record, index in zip(records, indices, strict=True):
            if record.keys() != records[0].keys():
                name = min(record.keys() ^ records[0].keys(), key=str)
                raise SchemaError(
                    f"{where(self.reader.source, int(index))}: the map function returns "
                    f"{place(field=name)} for only some records. Return the same fields for all."
                )
        return {name: [record[name] for record in records] for name in records[0]}


def _with_inputs(
    result: Any, batch: dict[str, Deferred], ready: dict[str, Any], rest: dict[str, Deferred]
) -> Any:
    """The result, with the input's own Deferred for each column that was passed on."""
    if not isinstance(result, Mapping):
        return result
    inputs = {id(column): batch[name] for name, column in ready.items()}
    for name, deferred in rest.items():
        inputs[id(deferred)] = batch[name]
        if deferred.is_read:
            inputs[id(deferred.column)] = batch[name]
    return {name: inputs.get(id(column), column) for name, column in result.items()}
