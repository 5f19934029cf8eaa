"""Reading Arrow files where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ragbag.errors import Error, SchemaError, UsageError, place
from ragbag.formats.arrow.chains import ArrowShard, ShardMaker, gathered_field
from ragbag.formats.arrow.columns import Column
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.extents import extents_of
from ragbag.formats.arrow.foreign import validate
from ragbag.formats.arrow.plan import ArrowPlan
from ragbag.formats.arrow.seal import damage_in
from ragbag.formats.arrow.summary import columns_in, contents_of, look_at, sound_files, summary_of
from ragbag.formats.decode import Reading, reading
from ragbag.formats.file_set import ReadOptions
from ragbag.formats.files import FileSource
from ragbag.formats.plan import Plan
from ragbag.formats.shard import Shard, Unseen
from ragbag.progress import Progress
from ragbag.schema import Field
from ragbag.schema.fields import Nothing
from ragbag.schema.merge import Declared, cannot_read_as, disagreement, unknown_field, widen
from ragbag.storage.files import File, Summary


class ArrowSource(FileSource):
    format = "arrow"
    skips_records = False

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        if options.raw:
            raise UsageError(f"{place(files[0].name)}: raw=True is for TFRecord files.")
        files, problems = sound_files(files) if options.skip_corrupt else (files, [])
        super().__init__(files, options)
        self.skipped += problems
        found = look_at(self.files, self.must_wait, options.fields)
        self._notes = list(map(_notes, found))
        self._columns = [columns_in(each) for each in found]
        # Files with the very same columns need only be looked at once.
        self._distinct: dict[int, tuple[str, dict[str, Column], bool]] = {}
        for file, each, columns in zip(files, found, self._columns, strict=True):
            if not self._distinct.get(id(columns), (False,))[-1]:
                has_rows = bool(each.count if isinstance(each, Summary) else each.rows.any())
                self._distinct[id(columns)] = file.name, columns, has_rows
        names = dict.fromkeys(name for _, columns, _ in self._distinct.values() for name in columns)
        wanted = options.fields or names
        readings = self._readings(wanted, names)
        self._chain_numbers = {name: number for number, name in enumerate(readings)}
        self.plan = ArrowPlan(readings, list(self._chain_numbers.values()))
        self._maker = ShardMaker({name: each.gathered for name, each in readings.items()})
        for each in found:
            if isinstance(each, Summary):
                self.add_summary(each, is_converted=bool(each.facts["is_decoded"]))
            else:
                self.add(self._maker.shard(each))
        self.probe()

    @classmethod
    def summarise(cls, file: File, options: ReadOptions, progress: Progress) -> Summary:
        return summary_of(*contents_of(file, progress))

    def load(self, number: int, file: File) -> Shard:
        contents, _ = contents_of(file, Unseen(), self.options.fields)
        # The kernels trust that a file's columns are those that the plan was made for.
        known, names = self._columns[number], self.plan.names
        if _fields(contents.columns, names) != _fields(known, names):
            raise file.changed()
        return self._maker.shard(contents)

    def extents(self, shard: Shard, first: int, stop: int) -> list[tuple[int, int]]:
        assert isinstance(shard, ArrowShard)
        return extents_of(shard.contents, self.plan.names, first, stop)

    def _readings(self, wanted: Declared, known: dict[str, Any]) -> dict[str, Reading]:
        """Fields that are stored alike, and wanted alike, share a Reading."""
        shared: dict[tuple[Any, ...], Reading] = {}
        readings, distinct = {}, [columns for _, columns, _ in self._distinct.values()]
        for name, field in wanted.items():
            stored = [columns.get(name) for columns in distinct]
            kind = (
                id(field),
                *[(id(each.field), each.type_name) if each else name for each in stored],
            )
            if kind not in shared:
                shared[kind] = self._reading(name, field, known)
            readings[name] = shared[kind]
        return readings

    def _reading(self, name: str, wanted: Field | None, known: dict[str, Any]) -> Reading:
        stored: Field = Nothing()
        units: dict[str, str] = {}
        for file, columns, has_rows in self._distinct.values():
            column = columns.get(name)
            if column is None:
                if (wanted is None or wanted.default is None) and (has_rows or name not in known):
                    raise unknown_field(name, columns, file)
            elif column.field is None:
                raise SchemaError(
                    f"{place(file, field=name)}: ragbag cannot read Arrow's {column.type_name!r}. "
                    "Leave the column out with fields=, or cast it with pyarrow."
                )
            elif column.field != Nothing():
                wider = column.field if stored == Nothing() else widen(stored, column.field)
                if wider is None:
                    raise disagreement(file, name, column.field, stored)
                is_time = "[" in column.type_name  # whose unit the field does not show
                if is_time and units.setdefault(name, column.type_name) != column.type_name:
                    raise disagreement(file, name, column.type_name, units[name])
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
        own = {key: value for each in self._notes for key, value in each["metadata"].items()}
        return own | super().metadata

    def describe(self) -> list[dict[str, Any]]:
        return [
            facts
            | {
                "checksums": notes["checksums"],
                "compression": {n: c.compression for n, c in columns.items() if c.compression}
                or None,
            }
            for facts, notes, columns in zip(
                super().describe(), self._notes, self._columns, strict=True
            )
        ]

    def verify(self) -> Iterator[str]:
        # File by file, so that each passes through the cache once.
        for number, file in enumerate(self.files):
            try:
                shard = self.shard(number)
            except Error as error:
                yield str(error)
                continue
            assert isinstance(shard, ArrowShard)
            if shard.contents.sums:
                yield from list(damage_in(shard.contents, file.name)) or self.read_through(number)
                continue
            try:
                validate(file)
            except Error as error:
                yield from list(self.read_through(number)) or [str(error)]  # which names records
            else:
                # A null is no damage, so values are read only to check declarations.
                is_declared = any((self.options.fields or {}).values())
                yield from self.read_through(number) if is_declared else ()


def _notes(found: Contents | Summary) -> dict[str, Any]:
    if isinstance(found, Summary):
        return {"metadata": dict(found.facts["metadata"]), "checksums": found.facts["checksums"]}
    return {"metadata": found.metadata, "checksums": bool(found.sums)}


def _fields(columns: dict[str, Column], names: list[str]) -> dict[str, Field | None]:
    return {name: columns[name].field for name in names if name in columns}
