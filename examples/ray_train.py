"""Prepare a dataset with Ray Data, then train on it with Ray Train.

    python examples/ray_train.py FOLDER

On a cluster, FOLDER is a URL such as s3://bucket/demo, or a path that every node sees.
"""

import sys
from pathlib import Path

import numpy as np
import ray
import ray.train.torch
import torch

import ragbag as rb

RECORDS, VOCABULARY, WORKERS, EPOCHS = 2000, 50, 2, 3


def make_record(row):
    rng = np.random.default_rng(row["id"])
    label = int(rng.integers(2))
    tokens = rng.integers(0, VOCABULARY // 2, rng.integers(5, 40)) * 2 + label
    return {"tokens": tokens.astype(np.int32), "label": label}


def train(config):
    # Each worker reads its own share straight from the shards. Ray Train has set up
    # torch.distributed, from which the Loader takes its rank.
    loader = rb.Loader(rb.open(config["data"]), 32, shuffle="window", to="torch")
    model = ray.train.torch.prepare_model(torch.nn.EmbeddingBag(VOCABULARY, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for epoch in range(EPOCHS):
        for batch in loader:
            tokens = batch["tokens"]
            scores = model(tokens.values.long(), tokens.offsets[:-1])
            loss = torch.nn.functional.cross_entropy(scores, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    if loss.item() > 0.3:
        raise RuntimeError("the model did not learn")


def main(folder):
    data = f"{folder}/data/"
    fields = {"tokens": rb.Tensor("int32", (None,)), "label": rb.Tensor("int64")}
    rb.ray.write(data, ray.data.range(RECORDS).map(make_record), fields, overwrite=True)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"data": data},
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(storage_path=f"{folder}/runs"),
    ).fit()


if __name__ == "__main__":
    main(sys.argv[1] if "://" in sys.argv[1] else str(Path(sys.argv[1]).absolute()))
