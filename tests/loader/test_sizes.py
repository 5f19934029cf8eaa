import itertools

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory, flat, ids, lognormal_lengths, sentences, token_columns


def of_lengths(*lengths):
    return rb.Dataset(Memory(token_columns(np.array(lengths, np.int64))))


@pytest.fixture(scope="module")
def corpus():
    return rb.Dataset(Memory(token_columns(lognormal_lengths(10_000, 200, 2048))))


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_budget_holds_with_little_padding(corpus, shuffle):
    loader = rb.Loader(corpus, rb.Budget("tokens", 8192), shuffle=shuffle, pad=True)
    steps, batches = len(loader), list(loader)
    assert len(batches) == steps
    assert sorted(flat(batches)) == list(range(10_000))
    cells = [batch["tokens"].size for batch in batches]
    assert max(cells) <= 8192
    assert sum(batch["tokens_length"].sum() for batch in batches) > 0.95 * sum(cells)
    assert sum(cells) > 0.9 * 8192 * steps


@pytest.mark.parametrize(
    "pad", [rb.Pad(multiple=32), rb.Pad(length=100), rb.Pad(length=10, truncate=True)]
)
def test_budget_counts_what_padding_adds_or_cuts(pad):
    loader = rb.Loader(sentences(500), rb.Budget("tokens", 400), pad={"tokens": pad})
    cells = [batch["tokens"].size for batch in loader]
    assert 350 < max(cells) <= 400


@pytest.mark.parametrize("size", [rb.Budget("tokens", 8192), rb.Pack("tokens", 2048, 4)])
def test_epochs_have_equal_lengths_but_other_batches(corpus, size):
    loader = rb.Loader(corpus, size, shuffle=True)
    first, second = ({frozenset(batch) for batch in ids(loader)} for _ in range(2))
    assert len(first) == len(second) == len(loader)
    assert len(first & second) < 0.02 * len(first)
    longest = [len(batch) for batch in ids(loader)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.2


def test_planning_reads_only_lengths(corpus):
    corpus.source.records_read = 0
    assert len(rb.Loader(corpus, rb.Budget("tokens", 8192))) > 0
    assert corpus.source.records_read == 0
    assert len(rb.Loader(corpus.map(lambda batch: batch), rb.Pack("tokens", 2048))) > 0
    assert corpus.source.records_read < 500


@pytest.mark.parametrize("size", [rb.Budget("tokens", 100), rb.Pack("tokens", 100)])
@pytest.mark.parametrize("shuffle", [True, "window"])
def test_ranks_take_equal_steps_and_every_record_once(size, shuffle):
    for count, world in itertools.product([0, 8, 9, 30, 101], [2, 3, 8]):
        ranks = [
            rb.Loader(sentences(count), size, shuffle=shuffle, rank=rank, world_size=world)
            for rank in range(world)
        ]
        taken = [ids(loader) for loader in ranks]
        assert {*map(len, taken)} == {len(taken[0])}
        assert all(itertools.chain(*taken))
        assert sorted(n for rank in taken for batch in rank for n in batch) == list(range(count))


def test_batches_that_cannot_be_split_for_all_ranks_name_the_choices():
    options = {"batch_size": rb.Budget("tokens", 10), "rank": 0, "world_size": 2}
    with pytest.raises(rb.Error, match="drop_last=True"):
        len(rb.Loader(of_lengths(9, 9, 9), **options))
    assert len(rb.Loader(of_lengths(9, 9, 9), drop_last=True, **options)) == 1


@pytest.mark.parametrize("size", [rb.Budget("tokens", 10), rb.Pack("tokens", 10)])
def test_record_over_the_limit_is_named_before_any_batch(size):
    with pytest.raises(rb.SchemaError, match="record 2, field 'tokens': its length of 11 is over"):
        next(iter(rb.Loader(of_lengths(3, 10, 11, 4), size)))


@pytest.mark.parametrize("size", [rb.Budget("tokens", 10), rb.Pack("tokens", 10)])
def test_empty_records_are_delivered(size):
    assert sorted(flat(rb.Loader(of_lengths(0, 10, 0, 3), size, pad=True))) == [0, 1, 2, 3]
    assert sorted(flat(rb.Loader(of_lengths(0, 0), size))) == [0, 1]


@pytest.mark.parametrize(("name", "message"), [("id", "one varying axis"), ("x", "no such field")])
def test_field_without_lengths_is_refused(name, message):
    with pytest.raises(rb.SchemaError, match=message):
        len(rb.Loader(sentences(5), rb.Budget(name, 100)))


def with_tokens(batch, change):
    return batch | {"tokens": rb.Ragged.from_arrays(map(change, batch["tokens"]), (None,))}


def test_budget_follows_a_map_that_changes_lengths():
    cut = sentences(300).map(lambda batch: with_tokens(batch, lambda row: row[:50]))
    assert max(b["tokens"].size for b in rb.Loader(cut, rb.Budget("tokens", 50), pad=True)) == 50
    grown = sentences(300).map(lambda batch: with_tokens(batch, lambda row: np.tile(row, 2)))
    assert (
        max(b["tokens"].size for b in rb.Loader(grown, rb.Budget("tokens", 400), pad=True)) == 400
    )


@pytest.mark.parametrize("size", [rb.Budget("tokens", 10), rb.Pack("tokens", 10)])
def test_record_that_grows_after_planning_is_an_error(size):
    repeats = [1]
    grown = of_lengths(5, 5).map(lambda b: with_tokens(b, lambda row: np.tile(row, repeats[0])))
    loader = rb.Loader(grown, size)
    len(loader)
    repeats[0] = 2
    with pytest.raises(rb.SchemaError, match=r"record \d, field 'tokens'.*longer"):
        list(loader)


def test_packed_rows_hold_segments_and_positions():
    (batch,) = rb.Loader(of_lengths(2, 4, 3, 1), rb.Pack("tokens", 6, 2, fill=-1))
    assert {name: column.tolist() for name, column in batch.items()} == {
        "id": [1, 0, 2, 3],
        "tokens": [[2, 2, 2, 2, 1, 1], [3, 3, 3, 4, -1, -1]],
        "tokens_segment": [[1, 1, 1, 1, 2, 2], [1, 1, 1, 2, 0, 0]],
        "tokens_position": [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 0, 0]],
        "tokens_length": [4, 2, 3, 1],
        "tokens_row": [0, 0, 1, 1],
    }


def test_packing_wastes_little_and_keeps_every_token(corpus):
    batches = list(rb.Loader(corpus, rb.Pack("tokens", 2048, 8), shuffle=True))
    assert {batch["tokens"].shape for batch in batches[:-1]} == {(8, 2048)}
    tokens = np.concatenate([batch["tokens"] for batch in batches])
    real = np.concatenate([batch["tokens_segment"] for batch in batches]) > 0
    assert real.mean() > 0.99
    assert np.array_equal(np.sort(tokens[real]), corpus[:]["tokens"].values)


def test_fields_of_equal_length_are_packed_alike():
    def add_pairs(batch):
        pairs = [np.stack([row, -row], 1) for row in batch["tokens"]]
        return batch | {"pairs": rb.Ragged.from_arrays(pairs, (None, 2))}

    for batch in rb.Loader(sentences(50).map(add_pairs), rb.Pack(["tokens", "pairs"], 128, 2)):
        assert np.array_equal(batch["pairs"], np.stack([batch["tokens"], -batch["tokens"]], 2))

    uneven = sentences(9).map(lambda b: b | {"other": with_tokens(b, lambda r: r[1:])["tokens"]})
    with pytest.raises(rb.SchemaError, match="field 'other': its length is not that of 'tokens'"):
        list(rb.Loader(uneven, rb.Pack(["tokens", "other"], 128)))


def test_packing_does_not_replace_a_field():
    clashing = sentences(9).map(lambda batch: batch | {"tokens_segment": batch["id"]})
    with pytest.raises(rb.SchemaError, match="'tokens_segment', which is already a field"):
        list(rb.Loader(clashing, rb.Pack("tokens", 128)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: rb.Budget(["tokens"], 64),
        lambda: rb.Pack(64, "tokens"),
        lambda: rb.Pack("tokens", 64, fill="<pad>"),
        lambda: rb.Pad(fill=None),
        lambda: rb.Pad(fill=[0, 1]),
        lambda: rb.Pad(multiple=2.5),
        lambda: rb.Pad(length="8"),
    ],
)
def test_mistyped_sizes_and_fills_are_refused_at_once(make):
    with pytest.raises(rb.Error, match=", not "):
        make()


def test_packed_fields_may_have_fills_of_their_own():
    both = of_lengths(2).map(lambda batch: batch | {"labels": batch["tokens"]})
    (batch,) = rb.Loader(both, rb.Pack(["tokens", "labels"], 3, fill={"labels": -100}))
    assert (batch["tokens"][0, -1], batch["labels"][0, -1]) == (0, -100)
    for fill in ({"label": 1}, {"tokens": {}}, None):
        with pytest.raises(rb.Error, match="fill"):
            rb.Pack("tokens", 3, fill=fill)
