"""A Trainer in this process. test_training.py runs one on several ranks."""

import logging
import pickle

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory, flat, ids, numbers, token_columns
from ragbag.integrations import lightning as integration

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

COUNT, EPOCHS = 41, 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(lightning.LightningModule):
    def __init__(self, *, estimates=False, fails_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.estimates, self.fails_at = estimates, fails_at
        self.steps, self.validated = [], {}

    @property
    def seen(self):
        return [(epoch, number) for epoch, (batch,) in self.steps for number in batch]

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise RuntimeError("out of memory")
        batches = batch if isinstance(batch, list) else [batch]
        self.steps.append((self.current_epoch, [each and each["id"].tolist() for each in batches]))
        return self.weight.square()

    def validation_step(self, batch):
        self.validated.setdefault(self.current_epoch, []).extend(batch["id"].tolist())

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches > 0
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return [optimizer], [self.schedule]


def fit(train, *, save=None, resume=None, validation=None, module=None, callbacks=(), **options):
    """`save` is a folder for a checkpoint after every step, validation and epoch."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    kinds = {
        "{step}": {"every_n_train_steps": 1},
        "{epoch}": {"every_n_epochs": 1, "save_on_train_epoch_end": True},
        "validated-{step}": {"every_n_epochs": 1, "save_on_train_epoch_end": False, "mode": "max"},
    }
    savers = [saver(save, name, save_top_k=-1, **kind) for name, kind in kinds.items() if save]
    if savers:  # Lightning wants each to have a key of its own
        savers[1].__class__ = type("AtEpochEnd", (saver,), {})
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[*savers, *callbacks],
        enable_checkpointing=bool(savers or callbacks),
        num_sanity_val_steps=0,
        **{"max_epochs": EPOCHS} | QUIET | options,
    )
    module = module or Module()
    trainer.fit(module, train, validation or rb.Loader(numbers(1), 1), ckpt_path=resume)
    return module


def shuffled(size, count=COUNT):
    return rb.Loader(numbers(count), size, shuffle=True, to="torch")


def uneven():
    """Its epochs have 4, 6 and 3 steps."""
    dataset = rb.Dataset(Memory(token_columns(np.tile([1, 10], 8))))
    options = {"shuffle": True, "weights": np.tile([3, 1], 8), "pad": True, "seed": 588}
    return rb.Loader(dataset, rb.Budget("tokens", 10), **options)


def combined(mode):
    loaders = [shuffled(2, 4), shuffled(2, 10)]
    return lightning.pytorch.utilities.CombinedLoader(loaders, mode)


def test_epochs_whose_steps_vary_are_whole_and_validated():
    alone = uneven()
    epochs = [ids(alone) for _ in range(EPOCHS)]
    assert [len(each) for each in epochs] == [4, 6, 3]
    module = fit(uneven(), validation=uneven())
    assert module.steps == [(n, [batch]) for n, each in enumerate(epochs) for batch in each]
    assert module.validated == {n: np.concatenate(each).tolist() for n, each in enumerate(epochs)}
    assert module.schedule.last_epoch == EPOCHS


RUNS = {
    "steps vary": (uneven, {}),
    "by steps": (uneven, {"max_epochs": -1, "max_steps": 12}),
    "no validation": (uneven, {"max_epochs": -1, "max_steps": 12, "limit_val_batches": 0}),
    "validation within": (uneven, {"max_epochs": 2, "val_check_interval": 0.5}),
    "limited": (uneven, {"max_epochs": 2, "limit_train_batches": 3}),
    "reloaded": (uneven, {"reload_dataloaders_every_n_epochs": 1, "check_val_every_n_epoch": 2}),
    "cycled": (lambda: [shuffled(2, 4), shuffled(2, 10)], {"max_epochs": 2}),
    "longest": (lambda: combined("max_size"), {"max_epochs": 2}),
    "shortest": (lambda: combined("min_size"), {"max_epochs": 2}),
}


@pytest.mark.parametrize(
    ("run", "estimates"), [("steps vary", False), *((run, True) for run in RUNS)]
)
def test_resume_from_every_checkpoint_is_exact(tmp_path, run, estimates):
    make, options = RUNS[run]
    unbroken = fit(make(), save=tmp_path, **options)
    assert len(list(tmp_path.iterdir())) > len(unbroken.steps)
    for path in sorted(tmp_path.iterdir()):
        step = torch.load(path)["global_step"]
        resumed = fit(make(), resume=path, module=Module(estimates=estimates), **options)
        assert resumed.steps == unbroken.steps[step:], path.name
        assert resumed.schedule.last_epoch == unbroken.schedule.last_epoch, path.name
        assert set(resumed.validated) >= {e for e, _ in resumed.steps} & set(unbroken.validated)


@pytest.mark.parametrize("size", [2, 8, 30])
def test_resuming_with_another_batch_size_loses_no_record(tmp_path, size):
    unbroken = fit(shuffled(4), save=tmp_path)
    places = {"step=1": 4, "step=6": 24, "step=11": COUNT, "epoch=0": COUNT, "step=14": COUNT + 12}
    for place, records in places.items():
        resumed = fit(shuffled(size), resume=tmp_path / f"{place}.ckpt")
        assert resumed.seen == unbroken.seen[records:], place
        assert set(resumed.validated) >= set(range(records // COUNT, EPOCHS)), place


def test_resuming_twice_in_one_epoch_loses_no_record(tmp_path):
    unbroken = fit(shuffled(2), save=tmp_path, max_epochs=1)
    fit(shuffled(8), save=tmp_path / "again", resume=tmp_path / "step=7.ckpt", max_epochs=1)
    for size in (8, 3):
        resumed = fit(shuffled(size), resume=tmp_path / "again" / "step=8.ckpt", max_epochs=1)
        assert resumed.seen == unbroken.seen[7 * 2 + 8 :]


@pytest.mark.parametrize("step", [0, 2, 3, 4])
def test_step_that_failed_is_done_again(tmp_path, step):
    saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(uneven(), module=Module(fails_at=step), callbacks=[saver], default_root_dir=tmp_path)
    assert fit(uneven(), resume=tmp_path / "failed.ckpt").steps == fit(uneven()).steps[step:]


def test_run_that_stopped_within_an_epoch_goes_on_from_there(tmp_path):
    fit(uneven(), max_steps=6).trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    unbroken = fit(uneven())
    for options in ({}, {"max_steps": 100}):
        assert (
            fit(uneven(), resume=tmp_path / "stopped.ckpt", **options).steps == unbroken.steps[6:]
        )


def test_epochs_that_the_user_chooses_are_kept(tmp_path):
    class Offset(Module):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.set_epoch(100 + self.current_epoch)

    unbroken = fit(uneven(), save=tmp_path, module=Offset())
    assert len(unbroken.seen) == 16 * EPOCHS
    resumed = fit(uneven(), resume=tmp_path / "step=2.ckpt", module=Offset())
    assert resumed.steps == unbroken.steps[2:]


def test_weights_of_a_mix_may_change_at_a_checkpoint(tmp_path):
    def mixed(weights):
        parts = [numbers(200).select(range(100)), numbers(200).select(range(100, 200))]
        return rb.Loader(rb.mix(parts, weights, size=40), 8, shuffle=True)

    fit(mixed([1, 1]), save=tmp_path, max_epochs=1)
    resumed = fit(mixed([1, 3]), resume=tmp_path / "step=2.ckpt", max_epochs=2)
    alone = mixed([1, 3])
    saved = torch.load(tmp_path / "step=2.ckpt")["loops"]["fit_loop"]["state_dict"]
    alone.load_state_dict(saved["combined_loader"][0])
    assert resumed.seen == [(epoch, number) for epoch in range(2) for number in flat(alone)]
    assert len(resumed.seen) == 24 + 40


def test_resume_beside_a_loader_without_a_length_is_refused(tmp_path):
    class Unsized:
        def __iter__(self):
            return iter([{"id": np.arange(1)}] * 3)

    fit([shuffled(2, 10), Unsized()], save=tmp_path, max_epochs=1)
    with pytest.raises(rb.Error, match="reads one batch ahead"):
        fit([shuffled(2, 10), Unsized()], resume=tmp_path / "step=2.ckpt")


def test_lightning_whose_loops_have_changed_warns_or_refuses(tmp_path, monkeypatch):
    fit(shuffled(20), save=tmp_path, max_epochs=1)
    monkeypatch.setattr(integration, "_steps_of", lambda combined, *_: combined.renamed)
    with pytest.warns(UserWarning, match="this version of Lightning"):
        assert len(fit(shuffled(20)).seen) == EPOCHS * COUNT
    with pytest.raises(rb.Error, match="cannot resume exactly"):
        fit(shuffled(20), resume=tmp_path / "step=1.ckpt")


def test_missing_entry_point_is_pointed_out(monkeypatch):
    monkeypatch.setattr(integration, "_is_registered", lambda package: False)
    with pytest.warns(UserWarning, match="cannot find ragbag's callback"):
        shuffled(20).sampler.set_epoch(1)


def test_both_packages_get_a_callback_that_can_be_sent_to_their_processes():
    for package in lightning.pytorch, pytest.importorskip("pytorch_lightning"):
        trainer = package.Trainer(accelerator="cpu", enable_checkpointing=False, **QUIET)
        (callback,) = pickle.loads(pickle.dumps(trainer.callbacks))
        assert isinstance(callback, package.Callback)
