"""From a store, or a user's own genotypes, to batches of sequence."""
