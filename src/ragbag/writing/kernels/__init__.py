"""Compiled loops for writing."""
