"""Reading Arrow files where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ragbag.errors import SchemaError, UsageError, place
from ragbag.formats.arrow.chains import ShardMaker, gathered_field
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.foreign import foreign_contents
from ragbag.formats.arrow.plan import ArrowPlan
from ragbag.formats.arrow.seal import damage_in, sealed_contents
from ragbag.formats.decode import Reading, reading
from ragbag.formats.files import FileSource, Plan, ReadOptions, in_parallel
from ragbag.progress import Progress
from ragbag.schema import Field
from ragbag.schema.fields import Nothing
from ragbag.schema.merge import cannot_read_as, disagreement, unknown_field, widen
from ragbag.storage.files import File


class ArrowSource(FileSource):
    format = "arrow"

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        if options.raw:
            raise UsageError(f"{place(files[0].name)}: raw=True is for TFRecord files.")
        super().__init__(files, options)
        self._contents = _open_all(self.files)
        # Files with the very same columns need only be looked at once.
        pairs = list(zip(self.files, self._contents, strict=True))
        self._distinct = list({id(c.columns): (f.name, c) for f, c in reversed(pairs)}.values())[
            ::-1
        ]
        names = dict.fromkeys(name for _, contents in self._distinct for name in contents.columns)
        wanted = options.fields or names
        readings = {name: self._reading(name, field, names) for name, field in wanted.items()}
        self._chain_numbers = {name: number for number, name in enumerate(readings)}
        self.plan = ArrowPlan(readings, list(self._chain_numbers.values()))
        maker = ShardMaker({name: each.gathered for name, each in readings.items()})
        for contents in self._contents:
            self.add(maker.shard(contents))
        self.probe()

    def _reading(self, name: str, wanted: Field | None, known: dict[str, Any]) -> Reading:
        stored: Field = Nothing()
        for file, contents in self._distinct:
            column = contents.columns.get(name)
            if column is None:
                if (wanted is None or wanted.default is None) and (
                    contents.rows.any() or name not in known
                ):
                    raise unknown_field(name, contents.columns, file)
            elif column.field is None:
                raise SchemaError(
                    f"{place(file, field=name)}: ragbag cannot read Arrow's {column.type_name!r}. "
                    "Leave the column out with fields=, or cast it with pyarrow."
                )
            elif column.field != Nothing():
                wider = column.field if stored == Nothing() else widen(stored, column.field)
                if wider is None:
                    raise disagreement(file, name, column.field, stored)
                stored = wider
        field = wanted or (stored.storage if stored == Nothing() else stored)
        gathered = gathered_field(stored, field)
        if gathered is None or getattr(gathered, "shape_feature", None):
            raise cannot_read_as(self.files[0].name, name, stored, field)
        return reading(field.replace(steps=stored.steps or field.steps), gathered)

    def make_plan(self, names: Sequence[str]) -> Plan:
        readings = {name: self.plan.readings[name] for name in names}
        return ArrowPlan(readings, [self._chain_numbers[name] for name in names])

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: value for each in self._contents for key, value in each.metadata.items()}

    def describe(self) -> list[dict[str, Any]]:
        return [
            facts
            | {
                "checksums": bool(contents.sums),
                "compression": {
                    n: c.compression for n, c in contents.columns.items() if c.compression
                }
                or None,
            }
            for facts, contents in zip(super().describe(), self._contents, strict=True)
        ]

    def verify(self) -> Iterator[str]:
        is_sound = True
        for file, contents in zip(self.files, self._contents, strict=True):
            for message in damage_in(contents, file.name) if contents.sums else ():
                is_sound = False
                yield message
        if is_sound:
            yield from super().verify()


def _open_all(files: list[File]) -> list[Contents]:
    mapped = [file.map() for file in files]
    sealed = [sealed_contents(data, file.name) for data, file in zip(mapped, files, strict=True)]
    others = [number for number, contents in enumerate(sealed) if contents is None]
    with Progress("decoding", sum(files[number].size for number in others)) as progress:

        def open_foreign(number: int) -> Contents:
            contents = foreign_contents(mapped[number], files[number], progress)
            progress.advance(files[number].size)
            return contents

        opened = in_parallel(open_foreign, others)
        return [contents or next(opened) for contents in sealed]
