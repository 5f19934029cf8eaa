"""Other libraries, each set up to run at its best."""
