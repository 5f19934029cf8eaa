"""`Loader`: from a dataset to the batches of a training run.

Which records, as pure functions with no I/O:

    order, window_shuffle   which record stands at each position of an epoch
    weights                 how often an epoch draws each record under `weights=`
    reweighting             how a mix goes on after its weights have changed
    grouping                records of like length as batches, or packed in rows
    assignment              which positions each rank takes at each step
    schedule                those together: from steps to records
    cursor                  how far a run has got, as a checkpoint holds it

Getting them:

    scheduler               asks the source for its counts and files, to make each schedule
    lengths, costs          measure records for budgets and packing, and keep the results
    restore                 checks a saved state, and finds where each dataset of a mix stands
    epochs                  which epoch the next loop runs, after peeks and abandoned loops
    run, prefetch, pool     one loop over an epoch, with threads that read ahead
    contention              finds out whether one thread would be quicker than several
    reader                  what such a thread does: read, pack or pad, and deliver
    workers                 has other processes do the reading and the maps
    packing, model_inputs   packed rows, and the masks and labels that transformers needs
    delivery                to NumPy, torch or JAX, on a device or under a sharding
    fetch_ahead             tells the source which files are needed next
    ranks, agreement        this process's place in a job, and checks that all follow one order
"""

from ragbag.loader.loader import Loader
from ragbag.loader.sizes import Budget, Pack

__all__ = ["Budget", "Loader", "Pack"]
