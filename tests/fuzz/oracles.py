"""What damaged data holds, according to code that shares nothing with ragbag's readers."""

import contextlib
import json
import math
import re
import struct

import numpy as np
import pyarrow as pa
from support import frame


class NoAnswerError(Exception):
    """The oracle refuses the data, for damage in a part that ragbag had no need to read."""


def tfrecord_payloads(data):
    """The payloads before the first damage, and whether there is none."""
    payloads = []
    while len(data) >= 16:
        payload = data[12:][: int.from_bytes(data[:8], "little")]
        if not data.startswith(frame(payload)):
            break
        payloads.append(payload)
        data = data[16 + len(payload) :]
    return payloads, not data


def _leaves(value):
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is list else [value]


def _bytes_of(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return value.encode() if isinstance(value, str) else value


def check_tagged(record, message):
    """Each value is what protobuf finds in the SequenceExample, as the type that its tag gives."""
    context, lists = message.context.feature, message.feature_lists.feature_list
    tags = context["__ragbag__"].bytes_list.value if "__ragbag__" in context else []
    types = json.loads(tags[0][1:]) if len(tags) == 1 else {}
    for name, value in record.items():
        if types.get(name, "").lower() in ("json", "image") or (name in context and name in lists):
            continue
        features = [context[name]] if name in context else lists[name].feature
        numbers = [n for each in features for n in (*each.int64_list.value, *each.float_list.value)]
        leaves = _leaves(value)
        if numbers:
            np.testing.assert_array_equal(np.concatenate(leaves, axis=None), numbers, name)
        elif isinstance(value, np.bool_):  # which is true for any byte but 0
            assert value == any(features[0].bytes_list.value[0]), name
        else:
            blobs = [blob for each in features for blob in each.bytes_list.value]
            assert b"".join(map(_bytes_of, leaves)) == b"".join(blobs), name
            assert not any(isinstance(leaf, str | bytes) for leaf in leaves) or (
                list(map(_bytes_of, leaves)) == blobs
            ), name
        if told := re.fullmatch(r"(bool|u?int\d+|float\d+)(?:\[([\d?,]+)\])?", types.get(name, "")):
            axes = told[2].strip(",").split(",") if told[2] else []
            assert (value.dtype.name, value.ndim) == (told[1], len(axes)), name
            assert all(a == "?" or int(a) == n for a, n in zip(axes, value.shape, strict=True))
            if len(features) == 1 and len(features[0].bytes_list.value) > 1:
                assert len(value) == len(features[0].bytes_list.value), name  # a row from each
            elif axes.count("?") > 1:
                shape = context[f"__ragbag__/shape/{name}"].int64_list.value
                empty = [0 if axis == "?" else int(axis) for axis in axes]  # if it is absent
                assert list(value.shape) == (list(shape) or empty), name


def check_arrow(records, data):
    """Each value is what pyarrow reads, in every batch's column that passes its full validation."""
    if not records:
        return
    if data.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(data)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(data)
    first = 0
    for batch in batches:
        for field, column in zip(batch.schema, batch.columns, strict=True):
            with contextlib.suppress(NoAnswerError):
                for number in records.keys() & range(first, first + len(batch)):
                    _check_column(records[number], field, _stored(column, number - first))
        first += len(batch)
    assert max(records) < first


def _stored(column, row):
    try:
        column.validate(full=True)
        return column[row].as_py()
    except (pa.ArrowException, ValueError, OverflowError):
        raise NoAnswerError from None


def _check_column(record, field, stored):
    metadata = field.metadata or {}
    if pa.types.is_struct(field.type) and field.name not in record:
        for member in field.type:
            named = member.with_name(f"{field.name}/{member.name}")
            _check_column(record, named, stored and stored[member.name])
    elif field.name in record:
        found = record[field.name]
        if codec := metadata.get(b"ragbag.compression"):
            shape, raw = _unpacked(stored, np.ndim(found), codec.decode())
            assert (list(np.shape(found)), _bytes_of(found)) == (shape, raw), field.name
        else:
            _check_value(found, stored, is_flat=b"ragbag.type" in metadata)


def _unpacked(stored, rank, codec):
    size, *shape = struct.unpack_from(f"<{1 + rank}q", stored)
    body = stored[8 + 8 * rank :]
    if len(body) == size:
        return shape, body
    try:  # as a stream, which says how many bytes there were
        return shape, pa.CompressedInputStream(pa.BufferReader(body), codec).read()
    except OSError:
        raise NoAnswerError from None


def _check_value(found, stored, *, is_flat):
    if isinstance(stored, dict):
        assert list(found.shape) == stored["shape"]
        stored = stored["data"]
    if isinstance(found, np.ndarray | np.generic):
        found = (found.ravel() if is_flat and found.ndim else found).tolist()
    if stored is None:  # only a default may stand for a null, and the targets' are all false
        assert not any(_leaves(found))
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            _check_value(*pair, is_flat=is_flat)
    elif isinstance(stored, int | float | str | bytes):  # times are read as plain counts
        assert found == stored or (found != found and stored != stored), (found, stored)


def beton_values(data, number):
    """A record's values, by the layout that FFCV's own NumPy dtypes give."""
    _, field_count = struct.unpack_from("<HH", data)
    fields = [struct.unpack_from("<B16x1024s", data, 24 + 1041 * n) for n in range(field_count)]
    entries = {0: "<f8", 1: "<i8", 2: "u1,<u2,<u2,<u8", 3: "<u8,<u8", 5: "<u8,<u8"}
    members = [(str(n), np.dtype(entries.get(kind, "<u8"))) for n, (kind, _) in enumerate(fields)]
    row = np.frombuffer(data, np.dtype(members, align=True), number + 1, 24 + 1041 * field_count)
    return [_beton_value(data, *pair) for pair in zip(fields, row[number], strict=True)]


def _beton_value(data, field, entry):
    def blob(pointer, size):
        assert not size or pointer + size <= len(data)
        return bytes(data[pointer : pointer + size])

    kind, arguments = field
    if kind in (0, 1):
        return entry
    if kind == 2:
        mode, width, height, pointer = entry.item()
        if mode == 0:  # a JPEG
            raise NoAnswerError
        return np.frombuffer(blob(pointer, height * width * 3), "u1").reshape(height, width, 3)
    if kind in (3, 5):
        found = blob(*entry.item())
        return found if kind == 3 else json.loads(found.removesuffix(b"\0"))
    *shape, size = struct.unpack_from("<33Q", arguments)
    shape = np.trim_zeros(shape, "b")
    dtype = np.dtype(json.loads(arguments[264:][:size])[0][1])
    found = blob(int(entry), math.prod(shape) * dtype.itemsize)
    is_number = dtype.isnative and dtype.kind in "biufc"
    return np.frombuffer(found, dtype).reshape(shape) if is_number else found
