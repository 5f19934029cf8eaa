"""The tables and columns of pandas, Polars, pyarrow and others, taken in bulk.

pyarrow is imported only once such an object has been given.
"""

from __future__ import annotations

import collections
import re
import sys
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.errors import SchemaError, place
from ragbag.schema import Field

STREAM, ARRAY = "__arrow_c_stream__", "__arrow_c_array__"
_TIME_UNIT = re.compile(r"(?:\[|time_unit=')(day|s|ms|us|ns)\b")


def is_series(value: Any) -> bool:
    """Whether it is one column. Arrow's protocols serve columns and tables alike."""
    kind = type(value)
    has_one_type = hasattr(kind, "dtype") or hasattr(kind, "type")
    is_arrow = (
        hasattr(kind, STREAM) or hasattr(kind, ARRAY) or is_pandas_object(value, "Series", "Index")
    )
    return is_arrow and has_one_type and not hasattr(kind, "columns")


def is_frame(value: Any) -> bool:
    return is_pandas_object(value, "DataFrame") or (
        hasattr(type(value), STREAM) and not is_series(value)
    )


def is_pandas_object(value: Any, *class_names: str) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas) and isinstance(value, tuple(getattr(pandas, name) for name in class_names))


def columns_of_frame(frame: Any) -> Batch:
    """Each column by name, as its own library has it.

    pandas is not asked for Arrow, as pyarrow would refuse its arrays of several axes and give all
    its dicts the same keys.
    """
    if is_pandas_object(frame, "DataFrame"):
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        named = [(name, frame.index.get_level_values(name)) for name in levels] + [*frame.items()]
        return _by_name([(str(name), column) for name, column in named])
    import pyarrow as pa

    from ragbag.writing.arrow_columns import columns_of_table, reader_of

    is_table = isinstance(frame, pa.Table | pa.RecordBatch)
    table = frame if is_table else reader_of(frame).read_all()
    return _by_name(columns_of_table(table))


def _by_name(columns: list[tuple[str, Any]]) -> Batch:
    for name, count in collections.Counter(name for name, _ in columns).items():
        if count > 1:
            raise SchemaError(f"{place(field=name)}: {count} columns have this name. Rename them.")
    return dict(columns)


def time_unit_of(series: Any) -> str | None:
    """As pyarrow, pandas and Polars print it in the column's type."""
    found = _TIME_UNIT.search(str(series.type if hasattr(type(series), "type") else series.dtype))
    return found[1] if found else None


def column_of_series(series: Any, declared: Field | None) -> Any:
    """A flat column or, where only an encoder can judge the values, a list of them."""
    is_pandas = is_pandas_object(series, "Series", "Index")
    if is_pandas and series.dtype == object:
        return _objects_of(series)
    is_numpy = is_pandas and isinstance(series.dtype, np.dtype) and series.dtype.kind not in "Mm"
    if is_numpy and (declared is None or declared.default is None):
        return series.to_numpy()
    import pyarrow as pa

    from ragbag.writing.arrow_columns import column_of_array

    return column_of_array(pa.array(series) if is_pandas else series, declared)


def _objects_of(series: Any) -> list[Any]:
    """Among objects other than floats, pandas has NaN, NA and NaT for what is missing."""
    values, is_missing = series.to_numpy(), np.asarray(series.isna())
    has_floats = not is_missing.all() and isinstance(values[is_missing.argmin()], float)
    return list(values if has_floats else np.where(is_missing, None, values))
