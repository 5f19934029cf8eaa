"""What every encoder does."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from ragbag.errors import BadValueError, SchemaError
from ragbag.schema import Field

ROW_BYTES = 8
MISSING = "the value is missing. Give it, or declare the field a default=."


class Encoder(abc.ABC):
    def __init__(self, field: Field, *, declared: bool) -> None:
        self.field, self.declared = field, declared

    @abc.abstractmethod
    def add(self, value: Any) -> int:
        """Check and copy one value. Returns about how many bytes it takes."""

    @abc.abstractmethod
    def truncate(self, count: int) -> None:
        """Forget all but the first `count` values."""

    @abc.abstractmethod
    def take(self) -> tuple[Any, Field]:
        """The values added since the last call, and the narrowest field that they allow."""

    def convert(self, column: Any) -> tuple[Any, Field]:
        """`take` for a whole column. The result may share memory with it."""
        for row, value in enumerate(column):
            try:
                self.add(value)
            except SchemaError as error:
                raise BadValueError(str(error), row) from None
        return self.take()

    def _default(self) -> Any:
        if self.field.default is None:
            raise BadValueError(MISSING)
        return self.field.default

    def _wrong_type(self, found: object) -> BadValueError:
        source = "declared" if self.declared else "earlier records have"
        return BadValueError(
            f"{source} {self.field}, but found {found}. Convert the value, or declare the type "
            "that you want in fields=."
        )


class RunningTotal:
    """The total of a list that is often cut back. What an earlier cut kept is not added again."""

    def __init__(self, measure: Callable[[Any], int]) -> None:
        self._measure = measure
        self._values: list[Any] = []
        self._count = self._total = 0

    def of(self, values: list[Any]) -> int:
        if values is not self._values or len(values) < self._count:
            self._values, self._count, self._total = values, 0, 0
        self._total += sum(map(self._measure, values[self._count :]))
        self._count = len(values)
        return self._total
