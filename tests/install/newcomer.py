"""What must work in an environment that has ragbag and nothing else. `clean.sh` runs it."""

import importlib.util
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import uses

import ragbag as rb

assert "site-packages" in rb.__file__
assert Path(rb.__file__).with_name("py.typed").exists()
absent = ["torch", "tensorflow", "google", "jax", "PIL", "s3fs", "gcsfs", "aiohttp"]
assert not any(map(importlib.util.find_spec, absent))

readme = (Path(__file__).parents[2] / "README.md").read_text()
exec(re.search(r"(?<!<!-- not run -->\n)```python\n(.*?)```", readme, re.DOTALL)[1])


def ragbag(arguments):
    command = [Path(sys.executable).with_name("ragbag"), *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


ragbag("convert train.arrow train.tfrecord")
assert "tokens" in ragbag("info train.tfrecord")
ragbag("verify train.arrow")
assert re.findall(r"record (\d+)", ragbag("head train.arrow -n 2")) == ["0", "1"]
record = json.loads(ragbag("head train.tfrecord --start 3 -n 1 --json"))
assert record == {"tokens": [0, 1, 2], "score": 3}, record
timed = ragbag("bench train.arrow --seconds 0.05")
assert "1,000 records" in timed and re.search(r"shuffled, padded +[1-9]", timed), timed

port = socket.socket()
port.bind(("127.0.0.1", 0))
host = f"127.0.0.1:{port.getsockname()[1]}"
stores = {
    "s3": ("s3://bucket/", {"endpoint_url": f"http://{host}", "anon": True}),
    "gcs": ("gs://bucket/", {"endpoint_url": f"http://{host}", "token": "anon"}),
    "azure": ("az://container/", {"connection_string": f"BlobEndpoint=http://{host}"}),
    "hub": ("hf://datasets/user/name/", {"endpoint": f"http://{host}"}),
    "sftp": (f"sftp://{host}/", {}),
    "http": (f"http://{host}/", {}),
}
for extra, use in (uses.LOCAL | uses.REMOTE).items():
    try:
        use(*stores.get(extra, ()))
    except rb.Error as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"{extra} was not needed")
print(f"a clean install works: {rb.__file__}")
