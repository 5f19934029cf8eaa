"""The hot loops that all formats share."""
