"""With NUMBA_DISABLE_JIT=1, kernels run as Python and may touch only living arrays."""

import json

import pytest
from support import run_python

PLANTED = """
    import json, sys, traceback
    import numpy as np
    import ragbag as rb
    from ragbag.batch import buffers
    from ragbag.genomics.kernels import lines
    from ragbag.kernels import crc, memory, objects, splitmix
    from ragbag.kernels.jit import kernel
    from ragbag.kernels.memory import address_of

    PAIR, pair_at = memory.struct("left", "right")
    array, other, fixed = np.zeros(64, np.uint8), np.zeros(64, np.uint8), np.zeros(64, np.uint8)
    fixed.flags.writeable = False
    start, spare = address_of(array), address_of(other)

    def outcome(function, *arguments):
        try:
            kernel(function)(*arguments)
        except IndexError as error:
            return str(error)
        return "passed"

    def set_right(address):
        pair_at(address - 8).right = 1

    def make_bytes(address):
        items, span = [None], np.array([address, 64])
        objects.fill_list(id(items), address_of(span), 1, 0)

    # Each with the last address at which it fits.
    accesses = {
        "load": (memory.load_u32, 60),
        "store": (lambda address: memory.store_i64(address, 1), 56),
        "word": (lambda address: memory.word_at(address - 8, 1), 56),
        "struct": (set_right, 56),
        "copy from": (lambda address: memory.copy_bytes(spare, address, 10), 54),
        "copy to": (lambda address: memory.copy_bytes(address, spare, 10), 54),
        "fill": (lambda address: memory.fill_bytes(address, 0, 10), 54),
        "vector load": (memory.high_bits, 0),
        "vector store": (lambda address: lines.keep_bits(address, spare, 0), 0),
        "crc": (lambda address: crc.crc32c(address, 19, 0), 45),
        "object": (make_bytes, 0),
        "view": (lambda address: memory.view_at(int(address), 10), 54),
    }
    found = {}
    found["accesses"] = {
        name: [outcome(access, start + offset) for offset in (0, last, last + 1, -1)]
        for name, (access, last) in accesses.items()
    }
    found["read-only"] = outcome(memory.store_u8, address_of(fixed), 1)
    leased = buffers.empty((2**20,), array.dtype)
    address = address_of(leased)
    found["freed"] = [outcome(memory.load_u8, address)]
    del leased
    found["freed"].append(outcome(memory.load_u8, address))
    found["wrapped"] = kernel(splitmix.splitmix)(1234567, 1)

    # A real read, whose output is made one element too short.
    rb.write(sys.argv[1], [{"x": np.arange(n)} for n in (3, 5)])
    ds, empty = rb.open(sys.argv[1]), buffers.empty
    buffers.empty = lambda shape, dtype: empty((7,) if shape == (8,) else shape, dtype)
    try:
        ds[[1, 0]]
    except IndexError as error:
        frames = traceback.extract_tb(error.__traceback__)
        found["read"] = [str(error), [frame.name for frame in frames]]
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    path = tmp_path_factory.mktemp("checked") / "data.arrow"
    return json.loads(run_python(PLANTED, path, NUMBA_DISABLE_JIT=1))


def test_every_kind_of_access_is_held_to_its_array(found):
    outcomes = found["accesses"]
    assert len(outcomes) == 12
    for name, (first, last, past_the_end, before_the_start) in outcomes.items():
        assert (first, last) == ("passed", "passed"), name
        assert "no living array" in past_the_end, name
        assert "no living array" in before_the_start, name


def test_a_read_only_array_takes_no_store(found):
    assert "read-only" in found["read-only"]


def test_a_buffer_that_went_back_to_the_pool_is_out_of_bounds(found):
    assert found["freed"][0] == "passed"
    assert "no living array" in found["freed"][1]


def test_integers_wrap_as_in_compiled_code(found):
    assert found["wrapped"] == 6457827717110365317  # the first output in SplitMix64's own tests


def test_an_overrun_in_a_real_read_names_the_kernel_and_the_array(found):
    message, functions = found["read"]
    assert "stores" in message and "56 bytes, dtype int64" in message
    assert "copy_spans" in functions


def test_a_debugger_stops_inside_a_kernel():
    session = """
        import io, pdb
        from ragbag.kernels import crc
        step = crc.crc32c_fetching.__wrapped__
        commands = ["break step", "continue", "print('size', size)", "continue"]
        debugger = pdb.Pdb(stdin=io.StringIO("\\n".join(commands)), nosigint=True, readrc=False)
        debugger.use_rawinput = False
        debugger.run("print(hex(crc.checksum(b'123456789')))")
    """
    printed = run_python(session, NUMBA_DISABLE_JIT=1)
    assert "size 9" in printed and "0xe3069283" in printed
