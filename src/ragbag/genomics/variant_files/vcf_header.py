"""The header of a VCF or BCF file, and a BCF record's INFO, whose keys the header defines."""

from __future__ import annotations

import codecs
import collections
import re
import struct
from typing import NamedTuple

import numpy as np

from ragbag.genomics.kernels.bcf_records import CHARACTER, FLOAT, INT8, INT16, INT32, LONG_COUNT
from ragbag.genomics.variant_files.bgzf import BlockFile
from ragbag.genomics.variant_files.forms import INFO_KEYS

MAX_HEADER_BYTES = 2**30
FIXED_COLUMNS = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]

_BCF_START = b"BCF\x02"
_BCF_TEXT_AT = 9
_COLUMNS_LINE = re.compile(rb"^#CHROM.*\n", re.MULTILINE)
_RECORD_LINE = re.compile(rb"\n[^#\r\n]")
_DEFINITION = re.compile(r"^##(contig|FILTER|INFO|FORMAT)=<(.*)>\s*$", re.MULTILINE)
_ATTRIBUTE = re.compile(r'\s*([^=,]+)=("(?:[^"\\]|\\.)*"|[^,]*),?')
_DTYPES = {0: "u1", INT8: "i1", INT16: "<i2", INT32: "<i4", FLOAT: "<f4", CHARACTER: "u1"}
_RESERVED_INTEGERS = 8
"""The lowest values of each width stand for a missing value, the end of a vector and the like."""


class Header(NamedTuple):
    is_bcf: bool
    size: int
    samples: list[str]
    contigs: dict[int, str]
    keys: dict[str, int]
    """The numbers by which a BCF's records name contigs, and fields and filters."""


def read_header(file: BlockFile) -> Header:
    """Raises ValueError, which says what is wrong with it."""
    data, searched = bytearray(), 0
    for _, piece in file.read():
        data += piece
        if data.startswith(codecs.BOM_UTF8):
            raise ValueError("it starts with a byte order mark: save it as UTF-8 without one")
        if data.startswith(_BCF_START):
            size = _BCF_TEXT_AT + int.from_bytes(data[_BCF_TEXT_AT - 4 : _BCF_TEXT_AT], "little")
            if len(data) >= size:
                return _parse(bytes(data[_BCF_TEXT_AT:size]).rstrip(b"\0"), size, is_bcf=True)
        elif b"\n" in piece:
            if line := _COLUMNS_LINE.search(data, searched):
                return _parse(bytes(data[: line.end()]), line.end(), is_bcf=False)
            if _RECORD_LINE.search(data, max(searched - 1, 0)):
                break
            searched = data.rfind(b"\n") + 1
        if not data.startswith((b"#", _BCF_START)) or len(data) > MAX_HEADER_BYTES:
            break
    return _parse(bytes(data), len(data), is_bcf=False)


def _parse(data: bytes, size: int, *, is_bcf: bool) -> Header:
    definitions, _, line = data.rstrip().rpartition(b"\n")
    if not line.startswith(b"#CHROM"):
        raise ValueError("it has no header that ends with a #CHROM line")
    columns = line.decode().split("\t")
    if columns[:8] != FIXED_COLUMNS[:8] or columns[8:9] not in ([], FIXED_COLUMNS[8:]):
        raise ValueError("its #CHROM line does not name the usual columns, with tabs between them")
    samples = columns[len(FIXED_COLUMNS) :]
    if len(set(samples)) < len(samples):
        twice = collections.Counter(samples).most_common(1)[0][0]
        raise ValueError(f"it has two samples named {twice!r}")
    contigs: dict[str, int] = {}
    keys = {"PASS": 0}
    for kind, text in _DEFINITION.findall(definitions.decode(errors="replace") if is_bcf else ""):
        attributes, known = dict(_ATTRIBUTE.findall(text)), contigs if kind == "contig" else keys
        known.setdefault(attributes.get("ID", ""), int(attributes.get("IDX", len(known))))
    return Header(is_bcf, size, samples, {number: name for name, number in contigs.items()}, keys)


def bcf_info(keys: dict[str, int], info: bytes) -> dict[str, list[str]]:
    """The fields that bear on symbolic alleles, as a VCF would write them."""
    wanted = {str(keys[name]): name for name in INFO_KEYS if name in keys}
    found, at = {}, 0
    while at < len(info):
        (key,), at = _typed(info, at)
        values, at = _typed(info, at)
        if key in wanted:
            found[wanted[key]] = values
    return found


def _typed(data: bytes, at: int) -> tuple[list[str], int]:
    (descriptor,) = struct.unpack_from("B", data, at)
    count, kind = divmod(descriptor, 16)
    at += 1
    if count == LONG_COUNT:
        (text,), at = _typed(data, at)
        count = int(text)
    values = np.frombuffer(data, _DTYPES[kind], max(count, 0) if kind else 0, at)
    at += values.nbytes
    if kind == CHARACTER:
        return values.tobytes().rstrip(b"\0").decode(errors="replace").split(","), at
    least = np.iinfo(values.dtype).min + _RESERVED_INTEGERS if kind != FLOAT else -np.inf
    return [str(value) if value >= least else "." for value in values.tolist()], at
