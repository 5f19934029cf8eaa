import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from ragbag.storage.remote import retries
from storage.proxy import Proxy, Server

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import s3_server


@pytest.fixture
def pauses(monkeypatch):
    """The waits between attempts, which take no time but do count towards giving up."""
    taken = []
    monkeypatch.setattr(retries, "pause", taken.append)
    monkeypatch.setattr(retries, "monotonic", lambda: sum(taken))
    return taken


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not s3_server.is_installed():
        pytest.skip("needs SeaweedFS (`weed`) on PATH")
    with s3_server.s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def s3(s3_options, cache):
    """A proxy for the S3 server, with `options` for it and an empty `folder` URL."""
    import s3fs

    with Server(Proxy, s3_options["endpoint_url"]) as proxy:
        proxy.options = {"storage_options": s3_options | {"endpoint_url": proxy.url}}
        proxy.folder = f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}/"
        proxy.direct = s3fs.S3FileSystem(**s3_options, use_listings_cache=False)
        yield proxy


@pytest.fixture
def small_disk(tmp_path):
    """A command prefix, and a folder that is a disk of 4 MiB for that command alone."""
    folder = tmp_path / "disk"
    folder.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a private mount namespace")
    return prefix, folder
