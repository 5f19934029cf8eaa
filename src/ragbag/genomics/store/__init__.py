"""A cohort on disk: how it is laid out, written, published and searched."""
