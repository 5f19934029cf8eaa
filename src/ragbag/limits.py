"""Sizes past which ragbag refuses at once. All lie well above real use."""

MAX_RANK = 32
"""Axes of one value."""

MAX_FIELDS = 65_536
"""Distinct fields in one dataset."""

MAX_NESTING = 8
"""Lists within lists."""

MAX_TFRECORD_BYTES = 2**31 - 1
"""One Example. Protobuf reads no larger message."""

MAX_PARQUET_VALUE_BYTES = 2**30
"""One value that is written to Parquet, whose pages hold several and must stay under 2 GiB."""

MAX_BATCH_BYTES = 64 * 2**30
"""One field of one batch, padded or not."""

MAX_IMAGE_PIXELS = 2**27
"""Height times width of one image."""

MAX_AUDIO_SAMPLES = 2**30
"""One sound's samples in all its channels, as stored and once resampled."""

MAX_AUDIO_RATE = 10**7
"""Samples a second."""

MAX_AUDIO_CHANNELS = 1024
"""Channels of one sound. libsndfile reads no more."""

MAX_MEDIA_FILE_BYTES = 2**31 - 2**12
"""One file in a folder of pictures or sounds. Linux reads no more in one call."""

MAX_TAR_SUFFIXES = 1024
"""Distinct suffixes, and so fields, in one tar."""

MAX_INFLATED_BYTES = 2**31 - 1
"""One zlib-encoded TFDS value, once inflated."""

MAX_TEXT_RECORD_BYTES = 2**29
"""One record of JSON, or one row of CSV."""

MAX_JSON_DEPTH = 256
"""Objects and arrays within each other, in one record."""

MAX_FOLDER_DEPTH = 64
"""Subfolders within subfolders, below the one that is opened."""

MAX_PATTERN_NAMES = 1_000_000
"""The names that one brace pattern stands for."""

MAX_DESCRIPTION_BYTES = 256 * 2**20
"""A file that describes data, such as features.json or a list of class names."""
