"""Pretrain a language model from JSON Lines. If you run it again, it resumes from its checkpoint.

    python pretraining.py                      # on made-up text
    torchrun --nproc-per-node=8 pretraining.py "c4/*.jsonl.zst" openai-community/gpt2

Each line needs a "text". The tokens and the checkpoints go into pretraining/.
"""

import json
import sys
from pathlib import Path

import transformers

import ragbag as rb
from ragbag.transformers import Trainer

CONTEXT = 64
folder = Path("pretraining")
args = transformers.TrainingArguments(
    folder / "run", max_steps=20, save_steps=10, learning_rate=0.01, report_to=[]
)
if len(sys.argv) > 1:
    texts, tokenizer = sys.argv[1], transformers.AutoTokenizer.from_pretrained(sys.argv[2])
else:
    texts, tokenizer = folder / "texts.jsonl", transformers.ByT5Tokenizer()


def tokenize(batch):
    return {"input_ids": tokenizer(batch["text"], add_special_tokens=False)["input_ids"]}


with args.main_process_first():
    if not (folder / "tokens.arrow").exists():
        folder.mkdir(exist_ok=True)
        if len(sys.argv) == 1:
            lines = (json.dumps({"text": f"Line {n} says so. " * (1 + n % 9)}) for n in range(200))
            texts.write_text("\n".join(lines))
        fields = {"input_ids": rb.Tensor("uint32", (None,))}
        documents = rb.open(texts, ["text"])
        rb.write(folder / "tokens.arrow", documents, fields, transform=tokenize, workers=2)

# Split before cutting windows, so that no document is in both parts. The model shifts the labels.
train, validation = (
    part.windows("input_ids", CONTEXT, separator=tokenizer.eos_token_id).map(
        lambda batch: batch | {"labels": batch["input_ids"]}
    )
    for part in rb.open(folder / "tokens.arrow").split([0.95, 0.05])
)

transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
trainer = Trainer(transformers.LlamaForCausalLM(config), args, train_dataset=train)
before = trainer.evaluate(validation)["eval_loss"]
trainer.train(resume_from_checkpoint=any(folder.glob("run/checkpoint-*")))
print("The loss fell:", trainer.evaluate(validation)["eval_loss"] < before)
