"""Files behind URLs. A service moves the bytes, and a file is read from its copy in the cache."""

from ragbag.storage.remote.location import remote_location

__all__ = ["remote_location"]
