"""What many tests need: exact comparison, and TFRecord bytes made without ragbag."""

import os
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa


def assert_same(found, expected):
    """Equal to the bit, in type, dtype and shape too."""
    if isinstance(expected, dict):
        assert set(found) == set(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    elif isinstance(expected, list):
        assert type(found) is list
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert type(found) is (np.ndarray if expected.ndim else expected.dtype.type)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert type(found) is type(expected)
        assert found == expected


def assert_records(dataset, expected):
    assert_same([dict(record) for record in dataset], expected)


def plain_records(dataset):
    """The records, with Python's numbers and lists in place of NumPy's."""

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return [{name: plain(value) for name, value in record.items()} for record in dataset]


def saved(path, text):
    """Write text or bytes, compressed if the path's suffix says so."""
    with pa.output_stream(path) as file:
        file.write(text.encode() if isinstance(text, str) else text)
    return path


def run_python(code, *arguments, **environment):
    """Run source in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _crc_table():
    for value in range(256):
        for _ in range(8):
            value = (value >> 1) ^ (0x82F63B78 * (value & 1))
        yield value


CRC_TABLE = list(_crc_table())


def crc32c(data):
    state = 0xFFFFFFFF
    for byte in data:
        state = CRC_TABLE[(state ^ byte) & 0xFF] ^ (state >> 8)
    return state ^ 0xFFFFFFFF


def frame(payload, crc=crc32c):
    def masked(data):
        value = crc(data)
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    length = struct.pack("<Q", len(payload))
    return length + masked(length) + payload + masked(payload)


def write_payloads(path, payloads):
    path.write_bytes(b"".join(map(frame, payloads)))
    return path


def varint(value):
    value, encoded = value % 2**64, bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def sized(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values):
    """A Feature in its usual encoding. None has no kind."""
    if values is None:
        return b""
    if isinstance(values, bytes) or any(isinstance(value, bytes) for value in values):
        listed = [values] if isinstance(values, bytes) else values
        return sized(1, b"".join(sized(1, value) for value in listed))
    if any(isinstance(value, float) for value in values):
        return sized(2, sized(1, np.array(values, "<f4").tobytes()))
    return sized(3, sized(1, b"".join(map(varint, values))))


def entry(key, value):
    return sized(1, sized(1, key.encode()) + sized(2, value))


def example(features, lists=None):
    encoded = sized(1, b"".join(entry(key, feature(values)) for key, values in features.items()))
    if lists is None:
        return encoded
    steps = {key: b"".join(sized(1, feature(step)) for step in lists[key]) for key in lists}
    return encoded + sized(2, b"".join(entry(*pair) for pair in steps.items()))
