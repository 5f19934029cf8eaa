"""Train on batches of records of similar length, and resume from the last checkpoint.

python examples/resumable_training.py FOLDER
torchrun --standalone --nproc-per-node 2 examples/resumable_training.py FOLDER
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import ragbag as rb

EPOCHS, STEPS_BETWEEN_CHECKPOINTS, VOCABULARY = 3, 20, 50


def made_up_reviews():
    """The label says whether most of the tokens are high ones."""
    rng = np.random.default_rng(0)
    for length in rng.integers(5, 80, 2000):
        tokens = rng.integers(1, VOCABULARY + 1, length)
        yield {"tokens": tokens, "label": int(np.mean(tokens > VOCABULARY / 2) > 0.5)}


def main(folder):
    is_distributed = "RANK" in os.environ
    if is_distributed:
        dist.init_process_group("gloo")
    is_first = not is_distributed or dist.get_rank() == 0
    data, checkpoint = folder / "reviews.arrow", folder / "checkpoint.pt"
    if is_first and not data.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rb.write(data, made_up_reviews())
    if is_distributed:
        dist.barrier()

    train, validation = rb.open(data).split([0.9, 0.1])
    loader = rb.Loader(train, rb.Budget("tokens", 1024), shuffle=True, pad=True, to="torch")
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(VOCABULARY + 1, 2, mode="sum", padding_idx=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    trained = torch.nn.parallel.DistributedDataParallel(model) if is_distributed else model

    def save():
        if is_first:
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "new.pt")
            (folder / "new.pt").replace(checkpoint)

    for epoch in range(loader.epoch, EPOCHS):
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(trained(batch["tokens"]), batch["label"]).backward()
            optimizer.step()
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                save()
        save()
        if is_first:
            print(f"epoch {epoch}: {loader.stats()}")

    if is_first:
        batches = rb.Loader(validation, 256, pad=True, to="torch", rank=0, world_size=1)
        right = sum((model(each["tokens"]).argmax(1) == each["label"]).sum() for each in batches)
        print(f"accuracy: {right / len(validation):.0%}")
    if is_distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
