"""The checksums that stores give for whole objects."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import re

from isal import isal_zlib

from ragbag.kernels.crc import checksum as crc32c
from ragbag.schema.dtypes import Array
from ragbag.storage.threads import stop_if_exiting

DIGEST_BYTES = {"crc32c": 4, "crc32": 4, "sha256": 32, "sha1": 20, "md5": 16, "sha512": 64}
"""The algorithms, fastest first."""

MD5_OF_PARTS, GIT_BLOB = "md5 of parts", "git blob"
STEP_BYTES = 2**26


@dataclasses.dataclass(frozen=True, slots=True)
class Checksum:
    algorithm: str
    digest: bytes
    is_guess: bool = False
    """An ETag that looks like an MD5 usually is one, but no standard says so."""

    part_size: int = 0

    def of(self, data: Array) -> bytes:
        """What the digest would be for this data."""
        if self.algorithm == MD5_OF_PARTS:
            parts = (data[at : at + self.part_size] for at in range(0, len(data), self.part_size))
            return _hash("md5", b"".join(_hash("md5", b"", part) for part in parts), data[:0])
        if self.algorithm == GIT_BLOB:
            return _hash("sha1", b"blob %d\0" % len(data), data)
        if self.algorithm in ("crc32c", "crc32"):
            crc = crc32c(data) if self.algorithm == "crc32c" else isal_zlib.crc32(data.data)
            return crc.to_bytes(4)
        return _hash(self.algorithm, b"", data)


def _hash(algorithm: str, prefix: bytes, data: Array) -> bytes:
    state = hashlib.new(algorithm, prefix, usedforsecurity=False)
    for start in range(0, len(data), STEP_BYTES):
        stop_if_exiting()
        state.update(data[start : start + STEP_BYTES].data)
    return state.digest()


def best_of(encoded: dict[str, str]) -> Checksum | None:
    """The fastest of several digests in base64. Those of an upload's parts end in "-N"."""
    for algorithm, size in DIGEST_BYTES.items():
        try:
            digest = base64.b64decode(encoded.get(algorithm, ""), validate=True)
        except ValueError:
            continue
        if len(digest) == size:
            return Checksum(algorithm, digest)
    return None


def guessed_from(etag: str) -> Checksum | None:
    is_like_md5 = re.fullmatch("[0-9a-fA-F]{32}", etag)
    return Checksum("md5", bytes.fromhex(etag), is_guess=True) if is_like_md5 else None
