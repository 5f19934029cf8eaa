"""The choices of one build, which every part of it needs."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    samples: list[str]
    phasing: int
    seed: int
    skips_symbolic: bool
    pass_only: bool
    min_af: float
