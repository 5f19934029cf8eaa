"""Runs of the Trainer on one rank and on two. Ranks are forked, so that imports are paid once."""

import json
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import ragbag as rb
from hugging_face.models import tiny, torch, transformers
from ragbag.transformers import Trainer

KILLED_AT_STEP, SAVED_AT_STEP = 7, 5


def arguments(folder, **options):
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"logging_steps": 1, "learning_rate": 0.01}
    usual |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
    return transformers.TrainingArguments(folder, **usual | options)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if state.global_step == KILLED_AT_STEP:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, run, batching):
    data = rb.open(folder.parent / "tokens.arrow")
    if batching == "packed":
        data = rb.Loader(data, rb.Pack("input_ids", 16), shuffle=True, to="transformers")
    options = {"max_steps": 14, "gradient_accumulation_steps": 2}
    options |= {"save_strategy": "steps", "save_steps": SAVED_AT_STEP}
    output = folder / f"{batching}-{run == 'unbroken'}"
    trainer = Trainer(tiny("gpt2"), arguments(output, **options), train_dataset=data)
    if run == "killed":
        trainer.add_callback(Kill())
    trainer.train(resume_from_checkpoint=run == "resumed")
    return losses(trainer)


def evaluate(folder):
    report, args = {}, arguments(folder)
    classes, tokens = (rb.open(folder.parent / f"{name}.arrow") for name in ("classes", "tokens"))
    for count in (1, 6, 11):
        output = Trainer(tiny("bert"), args).predict(classes.select(range(count)))
        report[count] = output.metrics["test_loss"], output.predictions.tolist()
    trainer = Trainer(tiny("gpt2"), args)
    packed = rb.Loader(tokens, rb.Pack("input_ids", 16, rows=2), to="transformers")
    report["tokens"] = [trainer.evaluate(data)["eval_loss"] for data in (tokens, packed)]
    one_each = arguments(folder, per_device_train_batch_size=1, num_train_epochs=1)
    odd = Trainer(tiny("gpt2"), one_each, train_dataset=tokens.select(range(5)))
    report["steps for five records"] = odd.train().global_step
    return report


def rank_main(folder, rank, ranks, port, part):
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks))
    report = evaluate(folder) if part == "evaluation" else train(folder, *part.split())
    (folder / f"{part} {rank}.json").write_text(json.dumps(report))
    if ranks > 1:
        torch.distributed.barrier()


def main(root):
    runs = ("unbroken", "killed", "resumed")
    parts = [f"{run} {batching}" for batching in ("padded", "packed") for run in runs]
    for kind in ("gpt2", "bert"):
        tiny(kind)  # which imports its code
    for ranks in (1, 2):
        (folder := root / str(ranks)).mkdir()
        for part in [*parts, "evaluation"]:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            fork = multiprocessing.get_context("fork").Process
            jobs = [
                fork(target=rank_main, args=(folder, n, ranks, port, part)) for n in range(ranks)
            ]
            for job in jobs:
                job.start()
            for job in jobs:
                job.join()
            ends = {job.exitcode for job in jobs}
            assert -signal.SIGKILL in ends if "killed" in part else ends == {0}, (part, ends)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
