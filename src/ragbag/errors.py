"""The errors that ragbag raises. Each says where it happened and what to do."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TypeVar

from ragbag.credentials import without_credentials

Value = TypeVar("Value")
Result = TypeVar("Result")

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
IS_LFS_POINTER = (
    "is a Git LFS pointer, and not the data that it stands for. Install git-lfs, and run "
    "`git lfs pull` in that repository."
)


class Error(Exception):
    """The base of every error that ragbag raises on purpose.

    Examples:
        >>> try:
        ...     rb.open("absent.arrow")
        ... except rb.Error as error:
        ...     print("absent.arrow" in str(error))
        True
    """


class SchemaError(Error, ValueError):
    """A value does not fit its field, or fields do not fit the data.

    Examples:
        >>> try:
        ...     rb.write("a.arrow", [{"n": 300}], {"n": rb.Tensor("uint8")})
        ... except rb.SchemaError as error:
        ...     print("field 'n'" in str(error))
        True
    """


class UndeclaredError(SchemaError):
    """A file names no fields of its own, so it can only be opened with declared ones."""


class CorruptFileError(Error):
    """A file is damaged, cut short or unfinished.

    Examples:
        >>> _ = Path("cut.parquet").write_bytes(b"PAR1 and no more")
        >>> try:
        ...     rb.open("cut.parquet")
        ... except rb.CorruptFileError as error:
        ...     print("cut.parquet" in str(error))
        True
    """


class UsageError(Error, ValueError):
    """An argument, or a combination of them, cannot work."""


class LimitError(Error, ValueError):
    """The input is past one of the limits in `ragbag.limits`."""


class NotFoundError(Error, FileNotFoundError):
    """There is no data at a path."""


class ExistsError(Error, FileExistsError):
    """A write would replace data, and was not asked to."""


class MissingExtraError(Error, ImportError):
    """A feature needs a library that is not installed."""


class BadValueError(SchemaError):
    """One value among several is wrong. Whoever knows where `row` came from adds the place."""

    def __init__(self, problem: str, row: int = 0, column: int = 0) -> None:
        super().__init__(problem)
        self.row = row
        self.column = column


class UndecodableError(BadValueError):
    """A picture or a sound cannot be decoded, whatever options it is declared with."""


class MisfitError(BadValueError):
    """A record does not fit the place that padding, packing or a budget gives it."""


def for_each_row(function: Callable[[Value], Result], values: Iterable[Value]) -> list[Result]:
    """`function` of each value. A BadValueError is given the row of the value that raised it."""
    results: list[Result] = []
    try:
        for value in values:
            results.append(function(value))
    except BadValueError as error:
        error.row = len(results)
        raise
    return results


def place(file: object = None, record: int | None = None, field: str | None = None) -> str:
    """Say where something happened.

    Names are quoted, so that control characters stay text, and a URL loses its credentials.
    """
    parts = [] if file is None else [repr(without_credentials(str(file)))]
    if record is not None:
        parts.append(f"record {record}")
    if field is not None:
        parts.append(f"field {field!r}")
    return ", ".join(parts)


def quoted(error: BaseException) -> str:
    """Another library's error, for a message. A UnicodeError's own `repr` has the whole input."""
    return f"{type(error).__name__}: {repr(str(error))[1:-1]}"


def how_to_install(extra: str) -> str:
    return f'In your clone of ragbag, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {module}, which is not installed. {how_to_install(extra)}"
        ) from error
