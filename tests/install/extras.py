"""Installs the built wheel with each extra alone, and uses it. `make test-extras` runs this.

It downloads a great deal, so its name keeps it out of the ordinary suite. The servers for the
remote extras run in this environment, and only their clients in the new one.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from install import uses
from storage.conftest import s3_options  # noqa: F401
from storage.proxy import Proxy, Server
from storage.stores import STORES

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
TORCH = next(each for each in PROJECT["dependency-groups"]["test"] if each.startswith("torch=="))
"""The torch that the other tests use."""

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = ["pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, CHECKOUT]
    subprocess.run([sys.executable, "-m", *build], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def environment(monkeypatch):
    """The folder of a new virtual environment."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        yield Path(folder)


@pytest.fixture
def on_loopback(tmp_path):
    """Variables that keep the libraries on loopback. A request to elsewhere fails the test."""
    # Without this file, Ray asks the clouds' metadata services where it is, even with stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with Server(Proxy) as outside:
        outside.fault = lambda method, path: 503
        yield {
            "HOME": str(tmp_path),
            "JAX_PLATFORMS": "cpu",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "HF_ENDPOINT": outside.url,
            "http_proxy": outside.url,
            "https_proxy": outside.url,
            "no_proxy": "127.0.0.1,localhost",
        }
        assert not outside.failures


@pytest.mark.parametrize("extra", PROJECT["project"]["optional-dependencies"])
def test_extra_alone(extra, wheel, environment, on_loopback, tmp_path, request, cache):
    (tmp_path / "constraints.txt").write_text(TORCH)
    install = ["install", "--quiet", "--only-binary", ":all:", "--constraint", "constraints.txt"]
    pip = [environment / "bin/pip", *install, f"{wheel}[{extra}]"]
    subprocess.run(pip, cwd=tmp_path, check=True)

    command = [environment / "bin/python", uses.__file__, extra]
    with contextlib.ExitStack() as stack:
        if extra in uses.REMOTE:
            (tmp_path / "served").mkdir()
            store = stack.enter_context(STORES[extra](request, tmp_path / "served"))
            store.begin_test()
            uses.write_records(tmp_path / "one.arrow")
            store.put("one.arrow", (tmp_path / "one.arrow").read_bytes())
            command += [store.folder, json.dumps(store.options)]
        subprocess.run(command, cwd=tmp_path, env=os.environ | on_loopback, check=True)
