import multiprocessing
import os
from pathlib import Path

import ml_dtypes  # noqa: F401  # so that tests can name bfloat16 to NumPy
import pytest

# Nothing under test may report home or look for cloud metadata. Subprocesses inherit these.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    DO_NOT_TRACK="1",
    GCSFS_NO_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    TF_CPP_MIN_LOG_LEVEL="2",
)

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True, scope="session")
def _session_cache(tmp_path_factory):
    os.environ["RAGBAG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_access_out_of_bounds():
    """In the checked mode. ragbag may have reported the IndexError as a damaged file."""
    yield
    from ragbag.kernels.checked import FAULTS

    faults, FAULTS[:] = FAULTS.copy(), []
    assert faults == []


@pytest.fixture(autouse=True)
def _no_start_method_left_set():
    """Any use of multiprocessing fixes the default one, which is not fork from Python 3.14 on."""
    yield
    multiprocessing.set_start_method(None, force=True)


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for this test alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RAGBAG_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared():
    """Files written by other projects, which lie beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")
