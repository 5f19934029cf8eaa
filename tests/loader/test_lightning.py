"""A Trainer in this process. test_training.py runs one on several ranks."""

import pytest

import ragbag as rb
from loader.sources import numbers

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

COUNT, EPOCHS = 41, 3


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen += [(self.current_epoch, number) for number in batch["id"].tolist()]
        return self.weight.square()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, size, checkpoint=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    savers = [
        saver(folder, f"{size}-{{step}}", every_n_train_steps=1, save_top_k=-1),
        saver(folder, f"{size}-{{epoch}}", save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, callbacks=savers, num_sanity_val_steps=0, **quiet
    )
    module, loader = Module(), rb.Loader(numbers(COUNT), size, shuffle=True, to="torch")
    trainer.fit(module, loader, rb.Loader(numbers(1), 1), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("size", [2, 8, 30])
def test_resuming_with_another_batch_size_loses_no_record(tmp_path, size):
    unbroken = fit(tmp_path, 4)
    places = {"step=1": 4, "step=6": 24, "step=11": COUNT, "epoch=0": COUNT, "step=14": COUNT + 12}
    for place, records in places.items():
        resumed = fit(tmp_path, size, tmp_path / f"4-{place}.ckpt")
        assert resumed.seen == unbroken.seen[records:], place
        assert set(resumed.validated) >= set(range(records // COUNT, EPOCHS)), place


def test_resuming_twice_in_one_epoch_loses_no_record(tmp_path):
    unbroken = fit(tmp_path, 2)
    fit(tmp_path, 8, tmp_path / "2-step=7.ckpt")
    for size in (8, 3):
        resumed = fit(tmp_path / "again", size, tmp_path / "8-step=8.ckpt")
        assert resumed.seen == unbroken.seen[7 * 2 + 8 :]
