"""The loader's hot loops."""
