"""What must work in an environment that has ragbag and nothing else. `clean.sh` runs it."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import ragbag as rb

assert "site-packages" in rb.__file__
assert Path(rb.__file__).with_name("py.typed").exists()
assert not any(map(importlib.util.find_spec, ["torch", "tensorflow", "google", "jax", "PIL"]))

readme = (Path(__file__).parents[2] / "README.md").read_text()
exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])

command = Path(sys.executable).with_name("ragbag")
for arguments in (
    "convert train.arrow train.tfrecord",
    "info train.tfrecord",
    "verify train.arrow",
):
    subprocess.run([command, *arguments.split()], check=True, stdout=subprocess.DEVNULL)

dataset = rb.open("train.arrow")
needs_an_extra = {
    "torch": lambda: rb.Loader(dataset, 1, to="torch"),
    "jax": lambda: rb.Loader(dataset, 1, to="jax"),
    "images": lambda: rb.write("x.arrow", [np.zeros((2, 2, 3), "uint8")], {"x": rb.Image()}),
    "genomics": lambda: rb.genomics.build("train.arrow", "train.arrow", "cohort"),
    "ray": lambda: rb.ray.read("train.arrow"),
    "s3": lambda: rb.open("s3://bucket/data.arrow"),
}
for extra, use in needs_an_extra.items():
    try:
        use()
    except rb.Error as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"{extra} was not needed")
print(f"a clean install works: {rb.__file__}")
