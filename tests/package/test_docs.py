"""Every example in the manual and in the docstrings runs, and prints what its page shows.

A block's title says what to do with it. "Output" is what the block before it prints, with `...` for
any text. "Terminal" holds `rlnn` commands to run. A Python block named like a file is saved as that
file. A `py` block is not run, so a page can name a real `MODEL` where the test supplies a tiny one.
"""

import doctest
import pkgutil
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest
from chat_models import write_chat_model
from folders import ROOT

import rlnn_core
from rlnn_core.engine import registry


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks_of(page):
    found = re.findall(r'```(\w+)(?: title="(.*?)")?\n((?s:.*?))```', page.read_text())
    return [x for x in map(Block._make, found) if x.language == "python" or x.title]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SLOW = {"audit", "conformance", "embedding", "new-backend"}  # They run the suite, or a peer.
SLOW |= {"add-a-backend", "find-a-gae-bug", "new-algorithm", "own-environment", "use-a-tool"}
NEEDS_A_CHAT_MODEL = {"use-a-tool"}  # The usual tiny model has too few tokens to spell a call.
MODULES = [
    module.name
    for module in pkgutil.walk_packages(rlnn_core.__path__, "rlnn_core.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]


def run(block, page, namespace):
    if block.title == "Terminal":
        for line in block.text.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "rlnn"
            command = [sys.executable, "-m", "rlnn_core.cli", *arguments]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    elif block.title.endswith(".py"):
        Path(block.title).write_text(block.text)
    else:
        exec(compile(block.text, str(page), "exec"), namespace)


def misprints(page, namespace, capsys):
    """Runs the page. A tutorial must show all that it prints, and other pages may."""
    blocks, wrong = blocks_of(page), []
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if block.title == "Output":
            continue
        capsys.readouterr()
        run(block, page, namespace)
        printed = capsys.readouterr().out
        shown = following.text if following and following.title == "Output" else ""
        matches = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
        if (shown or page.parent.name == "tutorials") and not matches:
            wrong.append(f"The page shows:\n{shown}but the block printed:\n{printed}")
    return wrong


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem in SLOW)) for p in PAGES if blocks_of(p)],
    ids=lambda page: page.name,
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch, tiny, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_engines", list(registry._engines))
    chats = page.stem in NEEDS_A_CHAT_MODEL
    model = str(write_chat_model(tmp_path / "chat", ending="<|im_end|>")) if chats else tiny()
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    script.MODEL = model
    if wrong := misprints(page, vars(script), capsys):
        pytest.fail("\n".join(wrong), pytrace=False)
    if page.parent.name == "tutorials":
        pictures = re.findall(r"!\[.*?\]\((.*?)\)", page.read_text())
        assert [name for name in pictures if not Path(name).exists()] == []


@pytest.mark.parametrize(
    ("shown", "count"),
    [("12 apples\n", 0), ("... apples\n", 0), ("13 apples\n", 1), (None, 1)],
)
def test_a_tutorial_must_show_what_it_prints(shown, count, tmp_path, capsys):
    page = tmp_path / "tutorials/page.md"
    page.parent.mkdir()
    output = f'```text title="Output"\n{shown}```\n' if shown else ""
    page.write_text(f'```python\nprint(3 * 4, "apples")\n```\n\n{output}')
    assert len(misprints(page, {}, capsys)) == count


def test_a_pages_name_picks_out_one_page():
    names = [page.stem for page in PAGES]
    assert [name for name in SLOW | NEEDS_A_CHAT_MODEL if names.count(name) != 1] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert (failed, attempted > 0) == (0, True)
