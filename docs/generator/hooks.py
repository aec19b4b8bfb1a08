"""MkDocs hooks that add the front page, the generated reference, and the source that pages link to.

The pages are written to be read in the repository, so their links are paths in it. Here each link
that leaves docs/ is pointed at a page that shows its target.
"""

import posixpath
import re
from pathlib import Path

import reference
from docstrings import typeset
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_LINK = re.compile(r"(?ms:^```.*?^```)|\]\((?![a-z]+:)(?P<target>[^)#\s]+)")
_LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".json": "json"}


def on_config(config: MkDocsConfig) -> None:
    """Fills the sections of `nav` that name a generated folder."""
    generated = list(reference.pages())
    for section in config.nav:
        for title, folder in section.items():
            if folder in ("api/", "settings/"):
                section[title] = [page for page in generated if page.startswith(folder)]


def on_files(files: Files, config: MkDocsConfig) -> None:
    root = Path(config.docs_dir).parent
    written = {f"docs/{page.src_uri}": page for page in files.documentation_pages()}
    waiting, seen = ["README.md", *written], set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        text = (root / path).read_text("utf-8")
        if path.endswith(".md"):
            text, outside = _relinked(text, path, root)
            waiting += outside
        else:
            language = _LANGUAGES.get(Path(path).suffix, "text")
            text = f"# `{path}`\n\n`````{language}\n{text}`````\n"
        if path in written:
            has_formulas = path.startswith("docs/reference/")
            written[path].content_string = typeset(text) if has_formulas else text
        elif path == "README.md":
            files.append(File.generated(config, "index.md", content=text))
        else:
            text = f"---\nsearch:\n  exclude: true\n---\n{text}"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _place(path), content=text, inclusion=unlisted))
    for path, text in reference.pages().items():
        files.append(File.generated(config, path, content=text))


def _place(path: str) -> str:
    """Where a file of the repository is in the site."""
    if path == "README.md":
        return "index.md"
    return path.removeprefix("docs/") if path.startswith("docs/") else f"source/{path}.md"


def _relinked(text: str, path: str, root: Path) -> tuple[str, list[str]]:
    """The page at `path` with the site's links, and the files outside docs/ that it links to."""
    outside = []

    def relink(link: re.Match[str]) -> str:
        if not link["target"]:  # A block of code.
            return link[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link["target"]))
        if target.startswith("..") or not (root / target).is_file():
            return link[0]  # MkDocs reports it.
        if not target.startswith("docs/"):
            outside.append(target)
        return f"]({posixpath.relpath(_place(target), posixpath.dirname(_place(path)) or '.')}"

    return _LINK.sub(relink, text), outside
