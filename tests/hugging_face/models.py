"""Real architectures at a tiny size, with weights large enough for a wrong mask to show."""

import numpy as np
import pytest

import ragbag as rb

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)  # several only wait for each other on models of this size

VOCABULARY, POSITIONS = 40, 16
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
OPTIONS = {
    "gpt2": {"n_positions": POSITIONS},
    "llama": {"intermediate_size": 16, "attention_dropout": 0.1},
    "bloom": {},
    "mpt": {"max_seq_len": 64},
    "mamba": {"state_size": 4},
    "lfm2": {"intermediate_size": 16, "num_key_value_heads": 2, "num_hidden_layers": 2}
    | {"layer_types": ["conv", "full_attention"]},
    "granite": {"intermediate_size": 16},
    "bert": {"intermediate_size": 16, "num_labels": 3},
    "distilbert": {"hidden_dim": 16},
    "roberta": {"intermediate_size": 16, "pad_token_id": 1},
    "t5": {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}
HEADS = {"bert": "AutoModelForSequenceClassification", "t5": "AutoModelForSeq2SeqLM"}
HEADS["distilbert"] = HEADS["roberta"] = "AutoModelForMaskedLM"


def tiny(kind, attention="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind])
    head = getattr(transformers, HEADS.get(kind, "AutoModelForCausalLM"))
    return head.from_config(config, attn_implementation=attention).eval()


def documents(path, count, labels="tokens"):
    """Narrow dtypes and fields that no model takes, as stored data has them."""
    rng = np.random.default_rng(0)

    def tokens():
        return rng.integers(2, VOCABULARY, rng.integers(2, 13)).astype("uint16")

    def record(number):
        ids = tokens()
        answer = {"tokens": {"labels": ids}, "other": {"labels": tokens()}, None: {}}
        answer["class"] = {"label": np.uint8(number % 3)}
        mask = np.ones(len(ids), "int8")
        return {"id": number, "text": "a", "input_ids": ids, "attention_mask": mask} | answer[
            labels
        ]

    rb.write(path, map(record, range(count)))
    return rb.open(path)


def loss_one_by_one(model, dataset):
    """The mean over every label that is predicted, with each record alone in its batch."""
    total = count = 0
    for record in dataset:
        ids = torch.tensor(record["input_ids"].tolist(), device=model.device)[None]
        given = record.get("labels", record.get("label", record["input_ids"]))
        labels = torch.tensor(given.tolist(), device=model.device)[None]
        is_causal = model.can_generate() and not model.config.is_encoder_decoder
        weight = int(((labels[:, 1:] if is_causal else labels) != -100).sum())
        with torch.no_grad():
            total += weight * model(input_ids=ids, labels=labels).loss.item()
        count += weight
    return total / count
