"""Compiled steps around the codec libraries: a JPEG's headers and codes, crops and resizing."""
