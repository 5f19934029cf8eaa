"""From what a user gives for a sound to the bytes that are stored."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.audio.codecs import check_size, header_of, library
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError, SchemaError
from ragbag.limits import MAX_AUDIO_CHANNELS
from ragbag.schema import Audio
from ragbag.schema.dtypes import Array, convert

SUBTYPES = {"wav": "FLOAT", "flac": "PCM_24"}
"""How floats are stored. int16 is stored as it is."""


def encode_sound(field: Audio, value: Any) -> bytes:
    """A file's bytes are kept as they are. Samples are kept exactly, unless floats as FLAC."""
    if isinstance(value, bytes):
        header_of(value)
        return value
    samples, rate = _samples_and_rate(field, value)
    subtype = "PCM_16" if samples.dtype == np.int16 else SUBTYPES[field.format]
    if subtype == "PCM_24" and not (np.abs(samples) <= 1).all():
        raise BadValueError("FLAC holds only samples from -1 to 1. Declare format='wav'.")
    soundfile, file = library("soundfile"), io.BytesIO()
    try:
        # libsndfile writes nothing at all for a FLAC without samples.
        soundfile.write(
            file, samples, rate, subtype, format=field.format if len(samples) else "wav"
        )
    except soundfile.LibsndfileError as error:
        raise BadValueError(
            f"{samples.shape[1]} channel(s) at the rate {rate} cannot be stored as {field.format} "
            f"({error.error_string}). Declare format='wav'."
        ) from None
    return file.getvalue()


def _samples_and_rate(field: Audio, value: Any) -> tuple[Array, int]:
    rate = field.rate
    if isinstance(value, Mapping) and value.keys() >= {"array", "sampling_rate"}:
        value, rate = np.asarray(value["array"]), value["sampling_rate"]
    elif isinstance(value, tuple) and len(value) == 2:
        value, rate = value
    samples = to_numpy(value) if hasattr(value, "dtype") else None
    if samples is None or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
        found = type(value).__name__ if samples is None else f"an array of {samples.dtype}"
        raise BadValueError(
            f"declared {field}, but found {found}. Give a sound file's bytes, its pathlib.Path, "
            "an array of floats or int16, or (array, rate)."
        )
    if rate is None:
        raise BadValueError("an array has no rate. Declare rate=, or give (array, rate).")
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MAX_AUDIO_CHANNELS:
        raise BadValueError(
            f"expected (samples,) or (samples, channels), found shape {samples.shape}. Move the "
            "channels last, or declare an rb.Tensor."
        )
    channels = samples.shape[1]
    if channels not in (1, 1 if field.mono else field.channels or channels):
        raise BadValueError(
            f"the array has {channels} channels, which {field} would not give back. Declare "
            "mono=False, or mix the channels."
        )
    check_size(*samples.shape)
    if samples.dtype != np.int16:
        samples = convert(samples, np.dtype(np.float32), rounding=True)
    return samples, _checked_rate(rate)


def _checked_rate(rate: Any) -> int:
    try:
        return Audio(rate).rate or 0
    except SchemaError as error:
        raise BadValueError(str(error)) from None
