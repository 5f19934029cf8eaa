"""`Tracks` against pybigtools binned with NumPy, and a reference with no cohort."""

import pickle
import random
import shutil
import struct

import numpy as np
import pytest
from genomics.cohorts import (
    Cohort,
    one_hot,
    random_bases,
    reverse_complement,
    text,
    write_bigwig,
    write_fasta,
)

import ragbag as rb
from ragbag.genomics.inputs import bigwig
from ragbag.genomics.reading import tracks as module

pybigtools = pytest.importorskip("pybigtools")
SIZES = {"chr1": 140_000, "chr2": 3000}
REGIONS = [
    ("1", -300, 0),
    ("1", 64_000, 64_001, "-"),
    ("1", 130_000, 130_001),
    ("2", 900, 901, "-"),
]


def random_intervals(rng, longest, gap):
    for name, size in SIZES.items():
        ends = np.cumsum(rng.integers(1, longest + 1, 2 * size // (longest + 1)))
        ends = ends[ends <= size]
        values = np.where(
            rng.random(len(ends)) < 0.5, rng.normal(size=len(ends)), rng.integers(-1, 3, len(ends))
        )
        rows = zip(
            [0, *ends[:-1].tolist()],
            ends.tolist(),
            values.tolist(),
            rng.random(len(ends)),
            strict=True,
        )
        yield from ((name, start, end, value) for start, end, value, draw in rows if draw >= gap)


@pytest.fixture(scope="module")
def genome(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tracks"), np.random.default_rng(0)
    contigs = {name: random_bases(random.Random(0), size) for name, size in SIZES.items()}
    kinds = [(1, 0.1), (40, 0.3), (2500, 0.5), (7, 0)]
    paths = [
        write_bigwig(folder / f"{n}.bw", SIZES, random_intervals(rng, *kind))
        for n, kind in enumerate(kinds)
    ]
    values = {
        name: np.stack([pybigtools.open(str(p)).values(name, 0, size, fillna=0) for p in paths], 1)
        for name, size in SIZES.items()
    }
    return write_fasta(folder / "ref.fa", contigs), contigs, paths, values


def check(ds, values, length, size, agg, crop, columns, swapped):
    batch = ds[:]
    for row, (contig, start, _, strand) in enumerate(ds.metadata["regions"]):
        first = 10_000 + start + batch["shift"][row] + crop
        bases = np.pad(values[contig], [(10_000, 20_000), (0, 0)])[first:][: length - 2 * crop]
        expected = getattr(bases.reshape(-1, size, bases.shape[1]), agg)(1)[:, columns]
        if (strand == "-") != batch["flipped"][row]:
            expected = expected[::-1, swapped]
        assert batch["track"].dtype == np.float32
        np.testing.assert_allclose(
            batch["track"][row], expected, rtol=0 if size == 1 else 1e-7, atol=1e-12
        )


@pytest.mark.parametrize("agg", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("size", "crop", "count"), [(1, 0, 3), (1, 7, 19), (7, 3, 4), (128, 64, 9), (3000, 0, 4)]
)
def test_bins_equal_pybigtools(genome, monkeypatch, agg, size, crop, count):
    fasta, _, paths, values = genome
    monkeypatch.setattr(module, "SMALL_REFERENCE", 0)
    monkeypatch.setattr(module, "TILE_BYTES", 4000)
    columns, length = np.arange(count) % 4, 3000 // size * size + 2 * crop
    tracks = rb.genomics.Tracks([paths[n] for n in columns], size, agg, crop, pairs=[(0, 2)])
    ds = rb.genomics.open(
        fasta, REGIONS * 2, length, jitter=200, reverse_complement=True, tracks=tracks
    )
    assert ds.schema["track"] == rb.Tensor("float32", (3000 // size, count))
    check(
        pickle.loads(pickle.dumps(ds)),
        values,
        length,
        size,
        agg,
        crop,
        columns,
        [2, 1, 0, *range(3, count)],
    )


@pytest.mark.parametrize(("size", "agg"), [(1, "sum"), (3, "mean"), (3, "max")])
def test_a_few_bases_of_many_tracks(tmp_path, size, agg):
    values = np.float32([[1, 2, -3, 4, 0, 6], [0, -1, -1, -1, -1, 0]])
    paths = [
        write_bigwig(
            tmp_path / "a.bw",
            {"1": 6},
            [("1", p, p + 1, v) for p, v in enumerate(values[0].tolist())],
        ),
        write_bigwig(tmp_path / "b.bw", {"1": 6}, [("1", 1, 5, -1.0)]),
    ]
    fasta, tracks = (
        write_fasta(tmp_path / "a.fa", {"1": "A" * 6}),
        rb.genomics.Tracks(paths * 5, size, agg),
    )
    plus, minus = rb.genomics.open(fasta, [("1", 0, 6), ("1", 0, 6, "-")], tracks=tracks)[:][
        "track"
    ]
    expected = np.tile(getattr(values.reshape(2, -1, size), agg)(2).T, 5)
    assert plus.tolist() == minus[::-1].tolist() == expected.tolist()


def test_many_tracks_decoded_by_workers_and_let_go_after_each_window(genome, tmp_path, monkeypatch):
    fasta, _, paths, values = genome
    monkeypatch.setattr(module, "MANY_TRACKS", 2)
    monkeypatch.setattr("ragbag.genomics.reading.track_cache.LEAST_SHARED_BYTES", 0)
    tracks = rb.genomics.Tracks([shutil.copy(path, tmp_path) for path in paths], bin=32)
    ds = rb.genomics.open(fasta, REGIONS, 320, jitter=9, reverse_complement=True, tracks=tracks)
    check(ds, values, 320, 32, "sum", 0, range(4), range(4))


def test_files_are_decoded_once_and_again_when_they_change(genome, tmp_path, monkeypatch):
    fasta, path = genome[0], tmp_path / "a.bw"
    write_bigwig(path, SIZES, [("chr1", 0, 9, 1.0)])

    def read(start, **options):
        tracks = rb.genomics.Tracks([path], **options)
        return rb.genomics.open(fasta, [("1", start, start + 4)], tracks=tracks)[0][
            "track"
        ].tolist()

    assert read(7, bin=4) == [[2]]
    with monkeypatch.context() as patch:
        patch.delattr(bigwig.BigWig, "intervals")
        assert read(6, bin=2, agg="mean") == [[1], [0.5]]
    path.unlink()
    write_bigwig(path, SIZES, [("chr1", 0, 9, 2.0), ("chr1", 9, 10, float("nan"))])
    assert read(7, bin=4) == [[4]]


@pytest.mark.parametrize("order", "<>")
def test_steps_with_no_compression_in_either_byte_order(tmp_path, order):
    def pack(layout, *values):
        return struct.pack(order + layout, *values)

    sections = [
        pack("5IBxH2f", 0, 1, 6, 3, 2, 3, 2, 1, 2),
        pack("5IBxHIf", 0, 7, 9, 0, 2, 2, 1, 7, 3),
    ]
    names = pack("4I2Q", 0x78CA8C91, 1, 1, 8, 1, 0) + pack("BxH1s2I", 1, 1, b"1", 0, 10)
    first = 64 + len(names)
    leaves = pack("4I2Q", 0, 1, 0, 6, first, 32) + pack("4I2Q", 0, 7, 0, 9, first + 32, 32)
    header = pack("I2H3Q20xI8x", bigwig.MAGIC, 4, 0, 64, first, first + 64, 0)
    path = tmp_path / "a.bw"
    path.write_bytes(header + names + b"".join(sections) + bytes(48) + pack("BxH", 1, 2) + leaves)
    tracks = {"one": path, "many": rb.genomics.Tracks(path, bin=1)}
    record = rb.genomics.open(
        write_fasta(tmp_path / "a.fa", {"1": "A" * 10}), [("1", 0, 10)], tracks=tracks
    )[0]
    assert record["one"].tolist() == record["many"][:, 0].tolist() == [0, 1, 1, 0, 2, 2, 0, 3, 3, 0]


def test_damaged_files_are_refused_or_harmless(genome, tmp_path):
    sound, rng, refused = genome[2][2].read_bytes(), random.Random(0), 0
    for number in range(150):
        data = bytearray(sound)
        data[rng.randrange(min(len(data), rng.choice([64, 2000])))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{number}.bw").write_bytes(data if number % 9 else data[:500])
        try:
            ds = rb.genomics.open(genome[0], REGIONS[:3], 256, tracks=rb.genomics.Tracks(path))
            assert ds[:]["track"].shape == (3, 2, 1)
        except rb.Error:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("wrap", [str, rb.genomics.Tracks])
def test_another_assembly(genome, tmp_path, wrap):
    rows = [("chr1", 0, 9, 1.0), ("chr2", 0, 9, 1.0)]
    path = write_bigwig(tmp_path / "a.bw", SIZES | {"chr2": 3001}, rows)
    with pytest.raises(rb.Error, match="'chr2' has 3001 bases, but the reference's has 3000"):
        rb.genomics.open(genome[0], [("1", 0, 128)], tracks=wrap(path))
    extract = write_fasta(tmp_path / "a.fa", {"chr1:1-4": "ACGT"})
    assert rb.genomics.open(extract, [("1", 0, 128)], tracks=wrap(path))[0]["track"].sum() == 9


@pytest.mark.parametrize("wrap", [str, rb.genomics.Tracks])
def test_a_file_that_lacks_a_contig(genome, tmp_path, wrap):
    tracks = wrap(write_bigwig(tmp_path / "a.bw", {"1": 140_000}, [("1", 0, 9, 1.0)]))
    with pytest.warns(UserWarning, match="'a.bw': there is no 'chr2'"):
        ds = rb.genomics.open(genome[0], [("1", 0, 128), ("2", 0, 128)], tracks=tracks)
    assert [record["track"].sum() for record in ds] == [9, 0]


@pytest.mark.parametrize("number", range(4))
def test_a_file_that_is_read_in_place_equals_pybigtools(genome, number):
    fasta, _, paths, values = genome
    ds = rb.genomics.open(
        fasta, REGIONS * 2, 3000, jitter=200, reverse_complement=True, tracks=paths[number]
    )
    as_bins = ds.map(lambda batch: batch | {"track": batch["track"][..., None]})
    check(as_bins, values, 3000, 1, "sum", 0, [number], [0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin": 100}, "not a whole number of bins"),
        ({"crop": 128}, "not a whole number of bins"),
        ({"agg": "min"}, "'sum', 'mean', 'max'"),
        ({"pairs": [(0, 4)]}, "a place in pairs"),
        ({"pairs": [(0, 1), (1, 2)]}, "another pair"),
        ({"pairs": (0, 1)}, "pairs must list"),
    ],
)
def test_bad_tracks(genome, options, message):
    with pytest.raises(rb.Error, match=message):
        rb.genomics.open(genome[0], REGIONS, 256, tracks=rb.genomics.Tracks(genome[2], **options))


def test_tracks_in_a_cohort_lie_along_the_reference(genome, tmp_path):
    _, contigs, paths, values = genome
    cohort = Cohort(
        tmp_path, contigs, [f"chr2 11 {contigs['chr2'][10:15]} {contigs['chr2'][10]} 1|0 0|0"]
    )
    batch = cohort.open([("2", 0, 32)], tracks={"y": rb.genomics.Tracks(paths, bin=1)})[:]
    assert (batch["y"] == values["chr2"][:32]).all()


def test_a_reference_alone(genome):
    fasta, contigs, *_ = genome
    regions = [("1", 5, 25), ("2", 2990, 3010, "-")]
    ds = rb.genomics.open(
        fasta, regions, encoding="bytes", coordinates=True, targets=np.array([3, 4])
    )
    batch = pickle.loads(pickle.dumps(ds))[:]
    assert list(batch) == list(ds.schema) == ["sequence", "coordinates", "region", "target"]
    assert text(batch["sequence"]) == [
        contigs["chr1"][5:25],
        "N" * 10 + reverse_complement(contigs["chr2"][2990:]),
    ]
    assert (batch["coordinates"][0].tolist(), batch["target"].tolist()) == ([*range(5, 25)], [3, 4])
    hot = rb.genomics.open(fasta, regions, channels="first", unknown=0.25)[:]["sequence"]
    assert np.array_equal(hot, one_hot(batch["sequence"], unknown=0.25).swapaxes(1, 2))
    assert [len(part) for part in rb.genomics.split(ds, contigs="2")] == [1, 1]
    for option in (
        {"samples": "a"},
        {"haplotypes": "random"},
        {"snvs_only": True},
        {"encoding": "genotypes"},
    ):
        with pytest.raises(rb.Error, match="reference"):
            rb.genomics.open(fasta, regions, **option)


def test_targets_along_the_window(genome):
    regions, values = (
        [("1", 10, 14), ("1", 10, 14, "-")] * 8,
        np.arange(16 * 8 * 2).reshape(16, 8, 2),
    )
    along = rb.genomics.Along(values, pairs=[(0, 1)])
    for jitter in (0, 2):
        batch = rb.genomics.open(
            genome[0], regions, jitter=jitter, reverse_complement=True, targets=along
        )[:]
        for row, found in enumerate(batch["target"]):
            expected = values[row, 2 + batch["shift"][row] :][:4] if jitter else values[row]
            assert np.array_equal(
                found, expected[::-1, ::-1] if row % 2 != batch["flipped"][row] else expected
            )
    with pytest.raises(rb.Error, match="jitter would move the window"):
        rb.genomics.open(genome[0], regions, jitter=1, targets=along)
