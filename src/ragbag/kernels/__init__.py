"""Compiled loops that every format shares. They work on addresses, and know nothing of files."""
