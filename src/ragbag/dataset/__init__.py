"""Datasets: opening them, indexing them, and lazy views of them."""
