"""Decoding, cropping and encoding images. Its libraries are imported only once an image is met."""

from ragbag.images.sheet import contact_sheet

__all__ = ["contact_sheet"]
