"""Sound files for the tests."""

import io

import numpy as np

KINDS = {
    "wav": ("WAV", "PCM_16"),
    "wav24": ("WAV", "PCM_24"),
    "float": ("WAV", "FLOAT"),
    "ulaw": ("WAV", "ULAW"),
    "rf64": ("RF64", "PCM_16"),
    "w64": ("W64", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "au": ("AU", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}


def tones(frames, channels=1):
    """Another pitch in each channel, with a little noise."""
    waves = np.sin(np.outer(np.arange(frames), np.arange(1, channels + 1)) / 20) / 2
    return (waves + np.random.default_rng(frames).normal(0, 0.02, waves.shape)).astype(np.float32)


def sound_file(samples, rate=16_000, kind="wav", **options):
    import soundfile

    format, subtype = KINDS[kind]
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


def by_soundfile(file):
    import soundfile

    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]


def flac_of_length(file, frames):
    """The same FLAC, with another length in its header. Zero means that it is unknown."""
    fields = int.from_bytes(file[18:26]) >> 36 << 36
    return file[:18] + (fields | frames).to_bytes(8) + file[26:]
