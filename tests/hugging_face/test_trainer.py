import json
import sys

import numpy as np
import pytest
from support import run_python

import ragbag as rb
from hugging_face.models import documents, loss_one_by_one, tiny, torch, transformers

pytest.importorskip("accelerate")
from hugging_face.job import arguments, losses
from ragbag.transformers import Trainer


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def tokens(root):
    return documents(root / "tokens.arrow", 25)


@pytest.fixture(scope="module")
def classes(root):
    return documents(root / "classes.arrow", 11, "class")


@pytest.fixture(scope="module")
def reports(root, tokens, classes):
    """`reports(part, ranks)` lists what each rank reported."""
    code = "import sys, pathlib; from hugging_face import job; job.main(pathlib.Path(sys.argv[1]))"
    run_python(code, root, PYTHONPATH=":".join(sys.path))
    return lambda part, ranks: [
        json.loads((root / str(ranks) / f"{part} {rank}.json").read_text()) for rank in range(ranks)
    ]


@pytest.mark.parametrize("batching", ["padded", "packed"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_and_resumed_run_gives_the_unbroken_runs_losses(reports, ranks, batching):
    unbroken = reports(f"unbroken {batching}", ranks)
    assert len(set(unbroken[0])) == 14
    assert reports(f"resumed {batching}", ranks) == unbroken


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_counts_each_record_once_and_keeps_their_order(reports, ranks, tokens, classes):
    model = tiny("bert")
    with torch.no_grad():
        rows = [torch.tensor([record["input_ids"].tolist()]) for record in classes]
        logits = torch.cat([model(row).logits for row in rows]).numpy()
    for report in reports("evaluation", ranks):
        for count in (1, 6, 11):
            loss, predictions = report[str(count)]
            expected = loss_one_by_one(model, classes.select(range(count)))
            assert loss == pytest.approx(expected, rel=1e-5)
            np.testing.assert_allclose(predictions, logits[:count], atol=1e-5)
        assert report["tokens"] == pytest.approx([loss_one_by_one(tiny("gpt2"), tokens)] * 2, 1e-5)


def test_records_that_ranks_cannot_share_evenly_do_not_stop_training(reports):
    assert [report["steps for five records"] for report in reports("evaluation", 2)] == [2, 2]


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_accumulated_step_logs_the_loss_of_its_records_taken_one_by_one(
    tokens, tmp_path, is_packed
):
    model, data = tiny("gpt2"), tokens
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    expected = loss_one_by_one(model, tokens)
    if is_packed:
        data = rb.Loader(tokens, rb.Pack("input_ids", 16), to="transformers")
    args = arguments(tmp_path, gradient_accumulation_steps=25, num_train_epochs=1)
    (trainer := Trainer(model, args, train_dataset=data)).train()
    assert losses(trainer) == pytest.approx([expected], 1e-4)


class Recording(Trainer):
    def training_step(self, model, inputs, *others):
        self.seen = [*getattr(self, "seen", []), inputs.pop("id").tolist()]
        return super().training_step(model, inputs, *others)


def test_no_batch_is_lost_where_epochs_differ_in_length(tokens, tmp_path):
    def loader():
        mixed = rb.mix([tokens.select(range(5)), tokens.select(range(5, 25))], [1, 1], size=12)
        return rb.Loader(mixed, rb.Pack("input_ids", 12), shuffle=True, to="transformers")

    plain = loader()
    epochs = [[batch["id"].tolist() for batch in plain] for _ in range(12)]
    assert len(set(map(len, epochs[:3]))) > 1
    args = arguments(tmp_path, max_steps=30, remove_unused_columns=False)
    (trainer := Recording(tiny("gpt2"), args, train_dataset=loader())).train()
    assert trainer.seen == [batch for epoch in epochs for batch in epoch][:30]


def hide_some_tokens(records):
    assert set(records[0]) == {"input_ids", "attention_mask", "labels"}
    ids = torch.tensor([record["input_ids"][:2].tolist() for record in records])
    return {"input_ids": ids * (torch.rand(ids.shape) < 0.5), "labels": ids}


@pytest.mark.parametrize("step", [3, 4])  # within an epoch, and at its end
@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_random_collator_is_used_and_resumes_exactly(tokens, tmp_path, step, restores_callbacks):
    def run(checkpoint):
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": step}
        options["restore_callback_states_from_checkpoint"] = restores_callbacks
        args = arguments(tmp_path, **options)
        trainer = Trainer(tiny("gpt2"), args, hide_some_tokens, tokens.select(range(8)))
        trainer.train(checkpoint)
        return losses(trainer)

    assert run(None) == run(str(tmp_path / f"checkpoint-{step}"))


def test_metrics_get_every_record_at_once_or_batch_by_batch(classes, tmp_path):
    calls = []

    def note(prediction, compute_result=True):
        calls.append((prediction.label_ids.tolist(), len(prediction.losses), compute_result))
        return {"calls": len(calls)}

    for by_batch in (False, True):
        args = arguments(tmp_path, batch_eval_metrics=by_batch, include_for_metrics=["loss"])
        sets = {"few": classes.select(range(5))}
        metrics = Trainer(tiny("bert"), args, eval_dataset=sets, compute_metrics=note).evaluate()
    assert calls == [([0, 1, 2, 0, 1], 5, True), ([0, 1, 2, 0], 4, False), ([1], 1, True)]
    assert metrics["eval_few_calls"] == 3


def test_a_model_that_ignores_the_boundaries_is_refused_packed_batches(tokens, tmp_path):
    packed = rb.Loader(tokens, rb.Pack("input_ids", 16), to="transformers")
    trainer = Trainer(tiny("bloom"), arguments(tmp_path), train_dataset=packed)
    for call in (trainer.train, lambda: trainer.evaluate(packed)):
        with pytest.raises(rb.Error, match=r"BloomForCausalLM lets the records .* see each other"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "torch", "pad": True}, 'needs to="transformers"'),
        ({"to": "transformers", "rank": 1, "world_size": 2}, "rank 1 of 2"),
    ],
)
def test_a_loader_that_would_train_wrongly_is_refused(tokens, tmp_path, options, message):
    loader = rb.Loader(tokens, 2, **options)
    with pytest.raises(rb.Error, match=message):
        Trainer(tiny("gpt2"), arguments(tmp_path), train_dataset=loader).train()


@pytest.fixture
def fixed(tmp_path):
    ids = np.random.default_rng(0).integers(2, 40, (7, 5))
    columns = {"input_ids": ids, "label": np.arange(7, dtype="int32") % 3, "text": ["a"] * 7}
    rb.write(tmp_path / "fixed.arrow", columns)
    return rb.open(tmp_path / "fixed.arrow")


def test_a_dataset_trains_in_the_stock_trainer_as_a_list_of_its_records_does(fixed, tmp_path):
    records = [{"input_ids": r["input_ids"].tolist(), "label": int(r["label"])} for r in fixed]
    results = []
    for data in (fixed, records):
        trainer = transformers.Trainer(tiny("bert"), arguments(tmp_path, max_steps=5), None, data)
        trainer.train()
        results.append((losses(trainer), trainer.evaluate(data)["eval_loss"]))
    assert results[0] == results[1]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_tokenizer_pads_a_dataset_as_it_does_in_the_stock_trainer(classes, tmp_path, side):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"a": 0, "<pad>": 1}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", padding_side=side
    )
    ours, stock = (
        next(iter(trainer.get_eval_dataloader(classes)))
        for kind in (Trainer, transformers.Trainer)
        for trainer in [kind(tiny("bert"), arguments(tmp_path), processing_class=tokenizer)]
    )
    assert set(stock) == {"input_ids", "attention_mask", "labels"}
    assert all(torch.equal(ours[name], stock[name]) for name in stock)


def test_a_checkpoint_of_the_stock_trainer_resumes_only_when_told_to_skip_nothing(fixed, tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    transformers.Trainer(tiny("bert"), arguments(tmp_path, **options), None, fixed).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(rb.Error, match="ignore_data_skip=True"):
        Trainer(tiny("bert"), arguments(tmp_path, **options), None, fixed).train(checkpoint)
    args = arguments(tmp_path, ignore_data_skip=True, **options)
    assert Trainer(tiny("bert"), args, None, fixed).train(checkpoint).global_step == 3
