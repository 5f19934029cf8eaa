"""The decoder that serves CPUs without AVX-512 is tested on every CPU."""

import numpy as np
import pytest
from support import varint

from ragbag.formats.tfrecord.kernels.varints import decode_on_any_cpu
from ragbag.formats.tfrecord.kernels.wire import MALFORMED
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import WORD, address_of
from ragbag.kernels.span import span_at
from ragbag.kernels.status import OK

UNTOUCHED = 2**63 + 12345


@kernel
def decode(address: int, size: int, target: int) -> tuple[int, int]:
    return decode_on_any_cpu(span_at(address, size), target)


def decoded(packed, count):
    data = np.frombuffer(b"\xff" * WORD + packed, np.uint8)
    target = np.full(count + WORD, UNTOUCHED, np.uint64)
    status, found = decode(address_of(data) + WORD, len(packed), address_of(target))
    assert (target[count:] == UNTOUCHED).all()
    return status, target[:found].tolist()


@pytest.mark.parametrize("sizes", [[1], [4], [1, 2, 3, 4], [3] * 50 + [5], [*range(1, 9)], [2, 10]])
def test_every_count_decodes_and_nothing_more_is_written(sizes):
    rng = np.random.default_rng(len(sizes))
    for count in range(1, 130):
        bits = np.minimum(7 * rng.choice(sizes, count), 64).tolist()
        values = [int(rng.integers(2 ** (n - 1), 2**n, dtype=np.uint64)) for n in bits]
        assert decoded(b"".join(map(varint, values)), count) == (OK, values)


@pytest.mark.parametrize("before", range(0, 130, 7))
def test_a_varint_of_eleven_bytes_is_malformed(before):
    packed = b"\x01" * before + b"\x80" * 10 + b"\x01" * 100
    assert decoded(packed, before + 100)[0] == MALFORMED
