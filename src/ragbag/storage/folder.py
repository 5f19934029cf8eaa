"""Which of a folder's files are its dataset, given the manifests and the jobs still unfinished."""

from __future__ import annotations

import collections
import functools
import re
import warnings
from typing import Any

from ragbag.errors import CorruptFileError, place
from ragbag.storage.files import File
from ragbag.storage.location import Listing, Location
from ragbag.storage.manifest import HIDDEN_SHARD, MANIFEST, MARKER, SHARD, Manifest, job_of
from ragbag.storage.threads import ask_each

_BESIDE_DATA = re.compile(
    r"^\.|^_(?!.*\.(arrow|feather|parquet|beton|tfr))|_idx$"
    r"|^(readme|licen[cs]e|notice)$|^(thumbs\.db|desktop\.ini)$"
    r"|\.(idx|tfindex|index|json|jsonl|txt|md|csv|tsv|ya?ml|crc|md5|sha256|spec|pbtxt|lock|tmp|log"
    r"|py|ipynb|html)$",
    re.IGNORECASE,
)
"""Indexes, metadata and notes, which often lie in a folder of records."""

_NUMBERED = re.compile(r"(.*)[-_][0-9]+-of-([0-9]{1,9})(\..*)?")


def is_data(name: str) -> bool:
    return not _BESIDE_DATA.search(name)


def natural(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [(int(piece), piece) if number % 2 else piece for number, piece in enumerate(pieces)]


def stem_of(name: str) -> str | None:
    """What comes before the numbers in a name such as train-00001-of-00004.parquet."""
    match = _NUMBERED.fullmatch(name)
    return match[1] if match else None


def _warn_of_gaps(location: Location, names: list[str]) -> None:
    """Only a warning, as people also fetch a few shards on purpose."""
    found = collections.Counter(m.groups() for m in map(_NUMBERED.fullmatch, names) if m)
    for (stem, total, _), count in found.items():
        if count < int(total):
            warnings.warn(
                f"{place(location.name)} has only {count} of the {int(total)} shards of {stem!r}. "
                "If that is meant, open them with a glob.",
                stacklevel=1,
            )


class Folder:
    """A folder at one moment."""

    def __init__(
        self, location: Location, listing: Listing | None, before: Folder | None = None
    ) -> None:
        """The manifests that were read `before` are not read again."""
        self.location, self.files = location, listing.files if listing else {}
        found = [file for name, file in self.files.items() if MANIFEST.fullmatch(name)]
        self._read: dict[str, Manifest] = dict(before._read) if before else {}
        new = [file for file in found if file.key not in self._read]
        read = ask_each(Manifest.read, new, remote=any(file.is_remote for file in new))
        self._read.update(zip([file.key for file in new], read, strict=True))
        every = sorted(
            (self._read[f.key] for f in found), key=lambda each: (each.sequence, each.job)
        )
        first = max((n for n, each in enumerate(every) if each.replaces is not None), default=0)

        self.manifests = every[first:]
        """Those in force, in the order of their commits."""

        self.replaced = {each.job for each in every[:first]}
        self.replaced.update(job for each in self.manifests for job in each.replaces or ())
        self.committed = {each.job for each in every}
        self.unfinished = {job_of(name, MARKER) or "" for name in self.files} - self.committed
        self.unfinished.discard("")

    @functools.cached_property
    def loose(self) -> list[str]:
        """Data that no job here answers for: other programs' files, and shards copied in."""
        known = self.committed | self.unfinished | self.replaced
        names = [n for n in self.files if is_data(n) and job_of(n, SHARD) not in known]
        return sorted(names, key=natural)

    def names_of(self, jobs: set[str]) -> list[str]:
        """These jobs' shards, hidden or not."""
        return [name for name in self.files if job_of(name, SHARD, HIDDEN_SHARD) in jobs]

    def dataset(self, *, check: bool = True) -> list[File]:
        """The files in order. Unless `check`, a shard need not be as its manifest says."""
        shards = []
        metadata = {key: value for each in self.manifests for key, value in each.metadata.items()}
        for manifest in self.manifests:
            for entry in manifest.shards:
                file = self.files.get(entry.name)
                if file is None or (check and file.size != entry.size):
                    state = f"has {file.size} bytes, not {entry.size}" if file else "is missing"
                    raise CorruptFileError(
                        f"{place((self.location / entry.name).name)}: this shard {state}. Fetch it "
                        "again, or delete the folder's _manifest files to read what is there."
                    )
                summary = entry.summary if check else None
                shard = file.replace(summary=summary, format=manifest.format, metadata=metadata)
                shards.append((shard, entry.summary.count))
        _warn_of_gaps(self.location, self.loose)
        files = [self.files[name] for name in self.loose] + [file for file, n in shards if n]
        # A shard with no records only stands in for an empty dataset's fields.
        files = files or [file for file, _ in shards[-1:]]
        if not files and self.unfinished:
            raise CorruptFileError(
                f"{place(self.location.name)}: the job that writes this folder has not finished. "
                "Wait for it or, if it died, write the folder again."
            )
        return files
