"""A MkDocs hook that adds the site's pages that are not in docs/.

These are the README, any other file of the repository that a page links to, and an API reference
that is made from the docstrings.
"""

import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
CODE_OR_LINK = re.compile(r"```.*?```|\]\((?!\w+:)([^)#\s]+)", re.DOTALL)
PICTURES = (".svg", ".png")
EXAMPLES_ASSUME = (
    "The examples assume `import ragbag as rb`, `import numpy as np` and "
    "`from pathlib import Path`."
)
REFERENCES = {
    "ragbag": "reference.md",
    "ragbag.genomics": "reference-genomics.md",
    "ragbag.ray": "reference-ray.md",
    "ragbag.transformers": "reference-transformers.md",
}


def on_files(files, config):
    waiting, seen = [ROOT / "README.md", *ROOT.glob("docs/*.md")], set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        if old := files.get_file_from_path(address_of(path)):
            files.remove(old)
        files.append(File.generated(config, address_of(path), content=content_of(path, waiting)))
    # The source is read and not imported, so that building the site needs none of the extras.
    package = griffe.load("ragbag", search_paths=[ROOT / "src"])
    for name, address in REFERENCES.items():
        content = reference_of(package.modules_collection[name])
        files.append(File.generated(config, address, content=content))


def address_of(path):
    """Where a file or folder of the repository lies in the site."""
    name = path.relative_to(ROOT).as_posix()
    if name == "README.md":
        return "index.md"
    name = name.removeprefix("docs/") if name.startswith("docs/") else f"repository/{name}"
    return name if path.suffix in (".md", *PICTURES) else f"{name}.md"


def content_of(path, linked):
    """A page's Markdown or a picture's bytes. What a page links to is added to `linked`."""
    if path.suffix in PICTURES:
        return path.read_bytes()
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.glob("[!_.]*.py"))
        text = title + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    elif path.suffix == ".md":
        text = path.read_text(encoding="utf-8")
    else:
        return f"{title}````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````\n"

    def relink(match):
        target = match[1] and (path.parent / match[1]).resolve()
        if not target or not target.exists():  # MkDocs reports a link that leads nowhere
            return match[0]
        linked.append(target)
        return "](" + posixpath.relpath(address_of(target), posixpath.dirname(address_of(path)))

    return CODE_OR_LINK.sub(relink, text)


def reference_of(module):
    """The Markdown that tells mkdocstrings to show each of a module's public names."""
    prefix = module.path.replace("ragbag", "rb")
    parts = [f"# {prefix}", EXAMPLES_ASSUME]
    if ">>>" in module.docstring.value:  # an example that the other examples build on
        bare = "members: false, show_root_heading: false, show_root_toc_entry: false"
        parts.append(f"::: {module.path}\n    options: {{{bare}}}")
    for name in sorted(module.exports, key=lambda name: (name[0].isupper(), name)):
        members = members_for_users(module[name])
        options = f"heading: {prefix}.{name}, toc_label: {name}, members: {members or 'false'}"
        options += f", inherited_members: {members}"
        parts.append(f"::: {module.path}.{name}\n    options: {{{options}}}")
    return "\n\n".join(parts)


def members_for_users(owner):
    """Its properties, and the methods that have an example. A field's members are internal."""
    if not owner.is_class or any(base.name == "Field" for base in owner.mro()):
        return []
    return [
        name
        for name, member in owner.all_members.items()
        if name[0] != "_" and member.docstring
        if "property" in member.labels or ">>>" in member.docstring.value
    ]
