"""The options that say which data to read and how, which every command shares."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from ragbag.dataset.dataset import Dataset
from ragbag.dataset.open import open_with
from ragbag.errors import CorruptFileError, Error, SchemaError, UndeclaredError, UsageError, place
from ragbag.reader.backend import ReadOptions
from ragbag.schema import Bytes, Field, List, Tensor, Text
from ragbag.schema.merge import Declared, parse_fields, unknown_field
from ragbag.schema.notation import parse_field

_LIKE_A_TYPE = re.compile(r":.*[\[(<]|:\s*(?:[a-z]+(?:8|16|32|64)|u?int|float|str|string)$")
"""Such an ending is more likely a mistyped type than part of a name."""

TEXT_OPTIONS = ("username", "password", "passphrase", "key", "secret", "profile", "project")
"""Storage options that stay text even if they look like numbers."""


def _option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Reading")


Paths: TypeAlias = Annotated[
    list[str], typer.Argument(metavar="PATH", help="Files, folders, globs or URLs.")
]
Fields: TypeAlias = Annotated[
    list[str] | None,
    _option(
        "--field",
        "-f",
        metavar="NAME[:TYPE]",
        help="Declare a field, as in `x:float16[10]`. A bare name selects: then only the fields "
        "that are named are read. Repeat it for each field.",
    ),
]
Only: TypeAlias = Annotated[
    bool, _option("--only", help="Read only the named fields, even if all of them have a type.")
]
Defaults: TypeAlias = Annotated[
    list[str] | None,
    _option("--default", metavar="NAME=VALUE", help="What to give where a value is missing."),
]
Raw: TypeAlias = Annotated[bool, _option("--raw", help="Read TFRecord payloads as bytes.")]
Split: TypeAlias = Annotated[
    str | None, _option("--split", metavar="NAME", help="The split of a dataset that has several.")
]
Config: TypeAlias = Annotated[
    str | None, _option("--config", metavar="NAME", help="The config of a Hugging Face dataset.")
]
Storage: TypeAlias = Annotated[
    list[str] | None,
    _option("--storage-option", metavar="KEY=VALUE", help="An fsspec option, such as `anon=true`."),
]
Index: TypeAlias = Annotated[
    str | None,
    _option("--index", metavar="PATH", help="A path or URL for an index that machines share."),
]
Plugins: TypeAlias = Annotated[
    list[str] | None,
    _option("--plugin", metavar="MODULE", help="Import a module that registers an `rb.Format`."),
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclasses.dataclass(frozen=True)
class Opener:
    """The shared options, as they were typed."""

    paths: Paths
    fields: Fields = None
    only: Only = False
    defaults: Defaults = None
    raw: Raw = False
    split: Split = None
    config: Config = None
    storage: Storage = None
    index: Index = None
    plugins: Plugins = None
    skip_corrupt: bool = False
    """Not a shared option: the commands that want it set it."""

    def open(self, *, refuse_nulls: bool = False) -> Dataset:
        """Nulls that have no default are no reason not to describe or check the data."""
        return self._open(self.declared(), refuse_nulls=refuse_nulls)

    def open_or_raw(self) -> tuple[Dataset, str | None]:
        """If the payloads are not Examples, open them as raw records, and say why."""
        try:
            return self.open(), None
        except SchemaError as error:
            if self.fields or self.defaults or self.raw:
                raise
            try:
                return dataclasses.replace(self, raw=True).open(), str(error)
            except CorruptFileError:
                raise
            except Error:
                raise error from None

    def declared(self) -> Declared | None:
        """The `fields=` argument. Declaring one field does not drop the others, unless asked."""
        given = list(map(parse_field_option, self.fields or ()))
        declared: Declared = dict.fromkeys(name for name, _ in given)
        for name, field in given:
            if field and declared[name] not in (None, field):
                raise UsageError(f"--field gives {name!r} two types. Keep one.")
            declared[name] = field or declared[name]
        defaults = dict(_pairs("--default", self.defaults))
        if not declared and not defaults:
            return None
        # With --raw there is one field, and a declaration also names it.
        if not (declared and (self.only or self.raw or not all(field for _, field in given))):
            declared = dict.fromkeys(self._stored_names(declared)) | declared
        for name in defaults.keys() - declared.keys():
            raise unknown_field(name, declared)
        untyped = [name for name in defaults if declared[name] is None]
        types = declared | (self._open(dict.fromkeys(untyped)).schema if untyped else {})
        return declared | {n: _with_default(n, types[n], text) for n, text in defaults.items()}

    def _stored_names(self, declared: Declared) -> list[str]:
        try:
            return list(self._open(None).schema)
        except UndeclaredError:
            if not declared:
                raise
            return []
        except SchemaError as error:
            if not declared:
                raise
            raise SchemaError(
                f"{error} --field adds to the fields as they are stored, which cannot all be read "
                "here. Name each field that you want, and add --only."
            ) from None

    def _open(self, fields: Declared | None, *, refuse_nulls: bool = False) -> Dataset:
        for name in self.plugins or ():
            _import_plugin(name)
        path = self.paths[0] if len(self.paths) == 1 else self.paths
        options = ReadOptions(parse_fields(fields), self.raw, self.skip_corrupt, refuse_nulls)
        storage = parse_storage_options(self.storage)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "skipped")  # the commands list every place themselves
            return open_with(path, options, self.split, self.config, storage, self.index)


def _import_plugin(name: str) -> None:
    """`name` is a module's name or path. As with `python -m`, the working folder is searched."""
    folder, module = os.path.split(name.removesuffix(".py"))
    remedy = "Give the name or the path of a module."
    if not module.partition(".")[0]:
        raise UsageError(f"--plugin {name!r} names no module. {remedy}")
    sys.path.append(folder)
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"--plugin {name!r}: {error}. {remedy}") from None
    finally:
        sys.path.pop()
    path = Path(folder, f"{module}.py")
    if path.exists() and not path.samefile(getattr(found, "__file__", None) or os.devnull):
        raise UsageError(f"--plugin {name!r}: Python has another module of this name. Rename it.")


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `Opener` in place of a command's first parameter, `opener`."""
    shared = dict(inspect.signature(Opener, eval_str=True).parameters)
    del shared["skip_corrupt"]
    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Opener(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def parse_field_option(text: str) -> tuple[str, Field | None]:
    """Split `NAME[:TYPE]`. Names may hold colons; a last colon marks all before it as the name."""
    if text.endswith(":"):
        return text[:-1], None
    problem = None
    for colon in [position for position, letter in enumerate(text) if letter == ":"]:
        try:
            return text[:colon], parse_field(text[colon + 1 :])
        except SchemaError as error:
            problem = error
    if problem and _LIKE_A_TYPE.search(text):
        raise UsageError(
            f"--field {text!r}: {problem} If all of it is a name, end it with a colon."
        )
    return text, None


def parse_storage_options(texts: Sequence[str] | None) -> dict[str, Any] | None:
    options = {}
    for name, text in _pairs("A storage option", texts):
        value = _json_or_text(text)
        options[name] = value if name not in TEXT_OPTIONS or isinstance(value, str | None) else text
    return options or None


def _pairs(option: str, texts: Sequence[str] | None) -> list[tuple[str, str]]:
    parts = [text.partition("=") for text in texts or ()]
    if not all(equals for _, equals, _ in parts):  # the text is not shown: it may be a secret
        raise UsageError(f"{option} takes a name and a value, joined by '='.")
    return [(name, value) for name, _, value in parts]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "nan": "NaN"}.get(text, text))
    except ValueError:
        return text


def _with_default(name: str, field: Field | None, text: str) -> Field:
    assert field is not None
    if isinstance(field, List) and text != "[]":  # a list's own default can only be the empty list
        return field.replace(item=_with_default(name, field.item, text))
    value: Any = text.encode(errors="surrogateescape") if isinstance(field, Bytes) else text
    try:
        if not isinstance(field, Bytes | Text):
            value = _json_or_text(text)
        if isinstance(field, Tensor) and not isinstance(value, int | list):
            value = float(text)  # JSON has no .5 or inf, and its null is no default
        return field.replace(default=value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{place(field=name)}: {text!r} is no default for {field}.") from error
