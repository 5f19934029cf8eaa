"""Input past each limit is refused by a process that has little memory and little time."""

import gzip
import json
import os
import struct
import zlib

import pytest
from support import example, frame, run_python, write_payloads

import ragbag as rb
from ragbag.kernels.crc import checksum
from ragbag.limits import MAX_DESCRIPTION_BYTES, MAX_INFLATED_BYTES, MAX_TFRECORD_BYTES

GIB, SECONDS = 2**30, 10
CASES = {
    "rank": "rb.Tensor('int8', (1,) * 33)",
    "nesting": "functools.reduce(lambda item, _: rb.List(item), range(9), rb.Text())",
    "value": "rb.Tensor('float64', (10**6, 10**6))",
    "fields written": "rb.write('out.arrow', [dict.fromkeys(map(str, range(70_000)), 1)])",
    "fields read": "rb.open('keys.tfrecord')",
    "padding": "list(rb.Loader(rb.open('sound.tfrecord'), 2, pad=rb.Pad(length=2**36)))",
    "decompressed": "rb.open('bomb.gz')",
}
CAPPED = """
    import functools, os, re, resource, sys
    import numpy as np
    import ragbag as rb

    os.chdir(sys.argv[1])
    list(rb.Loader(rb.open("sound.tfrecord"), 2, pad=True))  # so that compiling is not capped
    used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[3]),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + int(sys.argv[4]),) * 2)
    try:
        eval(sys.argv[2])
    except rb.Error as error:
        print(error)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    rb.write(folder / "sound.tfrecord", [{"x": [1]}, {"x": [1, 2]}])
    write_payloads(folder / "keys.tfrecord", [example({f"{n:x}": None for n in range(70_000)})])
    # A sound header that promises a terabyte, and then a gigabyte of zeros.
    length = struct.pack("<Q", 2**40)
    header = length + frame(length)[-4:]
    (folder / "bomb.gz").write_bytes(gzip.compress(header) + gzip.compress(bytes(2**24)) * 64)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_clear_refusal(folder, case):
    assert "limit" in run_python(CAPPED, folder, CASES[case], GIB, SECONDS)


# Zeros that are never touched take no memory, but count against the cap. Each has its allowance.
LARGE_RECORDS = {
    "bytes": ("[{'x': bytes(2**31)}]", 0, 3 * GIB),
    "list": ("[{'x': [bytes(2**31)]}]", 0, 3 * GIB),
    "appended array": ("[{'x': np.zeros(2**31, 'u1')}]", 0, 3 * GIB),
    "two fields": ("dict.fromkeys('xy', np.zeros((1, 2**28), 'f4'))", 0, 2 * GIB),
    "ragged": ("{'x': rb.Ragged(np.zeros(2**31 + 3, 'u1'), [0, 1, 3, 2**31 + 3])}", 2, 3 * GIB),
    "only with its headers": ("{'x': np.zeros((1, 2**31 - 9), 'u1')}", 0, 5 * GIB),
}


@pytest.mark.parametrize("case", LARGE_RECORDS)
def test_a_record_too_large_for_tfrecord(folder, case):
    records, number, memory = LARGE_RECORDS[case]
    before = set(folder.iterdir())
    said = run_python(CAPPED, folder, f"rb.write('out.tfrecord', {records})", memory, SECONDS)
    assert f"record {number}: it is past TFRecord's limit of {MAX_TFRECORD_BYTES} bytes" in said
    assert set(folder.iterdir()) == before


def write_tfds(folder, value, size=-1):
    """A TFDS folder whose one record has `value` as a zlib-encoded tensor."""
    tensor = {"shape": {"dimensions": [size]}, "dtype": "uint8", "encoding": "zlib"}
    features = {"featuresDict": {"features": {"x": {"tensor": tensor}}}}
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": [1]}]}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "x.labels.txt").touch()
    payload = example({"x": value})
    (folder / "toy-train.tfrecord-00000-of-00001").write_bytes(frame(payload, checksum))


@pytest.mark.parametrize(
    ("size", "most", "caps"),
    # With no shape to go by, only inflating 2 GiB shows that there is more.
    [(1000, 1000, (GIB, SECONDS)), (-1, MAX_INFLATED_BYTES, (6 * GIB, 6 * SECONDS))],
    ids=["shape", "limit"],
)
def test_a_tfds_value_is_inflated_no_further_than_its_shape_or_the_limit(
    folder, tmp_path, size, most, caps
):
    write_tfds(tmp_path, zlib.compress(bytes(1000)), size)
    assert rb.open(tmp_path)[0]["x"].tolist() == [0] * 1000
    # After a full flush, blocks can be repeated. These make 8 GiB of zeros.
    deflater = zlib.compressobj()
    first, more = (
        deflater.compress(bytes(2**24)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    write_tfds(tmp_path, first + more * 511, size)
    said = run_python(CAPPED, folder, f"rb.open({str(tmp_path)!r})[0]", *caps)
    assert "record 0, field 'x'" in said
    assert f"more than {most} bytes" in said


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json", "x.labels.txt"])
def test_a_description_that_is_too_large_is_not_read(folder, tmp_path, name):
    write_tfds(tmp_path, zlib.compress(b"x"))
    os.truncate(tmp_path / name, MAX_DESCRIPTION_BYTES + 1)
    said = run_python(CAPPED, folder, f"rb.open({str(tmp_path)!r})", MAX_DESCRIPTION_BYTES, SECONDS)
    assert f"{name}' is past the limit of {MAX_DESCRIPTION_BYTES} bytes" in said
