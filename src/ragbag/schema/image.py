"""Image fields: stored as encoded files, and delivered as arrays."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

from ragbag.errors import SchemaError
from ragbag.schema.dtypes import as_dtype
from ragbag.schema.fields import Field, List, Tensor
from ragbag.schema.media import Media

CROPS = (None, "center", "random")
FORMATS = (None, "png", "jpeg", "raw")
CHANNELS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}
PIXEL_DTYPES = ("uint8", "uint16", "int32", "float32")


@dataclasses.dataclass(frozen=True, repr=False)
class Image(Media):
    """A JPEG, PNG or other image file, decoded to `(height, width, channels)`.

    Args:
        size: `(height, width)`, or one number for a square. None leaves each image its own size.
        crop: What is resized to `size`: the whole image, its "center" or a "random" box.
        fraction: A centre crop's side, as a part of the largest that fits.
        scale: The range of a random crop's area, as a part of the image's.
        ratio: The range of a random crop's width over its height.
        flip: Whether to mirror half of the images, left to right.
        nearest: Whether pixels are classes, which are neither blended nor rescaled. With
            `channels=1` the field is a mask, which gives the numbers that the file stores.
        channels: 1 for grey, 2 for grey and alpha, 3 for RGB and 4 for RGBA.
        dtype: "uint8" or "uint16"; with one channel, also "int32" or "float32".
        orient: Whether to turn each image upright by its EXIF orientation. None does as the
            data's own library does: True for Hugging Face's columns and for folders of pictures.
        report: Whether to add the fields `NAME/size`, `NAME/crop` and `NAME/flip`, which say what
            was done to each image, so that boxes and points can follow it.
        format: What pictures are written as: "png", "jpeg" or "raw", which is read with no
            decoding. None is PNG, but a JPEG that is shrunk stays a JPEG. Files are kept as they
            are, unless the format is "raw" or there is a `max_side`.
        quality: From 1 to 100, for the JPEGs that are written.
        max_side: Writing shrinks each larger picture until its longer side has this many pixels.
        default: The bytes of the file that a record without an image gets.
        steps: Leave it False. Only `rb.Tensor` and `rb.List` can be a TFRecord feature list.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": np.zeros((48, 64, 3), "uint8")}], {"x": rb.Image()})
        >>> rb.open("a.arrow", {"x": rb.Image(32, crop="random", flip=True)})[0]["x"].shape
        (32, 32, 3)
    """

    size: Any = None
    _: dataclasses.KW_ONLY
    crop: str | None = None
    fraction: float = 1.0
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    nearest: bool = False
    channels: int = 3
    dtype: Any = "uint8"
    orient: bool | None = None
    report: bool = False
    format: str | None = dataclasses.field(default=None, compare=False)
    quality: int = dataclasses.field(default=90, compare=False)
    max_side: int | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        try:
            tidied = {
                "size": self.size if self.size is None else _pair(self.size, operator.index),
                "fraction": float(self.fraction),
                "scale": _pair(self.scale, float),
                "ratio": _pair(self.ratio, float),
                "flip": bool(self.flip),
                "report": bool(self.report),
                "nearest": bool(self.nearest),
                "channels": operator.index(self.channels),
                "quality": operator.index(self.quality),
                "max_side": None if self.max_side is None else operator.index(self.max_side),
            }
        except (TypeError, ValueError):
            raise SchemaError(
                "an image's size is (height, width) or one integer, its scale and ratio are "
                "(least, most), and its fraction, channels, quality and max_side are numbers."
            ) from None
        self._settle(tidied | {"dtype": as_dtype(self.dtype)})

    def _rules(self) -> list[tuple[bool, str]]:
        chosen, is_jpeg = self.options(), self.format == "jpeg"
        shrinks = self.max_side is not None
        return [
            (self.size is None or min(self.size) > 0, "the size must be positive"),
            (self.crop in CROPS, "crop must be None, 'center' or 'random'"),
            (self.crop is None or self.size is not None, "a crop needs a size, such as 224"),
            (0 < self.fraction <= 1, "fraction must be above 0 and at most 1"),
            (0 < self.scale[0] <= self.scale[1] <= 1, "scale must rise, from above 0 to at most 1"),
            (0 < self.ratio[0] <= self.ratio[1] < math.inf, "ratio must rise, from above 0"),
            (self.crop == "center" or "fraction" not in chosen, "fraction needs crop='center'"),
            (
                self.crop == "random" or not chosen.keys() & {"scale", "ratio"},
                "scale and ratio need crop='random'",
            ),
            (self.channels in CHANNELS, f"channels must be one of {CHANNELS}"),
            (self.dtype.name in PIXEL_DTYPES, f"dtype must be one of {PIXEL_DTYPES}"),
            (
                self.dtype.itemsize < 4 or self.channels == 1,
                f"{self.dtype} is for one channel of stored numbers. To scale pixels, use map()",
            ),
            (
                self.dtype != "int32" or self.size is None or self.nearest,
                "int32 is resized only with nearest=True",
            ),
            (self.orient in (None, True, False), "orient must be True, False or None"),
            (self.format in FORMATS, "format must be 'png', 'jpeg' or 'raw'"),
            (1 <= self.quality <= 100, "quality must be from 1 to 100"),
            (
                is_jpeg or (shrinks and not self.format) or "quality" not in chosen,
                "quality needs format='jpeg'",
            ),
            (not is_jpeg or self.is_plain, "JPEG holds only uint8, in 1 or 3 channels"),
            (self.format != "raw" or self.is_plain, "raw holds only uint8, in 1 or 3 channels"),
            (self.max_side is None or self.max_side > 0, "max_side must be positive"),
            (
                not (shrinks and is_jpeg and self.nearest),
                "JPEG would change the classes. Declare format='png' or format='raw'",
            ),
            (
                not shrinks or self.dtype != "uint16" or self.channels == 1,
                "uint16 is shrunk only in one channel",
            ),
        ]

    @property
    def delivered(self) -> Tensor:
        return Tensor(self.dtype, (*(self.size or (None, None)), self.channels))

    @property
    def is_mask(self) -> bool:
        """Whether its pixels are classes, which a palette only gives colours to."""
        return self.nearest and self.channels == 1

    @property
    def holds_numbers(self) -> bool:
        """Whether each pixel is one stored number, such as a class or a depth, and no colour."""
        return self.is_mask or self.dtype.itemsize == 4

    @property
    def is_plain(self) -> bool:
        """Whether its pixels are 8-bit grey or RGB, which JPEG and raw pictures can hold."""
        return bool(self.dtype == "uint8" and self.channels in (1, 3))

    @property
    def rewrites_files(self) -> bool:
        """Whether writing may change a picture's file, which it otherwise keeps as it is."""
        return self.max_side is not None or self.format == "raw"

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"


@dataclasses.dataclass(frozen=True, repr=False)
class Video(List):
    """A list of images of one size, decoded to `(frames, height, width, channels)`.

    All the frames of a record get the same crop and flip.

    Args:
        item: The `rb.Image` that says how each frame is stored, cropped and resized.
        frames: Their number, if every record has the same.
        default: `[]` gives a record that lacks the value no frames.
        steps: In TFRecord, the frames are the steps of a SequenceExample's feature list.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": np.zeros((5, 48, 64, 3), "uint8")}], {"x": rb.Video()})
        >>> rb.open("a.arrow", {"x": rb.Video(rb.Image(32))})[0]["x"].shape
        (5, 32, 32, 3)
    """

    item: Image = dataclasses.field(default_factory=Image)

    frames: int | None = None
    """Their number, if every record has the same."""

    def __post_init__(self) -> None:
        if not isinstance(self.item, Image):
            raise SchemaError(
                f"rb.Video takes an rb.Image, such as rb.Image(64), not {self.item!r}."
            )
        super().__post_init__()
        _ = self.delivered  # this checks `frames`

    @property
    def storage(self) -> Field:
        return List(self.item.storage, default=self.default, steps=self.steps)

    @property
    def delivered(self) -> Tensor:
        return Tensor(self.item.dtype, (self.frames, *self.item.delivered.shape))

    def _arguments(self) -> list[str]:
        return [repr(self.item), *([] if self.frames is None else [f"frames={self.frames}"])]


def channels_for_both(first: int, second: int) -> int:
    """The fewest channels that lose neither colour nor alpha."""
    has_colour, has_alpha = max(first, second) > 2, first % 2 == 0 or second % 2 == 0
    return 1 + 2 * has_colour + has_alpha


def _pair(value: Any, convert: Any) -> tuple[Any, Any]:
    first, second = value if hasattr(value, "__iter__") else (value, value)
    return convert(first), convert(second)
