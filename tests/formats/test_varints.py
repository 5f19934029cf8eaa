"""Both decoders of packed varints, whichever of them this CPU would use."""

import numpy as np
import pytest
from support import varint

from ragbag.formats.tfrecord.kernels import varints, wide_varints
from ragbag.formats.tfrecord.kernels.wire import MALFORMED
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import WORD, address_of
from ragbag.kernels.span import span_at
from ragbag.kernels.status import OK

UNTOUCHED = 2**63 + 12345


@kernel
def decode_on_any_cpu(address: int, size: int, target: int) -> tuple[int, int]:
    return varints.decode_on_any_cpu(span_at(address, size), target)


@kernel
def decode_widely(address: int, size: int, target: int) -> tuple[int, int]:
    return wide_varints.decode(span_at(address, size), target)


@pytest.fixture(params=[decode_on_any_cpu, decode_widely], ids=["any", "wide"])
def decoded(request):
    if request.param is decode_widely and not wide_varints.IS_SUPPORTED:
        pytest.skip("needs AVX-512 VBMI2")

    def decode(packed, count):
        # What lies before the run must not be taken for the start of its first varint.
        data = np.frombuffer(b"\xff" * WORD + packed, np.uint8)
        target = np.full(count + WORD, UNTOUCHED, np.uint64)
        status, found = request.param(address_of(data) + WORD, len(packed), address_of(target))
        assert (target[count:] == UNTOUCHED).all()
        return status, target[:found].tolist()

    return decode


@pytest.mark.parametrize("sizes", [[1], [4], [1, 2, 3, 4], [3] * 50 + [5], [*range(1, 9)], [2, 10]])
def test_every_count_decodes_and_nothing_more_is_written(decoded, sizes):
    rng = np.random.default_rng(len(sizes))
    for count in range(1, 130):
        bits = np.minimum(7 * rng.choice(sizes, count), 64).tolist()
        values = [int(rng.integers(2 ** (n - 1), 2**n, dtype=np.uint64)) for n in bits]
        assert decoded(b"".join(map(varint, values)), count) == (OK, values)


def test_the_edges_of_long_varints_at_every_place(decoded):
    rng = np.random.default_rng(0)
    edges = np.array([2**49, 2**56 - 1, 2**56, 2**63 - 1, 2**64 - 1, 2**63], np.uint64)
    for count in range(1, 130):
        values = (rng.integers(2**49, size=count) >> rng.integers(count % 50, 50, count)).tolist()
        for place in rng.integers(count, size=count % 3 * count // 2):
            values[place] = int(rng.choice(edges))
        assert decoded(b"".join(map(varint, values)), count) == (OK, values)


@pytest.mark.parametrize("after", [0, 99])
def test_a_varint_of_eleven_bytes_is_malformed(decoded, after):
    for before in range(130):
        packed = bytes(before) + b"\x80" * 10 + b"\x01" + bytes(after)
        assert decoded(packed, before + 1 + after)[0] == MALFORMED
