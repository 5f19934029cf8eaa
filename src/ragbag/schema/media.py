"""What pictures and sounds share: each is stored as a file's bytes, and decoded on reading."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ragbag.errors import SchemaError
from ragbag.schema.fields import Bytes, Field

WRITING_OPTIONS = ("format", "quality", "max_side")
"""These have no bearing on reading, so they are not stored."""


@dataclasses.dataclass(frozen=True, repr=False)
class Media(Field):
    """The base of Image and Audio."""

    @property
    def storage(self) -> Field:
        return Bytes(default=self.default)

    def options(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        shared = {option.name for option in dataclasses.fields(Field)}
        values = {
            option.name: getattr(self, option.name)
            for option in dataclasses.fields(self)
            if option.name not in shared and getattr(self, option.name) != option.default
        }
        return {name: v.name if isinstance(v, np.dtype) else v for name, v in values.items()}

    def _arguments(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self.options().items()]

    def _rules(self) -> list[tuple[bool, str]]:
        """Each condition on the options, with what to say if it is not met."""
        return []

    def _settle(self, tidied: dict[str, Any]) -> None:
        """Give the options their usual form, and check them."""
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        for is_met, rule in self._rules():
            if not is_met:
                raise SchemaError(f"{self}: {rule}.")
        _ = self.storage, self.delivered  # these check the default and the size
