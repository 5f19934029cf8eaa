"""The fields that `ragbag convert` writes when it is asked to shrink pictures or store them raw."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.cli.opening import Opener, parse_field_option
from ragbag.dataset.dataset import Dataset
from ragbag.errors import BadValueError, UsageError, place
from ragbag.images import jpeg, pillow
from ragbag.schema import Image
from ragbag.schema.fields import leaf_of, with_leaf
from ragbag.schema.merge import Declared
from ragbag.source import Request


def picture_fields(
    opener: Opener, ds: Dataset, max_side: int | None, format: str | None, quality: int | None
) -> Declared:
    """Each of the dataset's picture fields, with the options for writing it."""
    if format not in (None, "jpeg", "png", "raw"):
        raise UsageError(f"--image-format takes jpeg, png or raw, not {format!r}.")
    if quality and format not in (None, "jpeg"):
        raise UsageError(f"--quality is for JPEG, and not for --image-format {format}.")
    if not max_side and format != "raw":
        raise UsageError(
            "pictures are copied as they are, unless you give --max-side or --image-format raw."
        )
    leaves = {name: leaf_of(field) for name, field in ds.schema.items()}
    images = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Image)}
    if not images:
        raise UsageError("the data has no field of pictures. Declare one with -f NAME:image.")
    if max_side and len(images) > 1:
        typed = {name for name, field in map(parse_field_option, opener.fields or ()) if field}
        _refuse_likely_masks(ds, [n for n in images if not (n in typed or images[n].nearest)])

    fields: Declared = {}
    for name, image in images.items():
        # Where the format would lose classes, alpha or bits, the field is written exactly.
        fits = image.is_plain and not (image.nearest and format == "jpeg")
        options = {"format": format, "quality": quality or Image.quality} if fits else {}
        fields[name] = with_leaf(ds.schema[name], image.replace(max_side=max_side, **options))
    return fields


def _refuse_likely_masks(ds: Dataset, names: list[str]) -> None:
    """Shrinking would blend the class numbers of a mask that is not known to be one."""
    if not len(ds):
        return
    first = ds.source.read(Request(np.zeros(1, np.int64), (0, 1), encoded=True))[0]
    for name in names:
        if _may_be_mask(first[name][0]):
            raise UsageError(
                f"{place(field=name)}: its pictures have one channel, so they may be masks. To "
                f"keep their class numbers, add -f '{name}:image(channels=1,nearest)'. To blend "
                f"them as pictures, add -f '{name}:image'."
            )


def _may_be_mask(file: Any) -> bool:
    if isinstance(file, list):
        return any(map(_may_be_mask, file[:1]))
    if not isinstance(file, bytes) or file.startswith(jpeg.MAGIC):
        return False
    try:
        return len(pillow.open_picture(file).getbands()) == 1
    except BadValueError:  # writing will say which record it is
        return False
