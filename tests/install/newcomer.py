"""What must work in an environment that has ragbag and nothing else. `clean.sh` runs it."""

import importlib.util
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import ragbag as rb

assert "site-packages" in rb.__file__
assert Path(rb.__file__).with_name("py.typed").exists()
absent = ["torch", "tensorflow", "google", "jax", "PIL", "s3fs", "gcsfs", "aiohttp"]
assert not any(map(importlib.util.find_spec, absent))  # so no URL below can be reached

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

dataset = rb.open("train.arrow")
port = socket.socket()
port.bind(("127.0.0.1", 0))
needs_an_extra = {
    "torch": lambda: rb.Loader(dataset, 1, to="torch"),
    "jax": lambda: rb.Loader(dataset, 1, to="jax"),
    "images": lambda: rb.write("x.arrow", [np.zeros((2, 2, 3), "uint8")], {"x": rb.Image()}),
    "audio": lambda: rb.write("x.arrow", [np.zeros(2)], {"x": rb.Audio(8000)}),
    "genomics": lambda: rb.genomics.build("train.arrow", "train.arrow", "cohort"),
    "ray": lambda: rb.ray.read("train.arrow"),
    "s3": lambda: rb.open("s3://bucket/data.arrow"),
    "gcs": lambda: rb.open("gs://bucket/data.arrow"),
    "http": lambda: rb.open(f"http://127.0.0.1:{port.getsockname()[1]}/data.arrow"),
}
for extra, use in needs_an_extra.items():
    try:
        use()
    except rb.Error as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"{extra} was not needed")
print(f"a clean install works: {rb.__file__}")
