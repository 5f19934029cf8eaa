"""The hot loops of combined datasets."""
