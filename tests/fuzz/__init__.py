"""Seeded fuzzing of every parser: `python -m fuzz` from `tests/`, or `make fuzz`.

Checksums are recomputed after each mutation, so that damage reaches the parsers, and data lies
against a page that cannot be read, so that a stray read ends the process. A case may give an
`rb.Error` or data. Where another library can say what the data should be, it must be that.
"""
