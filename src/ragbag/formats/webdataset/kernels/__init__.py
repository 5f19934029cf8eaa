"""Compiled steps that index a tar file."""
