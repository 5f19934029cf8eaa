import struct
import tracemalloc

import fsspec
import numpy as np
import pytest
from token_files import write_megatron

import ragbag as rb

SEQUENCES = [[1, 2, 3], [], [200], [4, 5]]
TOKENS = {"tokens": rb.Tensor("uint16", (None,))}


def lists(ds):
    return [record["tokens"].tolist() for record in ds]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_megatron(tmp_path, dtype):
    path = write_megatron(tmp_path / "a.text_document", SEQUENCES, dtype)
    assert rb.open(path).schema == {"tokens": rb.Tensor(dtype, (None,))}
    assert lists(rb.open(path)) == lists(rb.open(tmp_path)) == SEQUENCES
    assert lists(rb.open(path, {"tokens": rb.Tensor("int64", (None,))})) == SEQUENCES


def test_megatron_by_its_prefix_or_its_index(tmp_path):
    write_megatron(tmp_path / "a_text_document", SEQUENCES)
    names = [tmp_path / "a_text_document", tmp_path / "a_text_document.idx"]
    assert lists(rb.open(names)) == 2 * SEQUENCES
    names[1].unlink()
    with pytest.raises(FileNotFoundError, match="a_text_document'"):
        rb.open(names[0])


def test_megatron_behind_a_url(tmp_path):
    write_megatron(tmp_path / "a", SEQUENCES)
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", True)
    assert lists(rb.open(f"{url}/a.bin")) == SEQUENCES


def test_a_new_index_beside_the_same_tokens_is_noticed(tmp_path):
    path = write_megatron(tmp_path / "a", [[0] * 100_000])
    assert len(rb.open(path)) == 1
    write_megatron(tmp_path / "b", [[0] * 50_000] * 2).with_suffix(".idx").replace(
        path.with_suffix(".idx")
    )
    assert len(rb.open(path)) == 2


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], r"a\.bin', record 3, field 'tokens'.*outside"),
        (".bin", lambda data: data + data, "do not belong together"),
        (".idx", lambda data: data[:50], r"a\.idx' is cut short"),
        (".idx", lambda data: b"X" + data[1:], "not Megatron's"),
        (".idx", lambda data: data[:34] + b"\xff" * 4 + data[38:], "record 0.*outside"),
    ],
)
def test_files_that_do_not_agree(tmp_path, suffix, change, message):
    path = write_megatron(tmp_path / "a", SEQUENCES, "uint16")
    path.with_suffix(suffix).write_bytes(change(path.with_suffix(suffix).read_bytes()))
    with pytest.raises(rb.CorruptFileError, match=message):
        rb.open(path)


def test_bare_values_need_a_declaration(tmp_path):
    np.array([0x227B, 7, 8], "uint16").tofile(path := tmp_path / "train.bin")  # begins like JSON
    assert lists(rb.open(path, TOKENS)) == [[0x227B, 7, 8]]
    assert rb.open(path, {"x": rb.Tensor("uint8", (2,))})[2]["x"].tolist() == [8, 0]
    with pytest.raises(rb.SchemaError, match=r"no \.idx beside it.*fields="):
        rb.open(path)
    with pytest.raises(rb.SchemaError, match="6 bytes are not whole values"):
        rb.open(path, {"tokens": rb.Tensor("int32", (None,))})


def test_the_header_of_llm_c_is_not_taken_for_tokens(tmp_path):
    header = struct.pack("<iii", 20240520, 1, 2).ljust(1024, b"\0")
    (path := tmp_path / "train.bin").write_bytes(header + struct.pack("<HH", 5, 6))
    assert lists(rb.open(path)) == lists(rb.open(path, TOKENS)) == [[5, 6]]
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(rb.CorruptFileError, match="calls for 4 bytes of tokens, but 1032"):
        rb.open(path)


def test_opening_a_huge_value_does_not_copy_it(tmp_path):
    with (path := tmp_path / "train.bin").open("wb") as file:
        file.truncate(20 * 2**30)
    tracemalloc.start()
    assert len(rb.open(path, TOKENS)) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27


def test_a_shard_that_has_lost_its_index_is_not_read_as_bare_values(tmp_path):
    for name in ("a0", "a1"):
        write_megatron(tmp_path / name, SEQUENCES)
    (tmp_path / "a1.idx").unlink()
    with pytest.raises(rb.Error, match=r"a1\.bin.*no \.idx.*other files"):
        rb.open(tmp_path, TOKENS)
