import collections
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ragbag as rb
from loader.sources import Memory, Sharded, flat, numbers

FIELDS = {
    "id": rb.Tensor("int64"),
    "tokens": rb.Tensor("int16", (None,)),
    "grid": rb.Tensor("float16", (None, None)),
    "text": rb.Text(),
    "words": rb.List(rb.Bytes()),
}


def record(number):
    return {
        "id": number,
        "tokens": np.full(number % 7, number, np.int16),
        "grid": np.full((number % 3, number % 4), number, np.float16),
        "text": f"text {number}",
        "words": [b"w%d" % number] * (number % 3),
    }


def assert_records(batch, expected):
    assert batch["id"].tolist() == list(expected)
    for row, number in enumerate(expected):
        for name, value in record(number).items():
            np.testing.assert_array_equal(
                batch[name][row], value, strict=name in ("tokens", "grid")
            )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    parts = {"a.tfrecord": range(40), "b.arrow": range(40, 100), "c.tfrecord": range(100, 110)}
    for name, span in parts.items():
        rb.write(folder / name, map(record, span), fields=FIELDS)
    return [rb.open(folder / name) for name in parts]


def span(start, stop):
    return numbers(stop).select(range(start, stop))


def unchanged(batch):
    return batch


@pytest.mark.parametrize("is_mapped", [False, True])
def test_concat_of_different_formats_reads_every_kind_of_field(files, is_mapped):
    first, second, third = files
    second = second.map(unchanged) if is_mapped else second
    joined = rb.concat([first, first.select([]), rb.concat([second, third.select(range(10))])])
    assert (len(joined), joined.schema) == (110, FIELDS)
    assert (joined.source.facts.layout is None) == is_mapped
    chosen = random.Random(0).choices(range(110), k=300)
    for dataset in (joined, pickle.loads(pickle.dumps(joined))):
        for indices in (chosen, [], [41], range(110)):
            assert_records(dataset[indices], indices)
    for size in (1, 16, rb.Budget("tokens", 40)):
        batches = list(rb.Loader(joined, size, shuffle=True))
        assert sorted(flat(batches)) == list(range(110))
        for batch in batches:
            assert_records(batch, batch["id"].tolist())


def test_error_in_a_combined_dataset_names_the_file_and_its_own_record(files):
    mixed = rb.mix([files[0].select([1, 2]), files[2].select([4])], [1, 1])
    with pytest.raises(rb.SchemaError, match=r"c\.tfrecord', record 4, field 'tokens'"):
        list(rb.Loader(mixed, 2, pad={"tokens": rb.Pad(length=3)}))


def test_views_report_what_their_files_skipped(files, tmp_path):
    path = tmp_path / "cut.tfrecord"
    path.write_bytes(Path(files[0].source.files[0].name).read_bytes()[:-3])
    with pytest.warns(UserWarning, match="skipped 1"):
        damaged = rb.open(path, on_corrupt="skip")
    (message,) = rb.mix([damaged.map(unchanged), files[1]], [1, 1]).skipped
    assert "cut.tfrecord" in message
    assert files[1].skipped == []


def test_each_part_keeps_its_own_default(files):
    def with_default(part, value):
        fields = {"id": None, "origin": rb.Tensor("int64", default=value)}
        return rb.open(part.source.files[0].name, fields=fields)

    joined = rb.concat([with_default(files[0], 1), with_default(files[2], 2)])
    assert joined[[45, 0]]["origin"].tolist() == [2, 1]


def test_axis_that_differs_between_parts_varies_in_every_batch():
    def part(width):
        return rb.Dataset(Memory({"id": np.arange(3), "x": np.full((3, 2, width), width)}))

    joined = rb.concat([part(2), part(5)])
    assert joined.schema["x"] == rb.Tensor("int64", (2, None))
    assert joined[[0, 1]]["x"].lengths.tolist() == [2, 2]
    assert [row.tolist() for row in joined[[4, 0]]["x"]] == [[[5] * 5] * 2, [[2] * 2] * 2]
    assert [len(batch["id"]) for batch in rb.Loader(joined, rb.Budget("x", 10))] == [2, 2, 2]


def test_parts_that_do_not_agree_are_refused():
    with pytest.raises(rb.SchemaError, match=r"field 'id': dataset 1 gives .*float32"):
        rb.concat([numbers(3), numbers(3).map(lambda batch: {"id": batch["id"].astype("f4")})])
    with pytest.raises(rb.SchemaError, match=r"dataset 1 has the fields \['other'\]"):
        rb.concat([numbers(3), numbers(3).map(lambda batch: {"other": batch["id"]})])


JOINS = [rb.concat, lambda parts: rb.mix(parts, [1] * len(parts))]


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds,
        lambda ds: ds.rename({"t": "u"}).select([0]),
        lambda ds: ds.map(lambda batch: batch | {"later": batch["t"] + 1}),
        lambda ds: ds.map(lambda record: {"u": record["t"]}, batched=False),
        lambda ds: rb.zip([numbers(1), ds]),
        lambda ds: rb.concat([ds, ds]),
    ],
)
def test_times_in_different_units_are_not_joined(tmp_path, join, view):
    for unit in ("s", "ms"):
        np.save(tmp_path / f"{unit}.npy", np.array([7], f"datetime64[{unit}]"))
    parquet.write_table(pa.table({"t": pa.array([7], pa.timestamp("ms"))}), tmp_path / "a.parquet")
    seconds, same = (rb.open(tmp_path / f"{u}.npy").rename({"value": "t"}) for u in ("s", "ms"))
    table = rb.open(tmp_path / "a.parquet")
    with pytest.raises(rb.SchemaError, match=r"dataset 2 counts time in 's'.* in 'ms'"):
        join([view(table), view(same), view(seconds)])
    converted = seconds.map(lambda batch: batch | {"t": batch["t"] * 1000})
    assert len(join([view(table), view(same), view(converted)])) >= 3


def test_lists_of_times_have_a_unit_too(tmp_path):
    for unit in ("us", "ns"):
        times = pa.array([[1]], pa.list_(pa.duration(unit)))
        parquet.write_table(pa.table({"t": times}), tmp_path / unit)
    with pytest.raises(rb.SchemaError, match="counts time in 'ns'"):
        rb.concat([rb.open(tmp_path / "us"), rb.open(tmp_path / "ns")])


@pytest.mark.parametrize("join", JOINS)
def test_labels_that_number_their_classes_differently_are_not_joined(tmp_path, join):
    def labelled(*names):
        path = tmp_path / f"{'-'.join(names)}.arrow"
        rb.write(path, {"label": np.arange(len(names))}, metadata={"class_names": {"label": names}})
        return rb.open(path)

    cats, pets, dogs = labelled("cat"), labelled("cat", "dog"), labelled("cat", "fox", "dog")
    with pytest.raises(rb.SchemaError, match=r"1 stands for 'fox' in dataset 2, but for 'dog'"):
        join([cats, pets, dogs])
    with pytest.raises(rb.SchemaError, match=r"'fox' in .*cat-fox-dog.arrow"):
        rb.open([tmp_path / "cat-dog.arrow", tmp_path / "cat-fox-dog.arrow"])
    with pytest.raises(rb.SchemaError, match=r"'fox' in .*cat-fox-dog.arrow"):
        rb.open(tmp_path / "cat-*.arrow")
    renumbered = dogs.map(lambda batch: {"label": np.array([0, 2, 1])[batch["label"]]})
    assert set(join([cats, pets, renumbered])["label"]) == {0, 1, 2}


def test_random_maps_inside_and_outside_a_mix_draw_differently():
    def draw(name):
        return lambda batch, rng: batch | {name: rng.random(len(batch["id"]))}

    inner = numbers(50).map(draw("inner"), random=True)
    mixed = rb.mix([inner, inner], [1, 1]).map(draw("outer"), random=True)

    def draws(threads):
        loader = rb.Loader(mixed, 3, shuffle=True, threads=threads)
        return [x for batch in loader for x in (*batch["inner"], *batch["outer"])]

    assert len(set(draws(1))) == 200
    assert draws(1) == draws(3)


def test_mix_holds_every_record_and_keeps_its_proportions_in_any_stretch():
    choices = random.Random(0)
    for _ in range(100):
        sizes = [choices.randint(1, 300) for _ in range(choices.randint(1, 7))]
        weights = np.array([choices.uniform(0.05, 1) for _ in sizes])
        parts = [span(1000 * n, 1000 * n + size) for n, size in enumerate(sizes)]
        part, inside = np.divmod(rb.mix(parts, weights)[:]["id"], 1000)
        for number, size in enumerate(sizes):
            times = np.bincount(inside[part == number], minlength=size)
            assert len(times) == size
            assert 1 <= times.min() >= times.max() - 1
            due = np.arange(1, len(part) + 1) * weights[number] / weights.sum()
            assert np.abs(np.cumsum(part == number) - due).max() < 4


def test_mix_is_just_long_enough_and_ignores_a_weight_of_zero():
    mixed = rb.mix([span(0, 8), span(10, 11), span(20, 20), span(30, 99)], [0.8, 0.2, 0, 0])
    assert collections.Counter(mixed[:]["id"].tolist()) == dict.fromkeys(range(8), 1) | {10: 2}


def test_small_mix_samples_without_favouring_a_place_or_a_period():
    taken = rb.mix([numbers(10_000)], [1], size=1000)[:]["id"]
    assert len(set(taken.tolist())) == 1000
    assert np.bincount(taken // 1000).tolist() == [100] * 10
    assert np.bincount(taken % 10, minlength=10).min() > 80


def test_mix_of_trillions_stays_exact():
    mixed = rb.mix([numbers(3 * 10**12), span(10**13, 10**13 + 7)], [3, 1])
    assert len(mixed) == 4 * 10**12
    assert 3 * 10**12 - 1 in mixed[-2:]["id"]
    assert (mixed[-400:]["id"] >= 10**13).sum() == 100


def test_stock_dataloader_gives_one_mixed_stream_for_any_number_of_workers(torch):
    mixed = rb.mix([span(0, 4000), span(5000, 5300)], [0.8, 0.2], size=10_000)

    def stream(workers):
        generator = torch.Generator().manual_seed(0)
        options = {"shuffle": True, "generator": generator, "num_workers": workers}
        return flat(torch.utils.data.DataLoader(mixed, 500, **options))

    alone = stream(0)
    assert np.mean(np.array(alone) < 5000) == 0.8
    assert stream(2) == alone


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rb.concat([]), "list of one or more"),
        (lambda: rb.concat(numbers(3)), "list of one or more"),
        (lambda: rb.mix([numbers(3)], [1, 2]), "1 datasets, but 2 weights"),
        (lambda: rb.mix([numbers(3)], [-1]), "negative"),
        (lambda: rb.mix([numbers(3)], [np.inf]), "list of numbers"),
        (lambda: rb.mix([numbers(3)] * 2, {0: 1, 1: 3}), "list of numbers"),
        (lambda: rb.mix([numbers(0)], [1]), "is empty"),
        (lambda: rb.mix([numbers(3), numbers(3)], [1, 1e-30]), "size of a mix"),
        (lambda: numbers(10).split(0.1), "list of numbers"),
        (lambda: numbers(10).split([0.5, 0.4]), "add up to 0.9"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(rb.Error, match=message):
        call()


def remote(first):
    return rb.Dataset(Sharded({"id": np.arange(first, first + 8000)}, 50, 2**20, 64 * 2**20))


@pytest.mark.parametrize(
    "view",
    [
        lambda a, b: rb.concat([a, span(20_000, 21_000), b]),
        lambda a, b: rb.concat([a.split([0.9, 0.1])[0], b.select(range(100, 7000, 3))]),
        lambda a, b: rb.mix([a, b], [1, 1]).map(unchanged),
    ],
)
def test_views_of_remote_data_keep_their_reads_together(view):
    parts = remote(0), remote(10_000)
    dataset = view(*parts)
    with pytest.raises(rb.Error, match='shuffle="window"'):
        rb.Loader(dataset, 32, shuffle=True)
    everything = dataset[:]["id"].tolist()
    for part in parts:
        part.source.events.clear()
    assert sorted(flat(rb.Loader(dataset, 32, shuffle="window"))) == sorted(everything)
    for part in parts:
        expected = set()
        for kind, touched in part.source.events:
            assert len(touched) <= 32
            expected |= touched if kind == "expect" else set()
            assert touched <= expected


@pytest.mark.parametrize("parts", [2, 9])
def test_mapped_parts_keep_every_shape_in_the_order_asked_for(parts):
    def boxes(numbers):
        return [np.full((n % 3, n % 4), n, "i2") for n in numbers]

    def part(first):
        def add_boxes(batch):
            ids = batch["id"] + first
            arrays = boxes(ids)
            values = np.concatenate([each.ravel() for each in arrays])
            offsets = np.cumsum([0, *(each.size for each in arrays)])
            shapes = np.array([each.shape for each in arrays])
            return {"id": ids, "box": rb.Ragged(values, offsets, shapes, record_shape=(None, None))}

        return numbers(10).map(add_boxes)

    wanted = np.random.default_rng(0).integers(0, 10 * parts, 200)
    batch = rb.concat([part(10 * n) for n in range(parts)])[wanted]
    assert batch["id"].tolist() == wanted.tolist()
    for row, box in enumerate(boxes(wanted)):
        np.testing.assert_array_equal(batch["box"][row], box, strict=True)


def test_datasets_may_be_joined_one_at_a_time(tmp_path):
    rb.write(tmp_path / "two.arrow", {"id": np.arange(2)})
    whole = part = rb.open(tmp_path / "two.arrow")
    for _ in range(400):
        whole = rb.concat([whole, part])
    assert flat(rb.Loader(whole, 100)) == [0, 1] * 401
