"""A check that a model keeps packed records apart. Many ignore the boundaries without a word."""

from __future__ import annotations

from typing import Any

import torch

from ragbag.errors import UsageError
from ragbag.loader.model_inputs import boundary_inputs

LENGTH = 4
FIRST_RECORDS, SECOND_RECORD = ([5, 6, 7, 8], [9, 8, 6, 7]), [6, 9, 5, 7]
ROUNDING = 0.05
"""The share of the first record's effect on the second that rounding alone may leave."""


def check_packing(model: Any, name: str, device: Any) -> None:
    """Raise if changing the first record of a row changes the model's output for the second."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            apart, joined = (
                _effect_of_first(model, device, length) for length in (LENGTH, 2 * LENGTH)
            )
    finally:
        model.train(was_training)
    if apart > ROUNDING * joined:
        raise UsageError(
            f"{name} lets the records of a packed row see each other, so it would train on a wrong "
            "loss. Use rb.Budget or a number of records in place of rb.Pack."
        )


def _effect_of_first(model: Any, device: Any, record_length: int) -> float:
    """How much the second half of a row depends on the first, when records have this length."""
    positions = (torch.arange(2 * LENGTH) % record_length)[None].numpy()
    boundaries = {
        name: value if isinstance(value, int) else torch.as_tensor(value, device=device)
        for name, value in boundary_inputs(positions).items()
    }
    rows = [torch.tensor([first + SECOND_RECORD], device=device) for first in FIRST_RECORDS]
    one, other = (model(input_ids=row, **boundaries)[0][:, LENGTH:].float() for row in rows)
    return float((one - other).abs().mean())
