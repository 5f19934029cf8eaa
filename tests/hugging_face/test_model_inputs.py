"""`to="transformers"`: `model(**batch)` gives the loss of the same records taken one by one."""

import functools
import inspect
import itertools
import pickle

import numpy as np
import pytest

import ragbag as rb
from hugging_face.models import POSITIONS, documents, loss_one_by_one, tiny, torch, transformers

LEFT = rb.Pad(fill=1, side="left")
BATCHINGS = {
    "padded": {"batch_size": 5},
    "left": {"batch_size": 5, "pad": LEFT},
    "left, by name": {"batch_size": 5, "pad": {"input_ids": rb.Pad(length=16, side="left")}},
    "budget": {"batch_size": rb.Budget("input_ids", 40), "pad": rb.Pad(multiple=4)},
    "packed": {"batch_size": rb.Pack(["input_ids", "labels"], 20)},
    "packed rows": {"batch_size": rb.Pack("input_ids", 20, rows=3, fill=1)},
    "more padding than positions": {"batch_size": rb.Pack("input_ids", 10 * POSITIONS)},
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("documents") / "a.arrow", 13)


def assert_true_losses(model, dataset, alone=None, **options):
    seen = []
    for batch in rb.Loader(dataset, to="transformers", shuffle=True, **options):
        seen += (ids := batch.pop("id").tolist())
        with torch.no_grad():
            loss = model(**batch).loss.item()
        assert loss == pytest.approx(loss_one_by_one(alone or model, dataset.select(ids)), rel=1e-5)
    assert sorted(seen) == list(range(len(dataset)))


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_language_models_get_their_true_loss(dataset, kind, attention, batching):
    assert_true_losses(tiny(kind, attention), dataset, **BATCHINGS[batching])


@pytest.mark.parametrize("kind", ["bloom", "mpt", "mamba", "lfm2", "t5"])
def test_a_model_that_ignores_the_boundaries_refuses_packed_batches_only(dataset, kind):
    model, ids = tiny(kind), dataset[["input_ids", "labels"]]
    for batch in rb.Loader(ids, rb.Pack("input_ids", 40), to="transformers"):
        with pytest.raises(rb.Error, match=f"{type(model).__name__} lets the records"):
            model(**batch)
    assert_true_losses(model, dataset, batch_size=5)


def test_checking_a_model_leaves_its_training_as_it_was(dataset):
    model = tiny("granite").train()
    model.lm_head.eval()
    loader = rb.Loader(dataset[["input_ids"]], rb.Pack("input_ids", 40), to="transformers")
    with torch.autocast("cpu"):
        loss = model(**next(iter(loader))).loss
    loss.backward()
    assert all(each.grad is not None for each in model.parameters())
    assert model.training and not model.lm_head.training
    assert_true_losses(model, dataset, batch_size=rb.Pack("input_ids", 40))


def packed_batch(dataset):
    return next(
        iter(rb.Loader(dataset[["input_ids"]], rb.Pack("input_ids", 40), to="transformers"))
    )


def test_a_model_that_generates_no_text_is_checked_too(dataset):
    model = tiny("distilbert")
    with pytest.raises(rb.Error, match="DistilBertForMaskedLM lets the records"):
        model(**packed_batch(dataset))


def test_a_model_that_counts_positions_from_elsewhere_is_refused(dataset):
    model = tiny("roberta")
    with pytest.raises(rb.Error, match="RobertaForMaskedLM does not count positions from 0"):
        model(**packed_batch(dataset))


def test_a_model_of_four_tokens_can_be_checked(dataset):
    model = tiny("granite")
    model.resize_token_embeddings(4)
    batch = packed_batch(dataset)
    ids = batch["input_ids"] % 4
    assert model(**batch | {"input_ids": ids, "labels": ids}).loss.isfinite()


def test_a_model_that_is_checked_keeps_its_signature_and_pickles(dataset):
    model, batch = tiny("granite"), packed_batch(dataset)
    loss = model(**batch).loss
    assert next(iter(inspect.signature(model.forward).parameters)) == "input_ids"
    assert pickle.loads(pickle.dumps(model))(**batch).loss == loss


@pytest.mark.filterwarnings("error:inside torch.compile")
def test_a_compiled_model_is_one_graph_and_warns_unless_it_has_been_checked(dataset):
    good, bad, batch = tiny("granite"), tiny("bloom"), packed_batch(dataset)
    loss = good(**batch).loss.item()
    compiled = functools.partial(torch.compile, backend="eager", fullgraph=True)
    assert compiled(good)(**batch).loss.item() == pytest.approx(loss)
    with pytest.warns(UserWarning, match="cannot check that BloomForCausalLM"):
        compiled(bad)(**batch)


def attend_by_offsets(module, query, key, value, mask, cu_seq_lens_q, max_length_q, **options):
    """As FlashAttention is called: with no mask, and the rows end to end."""
    assert mask is None and cu_seq_lens_q.dtype == torch.int32
    assert type(max_length_q) is int and max_length_q == cu_seq_lens_q.diff().max()
    assert torch.equal(options["cu_seq_lens_k"], cu_seq_lens_q)
    assert options["max_length_k"] == max_length_q
    flat = [part.transpose(0, 1).flatten(1, 2) for part in (query, key, value)]
    records = [
        torch.nn.functional.scaled_dot_product_attention(
            *(part[:, start:stop] for part in flat), is_causal=True
        )
        for start, stop in itertools.pairwise(cu_seq_lens_q.tolist())
    ]
    return torch.cat(records, 1).transpose(0, 1).unflatten(0, (len(query), -1)), None


@pytest.mark.parametrize("batching", ["packed", "packed rows", "more padding than positions"])
def test_the_cumulative_lengths_alone_keep_records_apart(dataset, batching):
    transformers.AttentionInterface.register("by_offsets", attend_by_offsets)
    assert_true_losses(tiny("llama", "by_offsets"), dataset, tiny("llama"), **BATCHINGS[batching])


@pytest.mark.parametrize("batching", ["padded", "left", "packed"])
def test_labels_that_the_data_ignores_stay_ignored(dataset, batching):
    def ignore_prompt(batch):
        labels = [ids.astype("int32") for ids in batch["labels"]]
        for each in labels:
            each[: len(each) // 2] = -100
        return batch | {"labels": labels}

    assert_true_losses(tiny("llama"), dataset.map(ignore_prompt), **BATCHINGS[batching])


@pytest.mark.parametrize(("kind", "labels"), [("bert", "class"), ("t5", "other")])
def test_encoders_and_encoder_decoders_get_their_true_loss(tmp_path, kind, labels):
    assert_true_losses(tiny(kind), documents(tmp_path / "a.arrow", 9, labels), batch_size=4)


def test_packing_takes_the_tokens_as_labels_where_there_are_none(tmp_path):
    dataset = documents(tmp_path / "a.arrow", 9, labels=None)
    assert_true_losses(tiny("gpt2"), dataset, **BATCHINGS["packed rows"])


def test_generating_from_a_left_padded_batch_equals_generating_one_by_one(tmp_path):
    prompts = documents(tmp_path / "a.arrow", 4, None).map(lambda b: {"input_ids": b["input_ids"]})
    model, options = tiny("gpt2"), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    together, alone = (
        [
            row[-3:].tolist()
            for batch in rb.Loader(prompts, size, to="transformers", pad=LEFT)
            for row in model.generate(**batch, **options)
        ]
        for size in (4, 1)
    )
    assert together == alone


def batch_of(tmp_path, records, batch_size=2, **options):
    rb.write(tmp_path / "a.arrow", records, overwrite=True)
    loader = rb.Loader(rb.open(tmp_path / "a.arrow"), batch_size, to="transformers", **options)
    return next(iter(loader))


def plain(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


TWO = [{"input_ids": np.array(ids, "uint16")} for ids in ([5, 6, 7], [8, 9])]


def test_a_padded_batch_has_only_what_a_model_takes(tmp_path):
    records = [r | {"labels": r["input_ids"], "token_type_ids": r["input_ids"] > 0} for r in TWO]
    batch = batch_of(tmp_path, [record | {"text": "a"} for record in records], pad=rb.Pad(fill=3))
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert plain(batch) == {
        "input_ids": [[5, 6, 7], [8, 9, 3]],
        "labels": [[5, 6, 7], [8, 9, -100]],
        "token_type_ids": [[1, 1, 1], [1, 1, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


def test_a_packed_batch_has_only_what_a_model_takes(tmp_path):
    assert plain(batch_of(tmp_path, TWO, rb.Pack("input_ids", 9))) == {
        "input_ids": [[5, 6, 7, 8, 9, 0, 0, 0, 0]],
        "labels": [[-100, 6, 7, -100, 9, -100, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1, 2, 0]],
        "use_cache": False,
        "cu_seq_lens_q": [0, 3, 5, 8, 9],
        "cu_seq_lens_k": [0, 3, 5, 8, 9],
        "max_length_q": 3,
        "max_length_k": 3,
    }


def test_cut_and_empty_records_are_masked_by_what_is_left_of_them(tmp_path):
    ids = [np.arange(1, length + 1) for length in (5, 2, 0)]
    pad = rb.Pad(length=3, truncate=True, side="left")
    assert plain(batch_of(tmp_path, {"input_ids": ids, "labels": ids}, 3, pad=pad)) == {
        "input_ids": [[1, 2, 3], [0, 1, 2], [0, 0, 0]],
        "labels": [[-100, 2, 3], [-100, -100, 2], [-100, -100, -100]],
        "attention_mask": [[1, 1, 1], [0, 1, 1], [0, 0, 0]],
        "position_ids": [[0, 1, 2], [0, 0, 1], [0, 0, 0]],
    }


def test_a_tokenizers_lists_and_python_floats_become_tensors(dataset):
    lists = dataset.map(lambda b: {"input_ids": [[4, 5], []], "label": [0.5, 2.0]})
    batch = next(iter(rb.Loader(lists, 2, to="transformers")))
    assert batch["labels"].dtype == torch.float32
    assert plain(batch)["attention_mask"] == [[1, 1], [0, 0]]


PACK = {"batch_size": rb.Pack("input_ids", 9)}


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        (lambda ids: {"label": "cat"}, {}, "field 'labels'.*'cat'"),
        (lambda ids: {"labels": ids[1:]}, {"pad": LEFT}, "record 0, field 'labels'.*on the right"),
        (lambda ids: {"labels": ids[1:]}, PACK, "field 'labels'.*cannot share rows"),
        (lambda ids: {"label": 1}, PACK, "field 'labels'.*first axis varies"),
        (lambda ids: {"attention_mask": ids > 5}, PACK, "padded already"),
        (lambda ids: {"position_ids": ids}, PACK, "packing makes this field"),
        (lambda ids: {"tokens": ids}, {"batch_size": rb.Pack("tokens", 9)}, "rename"),
        (lambda ids: {}, {"pad": {"input_ids": 7}}, "takes an rb.Pad"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(tmp_path, extra, options, message):
    with pytest.raises(rb.SchemaError, match=message):
        batch_of(tmp_path, [record | extra(record["input_ids"]) for record in TWO], **options)
