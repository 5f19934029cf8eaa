"""Encodings, randomness, targets, splits, and the interfaces that every Dataset has."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from genomics.cohorts import Cohort, one_hot, reverse_complement, text

import ragbag as rb
from ragbag.genomics.reading import sequences
from ragbag.kernels import output

REGIONS = [("1", -20, 80), ("1", 500, 700, "-"), ("chr1", 1200, 1300), ("1", 2950, 3000, "-")]


def same(one, other):
    assert list(one) == list(other)
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], strict=True)


def test_a_record(dense):
    ds = rb.genomics.open(dense.store, regions=REGIONS, length=64, samples=["s4", "s1"])
    record = ds[5]
    assert (len(ds), list(record)) == (8, ["haplotypes", "region", "sample"])
    assert (record["haplotypes"].shape, record["haplotypes"].dtype) == ((2, 64, 4), np.uint8)
    assert (record["region"], record["sample"]) == (2, 1)
    assert ds.metadata["samples"] == ["s4", "s1"]
    assert ds.metadata["regions"][1] == ("1", 500, 700, "-")
    everyone = dense.open(REGIONS, 64, encoding="onehot")
    np.testing.assert_array_equal(record["haplotypes"], everyone[2 * 6 + 1]["haplotypes"])
    assert ds[[]]["haplotypes"].shape == (0, 2, 64, 4)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("length", [1, 15, 64, 129, 1024, 2100])
def test_encodings_agree_with_bytes(dense, monkeypatch, length, is_large):
    batch = dense.open(REGIONS, length, reference=True)[:]
    letters = batch["haplotypes"]
    plus = dense.open([region[:3] for region in REGIONS], length)[:]["haplotypes"]
    assert text(letters[7, 1]) == reverse_complement(text(plus[7, 1]))
    assert text(batch["reference"][12]) == dense.contigs["1"][1200:][:length].ljust(length, "N")
    if is_large:
        monkeypatch.setattr(output, "LEAST_STREAMED_ARRAY", 0)
        monkeypatch.setattr(sequences, "THREAD_BYTES", 1)
        same(dense.open(REGIONS, length, reference=True)[:], batch)

    for dtype, channels, unknown, mode in itertools.product(
        ["uint8", "bool", "int32", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64"],
        ["last", "first"],
        [0, 0.25],
        ["both", "mean"],
    ):
        if "float" not in dtype and (unknown or mode == "mean"):
            continue
        options = {"dtype": dtype, "channels": channels, "unknown": unknown, "haplotypes": mode}
        ds = dense.open(
            REGIONS, length, encoding="onehot", alphabet="AGCT", reference=True, **options
        )
        found = ds[:]
        for name in ("haplotypes", "reference"):
            expected = one_hot(batch[name], "AGCT", unknown)
            expected = expected.mean(1) if (name, mode) == ("haplotypes", "mean") else expected
            expected = expected.swapaxes(-1, -2) if channels == "first" else expected
            assert (found[name].dtype.name, found[name].shape[1:]) == (dtype, ds.schema[name].shape)
            assert np.array_equal(found[name].astype(float), expected), options
    for dtype in ("uint8", "int16", "int64"):
        tokens = dense.open(REGIONS, length, encoding="tokens", dtype=dtype)[:]["haplotypes"]
        assert tokens.dtype == dtype
        assert np.array_equal(np.frombuffer(b"ACGTN", np.uint8)[tokens], letters)


def test_coordinates(tmp_path):
    cohort = Cohort(tmp_path, "ACGTTGCA", ["1 2 CGT C 1|0", "1 3 G GAA 0|1", "1 6 GC T 1|0"])
    plus, minus = cohort.open([("1", -1, 7), ("1", -1, 7, "-")], coordinates=True)
    assert plus["coordinates"].tolist() == [
        [-1, 0, 1, 4, 5, 7, -1, -1],
        [-1, 0, 1, 2, -1, -1, 3, 4],
    ]
    assert np.array_equal(minus["coordinates"], plus["coordinates"][:, ::-1])


def test_genotypes(tmp_path):
    records = [
        "1 2 C G,T 2|1 0|0",
        "1 3 G A 0|0 0|0",
        "1 3 GT G 0|1 0|0",
        "1 4 T A .|1 0|0",
        "1 7 C A 1|1 1|0",
    ]
    cohort = Cohort(tmp_path, "ACGTTGCA", records)
    ds = cohort.open([("1", 1, 6), ("1", 3, 8)], encoding="genotypes")
    assert ds.schema["genotypes"] == rb.Tensor("int8", (2, None))
    batch = ds[:]
    assert [each.tolist() for each in batch["positions"]] == [[1, 2, 2, 3], [], [3, 6], [6]]
    assert batch["genotypes"][0].tolist() == [[2, 0, 0, -1], [1, 0, 1, 1]]
    assert batch["genotypes"][3].tolist() == [[1], [0]]
    assert ds[1]["genotypes"].shape == (2, 0)
    assert cohort.open([("1", 1, 6)], encoding="genotypes", snvs_only=True)[0][
        "positions"
    ].tolist() == [1, 3]


def test_filtered_records_keep_their_place_among_genotypes(tmp_path):
    cohort = Cohort(tmp_path, "ACGT", ["1 2 C G 1|1 FILTER=q", "1 2 C T 0|1"], pass_only=True)
    record = cohort.open([("1", 0, 4)], encoding="genotypes")[0]
    assert record["genotypes"].tolist() == [[0, 0], [0, 1]]


def test_more_alleles_than_int8_numbers(tmp_path):
    alts = ",".join("A" + "C" * count for count in range(1, 201))
    cohort = Cohort(tmp_path, "AG", [f"1 1 A {alts} 200|3"])
    assert cohort.read(0, 202) == ["A" + "C" * 200 + "G", "ACCCG".ljust(202, "N")]
    with pytest.raises(rb.Error, match="more than 127"):
        cohort.open([("1", 0, 2)], encoding="genotypes")[0]


RANDOM = {"jitter": 3, "reverse_complement": True, "haplotypes": "random"}


def epoch(ds, size, **options):
    batches = list(rb.Loader(ds, size, **options))
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    order = np.lexsort([joined["sample"], joined["region"]])
    return {name: column[order] for name, column in joined.items()}


def test_random_choices_follow_seed_epoch_and_record(dense):
    regions = [("1", start, start + 50, "+-"[start % 2]) for start in range(0, 2000, 67)]
    ds = dense.open(regions, **RANDOM)
    drawn = epoch(ds, 16, seed=1)
    same(drawn, epoch(ds, 7, seed=1, shuffle=True))
    assert not np.array_equal(drawn["shift"], epoch(ds, 16, seed=2)["shift"])
    loader = rb.Loader(ds, len(ds), seed=1)
    assert not np.array_equal(*(batch["shift"] for _ in range(2) for batch in loader))
    choices = set(zip(drawn["shift"], drawn["flipped"], drawn["haplotype"], strict=True))
    assert choices == set(itertools.product(range(-3, 4), (False, True), (0, 1)))
    for number in range(0, len(ds), 7):
        record = {name: column[number] for name, column in drawn.items()}
        _, start, _, strand = regions[record["region"]]
        letters = dense.read(start + record["shift"], 50, samples=f"s{record['sample']}")
        letters = letters[record["haplotype"]]
        is_reversed = (strand == "-") != record["flipped"]
        assert text(record["haplotypes"]) == (
            reverse_complement(letters) if is_reversed else letters
        )


def test_ranks_and_resume(dense):
    ds = dense.open(REGIONS, 40, **RANDOM)
    whole = epoch(ds, 4, shuffle=True)
    halves = [epoch(ds, 4, shuffle=True, rank=rank, world_size=2) for rank in (0, 1)]
    for half in halves:
        same(
            half,
            {name: column[half["region"] * 6 + half["sample"]] for name, column in whole.items()},
        )
    loader, resumed = (rb.Loader(ds, 5, shuffle=True) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    for expected, found in zip(batches, resumed, strict=True):
        same(expected, found)


@pytest.fixture
def bigwig(tmp_path):
    """Writes a track whose value at position p is `scale * (p + 1)`, up to position 1000."""
    pybigtools = pytest.importorskip("pybigtools")

    def write(scale=1):
        path = tmp_path / f"{scale}.bw"
        values = [("chr1", p, p + 1, scale * (p + 1.0)) for p in range(1000)]
        pybigtools.open(str(path), "w").write({"chr1": 3000}, iter(values))
        return path

    return write


def test_targets_and_tracks(dense, bigwig, tmp_path):
    values = np.arange(4 * 2 * 3, dtype=np.float16).reshape(4, 2, 3)
    np.save(tmp_path / "values.npy", values[..., 0])
    ds = dense.open(
        REGIONS,
        30,
        samples=["s3", "s0"],
        jitter=5,
        reverse_complement=True,
        targets={"many": values, "one": tmp_path / "values.npy"},
        tracks={"shared": bigwig(), "own": {"s0": bigwig(2), "s3": bigwig(3)}},
    )
    batch = pickle.loads(pickle.dumps(ds))[:]
    assert {name: column.shape[1:] for name, column in batch.items()} == {
        name: field.shape for name, field in ds.schema.items()
    }
    assert np.array_equal(batch["many"], values.reshape(8, 3))
    assert np.array_equal(batch["one"], values[..., 0].ravel())
    for row in range(8):
        _, start, _, *strand = REGIONS[row // 2]
        positions = start + batch["shift"][row] + np.arange(30)
        expected = np.where((positions >= 0) & (positions < 1000), positions + 1, 0)
        expected = expected[::-1] if bool(strand) != batch["flipped"][row] else expected
        assert np.array_equal(batch["shared"][row], expected)
        assert np.array_equal(batch["own"][row], expected * (3, 2)[row % 2])


@pytest.mark.filterwarnings("ignore:.*will read as")
@pytest.mark.parametrize("align_tracks", [False, True])
def test_tracks_keep_nothing_of_the_window_before(tmp_path, bigwig, align_tracks):
    cohort = Cohort(tmp_path, dict.fromkeys("12", "A" * 3000), ["1 1 A C 0|1", "2 1 A C 0|1"])
    starts = [10, 998, 10, 2000, 10, 2998, 10, 3000, 10, -2]
    regions = [("1", start, start + 4) for start in starts] + [("2", 10, 14)]
    found = cohort.open(regions, tracks=bigwig(), align_tracks=align_tracks)[:]["track"]
    expected = [
        [(p + 1) * (c == "1" and 0 <= p < 1000) for p in range(s, e)] for c, s, e in regions
    ]
    assert (found.reshape(len(regions), -1, 4) == np.array(expected)[:, None]).all()


def test_tracks_aligned_over_indels(dense, bigwig):
    regions = [("1", -50, 150), ("1", 400, 600, "-"), ("1", -900, -700)]
    batch = dense.open(regions, tracks=bigwig(), align_tracks=True)[:]
    assert np.array_equal(batch["track"], batch["coordinates"] + 1)


@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_stock_dataloader(dense, bigwig, torch, method):
    ds = dense.open(REGIONS, 50_000, encoding="onehot", tracks=bigwig())
    expected = ds[:]  # large enough to start threads, which a fork loses
    assert len(pickle.dumps(ds)) < 3000
    workers = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    batches = list(torch.utils.data.DataLoader(ds, batch_size=12, **workers))
    same({name: torch.cat([b[name] for b in batches]).numpy() for name in expected}, expected)


def test_split(tmp_path):
    contigs = {"chr1": "ACGT", "chr2": "GGCC"}
    cohort = Cohort(tmp_path, contigs, ["chr2 1 G T " + "0|1 " * 10])
    ds = cohort.open([("1", 0, 2), ("2", 0, 2), ("1", 2, 4)], targets=np.arange(30).reshape(3, 10))

    def pairs(part):
        batch = part[:]
        assert np.array_equal(batch["target"], batch["region"] * 10 + batch["sample"])
        return set(batch["region"].tolist()), set(batch["sample"].tolist())

    train, test = rb.genomics.split(ds, samples=["s1", "s7"], contigs="2")
    assert pairs(train) == ({0, 2}, set(range(10)) - {1, 7})
    assert pairs(test) == ({1}, {1, 7})
    train, test = rb.genomics.split(ds, samples=0.3)
    assert (len(train), len(test), pairs(train)[1] & pairs(test)[1]) == (21, 9, set())
    assert pairs(test) != pairs(rb.genomics.split(ds, samples=0.3, seed=1)[1])
    assert pairs(rb.genomics.split(train, contigs=["chr1"])[1]) == ({0, 2}, pairs(train)[1])
    with pytest.raises(rb.Error, match="leaving one set empty"):
        rb.genomics.split(ds, contigs=["1", "2"])


def test_memory_does_not_grow_with_regions_times_samples(tmp_path):
    cohort = Cohort(tmp_path, "ACGT" * 5000, ["1 2 C G " + "0|1 " * 20_000])
    regions = [("1", start, start + 4) for start in range(20_000)]
    next(iter(rb.Loader(cohort.open(regions), 8, shuffle=True)))
    tracemalloc.start()
    try:
        train, _ = rb.genomics.split(cohort.open(regions), samples=0.1)
        next(iter(rb.Loader(train, 8, shuffle=True)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(train), peak < 30e6) == (360_000_000, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be"),
        ({"length": 2**40}, "length must be"),
        ({"length": None}, "give length="),
        ({"jitter": -1}, "jitter must be"),
        ({"anchor": "middle"}, "'center'"),
        ({"encoding": "one-hot"}, "'onehot'"),
        ({"alphabet": "ACGU"}, "alphabet must be"),
        ({"unknown": 0.25, "dtype": "uint8"}, "cannot hold"),
        ({"encoding": "tokens", "dtype": "bool"}, "cannot hold"),
        ({"encoding": "tokens", "haplotypes": "mean"}, "does not apply"),
        ({"encoding": "genotypes", "reverse_complement": True}, "need a sequence"),
        ({"samples": ["s1", "s9x"]}, r"samples\[1\].* no sample 's9x'"),
        ({"samples": ["s1", "s1"]}, "twice"),
        ({"samples": [0]}, "as text"),
        ({"targets": np.zeros((6, 4))}, r"\(4, 6, ...\)"),
        ({"targets": {"region": np.zeros((4, 6))}}, "two fields"),
        ({"tracks": __file__}, "BigWig"),
    ],
)
def test_bad_options(dense, options, message):
    with pytest.raises(rb.Error, match=message):
        rb.genomics.open(dense.store, REGIONS, **{"length": 10} | options)


def test_the_held_out_part_reads_the_same_in_every_epoch(dense):
    ds = dense.open(REGIONS * 5, 40, **RANDOM)
    train, test = rb.genomics.split(ds, samples=["s1", "s2"])
    held, plain = epoch(test, 8, seed=1), dense.open(REGIONS * 5, 40, samples=["s1", "s2"])[:]
    same(held, epoch(pickle.loads(pickle.dumps(test)), 3, seed=2, shuffle=True))
    assert np.array_equal(held["haplotypes"], plain["haplotypes"][range(40), held["haplotype"]])
    assert not held["shift"].any() and not held["flipped"].any()
    assert not epoch(rb.genomics.split(test, samples="s1")[0], 8)["shift"].any()
    assert epoch(train, 8)["shift"].any()
