"""Compiled steps around the codec libraries: cutting a JPEG down, and resizing."""
