"""The site's generator: no name or symbol is lost, and a broken link fails the build."""

import inspect
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from html import unescape
from importlib import import_module
from types import SimpleNamespace
from unicodedata import normalize
from xml.etree import ElementTree

import pytest
from folders import ROOT

import rlnn_conformance
import rlnn_core
import rlnn_torch
from rlnn_core import config, dataflow
from rlnn_core.runs.algorithms import ALGORITHMS


@pytest.fixture(scope="module")
def generator():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "docs/generator")
        names = ("formulas", "docstrings", "reference")
        return SimpleNamespace(**{name: import_module(name) for name in names})


@pytest.fixture(scope="module")
def pages(generator):
    return generator.reference.pages()


def spelt(node):
    """MathML as text, with braces around all that is lowered, raised or under a root."""
    parts = [spelt(child) for child in node]
    marks = {"msub": "_", "msup": "^", "msubsup": "_^"}.get(node.tag)
    if marks:
        return parts[0] + "".join(f"{x}{{{y}}}" for x, y in zip(marks, parts[1:], strict=True))
    return f"√{{{parts[0]}}}" if node.tag == "msqrt" else (node.text or "") + "".join(parts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("δ_t = γ · (1 − terminated_t) · V'_t", "$δ_{t}=γ·(1−terminated_{t})·V_{t}^{′}$"),
        ("γ^(k−1) · r_{t+k−1} + γ^k", "$γ^{k−1}·r_{t+k−1}+γ^{k}$"),
        ("e^−x − 1 + x", "$e^{−x}−1+x$"),
        ("teacher_log_probs_t − log_probs", "$teacher_log_probs_{t}−log_probs$"),
        ("Σ_i mean_j |τ_i − 1[u_ij < 0]|", "$Σ_{i}mean_{j}|τ_{i}−1[u_{ij}<0]|$"),
        ("min(Q'₁, V_old)²", "$min(Q_{1}^{′},V_{old})^{2}$"),
        ("Σₖ₌₀ⁿ⁻¹ γᵏ·rₜ₊ₖ", "$Σ_{k=0}^{n−1}γ^{k}·r_{t+k}$"),
        ("so returns = A + V", "so $returns=A+V$"),
        ("is √variance + eps.", "is $√{variance}+eps$."),
        ("x / √(variance + eps) over", "$x/√{(variance+eps)}$ over"),
        ("PPO's −min(ρ, 1) (Ye et al. 2020)", "PPO's $−min(ρ,1)$ (Ye et al. 2020)"),
        ("½e² where |e| ≤ δ, and", "$½e^{2}$ where $|e|≤δ$, and"),
        ("Ontañón's `a_b`, [batch, time], log-probs", "Ontañón's `a_b`, [batch, time], log-probs"),
    ],
)
def test_a_formula_gets_its_layout(generator, text, expected):
    shown = (
        f"${spelt(ElementTree.fromstring(mathml))}$" if mathml else source
        for source, mathml in generator.formulas.pieces(text)
    )
    assert "".join(shown) == expected


def test_a_written_page_keeps_all_but_its_formulas(generator):
    page = (
        "# On γ·x\n\n| `a` | γ·\\|e\\| | a \\| b | |\n|---|---|---|---|\n\n"
        "[γ](γ_t.md) and δ_t, `γ_t`\n\n    y = 2·x\n\n```python\ny = γ·x\n\n    z = γ·x\n```\n"
    )
    shown = re.sub("<span><math.*?</math></span>", "$", generator.docstrings.typeset(page))
    assert shown == (
        "# On γ·x\n\n| `a` | $ | a \\| b | |\n|---|---|---|---|\n\n"
        '[γ](γ_t.md) and $, `γ_t`\n\n<div class="equations" markdown>\n\n$\n\n</div>\n\n'
        "```python\ny = γ·x\n\n    z = γ·x\n```\n"
    )


def test_every_formula_keeps_its_symbols_in_order(generator, pages):
    def symbols(text):
        """Less the marks that layout stands for, and the prime, which a subscript goes before."""
        text = re.sub(r"\^\((.*?)\)", r"\1", normalize("NFKC", text))
        return re.sub(r"[\s_^{}`'′]", "", text)

    written = (x.read_text("utf-8") for x in ROOT.glob("docs/reference/*.md"))
    texts = [*pages.values(), *map(generator.docstrings.typeset, written)]
    formulas = re.findall("<math.*?</math>", "".join(texts))
    assert len(formulas) > 100
    for formula in map(ElementTree.fromstring, formulas):
        source, shown = formula.get("alttext"), spelt(formula)
        assert symbols(shown) == symbols(source)
        assert shown.count("′") + shown.count("'") == source.count("'")


def test_no_mathematical_sign_is_left_in_plain_text(pages):
    plain = re.sub("(?s)<math.*?</math>|```.*?```", "", "".join(pages.values()))
    assert re.findall(r".{0,30}(?:[·Σ√‖²^←≤]|_\{).{0,30}", plain) == []


def test_no_word_of_a_docstring_is_lost(generator):
    for entry in generator.reference.entries():
        docstring = inspect.getdoc(entry.member) or ""
        shown = generator.docstrings.markdown(docstring, {}).replace("```pycon", "")
        shown = re.sub(r'<math alttext="(.*?)".*?</math>', r"\1", shown)
        shown = unescape(re.sub("</?(span|div).*?>", "", shown))
        assert re.findall(r"\w+", shown) == re.findall(r"\w+", docstring), entry.name


@pytest.mark.parametrize(
    "package", [rlnn_torch, rlnn_core, config, dataflow, rlnn_conformance], ids=lambda x: x.__name__
)
def test_every_public_name_has_a_section(pages, package):
    anchors = set(re.findall(r"(?m)^##? .* \{#(.*)\}$", "\n".join(pages.values())))
    named = {x for x in package.__all__ if {x, f"{package.__name__}.{x}"} & anchors}
    assert set(package.__all__) - named <= {"ENGINE", "MFCDef"}  # The second is an alias.


def test_a_method_with_no_docstring_takes_its_protocols(pages):
    assert rlnn_torch.QFunction.q_values.__doc__ is None
    section = pages["api/networks.md"].partition("{#QFunction.q_values}")[2].partition("###")[0]
    assert "The value of every action" in section
    assert "Call self as a function" not in "".join(pages.values())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_has_its_default_and_meaning(pages, algorithm):
    kind = ALGORITHMS[algorithm].config
    text = pages[f"settings/{kind.__name__.replace('Run', '')}.md"] + pages["settings/index.md"]
    for setting in fields(kind):
        row = re.search(rf"\{{#{setting.name}\}} \| (.*?) \| (.*) \|", text)
        default = getattr(kind(), setting.name)
        assert row[1] == f"`{default!r}`" or row[1].startswith(f"[`{type(default).__name__}()`]")
        assert not row[2].lstrip().startswith(("Type:", "One of")), f"explain {setting.name}"


def build(root, site):
    pytest.importorskip("mkdocs", reason="`make docs` installs it")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.mark.slow
def test_the_site_builds_and_loads_nothing_from_other_hosts(tmp_path):
    done = build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "make run" in re.sub("<.*?>", "", (tmp_path / "index.html").read_text("utf-8"))
    assert (tmp_path / "source/examples/lookup_task.py.html").exists()
    assert "lambda_returns" in (tmp_path / "search/search_index.json").read_text("utf-8")
    loads = r"""(?:<(?!a )\w+ [^>]*\b(?:src|href)=|url\(|@import )["']?(?:https?:)?//\S+"""
    for file in [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]:
        assert re.findall(loads, file.read_text("utf-8")) == [], file
    for file in [*tmp_path.glob("api/*"), *tmp_path.glob("settings/*")]:
        assert re.findall(r"\{#.{0,30}", file.read_text("utf-8")) == [], "an anchor is left as text"


@pytest.mark.slow
def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    root = tmp_path / "copy"
    root.mkdir()
    for path in ROOT.iterdir():
        if path.name == "docs":
            shutil.copytree(path, root / path.name)
        elif path.name in ("README.md", "mkdocs.yml"):
            shutil.copy(path, root)
        else:
            (root / path.name).symlink_to(path)
    broken = {
        "README.md": ["docs/no-page.md", "docs/backends.md#no-anchor"],
        "docs/guides/from-sb3.md": ["#no-own-anchor", "../../examples/no_file.py"],
    }
    for page, targets in broken.items():
        with (root / page).open("a") as file:
            file.writelines(f"\n[A link]({target})\n" for target in targets)
    done = build(root, tmp_path / "site")
    assert done.returncode != 0
    warnings = [line for line in done.stderr.splitlines() if line.startswith("WARNING")]
    names = ["no-page.md", "#no-anchor", "#no-own-anchor", "no_file.py"]
    assert [sum(name in line for line in warnings) for name in names] == [1, 1, 1, 1]
    assert len(warnings) == len(names)
