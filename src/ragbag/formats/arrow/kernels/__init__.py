"""Compiled readers of Arrow's buffers, and their checksums."""
