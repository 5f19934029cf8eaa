"""The manual's code runs, its links lead somewhere, and the examples print what they promise."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import ragbag as rb

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = re.compile(r"^<!-- run -->\n```sh\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_script(path, folder):
    for module in re.findall(r"^(?:import|from) (\w+)", path.read_text(), re.MULTILINE):
        if not (importlib.util.find_spec(module) or (folder / f"{module}.py").exists()):
            pytest.skip(f"needs {module}")
    done = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True)
    if "MissingExtraError" in done.stderr:
        pytest.skip("needs an extra")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_code_runs(page, tmp_path):
    """A block that begins with `# name.py` is saved as that module. The others form one script."""
    script = []
    for block in BLOCK.findall(page.read_text()):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block)
        else:
            script.append(block)
    (tmp_path / "page.py").write_text("\n".join(script))
    run_script(tmp_path / "page.py", tmp_path)
    for line in "".join(COMMANDS.findall(page.read_text())).splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(
        r"\]\((?!http)([^) ]+)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    ):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_public_name_and_page_is_listed():
    reference, readme = (ROOT / "docs/api.md").read_text(), (ROOT / "README.md").read_text()
    assert [name for name in rb.__all__ if f"rb.{name}" not in reference] == []
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_architecture_names_only_what_the_source_has():
    package = Path(rb.__file__).parent
    source = "\n".join(path.read_text() for path in package.rglob("*.py"))
    defined = set(re.findall(r"(?:class|def|as) (\w+)", source))
    defined |= set(re.findall(r"^(\w+) = ", source, re.MULTILINE))
    page = (ROOT / "docs/architecture.md").read_text()
    names = re.findall(r"`([A-Z]\w*(?:\.\w+)?|[a-z]+_\w+)`", page)
    assert [name for name in names if not set(name.split(".")) <= defined] == []
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", page)
    assert [
        path for path in paths if not any(package.rglob(path)) and not (ROOT / path).exists()
    ] == []


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("demo", "epoch 2"),
        ("pretraining", "The loss fell: True"),
        ("chat_fine_tuning", "The loss fell: True"),
        ("protein_arrays", "[[64, 56], [64, 1]]\n[[58, 56], [58, 1]]"),
        ("variable_length", "tensor([3, 0, 5]) tensor([100, 101, 102])"),
        ("float16", "TensorFlow to ragbag: True\nragbag to TensorFlow: True"),
    ],
)
def test_examples(name, printed, tmp_path):
    assert printed in run_script(ROOT / "examples" / f"{name}.py", tmp_path)
