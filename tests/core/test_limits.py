"""Input past each limit is refused by a process that has little memory and little time."""

import gzip
import struct

import pytest
from support import example, frame, run_python, write_payloads

import ragbag as rb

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
    import ragbag as rb

    os.chdir(sys.argv[1])
    list(rb.Loader(rb.open("sound.tfrecord"), 2, pad=True))  # so that compiling is not capped
    used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 10,) * 2)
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
    assert "limit" in run_python(CAPPED, folder, CASES[case])
