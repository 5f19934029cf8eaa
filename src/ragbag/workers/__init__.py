"""Running the user's Python in several processes, which threads could not speed up."""

from ragbag.workers.pool import MAX_WORKERS, WorkerPool

__all__ = ["MAX_WORKERS", "WorkerPool"]
