"""Imports point one way, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import ragbag

LAYERS = [
    ["cgroups", "credentials"],
    ["errors", "limits", "cpus", "memory", "progress", "turns"],
    ["arguments", "schema"],
    ["kernels"],
    ["batch", "storage"],
    ["source", "integrations", "workers"],
    ["images", "audio"],
    ["reader"],
    ["formats"],
    ["dataset"],
    ["loader", "writing"],
    ["genomics", "ray", "transformers"],
    ["cli"],
    ["__init__", "__main__"],
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def test_no_module_imports_from_a_layer_above_or_beside_its_own():
    package, upward = Path(ragbag.__file__).parent, []
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ragbag":
                used = [*node.module.split("."), node.names[0].name][1]
                if used != own and HEIGHT.get(used, -1) >= HEIGHT[own]:
                    upward.append(f"{path.relative_to(package)} imports {used}")
    assert upward == []
