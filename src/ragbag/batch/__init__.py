"""Batches: their containers, their memory, and how they are built, split and padded."""
