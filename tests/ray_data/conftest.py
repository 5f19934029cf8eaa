import os
import shutil
import tempfile

import pytest
from storage.proxy import Proxy, Server

# Ray's switch for staying on loopback. It is read when ray is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """A real cluster on loopback."""
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray asks the clouds' metadata services where it is, even with stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch, Server(Proxy) as outside:
        asked = []
        outside.fault = lambda method, path: asked.append(path) or 503
        patch.setenv("HOME", str(home))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("http_proxy", outside.url)
        patch.setenv("https_proxy", outside.url)
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        ray = pytest.importorskip("ray")
        pytest.importorskip("ray.data")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "ray was imported too early"
        sockets = tempfile.mkdtemp(prefix="ray")  # their paths must be short
        ray.init(
            address="local",
            num_cpus=3,
            include_dashboard=False,
            object_store_memory=2**28,
            _temp_dir=sockets,
        )
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield ray
        finally:
            ray.shutdown()
            shutil.rmtree(sockets, ignore_errors=True)
        assert not asked
