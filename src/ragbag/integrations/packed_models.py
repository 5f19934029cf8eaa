"""Telling a model of transformers where packed records begin, and checking that it takes notice.

Many models ignore the boundaries without an error, and then train on a wrong loss.
"""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, map_arrays
from ragbag.batch.tensors import load_torch
from ragbag.errors import UsageError
from ragbag.schema.dtypes import Array

PACKING_INPUTS = (
    *("position_ids", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
"""What a packed batch has, to tell the model where its records begin."""

KNOWN_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "olmo2"),
    *("falcon", "opt", "gpt2", "gptj", "gpt_neo", "gpt_neox"),
)
"""These keep packed records apart, so their classes are left as they are."""

FIRST_RECORDS, SECOND_RECORD = ([1, 2, 3, 1], [3, 1, 2, 2]), [2, 3, 1, 3]
"""The tokens that a model is tried on. Even a vocabulary for DNA has these."""

ROUNDING = 0.05
"""The share of the first record's effect on the second that rounding alone may leave."""

MIXES_RECORDS = "lets the records of a packed row see each other"

_checked: weakref.WeakSet[Any] = weakref.WeakSet()
"""The models that have passed or are being checked, and all their parts."""


def boundary_inputs(positions: Array) -> Batch:
    """What tells a model of packed rows, from each token's position within its record."""
    # FlashAttention takes the rows end to end, so these offsets run over the whole batch.
    starts = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    longest = int(positions.max()) + 1
    # With a cache, which most models make by default, transformers ignores the boundaries.
    inputs = positions, False, starts, starts, longest, longest
    return dict(zip(PACKING_INPUTS, inputs, strict=True))


def is_packed(inputs: Mapping[str, Any]) -> bool:
    return "cu_seq_lens_q" in inputs


def guard_language_models() -> None:
    """Have each language model that the program has imported be checked at its first packed batch.

    A loader never sees the model, so the check goes into the `forward` of the model's class. That
    leaves every model's own state alone, and works under PEFT, which bypasses torch's hooks. The
    wrapper stays, as a batch may outlive its loader. It only passes any other input on.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    known = tuple(f"transformers.models.{family}." for family in KNOWN_FAMILIES)
    for kind in _descendants(base) if base else ():
        takes_tokens = "forward" in vars(kind) and kind.main_input_name == "input_ids"
        if takes_tokens and not kind.__module__.startswith(known):
            _guard(kind)


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _guard(kind: Any) -> None:
    forward, compiler = kind.forward, load_torch().compiler
    # So marked, it runs once while the model is compiled, and does not break the graph.
    warn_if_unchecked = compiler.assume_constant_result(_warn_if_unchecked)

    @functools.wraps(forward)
    def guarded(model: Any, *arguments: Any, **inputs: Any) -> Any:
        # Recurrent layers find the boundaries in seq_idx, which a program may add for itself.
        if is_packed(inputs) and "seq_idx" not in inputs:
            if compiler.is_compiling():
                warn_if_unchecked(type(model).__name__)
            else:
                device = inputs["cu_seq_lens_q"].device
                check_packing(model, functools.partial(forward, model), device)
        return forward(model, *arguments, **inputs)

    kind.forward = guarded


def _warn_if_unchecked(class_name: str) -> None:
    if all(type(model).__name__ != class_name for model in _checked):
        warnings.warn(
            f"inside torch.compile, ragbag cannot check that {class_name} keeps packed records "
            "apart. If it does not, the loss is wrong. Give it one batch before you compile it.",
            stacklevel=1,
        )


def check_packing(model: Any, call: Callable[..., Any], device: Any) -> None:
    """Raise unless what `call` gives for a packed record is what it would give for it alone."""
    if model in _checked:
        return
    parts = list(model.modules())
    _checked.update(parts)  # or the calls below would start a check of each model within this one
    try:
        if problem := _packing_problem(model, call, device):
            raise UsageError(
                f"{type(model).__name__} {problem}, so it would train on a wrong loss. Use "
                "rb.Budget or a number of records in place of rb.Pack."
            )
    except BaseException:
        _checked.difference_update(parts)
        raise


def _packing_problem(model: Any, call: Callable[..., Any], device: Any) -> str | None:
    torch, modes = load_torch(), {module: module.training for module in model.modules()}

    def second_half(first: list[int], records: int | None) -> Any:
        """The output for SECOND_RECORD, in a row that is told to hold so many records, or not."""
        batch: Batch = {"input_ids": np.array([first + SECOND_RECORD])}
        if records:
            cells = np.arange(2 * len(first))[None]
            batch |= boundary_inputs(cells % (cells.size // records))
        inputs = map_arrays(batch, functools.partial(torch.as_tensor, device=device))
        return call(**inputs)[0][:, len(first) :].float()

    if model.config.is_encoder_decoder:
        return MIXES_RECORDS
    model.eval()
    try:
        with torch.no_grad():
            joined, apart = ([second_half(each, n) for each in FIRST_RECORDS] for n in (1, 2))
            allowed = ROUNDING * _difference(*joined)
            if _difference(*apart) > allowed:
                return MIXES_RECORDS
            if _difference(joined[0], second_half(FIRST_RECORDS[0], None)) > allowed:
                return "does not count positions from 0, as a packed row does"
            return None
    finally:
        torch.clear_autocast_cache()  # the weights that were cast here would take no gradient
        for module, was_training in modes.items():
            module.training = was_training


def _difference(one: Any, other: Any) -> float:
    return float((one - other).abs().mean())
