"""The manifest and the seal, which make ragbag's own files checked and quick to open.

A last batch of no rows carries the block sums and a manifest of every buffer in its metadata. The
seal, in the footer's metadata, says where the manifest lies. `docs/formats.md` has the layout.
"""

from __future__ import annotations

import base64
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.errors import CorruptFileError, Error, place
from ragbag.formats.arrow.columns import CODECS, ArrowColumn, columns_of
from ragbag.formats.arrow.contents import DATA, LENGTH, NODE_WORDS, SIZE, VALIDITY, Contents
from ragbag.formats.arrow.kernels.checksums import BLOCK_BYTES, SUM_BYTES, write_sums
from ragbag.formats.arrow.types import arrow_field
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import address_of
from ragbag.schema import Schema
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.notation import format_schema, parse_field

MAGIC = b"ARROW1"
TRAILER_BYTES = 4 + len(MAGIC)  # the footer's size, then the magic again
REMEDY = "Fetch or write the file again."

# Either word alone marks a sealed file, so that a damaged seal cannot pass for no seal.
SEAL_KEY, SEAL_WORD = b"ragbag.seal", b"ragbag-checked:"
MANIFEST_KEY, SUMS_KEY = b"ragbag.manifest", b"ragbag.sums"
_SEAL = re.compile(SEAL_WORD + rb"([0-9a-f]{16})([0-9a-f]{16})([0-9a-f]{8})([0-9a-f]{8})")
# What each version of the manifest keeps of a node. Only a file with nulls needs version 2.
_STORED_WORDS = {1: [LENGTH, DATA, SIZE], 2: [LENGTH, DATA, SIZE, VALIDITY]}


def format_seal(
    start: int = 0, size: int = 0, manifest_crc: int = 0, framing_crc: int = 0
) -> bytes:
    return SEAL_WORD + b"%016x%016x%08x%08x" % (start, size, manifest_crc, framing_crc)


def footer_start(data: Array) -> int | None:
    """None unless the data ends as an Arrow file does."""
    if len(data) < 2 * TRAILER_BYTES or data[-len(MAGIC) :].tobytes() != MAGIC:
        return None
    size = int.from_bytes(data[-TRAILER_BYTES : -len(MAGIC)].tobytes(), "little")
    return len(data) - TRAILER_BYTES - size if size <= len(data) - TRAILER_BYTES else None


def block_counts(nodes: Int64Array) -> Int64Array:
    return -(-nodes[..., SIZE] // BLOCK_BYTES)


def sums_of(data: Array, nodes: Int64Array) -> bytes:
    counts = block_counts(nodes).ravel()
    sums = np.empty(counts.sum(), np.int64)
    target = address_of(sums)
    buffers = nodes.reshape(-1, NODE_WORDS)[:, [DATA, SIZE]].tolist()
    for (start, size), count in zip(buffers, counts.tolist(), strict=True):
        write_sums(address_of(data) + start, size, target)
        target += SUM_BYTES * count
    return sums.tobytes()


def format_manifest(
    schema: Schema,
    compression: dict[str, str],
    metadata: Any,
    rows: list[int],
    nodes: Int64Array,
    sums: bytes,
    data: Array,
) -> bytes:
    version = 2 if nodes[..., VALIDITY].any() else 1
    stored = nodes[..., _STORED_WORDS[version]].astype("<i8")
    manifest = {
        "version": version,
        "fields": format_schema(schema),
        "compression": compression,
        "metadata": metadata,
        "rows": rows,
        "nodes": base64.b64encode(stored.tobytes()).decode(),
        "sums": checksum(sums),
    }
    if version == 2:
        manifest["nulls"] = _nulls_checksum(data, nodes)
    return json.dumps(manifest, separators=(",", ":")).encode()


def _nulls_checksum(data: Array, nodes: Int64Array) -> int:
    """A CRC of the validity bitmaps. A column of the null type has none, and no data either."""
    crc = 0
    has_bitmap = (nodes[..., VALIDITY] > 0) & (nodes[..., SIZE] > 0)
    for start, length in nodes[has_bitmap][:, [VALIDITY, LENGTH]].tolist():
        size = -(-length // 8)
        if start + size > len(data):
            raise ValueError("a buffer lies outside the file")
        crc = checksum(data[start : start + size], crc)
    return crc


def framing_checksum(data: Array, nodes: Int64Array, seal_start: int) -> int:
    """A CRC of all that is neither a buffer nor the seal. Only `verify` needs it."""
    buffers = nodes.reshape(-1, NODE_WORDS)[:, [DATA, SIZE]].tolist()
    crc = position = 0
    for start, size in sorted([*buffers, [seal_start, len(format_seal())], [len(data), 0]]):
        if start > position:
            crc = checksum(data[position:start], crc)
        position = max(position, start + size)
    return crc


def _find_seal(data: Array, name: str) -> tuple[int, list[int]] | None:
    """The seal's place and numbers, or None for a file that has none."""
    start = footer_start(data)
    footer = b"" if start is None else data[start:].tobytes()
    if start is None or (SEAL_KEY not in footer and SEAL_WORD not in footer):
        return None
    seal = _SEAL.search(footer)
    if seal is None:
        raise CorruptFileError(f"{place(name)}, offset {start}: the footer is damaged. {REMEDY}")
    return start + seal.start(), [int(number, 16) for number in seal.groups()]


def sealed_contents(data: Array, name: str) -> Contents | None:
    """The contents of a file that ragbag wrote, read from its manifest alone."""
    seal = _find_seal(data, name)
    if seal is None:
        return None
    start, size, crc, _ = seal[1]
    try:
        text = data[start : start + size].tobytes()
        if not size or checksum(text) != crc:
            raise ValueError("it does not match its checksum")
        manifest_text, _, sums_start = text.rpartition(b"@")
        manifest = json.loads(manifest_text)
        if manifest["version"] not in _STORED_WORDS:
            raise Error(f"{place(name)}: a newer ragbag wrote this file. Upgrade to read it.")
        return _parse_manifest(data, manifest, int(sums_start, 16))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise CorruptFileError(
            f"{place(name)}, offset {start}: the manifest is damaged ({error}). {REMEDY}"
        ) from None


def _parse_manifest(data: Array, manifest: dict[str, Any], sums_start: int) -> Contents:
    types, codecs = (tuple(manifest[key].items()) for key in ("fields", "compression"))
    columns, node_count = _columns(types, codecs)
    rows = np.array(manifest["rows"], np.int64).reshape(len(manifest["rows"]))
    nodes = np.zeros((len(rows), node_count, NODE_WORDS), np.int64)
    stored = np.frombuffer(base64.b64decode(manifest["nodes"]), "<i8")
    words = _STORED_WORDS[manifest["version"]]
    nodes[..., words] = stored.reshape(len(rows), node_count, len(words))
    if stored.min(initial=0) < 0 or (nodes[..., DATA] > len(data) - nodes[..., SIZE]).any():
        raise ValueError("a buffer lies outside the file")
    if _nulls_checksum(data, nodes) != manifest.get("nulls", 0):
        raise ValueError("the marks for nulls do not match their checksum")
    if not 0 < sums_start <= len(data) - SUM_BYTES * int(block_counts(nodes).sum()):
        raise ValueError("the checksums lie outside the file")
    if ((rows < 0) | (rows > 8 * len(data))).any():
        raise ValueError("it counts more records than the file can hold")
    return Contents(
        data, columns, rows, nodes, str(manifest["sums"]), dict(manifest["metadata"]), sums_start
    )


@functools.lru_cache(maxsize=16)
def _columns(
    types: tuple[tuple[str, str], ...], codecs: tuple[tuple[str, str], ...]
) -> tuple[dict[str, ArrowColumn], int]:
    """The columns and the number of nodes. The shards of a dataset share one answer."""
    compression, columns, first_node = dict(codecs), {}, 0
    for name, text in types:
        lone, node_count = _lone_column(text, compression.get(name))
        columns[name] = ArrowColumn(
            lone.field, lone.path, lone.type_name, lone.compression, first_node
        )
        first_node += node_count
    return columns, first_node


@functools.lru_cache(maxsize=1024)
def _lone_column(text: str, codec: str | None) -> tuple[ArrowColumn, int]:
    field = arrow_field("", parse_field(text), CODECS[CODECS.index(codec)])
    (column,) = columns_of([field]).values()
    return column, 1 + max(column.nodes)


def damage_in(contents: Contents, name: str) -> Iterator[str]:
    """Check every byte of a sealed file afresh."""
    data, nodes = contents.data, contents.nodes
    owners = {node: field for field, column in contents.columns.items() for node in column.nodes}
    first_rows = np.cumsum(contents.rows) - contents.rows
    position = contents.sums
    for batch, node in np.ndindex(nodes.shape[:2]):
        found = np.frombuffer(sums_of(data, nodes[batch, node]), np.int64)
        stored = data[position : position + found.nbytes].view(np.int64)
        position += found.nbytes
        if bad := np.flatnonzero(found != stored).tolist():
            first, last = first_rows[batch], first_rows[batch] + contents.rows[batch] - 1
            offset = nodes[batch, node, DATA] + bad[0] * BLOCK_BYTES
            yield (
                f"{place(name, field=owners.get(node))}, offset {offset}, "
                f"in records {first} to {last}: {len(bad)} block(s) do not match their checksums"
            )
    seal = _find_seal(data, name)
    if seal and framing_checksum(data, nodes, seal[0]) != seal[1][3]:
        yield f"{place(name)}: Arrow's own headers, padding or footer are damaged"
