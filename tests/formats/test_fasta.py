import gzip
import random

import pytest

import ragbag as rb
from ragbag.formats import fasta

CLEAN = b">sp|P1 A protein, with a > in it\nMKV\nLA*\n>empty\n>p3\nacgt\n"
RECORDS = [
    {"name": "sp|P1", "description": "A protein, with a > in it", "sequence": "MKVLA*"},
    {"name": "empty", "description": "", "sequence": ""},
    {"name": "p3", "description": "", "sequence": "acgt"},
]
AS_SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace(b"\n", b"\r\n"),
    "old Mac": CLEAN.replace(b"\n", b"\r"),
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "no last line end": CLEAN[:-1],
    "empty lines and spaces": b"\n" + CLEAN.replace(b"\n", b" \n\n").replace(b"P1 ", b"P1\t "),
    "comments": b";a comment\n" + CLEAN.replace(b">p3", b"> p3"),
    "gzip": gzip.compress(CLEAN),
}


@pytest.mark.parametrize("case", AS_SAVED)
def test_files_as_people_save_them(tmp_path, case):
    (tmp_path / "a.fasta").write_bytes(AS_SAVED[case])
    assert list(rb.open(tmp_path / "a.fasta")) == RECORDS


def test_random_files_equal_what_pysam_reads(tmp_path, monkeypatch):
    pysam, rng = pytest.importorskip("pysam"), random.Random(0)
    monkeypatch.setattr(fasta, "STEP_BYTES", 50)
    with (path := tmp_path / "no suffix").open("w") as file:
        for number in range(60):
            letters, width = (
                "".join(rng.choices("ACGT", k=rng.randint(4, 300))),
                rng.randint(4, 200),
            )
            file.write(f">s{number}{' of some length' * rng.randrange(9)}\n")
            file.writelines(letters[at : at + width] + "\n" for at in range(0, len(letters), width))
    expected = [
        (each.name, each.comment or "", each.sequence) for each in pysam.FastxFile(str(path))
    ]
    assert [tuple(record.values()) for record in rb.open(path)] == expected


def test_sequences_can_be_read_as_arrays_and_batched_by_length(tmp_path):
    (tmp_path / "a.fa").write_bytes(CLEAN)
    ds = rb.open(tmp_path / "a.fa", {"sequence": rb.Tensor("uint8", (None,))})
    batches = rb.Loader(ds, rb.Budget("sequence", 8))
    assert sorted(row.tobytes() for b in batches for row in b["sequence"]) == [
        b"",
        b"MKVLA*",
        b"acgt",
    ]


@pytest.mark.parametrize("content", [b"MKV\n" + CLEAN, b"MKV\n", CLEAN.decode().encode("utf-16")])
def test_text_before_the_first_name_is_refused(tmp_path, content):
    (tmp_path / "a.fa").write_bytes(content)
    with pytest.raises(rb.CorruptFileError, match="before the first line that begins with '>'"):
        rb.open(tmp_path / "a.fa")


def test_a_header_that_was_joined_to_a_sequence_is_refused(tmp_path):
    (tmp_path / "a.fasta").write_bytes(CLEAN[:-1] + CLEAN)
    with pytest.raises(rb.CorruptFileError, match=r"a\.fasta', record 2.*line break"):
        rb.open(tmp_path / "a.fasta")


@pytest.mark.parametrize("unseen", ["\xa0", "\u200b", "\ufeff"])
def test_an_invisible_character_is_not_taken_for_letters(tmp_path, unseen):
    (path := tmp_path / "a.fasta").write_text(f">a\nAC\n>b \xe9\nAC{unseen}GT\n")
    with pytest.raises(rb.CorruptFileError, match=r"record 1.* at byte 14") as raised:
        rb.open(path)
    assert ascii(unseen) in str(raised.value)


@pytest.mark.parametrize(("suffix", "text"), [(".fa", ">a\nAC"), (".jsonl", '{"name": "a"}')])
def test_an_empty_compressed_shard_has_the_format_that_its_name_says(tmp_path, suffix, text):
    (tmp_path / f"0{suffix}.gz").write_bytes(gzip.compress(b""))
    (tmp_path / f"1{suffix}.gz").write_bytes(gzip.compress(text.encode()))
    assert rb.open(tmp_path)["name"] == ["a"]
