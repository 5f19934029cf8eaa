"""The stored form: its size, its stability, and what damage to it does."""

import ctypes
import gzip
import json
import mmap
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from genomics.cohorts import Cohort, bcftools, random_bases, text, write_fasta, write_vcf

import ragbag as rb
from ragbag.kernels.memory import address_of

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_2 = GOLDEN.with_name("golden_2")
FUZZ_CASES = int(os.environ.get("RAGBAG_FUZZ_CASES", "3000"))


def golden_cohort(folder):
    """What made the golden store. It has every part of a block, and a haploid stretch."""
    common = [f"1 {p} A C " + "0|1 1|1 " * 16 for p in range(1, 9)]
    rare = ["1 9 CGT C,CGTAA 1|2", "1 10 G T 1|.", "1 12 T <DEL> END=14 0|1", "X 2 G A 1"]
    records = common + [record + " 0|0" * 31 for record in rare]
    return Cohort(folder, {"1": "AAAAAAAACGTTgcaN", "X": "GGCC"}, records)


def test_golden_store(tmp_path):
    """If this fails, stores that users have built would be misread: raise the VERSION."""
    for store in (GOLDEN, golden_cohort(tmp_path).store):
        ds = rb.genomics.open(store, [("1", 0, 16), ("X", 0, 16)], encoding="bytes", missing="N")
        assert text(ds[0]["haplotypes"]) == ["AAAAAAAACTGCANNN", "CCCCCCCCCGTAATAN"]
        assert text(ds[1]["haplotypes"]) == ["CCCCCCCCCGTTGCAN"] * 2
        assert text(ds[32]["haplotypes"][:, :4]) == ["GACC"] * 2
        second = rb.genomics.open(store, [("X", 0, 4)], encoding="bytes", haploid="N")
        assert text(second[0]["haplotypes"]) == ["GACC", "NNNN"]


def second_golden_store(folder):
    """What version 2 added: an inversion, a contig that some lack, extracts and regions."""
    fasta = write_fasta(folder / "ref.fa", {"1": "AACCGTTTAC", "Y:1-4": "GGCC", "2": "TT"})
    files = [
        write_vcf(folder / "1.vcf", "1", ["1 2 A <INV> END=5 0|0 1|0", "1 9 A G 1|1 1|1"]),
        write_vcf(folder / "Y.vcf", "Y", ["Y 2 G A 1"], ["s1"]),
    ]
    rb.genomics.build(files, fasta, folder / "store", regions=[("1", 0, 6), ("Y", 0, 4)])
    return folder / "store"


def test_second_golden_store(tmp_path):
    for store in (GOLDEN_2, second_golden_store(tmp_path)):
        ds = rb.genomics.open(store, [("1", 1, 5), ("Y", 0, 4)], encoding="bytes", coordinates=True)
        assert text(ds[:]["haplotypes"][:, 0]) == ["ACCG", "ACGG", "NNNN", "GACC"]
        assert ds[1]["coordinates"][0].tolist() == [1, 4, 3, 2]
        with pytest.warns(UserWarning) as said:
            rb.genomics.open(store, [("1", 6, 8), ("2", 0, 2)])
        assert "no record on '2'" in str(said[0].message) and "2 regions" in str(said[1].message)


def test_packed_reference_pages(tmp_path):
    rng, page = random.Random(0), 2**18
    letters = "CGTa" + "A" * 60 + "".join(rng.choices("ACGTacgt", k=4 * page - 64))
    letters = letters[:page] + "NR" + letters[page + 2 :]
    contigs = {"1": letters[: 2 * page + 1001], "2": letters[2 * page + 1001 :]}
    cohort = Cohort(tmp_path, contigs, [f"2 71 {contigs['2'][70:75]} {contigs['2'][70]} 1|0"])
    pages = rb.open(cohort.store / "reference")[:4]["data"]
    assert [len(each) / page for each in pages] == [3 / 8, 1, 3 / 8, 1]
    assert (pages[0][:16], pages[0][page // 4]) == (b"\5" + bytes(7) + b"\6" + bytes(7), 8)
    for name, bases in contigs.items():
        shorter = bases[:71] + bases[75:] if name == "2" else bases
        found = cohort.open([(name, 0, len(bases))], soft_mask="keep")[0]["haplotypes"]
        assert text(found) == [shorter.ljust(len(bases), "N"), bases]
        starts = [*rng.sample(range(len(bases) - 99), 200), page - 1050, page - 50]
        found = cohort.open([(name, start, start + 99) for start in starts])[:]["haplotypes"]
        assert text(found[:, 1]) == [bases[start : start + 99].upper() for start in starts]


def frequencies(kind, rng, sites):
    return {
        "even": np.full(sites, 0.05),
        "common": np.full(sites, 0.2),
        "rare": rng.beta(0.1, 30, sites),
        "linked": rng.beta(0.3, 2, sites),
    }[kind]


@pytest.mark.parametrize("samples", [3, 200, 2000])
@pytest.mark.parametrize("kind", ["even", "common", "rare", "linked"])
def test_exact_and_smaller_than_bcf(tmp_path, kind, samples):
    rng, sites = np.random.default_rng(0), min(20_000, 1_600_000 // samples)
    bases = random_bases(random.Random(0), 50 * sites)
    positions = np.sort(rng.choice(len(bases), sites, replace=False))
    carried = rng.random((sites, 2 * samples)) < frequencies(kind, rng, sites)[:, None]
    if kind == "linked":  # each haplotype copies one of a few founders, a stretch at a time
        for start in range(0, sites, 200):
            founders = rng.integers(min(20, 2 * samples), size=2 * samples)
            carried[start : start + 200] = carried[start : start + 200, founders]
    alts = [rng.choice([base for base in "ACGT" if base != bases[p]]) for p in positions]
    calls = np.tile(np.frombuffer(b" 0|0" * samples, np.uint8), (sites, 1))
    calls[:, 1::2] += carried
    records = [
        f"1 {p + 1} {bases[p]} {a}{text(c)}" for p, a, c in zip(positions, alts, calls, strict=True)
    ]
    cohort = Cohort(tmp_path, bases, records)

    bcftools.view("-Ob", "-o", str(tmp_path / "calls.bcf"), str(cohort.vcf), catch_stdout=False)
    assert (cohort.store / "variants.arrow").stat().st_size < (
        tmp_path / "calls.bcf"
    ).stat().st_size
    found = cohort.open([("1", 0, len(bases))])[:200]["haplotypes"].reshape(-1, len(bases))
    expected = np.tile(np.frombuffer(bases.encode(), np.uint8), (len(found), 1))
    changed = np.frombuffer("".join(alts).encode(), np.uint8)
    expected[:, positions] = np.where(carried.T[: len(found)], changed, expected[:, positions])
    assert np.array_equal(found, expected)


def test_flipped_bytes_are_caught_or_harmless(tmp_path):
    store, rng = shutil.copytree(GOLDEN, tmp_path / "store"), random.Random(0)

    def read():
        return rb.genomics.open(store, [("1", 0, 16), ("X", 0, 16)], haploid="N")[:]["haplotypes"]

    expected, caught = read(), 0
    for _ in range(FUZZ_CASES // 10):
        file = rng.choice(sorted(store.rglob("*.arrow")))
        sound = file.read_bytes()
        damaged = bytearray(sound)
        damaged[rng.randrange(len(sound))] ^= 1 << rng.randrange(8)
        file.unlink()
        file.write_bytes(damaged if rng.random() < 0.9 else sound[: rng.randrange(len(sound))])
        try:
            assert np.array_equal(read(), expected)
        except rb.Error:
            caught += 1
        file.unlink()
        file.write_bytes(sound)
    assert caught > FUZZ_CASES // 40


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        if data:
            at = rng.randrange(min(len(data), rng.choice([24, 99, len(data)])))
            data[at] = rng.choice([0, 255, rng.randrange(64), data[at] ^ 1 << rng.randrange(8)])
    return bytes(data if rng.random() < 0.9 else data[: rng.randrange(len(data) + 1)])


def test_kernels_stay_inside_damaged_blocks(dense, tmp_path):
    """The damage is past the checksums, and the block ends at a page that cannot be read."""
    size = 16 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(address_of(memory) + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    regions = [("1", 0, 10), ("1", 400, 500, "-"), ("1", 1500, 1600)]
    options = [
        {"anchor": "center", "coordinates": True, "missing": "N", "haploid": "N"},
        {"encoding": "onehot", "snvs_only": True},
        {"encoding": "genotypes"},
    ]
    cohorts = [dense, golden_cohort(tmp_path)]
    datasets = [
        c.open(regions[: 3 if c is dense else 1], 1500, **o) for c in cohorts for o in options
    ]
    rng, refused = random.Random(1), 0
    for _ in range(FUZZ_CASES):
        ds = rng.choice(datasets)
        store, pages = ds.source.store, ds.source.store._file
        block = rng.randrange(len(store._layouts))
        data = mutate(pages.records[block]["data"], rng)
        memory[size - len(data) : size] = np.frombuffer(data, np.uint8)
        spans = pages.records.source.spans("data", np.arange(len(store._layouts)))
        spans[block] = guard.value - len(data), len(data)
        pages._spans_of, store._layouts["base"] = spans.__getitem__, 0
        try:
            assert len(ds[:]["sample"]) == len(ds)
        except rb.Error:
            refused += 1
    assert FUZZ_CASES / 10 < refused < FUZZ_CASES


ODD_VALUES = [None, -1, 2**70, 1.5, "", "../x", [], [[]], {}, {"1": [0, 2**31]}, {"1": [3, 1]}, [1]]


def test_damage_under_valid_checksums(tmp_path):
    store, rng, refused = shutil.copytree(GOLDEN, tmp_path / "store"), random.Random(2), 0
    for _ in range(FUZZ_CASES // 10):
        file = rng.choice(sorted(store.rglob("*.arrow")))
        records = rb.open(GOLDEN / file.relative_to(store))[:]["data"]
        number, how = rng.randrange(len(records)), rng.random()
        if how < 0.4:
            description = json.loads(records[-1])
            description[rng.choice(list(description))] = rng.choice(ODD_VALUES)
            records[-1] = json.dumps(description).encode()
        elif how < 0.5:
            del records[number]
        else:
            records[number] = mutate(records[number], rng)
        rb.write(file, [{"data": record} for record in records], overwrite=True)
        try:
            ds = rb.genomics.open(store, [("1", 0, 16), ("X", 0, 16)], haploid="N")
            assert ds[:]["haplotypes"].shape[1:] == (2, 16, 4)
        except rb.Error:
            refused += 1
        file.unlink()
        shutil.copy(GOLDEN / file.relative_to(store), file)
    assert refused > FUZZ_CASES // 30


@pytest.mark.filterwarnings("ignore")
def test_damaged_inputs(tmp_path):
    cohort, rng, refused = golden_cohort(tmp_path), random.Random(3), 0
    bed = tmp_path / "genes.bed"
    bed.write_text("chr\tstart\tend\n1\t0\t16\tx\t0\t-\nX\t1\t3\n")
    bcf = tmp_path / "calls.bcf"
    bcftools.view("-Ou", "-o", str(bcf), str(cohort.vcf), catch_stdout=False)
    if bcf.read_bytes().startswith(b"\x1f\x8b"):  # its checksums would keep damage from the parser
        bcf.write_bytes(gzip.decompress(bcf.read_bytes()))
    for _ in range(FUZZ_CASES // 20):
        file = rng.choice([cohort.vcf, bcf, cohort.fasta, bed])
        sound = file.read_bytes()
        starts = [at for at, byte in enumerate(sound) if byte == ord("\n")]
        at = rng.choice([rng.randrange(len(sound)), rng.choice(starts) + rng.randrange(20)])
        inserted = bytes(rng.choices(b"\0\xff\n\t >:-.,/|<*09AN", k=rng.randrange(3)))
        file.write_bytes(sound[:at] + inserted + sound[at + rng.randrange(3) :])
        try:
            calls = bcf if file == bcf else cohort.vcf
            rb.genomics.build(calls, cohort.fasta, cohort.store, overwrite=True)
            assert cohort.open(bed, 9)[:]["haplotypes"].shape[1:] == (2, 9)
        except rb.Error:
            refused += 1
        file.write_bytes(sound)
    assert refused > FUZZ_CASES // 100


def test_a_newer_store_is_refused(tmp_path):
    file = shutil.copytree(GOLDEN, tmp_path / "store") / "variants.arrow"
    records = [each.replace(b'"version":1', b'"version":3') for each in rb.open(file)[:]["data"]]
    rb.write(file, [{"data": record} for record in records], overwrite=True)
    with pytest.raises(rb.Error, match=r"version 3.*Upgrade"):
        rb.genomics.open(tmp_path / "store", [("1", 0, 4)])
