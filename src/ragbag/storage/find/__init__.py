"""From what the user names (a file, folder, pattern, URL or list of them) to the files meant.

docs/finding-files.md states the rule. `search` applies it, with one module for each step.
"""

from ragbag.storage.find.file_group import FileGroup
from ragbag.storage.find.kinds import Catalog, Kind
from ragbag.storage.find.search import StorageOptions, find_files, location_of

__all__ = ["Catalog", "FileGroup", "Kind", "StorageOptions", "find_files", "location_of"]
