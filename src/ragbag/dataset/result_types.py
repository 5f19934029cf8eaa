"""The types of a map's results. Only its function knows them, so it is run on samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.batch.columns import field_of
from ragbag.batch.pad import Pad, PadArgument, rule_for
from ragbag.batch.ragged import Ragged
from ragbag.dataset.calls import Calls
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.results import (
    as_column,
    as_dense,
    column_of_values,
    has_lists,
    record_shape_of,
    with_record_shape,
)
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Schema, Shape, Tensor
from ragbag.source import Request

RECORDS_FOR_FIELDS, RECORDS_FOR_SHAPES = 2, 64


class ResultTypes:
    """Each sample is taken when it is first needed, and serves all the forms of one map."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._source = calls, calls.reader.source
        self._fields: Schema | None = None
        self._changed: set[str] = set()
        """The results that do not have the type of the stored field of their name."""
        self._shapes: dict[str, Shape] | None = None
        self._dtypes: dict[str, Any] = {}

    def fields(self) -> Schema:
        if self._fields is None and not (len(self._source) or self._calls.is_batched):
            self._fields = {name: field.delivered for name, field in self._source.schema.items()}
        if self._fields is None:
            indices = np.arange(min(len(self._source), RECORDS_FOR_FIELDS))
            request = Request.for_batch(indices).replace(encoded=True)
            results = self._calls.batches(request)[0]
            self._fields = {n: self._field_of(n, column, request) for n, column in results.items()}
        return self._fields

    def guessed_fields(self) -> set[str]:
        names, passed_on = self.fields(), self._calls.passed_on
        before = self._source.facts.guessed_fields()
        return self._changed.union(name for name in names if passed_on.get(name, name) in before)

    def _field_of(self, name: str, column: Any, request: Request) -> Field:
        calls, before = self._calls, self._source.schema
        if type(column) is Deferred and (field := before.get(calls.passed_on[name])):
            may_change = calls.is_random and calls.passed_on[name] in calls.used
            return field if column.has_stored_form() and not may_change else field.delivered
        found = field_of(self.column(name, value_of(column), False))
        if name in calls.used and name in before:
            given = calls.reader.read(request, [name])[0][name].value()
            if found == field_of(given):
                return before[name].delivered
        self._changed.add(name)
        return found

    def column(self, name: str, result: Any, pad: PadArgument) -> Any:
        """A result as a column of the same form in every batch."""
        if type(result) is Deferred:
            column, before = result.value(), self._calls.passed_on[name]
            is_array = has_lists(column) and isinstance(self._source.schema.get(before), Tensor)
            return column_of_values(name, column) if is_array else column
        column = self._as_column(name, result)
        if not isinstance(column, Ragged):
            return column
        if has_lists(result) and not len(column.values):  # empty lists do not show their type
            if name not in self._sampled_shapes():
                return result
            column = column.with_values(column.values.astype(self._dtypes[name]))
        shape = (None,) if self._calls.is_batched else self._sampled_shapes().get(name, (None,))
        if (dense := as_dense(column, shape)) is not None:
            return dense
        # One batch cannot show which of several axes vary, unless they are those that it had.
        if len(column.record_shape) < 2 or column.record_shape == self._shape_before(name):
            return column
        return self._with_known_axes(name, column, rule_for(name, pad))

    def _as_column(self, name: str, result: Any) -> Any:
        return (as_column if self._calls.is_batched else column_of_values)(name, result)

    def _shape_before(self, name: str) -> Shape | None:
        field = self._source.schema.get(name)
        return getattr(field and field.delivered, "shape", None)

    def _with_known_axes(self, name: str, column: Ragged, rule: Pad) -> Ragged:
        shape = self._sampled_shapes().get(name, ())
        if len(shape) != len(column.record_shape):
            return column
        if None in shape:
            return with_record_shape(column, shape)
        if column.record_shape.count(None) > 1 and (rule.length is not None or rule.multiple > 1):
            raise SchemaError(
                f"{place(field=name)}: the map function gives the shape {shape} in every sampled "
                f"record, so it is not known which axis {rule} is for. Return "
                "rb.Ragged.from_arrays(arrays, record_shape), with None for that axis."
            )
        return column

    def _sampled_shapes(self) -> dict[str, Shape]:
        """Each ragged result's shape, with None for the axes that are seen or known to vary."""
        if self._shapes is None:
            count, placement = len(self._source), self._source.facts.placement()
            is_fetched = placement is not None and placement.room is not None
            stop = min(count, RECORDS_FOR_SHAPES) if is_fetched else count
            sample = np.unique(np.linspace(0, stop, RECORDS_FOR_SHAPES, False, dtype=np.int64))
            shapes = {}
            for name, result in self._calls.batches(Request.for_batch(sample[:count]))[0].items():
                if isinstance(result, Ragged):
                    shapes[name] = result.record_shape
                elif isinstance(column := self._as_column(name, result), Ragged):
                    is_list = isinstance(result[0], list)  # a tokenizer's vary, though cut alike
                    found = record_shape_of(column, self._shape_before(name))
                    shapes[name] = (None,) if is_list else found
                    self._dtypes[name] = column.dtype
            self._shapes = shapes
        return self._shapes
