"""The text files beside a PGEN or PLINK 1 file: its samples, and its variants."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ragbag.errors import CorruptFileError, NotFoundError, place
from ragbag.schema.dtypes import Array

FAM_COLUMNS = ["FID", "IID", "PAT", "MAT", "SEX", "PHENO1"]
BIM_COLUMNS = ["CHROM", "ID", "CM", "POS", "ALT", "REF"]
READ_BYTES = 2**24


class People(NamedTuple):
    names: list[str]
    is_male: Array
    is_female: Array


def companion(path: Path, *suffixes: str) -> Path:
    candidates = [path.with_suffix(suffix) for suffix in suffixes]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise NotFoundError(f"{place(path)} needs {place(candidates[0].name)} beside it.")


def read_people(path: Path) -> People:
    """A sample's name is its IID, or FID_IID if families reuse IIDs."""
    try:
        text = path.read_text("utf-8-sig").strip()
    except UnicodeError as error:
        raise CorruptFileError(f"{place(path)}: cannot read it as UTF-8 text ({error}).") from error
    columns = FAM_COLUMNS
    while text.startswith("#"):
        line, _, text = text.partition("\n")
        columns = line[1:].split() if line.startswith(("#FID", "#IID")) else columns
    # One split of the whole text is several times as fast as one for each of a biobank's lines.
    cells, width = text.split(), len(text.partition("\n")[0].split()) or len(columns)
    count = len(cells) // width
    if "IID" not in columns[:width] or len(cells) != width * sum(map(bool, text.splitlines())):
        raise CorruptFileError(f"{place(path)}: every line needs the same columns, with an IID.")

    def column(name: str) -> list[str]:
        return cells[columns.index(name) :: width] if name in columns[:width] else ["0"] * count

    names = column("IID")
    if len(set(names)) < len(names):
        names = [f"{family}_{name}" for family, name in zip(column("FID"), names, strict=True)]
        if len(set(names)) < len(names):
            raise CorruptFileError(f"{place(path)}: two samples have the same FID and IID.")
    sexes = np.array(column("SEX"))
    return People(names, np.isin(sexes, ["1", "M", "m"]), np.isin(sexes, ["2", "F", "f"]))


def read_variants(path: Path) -> Iterator[Any]:
    """Arrow batches of CHROM, POS, REF and ALT, and of FILTER and INFO where the file has them."""
    try:
        with io.BufferedReader(pa.input_stream(str(path))) as file:
            skipped, columns = 0, None
            while (line := file.readline()).startswith(b"#"):
                skipped += 1
                if line.startswith(b"#CHROM"):
                    columns = line[1:].decode().split()
        if not line.strip():
            return
        if columns is None:  # a .bim file, which may leave out the genetic distance
            columns = [name for name in BIM_COLUMNS if name != "CM" or len(line.split()) > 5]
        types = dict.fromkeys(["CHROM", "REF", "ALT"], pa.binary()) | {"POS": pa.int64()}
        types |= {name: pa.binary() for name in ("FILTER", "INFO") if name in columns}
        yield from pyarrow.csv.open_csv(
            str(path),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=READ_BYTES, skip_rows=skipped, column_names=columns
            ),
            pyarrow.csv.ParseOptions(delimiter="\t" if b"\t" in line else " ", quote_char=False),
            pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[]
            ),
        )
    except (pa.ArrowException, UnicodeError, OSError) as error:
        raise CorruptFileError(
            f"{place(path)}: cannot read it as PLINK's table of variants ({str(error)[:200]!r})."
        ) from error
