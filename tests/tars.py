"""Tar files for the tests."""

import io
import tarfile


def tar_of(members, format=tarfile.PAX_FORMAT):
    """The bytes of a tar with these (name, content) pairs."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return file.getvalue()
