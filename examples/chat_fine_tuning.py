"""Fine-tune on packed conversations, computing the loss only on the last reply of each.

    python chat_fine_tuning.py                 # made-up chats and a tiny model
    python chat_fine_tuning.py chats.jsonl HuggingFaceTB/SmolLM2-135M-Instruct

Each line needs "messages", a list of {"role": ..., "content": ...}. Results go into chat/.
"""

import json
import sys
from pathlib import Path

import transformers

import ragbag as rb
from ragbag.transformers import Trainer

ROW_LENGTH = 512
folder = Path("chat")
folder.mkdir(exist_ok=True)


def made_up():
    """A file of conversations, a tokenizer with a chat template, and a model."""
    with (folder / "chats.jsonl").open("w") as file:
        for n in range(200):
            turns = {"user": f"Say yes {n % 9} times.", "assistant": "yes " * (n % 9)}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    return file.name, tokenizer, transformers.LlamaForCausalLM(config)


if len(sys.argv) > 1:
    chats, tokenizer = sys.argv[1], transformers.AutoTokenizer.from_pretrained(sys.argv[2])
    model, rate = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2]), 2e-5
else:
    (chats, tokenizer, model), rate = made_up(), 0.01


def tokenize(batch):
    """A record for each conversation that fits in a row. The loss ignores labels of -100."""
    for messages in batch["messages"]:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        if len(ids) <= ROW_LENGTH:
            yield {"input_ids": ids, "labels": [-100] * start + ids[start:]}


fields = dict.fromkeys(["input_ids", "labels"], rb.Tensor("int32", (None,)))
rb.write(folder / "tokens.arrow", rb.open(chats), fields, transform=tokenize, overwrite=True)
train, validation = rb.open(folder / "tokens.arrow").split([0.9, 0.1])
packed = rb.Loader(train, rb.Pack(list(fields), ROW_LENGTH), shuffle=True, to="transformers")

args = transformers.TrainingArguments(folder, num_train_epochs=1, learning_rate=rate, report_to=[])
trainer = Trainer(model, args, train_dataset=packed, eval_dataset=validation)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print("The loss fell:", trainer.evaluate()["eval_loss"] < before)
