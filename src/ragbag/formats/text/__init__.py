"""What JSON and CSV share. Each file is parsed once, into an Arrow file in the cache."""
