"""Decoding, resampling and encoding sound. Its libraries are imported only once a sound is met."""
