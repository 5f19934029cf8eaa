"""Audio fields: stored as sound files, and delivered as float32 samples."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

from ragbag.limits import MAX_AUDIO_CHANNELS, MAX_AUDIO_RATE
from ragbag.schema.fields import Tensor
from ragbag.schema.media import Media

DECLARE_A_RATE = (
    "Declare rb.Audio(rate=16000), or another rate, to resample them all. To keep each clip's own "
    "rate and be told it, declare rb.Audio(report=True)."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Audio(Media):
    """A WAV, FLAC, MP3 or Ogg file, decoded to float32 samples whose full scale is 1.

    Args:
        rate: The samples a second that every clip is resampled to. Arrays are written at it. None
            takes the rate that the data names, as Hugging Face's columns may. Otherwise nothing is
            resampled, and reading clips of different rates together is an error.
        mono: Whether to average the channels, which gives the shape `(samples,)`. With False the
            shape is `(samples, channels)`.
        channels: With `mono=False`, how many channels every clip has. A mono file is repeated in
            each, and any other number is an error. None leaves each clip its own number.
        report: Whether to add the field `NAME/rate`, with the rate of each clip's file. Clips of
            different rates may then be read together.
        format: What arrays are written as: "wav", which is exact, or "flac", which rounds floats
            to 24 bits. Files are always kept as they are.
        default: The bytes of the file that a record without a sound gets.
        steps: Leave it False. Only `rb.Tensor` and `rb.List` can be a TFRecord feature list.

    Examples:
        >>> _ = rb.write("a.arrow", [{"audio": np.zeros(8000, "f4")}], {"audio": rb.Audio(8000)})
        >>> rb.open("a.arrow", {"audio": rb.Audio(rate=16000)})[0]["audio"].shape
        (16000,)
    """

    rate: int | None = None
    mono: bool = True
    _: dataclasses.KW_ONLY
    channels: int | None = None
    report: bool = False
    format: str = dataclasses.field(default="wav", compare=False)

    def __post_init__(self) -> None:
        sizes: dict[str, Any] = {"rate": self.rate, "channels": self.channels}
        self._settle({name: int(size) for name, size in sizes.items() if _is_whole(size)})

    def _rules(self) -> list[tuple[bool, str]]:
        return [
            (
                _is_within(self.rate, MAX_AUDIO_RATE),
                f"rate must be a whole number of samples a second, from 1 to {MAX_AUDIO_RATE}",
            ),
            (self.mono in (True, False), "mono must be True or False"),
            (
                _is_within(self.channels, MAX_AUDIO_CHANNELS),
                f"channels must be from 1 to {MAX_AUDIO_CHANNELS}",
            ),
            (self.channels is None or not self.mono, "channels needs mono=False"),
            (self.format in ("wav", "flac"), "format must be 'wav' or 'flac'"),
        ]

    @property
    def needs_one_rate(self) -> bool:
        """Whether its files must agree in rate, since a batch would not show that they differ."""
        return self.rate is None and not self.report

    @property
    def delivered(self) -> Tensor:
        return Tensor("float32", (None,) if self.mono else (None, self.channels))


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0


def _is_within(value: object, most: int) -> bool:
    return value is None or (type(value) is int and 0 < value <= most)
