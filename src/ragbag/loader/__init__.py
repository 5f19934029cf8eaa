"""`Loader`: from a dataset to the batches of a training run.

order      which record stands at each position of an epoch      (pure)
windows    an order that keeps reads together, and hints for it
grouping   records of like length as batches, or packed in rows  (pure)
deal       which positions each rank takes at each step          (pure)
plan       those three together: step -> records
cursor     how far a run has got, as a checkpoint holds it
prefetch   threads that read steps ahead
delivery   NumPy, torch or JAX, on any device
"""

from ragbag.loader.loader import Loader
from ragbag.loader.sizes import Budget, Pack

__all__ = ["Budget", "Loader", "Pack"]
