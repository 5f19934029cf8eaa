"""`Loader`: from a dataset to the batches of a training run.

Which records, as pure functions with no I/O:

    order, windows   which record stands at each position of an epoch
    grouping         records of like length as batches, or packed in rows
    deal             which positions each rank takes at each step
    plan             those together: from steps to records
    cursor           how far a run has got, as a checkpoint holds it

Getting them:

    planner          asks the source for counts, lengths and files, and makes each epoch's plan
    run, prefetch    one pass over an epoch, with threads that read ahead
    reader           what such a thread does: hints, read, packing or padding, delivery
    ranks, agreement this process's place in a job, and checks that all follow one order
"""

from ragbag.loader.loader import Loader
from ragbag.loader.sizes import Budget, Pack

__all__ = ["Budget", "Loader", "Pack"]
