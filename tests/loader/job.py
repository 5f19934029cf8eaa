"""What each rank of test_training.py's torchrun jobs does: `job.py FOLDER PART...`."""

import functools
import hashlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ragbag as rb
from ragbag.loader import agreement

EPOCHS, KILL_AT_STEP = 3, 17
FOLDER = Path(sys.argv[1])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def jitter(batch, rng):
    return batch | {"x": batch["x"] + rng.normal(size=batch["x"].shape).astype("f4")}


def make_loader():
    dataset = rb.open(FOLDER / "data.arrow").map(jitter, random=True)
    return rb.Loader(dataset, 4, shuffle=True, to="torch")


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def loss_of(model, batch):
    return (model(batch["x"])[:, 0] - batch["id"] / 100).square().mean()


def report(name, **facts):
    if model := facts.pop("model", None):
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        facts["weights"] = hashlib.sha256(weights).hexdigest()
    (FOLDER / f"{name}-{WORLD}-{RANK}.json").write_text(json.dumps(facts))


def train(name, loader, checkpoint=None):
    model = make_model()
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), make_optimizer(model)
    parts, seen = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if checkpoint:
        for key, state in torch.load(FOLDER / checkpoint).items():
            parts[key].load_state_dict(state)
    if RANK == 0:
        next(iter(loader))
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(parallel, batch).backward()
            optimizer.step()
            seen.append([epoch, batch["id"].tolist()])
            if RANK == 0 and len(seen) in (1, 5, KILL_AT_STEP):
                next(iter(loader))
            if name == "killed" and len(seen) == KILL_AT_STEP:
                if RANK == 0:
                    states = {key: part.state_dict() for key, part in parts.items()}
                    torch.save(states, FOLDER / f"{WORLD}.pt")
                report(name, seen=seen)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    report(name, seen=seen, model=model)


def drift():
    """Rank 0 alone abandons an epoch, so the ranks start different ones."""
    errors = {}
    for name in ("later loop", "loops at different lines", "first loop"):
        loader = make_loader()
        if name != "first loop":
            list(loader)
        dist.barrier()
        if RANK == 0:
            list(itertools.islice(loader, 3))
        if name != "loops at different lines":
            errors[name] = error_of(functools.partial(next, iter(loader)))
        elif RANK == 0:
            errors[name] = error_of(functools.partial(list, (dist.barrier() for _ in loader)))
        else:
            errors[name] = error_of(functools.partial(list, (dist.barrier() for _ in loader)))
    report("drift", **errors)


def error_of(action):
    try:
        action()
    except rb.Error as error:
        return str(error)
    return None


def disagree():
    """The last rank differs from the others in one way at a time."""
    odd, dataset, errors, states = RANK == WORLD - 1, rb.open(FOLDER / "data.arrow"), {}, {}
    cut = dataset.map(lambda batch: {"x": [x[: 2 + odd] for x in batch["x"]]})
    differences = {
        "nothing": {},
        "unused seed": {"seed": RANK, "shuffle": False},
        "own data": {"dataset": dataset.select(range(RANK, 50)), "rank": 0, "world_size": 1},
        "seed": {"seed": int(odd)},
        "data": {"dataset": dataset.split([0.9, 0.1], seed=int(odd))[0]},
        "data as stored": {"dataset": dataset.select(range(odd, 50 + odd)), "shuffle": False},
        "shuffle": {"shuffle": odd},
        "weights": {"weights": [1 + odd] + [1] * (len(dataset) - 1)},
        "batching": {"batch_size": 4 + odd},
        "batching by drop_last": {"drop_last": odd, "rank": RANK, "world_size": WORLD},
        "lengths": {"dataset": cut, "batch_size": rb.Budget("x", 12)},
        "position": {},
    }
    for name, options in differences.items():
        loader = rb.Loader(**{"dataset": dataset, "batch_size": 4, "shuffle": True} | options)
        if name == "position" and odd:
            loader.load_state_dict(states["nothing"])
        if name == "nothing" and RANK == 0:  # one rank alone may look at another loader
            agreement.WAIT_SECONDS = 0
            next(iter(rb.Loader(dataset, 7, shuffle=True, seed=5)))
        agreement.WAIT_SECONDS = 200
        dist.barrier()
        errors[name] = error_of(functools.partial(next, iter(loader)))
        states[name] = loader.state_dict()
    agreement.WAIT_SECONDS = 0
    report("disagree", **errors)


def with_accelerate():
    from accelerate import Accelerator

    def run(name, is_resumed):
        accelerator, model = Accelerator(cpu=True), make_model()
        model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader())
        accelerator.register_for_checkpointing(loader)
        if is_resumed:
            accelerator.load_state(FOLDER / "accelerate")
        seen = []
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                seen.append([epoch, batch["id"].tolist()])
                if not is_resumed and len(seen) == KILL_AT_STEP:
                    accelerator.save_state(FOLDER / "accelerate")
        report(name, seen=seen, model=model)

    run("accelerate", is_resumed=False)
    run("accelerate-resumed", is_resumed=True)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = make_model(), []

        def training_step(self, batch):
            self.seen.append([self.current_epoch, batch["id"].tolist()])
            return loss_of(self.model, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.model, batch), sync_dist=True)

        def configure_optimizers(self):
            return make_optimizer(self)

    def run(name, callbacks=(), checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=WORLD,
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        module, validation = Module(), rb.Loader(make_loader().dataset, 32, to="torch")
        trainer.fit(module, make_loader(), validation, ckpt_path=checkpoint)
        report(name, seen=module.seen, model=module)

    steps = len(make_loader())
    savers = [
        ModelCheckpoint(FOLDER, "step{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(FOLDER, "end{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    run("lightning", savers)
    places = {
        "middle": f"stepstep={KILL_AT_STEP}",
        "last": f"stepstep={steps}",
        "end": "endepoch=0",
    }
    for name, file in places.items():
        run(f"lightning-{name}", checkpoint=FOLDER / f"{file}.ckpt")


if __name__ == "__main__":
    agreement.WAIT_SECONDS = 0  # or each peek by one rank alone would wait
    built_early = make_loader()
    dist.init_process_group("gloo")
    PARTS = {
        "unbroken": lambda: train("unbroken", built_early),
        "killed": lambda: train("killed", make_loader()),
        "resumed": lambda: train("resumed", make_loader(), f"{WORLD}.pt"),
        "resized": lambda: train("resized", make_loader(), f"{5 - WORLD}.pt"),
        "drift": drift,
        "disagree": disagree,
        "accelerate": with_accelerate,
        "lightning": with_lightning,
    }
    for part in sys.argv[2:]:
        PARTS[part]()
    dist.barrier()
    dist.destroy_process_group()
