import pytest

import ragbag as rb


@pytest.fixture
def opened(tmp_path):
    """Undeclared bytes, declared as images when they are read."""

    def open_as(files, field):
        rb.write(tmp_path / "a.tfrecord", [{"image": file} for file in files], overwrite=True)
        return rb.open(tmp_path / "a.tfrecord", {"image": field})

    return open_as
