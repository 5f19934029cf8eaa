"""One suite for the formats that ragbag reads but does not write."""

import gzip
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from pictures import png_of
from pyarrow import parquet
from sounds import sound_file
from support import assert_same
from tars import tar_of
from token_files import write_megatron
from typer.testing import CliRunner

import ragbag as rb
from ragbag.cli import app

COUNT = 14


def write_tars(folder, compress=bytes, suffix="tar"):
    for shard, numbers in enumerate(np.array_split(np.arange(COUNT), 3)):
        members = [(f"{n}.{kind}", b"%d" % n) for n in numbers for kind in ("cls", "txt", "json")]
        (folder / f"{shard}.{suffix}").write_bytes(compress(tar_of(members)))
    return "cls"


def write_media(folder, suffix, file_of):
    for n in range(COUNT):
        (folder / f"{n:02}").mkdir()
        (folder / f"{n:02}/a.{suffix}").write_bytes(file_of(np.full((n + 1, 1), n, np.int16)))
    return "label"


def write_npy(folder):
    for shard, numbers in enumerate(np.array_split(np.arange(COUNT), 3)):
        np.save(folder / f"{shard}.npy", numbers)
    return "value"


def write_partitions(folder):
    table = pa.table({"n": range(COUNT), "half": np.arange(COUNT) * 2 // COUNT})
    parquet.write_to_dataset(table, folder, ["half"], basename_template="{i}.parquet")
    return "n"


def write_parquet(folder):
    for shard, numbers in enumerate(np.array_split(np.arange(COUNT), 3)):
        columns = {
            "n": numbers,
            "text": list(map(str, numbers)),
            "x": list(map(np.arange, numbers)),
        }
        parquet.write_table(pa.table(columns), folder / f"{shard}.parquet", row_group_size=2)
    return "n"


def write_sequences(folder):
    for shard, numbers in enumerate(np.array_split(np.arange(COUNT), 3)):
        write_megatron(folder / str(shard), [[n] * (n + 1) for n in numbers])
    return "tokens"


def write_llmc_tokens(folder):
    for n in range(COUNT):
        header = np.array([20240520, 1, n + 1, *[0] * 253], "<i4")
        (folder / f"{n}.bin").write_bytes(header.tobytes() + np.full(n + 1, n, "<u2").tobytes())
    return "tokens"


def write_fasta(folder):
    write_text(folder, "fasta", "", ">%d protein %d\nMKVL\nAA")
    return "name"


def write_text(folder, suffix, head, row, tail=""):
    for shard, numbers in enumerate(np.array_split(np.arange(COUNT), 3)):
        with pa.output_stream(folder / f"{shard}.{suffix}") as file:
            file.write((head + "\n".join(row % (n, n) for n in numbers) + tail).encode())
    return "n"


WRITERS = {
    "jsonl": lambda folder: write_text(folder, "jsonl", "", '{"n": %d, "chat": [{"to": %d}]}'),
    "json-zstd": lambda folder: write_text(folder, "json.zst", "[", '{"n": %d, "x": [%d]},', "]"),
    "csv": lambda folder: write_text(folder, "csv", "n,text\n", '%d,"a, %d"'),
    "tsv-gzip": lambda folder: write_text(folder, "tsv.gz", "n\tx\n", "%d\t%d.5"),
    "npy": write_npy,
    "parquet": write_parquet,
    "megatron": write_sequences,
    "llm.c": write_llmc_tokens,
    "fasta": write_fasta,
    "partitions": write_partitions,
    "tar": write_tars,
    "tar-gzip": lambda folder: write_tars(folder, gzip.compress, "tar.gz"),
    "pictures": lambda folder: write_media(folder, "png", lambda pixels: png_of(pixels, 8)),
    "sounds": lambda folder: write_media(folder, "wav", sound_file),
}
"""Each fills a folder with COUNT records, and names the field that holds their numbers."""


@pytest.fixture(params=WRITERS)
def data(request, tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data", WRITERS[request.param](tmp_path / "data")


def numbers_in(column):
    """A sequence holds its number in each of its places."""
    return [int(np.ravel(value)[0]) for value in column]


def assert_alike(first, second):
    assert first.schema == second.schema
    for ours, theirs in zip(first, second, strict=True):
        for name in first.schema:
            assert_same(ours[name], theirs[name])


def test_any_thread_or_copy_reads_any_records(data):
    (folder, number), orders = data, np.random.default_rng(0).integers(COUNT, size=(8, 9))
    ds = rb.open(folder)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda order: numbers_in(ds[order][number]), orders))
    np.testing.assert_array_equal(found, orders)
    assert_alike(pickle.loads(pickle.dumps(ds)), ds)
    assert list(ds[[]]) == list(ds.schema)
    assert rb.open(folder, [number]).schema == {number: ds.schema[number]}


def test_ranks_share_an_epoch_and_resume_on_a_copy_of_the_files(data, tmp_path):
    (folder, number), seen = data, []
    shutil.copytree(folder, tmp_path / "moved")
    for rank in range(2):
        first, resumed = (
            rb.Loader(rb.open(each), 2, shuffle=True, rank=rank, world_size=2)
            for each in (folder, tmp_path / "moved")
        )
        seen += numbers_in(next(batches := iter(first))[number])
        resumed.load_state_dict(first.state_dict())
        rest = [numbers_in(batch[number]) for batch in resumed]
        assert rest == [numbers_in(batch[number]) for batch in batches]
        seen += [each for batch in rest for each in batch]
    assert sorted(seen) == list(range(COUNT)) != seen


def test_a_url_gives_the_same_records(data, tmp_path):
    import fsspec

    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.put(str(data[0]), url, recursive=True)
    assert_alike(rb.open(url), rb.open(data[0]))
    system.rm(url, recursive=True)


def test_the_command_line(data, tmp_path):
    copy = tmp_path / "copy.arrow"
    index, bench = ["index", "--index", str(tmp_path / "index")], ["bench", "--seconds", "0"]
    for command, *rest in (["info"], ["head"], ["verify"], ["convert", str(copy)], index, bench):
        result = CliRunner().invoke(app, [command, str(data[0]), *rest], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert_alike(rb.open(copy), rb.open(data[0]))
    assert_alike(rb.open(data[0], index=tmp_path / "index"), rb.open(data[0]))
    assert rb.open(copy).metadata == rb.open(data[0]).metadata


def test_bare_tokens_are_declared_wherever_they_are_opened(tmp_path):
    np.arange(COUNT, dtype="uint16").tofile(path := tmp_path / "train.bin")
    fields, copy = {"tokens": rb.Tensor("uint16", (2,))}, tmp_path / "copy.arrow"
    ds, bench = rb.open(path, fields), ["bench", "--seconds", "0"]
    assert ds[:]["tokens"].ravel().tolist() == list(range(COUNT))
    assert_alike(pickle.loads(pickle.dumps(ds)), ds)
    for command, *rest in (["info"], ["head"], ["verify"], ["convert", str(copy)], bench):
        arguments = [command, str(path), *rest, "--field", "tokens:uint16[2]"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert_alike(rb.open(copy), ds)
    with pytest.raises(rb.Error, match="Leave index= out"):
        rb.open(path, fields, index=tmp_path / "index")
