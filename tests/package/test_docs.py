"""Every example in the manual and in the docstrings runs."""

import doctest
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
from folders import ROOT

import rlnn_core
from rlnn_core.engine import registry

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SNIPPETS = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
SLOW = {"audit", "conformance", "embedding", "new-backend"}  # They run the suite, or a peer.
MODULES = [
    module.name
    for module in pkgutil.walk_packages(rlnn_core.__path__, "rlnn_core.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem in SLOW)) for p in PAGES if SNIPPETS[p]],
    ids=lambda page: page.name,
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_engines", list(registry._engines))
    namespace = {"__name__": "snippet", "MODEL": tiny()}
    for snippet in SNIPPETS[page]:
        exec(compile(snippet, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert (failed, attempted > 0) == (0, True)
