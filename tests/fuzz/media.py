"""Targets for tar shards, sound files, and the tables that describe folders of media."""

import contextlib
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pictures import png_of
from sounds import KINDS, sound_file, tones
from tars import tar_of

import ragbag as rb
from fuzz.mutation import Arena, edit_text, mutate, overwrite
from fuzz.reading import opened, readable
from ragbag.audio import codecs
from ragbag.audio.decode import decode_sounds, lengths_of_sounds
from ragbag.formats.webdataset import WebDataset
from ragbag.formats.webdataset.members import list_members
from ragbag.storage.files import File

BLOCK = tarfile.BLOCKSIZE
MOST_SAMPLES = 2**20


def _with_checksums(tar):
    """Otherwise hardly any change to a header would get past its checksum."""
    tar = bytearray(tar)
    for start in range(0, len(tar) - BLOCK + 1, BLOCK):
        if tar[start + 257 : start + 262] == b"ustar":
            tar[start + 148 : start + 156] = b" " * 8
            tar[start + 148 : start + 155] = b"%06o\0" % sum(tar[start : start + BLOCK])
    return bytes(tar)


def tars(folder):
    """A tar that is listed with no gap has the members that tarfile finds."""
    keys = ["a", "b/c.d/e", f"{'f' * 120}/{'g' * 60}"]
    content = [(f"{key}.{suffix}", b"12") for key in keys for suffix in ("txt", "CLS", "x.json")]
    formats = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    seeds = [tar_of(content, each).rstrip(b"\0") + bytes(3 * BLOCK - 2) for each in formats]
    arena = Arena(4 * max(map(len, seeds)))

    def case(random):
        seed = random.choice(seeds)
        block = random.randrange(0, len(seed), BLOCK)
        start, stop = random.choice([(0, 24), (124, 136), (156, 157), (257, 265), (0, BLOCK)])
        changed = _with_checksums(overwrite(random, seed, block + start, block + stop))
        tar = random.choice([seed, changed, changed, changed, mutate(random, seed)])
        data = arena.copy(random, tar)
        found = list_members(data, past_damage=True)
        assert ((found.sizes >= 0) & (found.starts + found.sizes <= len(tar))).all()
        assert not found.gaps or tar != seed
        with contextlib.suppress(rb.Error):
            WebDataset(skip_corrupt=True).index(data, File("a.tar", len(tar), ""))
        if found.gaps:
            return
        try:
            with tarfile.open(fileobj=io.BytesIO(tar), mode="r:") as theirs:
                expected = {(member.offset_data, member.size) for member in theirs}
        except (tarfile.TarError, ValueError):
            return
        # tarfile stops in silence at a header with a bad field that ragbag has no use for.
        last = max(expected, default=(0, 0))
        ours = zip(found.starts.tolist(), found.sizes.tolist(), strict=True)
        assert {each for each in ours if each[0] <= last[0]} <= expected

    return case


def tar_values(folder):
    """Classes are what Python makes of their text, and arrays are what NumPy loads."""
    np.save(file := io.BytesIO(), np.arange(3))
    fields = {"cls": None, "npy": rb.Tensor("int64", (None,))}

    def case(random):
        text = edit_text(random, " -12\n", [*"0+- _x", "9" * 17, "9" * 19])
        array = random.choice([file.getvalue(), mutate(random, file.getvalue())])
        with opened(folder, tar_of([("a.cls", text), ("a.npy", array)]), fields=fields) as dataset:
            for record in readable(random, dataset).values():
                assert int(record["cls"]) == int(text)
                assert record["npy"].tolist() == np.load(io.BytesIO(array)).tolist()

    return case


def sounds(folder):
    """Whatever decodes has the length that its header gave."""
    seeds = [sound_file(tones(700, 1 + n % 2), 8000, kind) for n, kind in enumerate(KINDS)]
    fields = [rb.Audio(), rb.Audio(6000, mono=False, channels=2)]

    def case(random):
        seed, field = random.choice(seeds), random.choice(fields)
        file = random.choice([seed, overwrite(random, seed, 0, 64), mutate(random, seed)])
        try:
            lengths = lengths_of_sounds(field, [file])
            if max(lengths[0], codecs.header_of(file).frames) <= MOST_SAMPLES:
                assert decode_sounds(field, [file]).lengths == lengths
        except rb.Error:
            assert file != seed

    return case


def folder_tables(folder):
    """Whatever a table names, only files inside the folder are read."""
    root, inside = folder / "photos", png_of(np.zeros((1, 1), int), 8)
    (root / "a").mkdir(parents=True)
    (folder / "x.png").write_bytes(b"outside")
    for name in ("x.png", "a/x.png"):
        (root / name).write_bytes(inside)
    parts = ["a", "..", ".", "", "photos", str(folder), "\0", "x.png", "a\\.."]

    def case(random):
        def name():
            return "/".join([*random.choices(parts, k=random.randrange(4)), "x.png"])

        columns = {"file_name": [name(), "x.png"], "mask_file_name": ["x.png", name()]}
        pq.write_table(pa.table(columns), root / "metadata.parquet")
        ds = rb.open(root, {"image": rb.Bytes(), "mask": rb.Bytes()}, on_corrupt="skip")
        assert len(ds) + len(ds.skipped) == 2
        assert all(file == inside for record in ds for file in record.values())

    return case
