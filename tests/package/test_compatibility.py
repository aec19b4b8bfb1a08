"""What a release offered stays: its names and signatures, and the folders that it wrote.

Each release's list is in released/, and is never written again. At a new release, add the output
of `PYTHONPATH=tests/support python tests/package/test_compatibility.py` there, and its
`git hash-object` to RELEASES.
"""

import ast
import dataclasses
import hashlib
import inspect
import json
import re
import shutil
from importlib import import_module

import pytest
from folders import ROOT

from rlnn_core.cli.main import main
from rlnn_core.runs import run_folder
from rlnn_core.runs.algorithms import ALGORITHMS
from rlnn_core.storage import checkpoint

RELEASED, STORED = ROOT / "tests/released", ROOT / "tests/stored"
# 0.1.0's is `git rev-parse b3afb16:tests/public_api.txt`. The check itself needs no history.
RELEASES = {"0.1.0": "06048e7ed008076ac4501413a6aad8d79cd072bb"}
# Their hosts have environments of their own, so these are read and not imported.
APART = ("rlnn_torch.integrations.verl", "rlnn_jax.integrations.tunix")
MODULES = (
    *("rlnn_core", "rlnn_core.config", "rlnn_core.dataflow", "rlnn_torch", "rlnn_conformance"),
    *("rlnn_torch.integrations.sb3", "rlnn_torch.integrations.trl"),
    *("rlnn_torch.integrations.sb3_contrib", "rlnn_torch.integrations.torchrl"),
    *("rlnn_mlx.integrations.mlx_lm", "rlnn_mlx.integrations.mlx_lm_lora"),
)


def built_defaults(member):
    """What a factory gives in place of a class's own default, which a signature would hide."""
    fields = dataclasses.fields(member) if dataclasses.is_dataclass(member) else ()
    with_factory = [x for x in fields if x.default_factory is not dataclasses.MISSING]
    return {x.name: x.default_factory() for x in with_factory if hasattr(member, x.name)}


def signature(member):
    try:
        given = inspect.signature(member)
    except (TypeError, ValueError):
        return ""
    plain = [x.replace(annotation=x.empty) for x in given.parameters.values() if x.name != "self"]
    built = built_defaults(member)
    plain = [x.replace(default=built.get(x.name, x.default)) for x in plain]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rlnn_")]
    names = {name for base in ours for name in vars(base) if name == "__call__" or name[0] != "_"}
    settings = {x.name for x in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    return sorted(names - {*settings, *getattr(kind, "_fields", ()), "engine"})


def public_api():
    from rlnn_core.language.model.policy import LanguageRole
    from rlnn_core.memory_rl.layers import MemoryAttention, MemoryNorm
    from rlnn_core.memory_rl.short_term import ShortTermMemory

    lines = []
    for module in map(import_module, MODULES):
        for name in module.__all__:
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            lines.append(path + signature(member))
            if inspect.isclass(member):
                lines += [f"{path}.{x}{signature(getattr(member, x))}" for x in members(member)]
    for module in APART:
        for node in ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name[0] != "_":
                lines.append(f"{module}.{node.name}({ast.unparse(node.args)})")
    lines.append(f"LanguageRole.train{signature(LanguageRole.train)}")
    for layer in (MemoryNorm, MemoryAttention, ShortTermMemory):
        lines += [f"{layer.__name__}.{x}{signature(getattr(layer, x))}" for x in members(layer)]
    for name, algorithm in ALGORITHMS.items():
        lines.append(f"rlnn train {name}: {' '.join(dataclasses.asdict(algorithm.config()))}")
    return lines


def parameters(text):
    """Each one's kind and default, by name. A default is its repr, which need not be Python."""
    pieces, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text[1:-1]):
        depth += (token in "([{<") - (token in ")]}>")
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    pieces = [piece.strip() for piece in pieces if piece]
    found, kind = {}, "position" if "/" in pieces else "either"
    for piece in pieces:
        name, _, default = piece.partition("=")
        if name == "/":
            kind = "either"
        elif name.startswith("*"):
            kind = "keyword"
            if name != "*":
                found["**" if name.startswith("**") else "*"] = ("rest", "empty")
        else:
            found[name.partition(":")[0]] = (kind, default.strip())
    return found


def entries(lines):
    """Each name's parameters, or None if it is listed with none."""
    found = {}
    for line in lines:
        if line.startswith("rlnn train"):
            command, _, settings = line.partition(": ")
            found |= {f"{command} {name}": None for name in settings.split()}
        else:
            name, bracket, rest = line.partition("(")
            found[name] = parameters(bracket + rest) if bracket else None
    return found


def broken_calls(old, new):
    before, after = (
        [name for name, (kind, _) in each.items() if kind in ("position", "either")]
        for each in (old, new)
    )
    if after[: len(before)] != before or ("*" in old and after != before):
        yield "its positional parameters changed"
    for name, (kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif new[name][0] not in (kind, "either"):
            yield f"{name} is now by {new[name][0]} only"
        elif default and new[name][1] != default:
            yield f"{name} no longer defaults to {default}"
    yield from (f"{x} is new and required" for x in new if x not in old and not new[x][1])


def breaks(released, current):
    """What would stop code that was written for `released`. Additions do not."""
    now = entries(current)
    for name, old in entries(released).items():
        if name not in now:
            yield f"{name} is gone"
        elif old is not None and now[name] is None:
            yield f"{name} cannot be called"
        elif old is not None:
            yield from (f"{name}: {why}" for why in broken_calls(old, now[name]))


def released(version):
    text = (RELEASED / f"{version}.txt").read_text()
    blob = hashlib.sha1(b"blob %d\0%b" % (len(text.encode()), text.encode())).hexdigest()
    assert blob == RELEASES[version], f"released/{version}.txt is not what was released; restore it"
    return text.splitlines()


@pytest.mark.parametrize("version", RELEASES)
def test_all_that_was_released_still_works(version):
    assert list(breaks(released(version), public_api())) == []


@pytest.mark.parametrize(
    ("now", "why"),
    [
        ("f(a, /, b, c=(1, ','), *, d=<E.X: 1>, **rest)", None),
        ("f(a, b=0, c=(1, ','), d=<E.X: 1>, e=0, *, g=0, **options)", None),
        ("g(a, /, b, c=(1, ','), *, d=<E.X: 1>, **rest)", "f is gone"),
        ("f", "f cannot be called"),
        ("f(a, /, b, c=(1, ','), **rest)", "f: d is gone"),
        ("f(a, /, b, c=(1, ','), *, d=<E.X: 1>)", "f: ** is gone"),
        ("f(a, /, b, c=(2, ','), *, d=<E.X: 1>, **rest)", "f: c no longer defaults to (1, ',')"),
        ("f(a, /, b, c=(1, ','), *, d, **rest)", "f: d no longer defaults to <E.X: 1>"),
        ("f(a, b, /, c=(1, ','), *, d=<E.X: 1>, **rest)", "f: b is now by position only"),
        ("f(a, /, b, *, c=(1, ','), d=<E.X: 1>, **rest)", "f: its positional parameters changed"),
        ("f(a, /, b, e=0, c=(1, ','), *, d=<E.X: 1>)", "f: its positional parameters changed"),
        ("f(a, /, b, c=(1, ','), *, d=<E.X: 1>, e, **rest)", "f: e is new and required"),
    ],
)
def test_a_break_is_told_from_an_addition(now, why):
    old = "f(a, /, b, c=(1, ','), *, d=<E.X: 1>, **rest)"
    assert next(breaks([old], [now, "added(x)"]), None) == why


def test_a_planted_break_is_found_and_a_new_list_cannot_hide_it(monkeypatch, tmp_path):
    core = import_module("rlnn_core")
    monkeypatch.setitem(core.whiten.__kwdefaults__, "ddof", 1)
    monkeypatch.setattr(core, "__all__", [name for name in core.__all__ if name != "gae"])
    monkeypatch.delitem(ALGORITHMS, "td3")
    assert set(breaks(released("0.1.0"), public_api())) >= {
        "rlnn_core.whiten: ddof no longer defaults to 0",
        "rlnn_core.gae is gone",
        "rlnn train td3 policy_delay is gone",
    }
    (tmp_path / "0.1.0.txt").write_text("\n".join(public_api()) + "\n")
    monkeypatch.setitem(globals(), "RELEASED", tmp_path)
    with pytest.raises(AssertionError, match="not what was released"):
        released("0.1.0")


def test_every_format_has_its_stored_runs():
    versions = f"run-{run_folder.FORMAT_VERSION}-checkpoint-{checkpoint.FORMAT_VERSION}"
    assert any((STORED / versions).iterdir())
    assert {path.name for path in STORED.glob("*/*")} == set(ALGORITHMS)


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("*/*")), ids=lambda x: f"{x.parent.name}-{x.name}"
)
def test_a_stored_run_scores_as_it_did_and_goes_on(stored, tmp_path, tiny, capsys):
    run = shutil.copytree(stored, tmp_path / "run")
    config = run / "config.resolved.json"
    config.write_text(config.read_text().replace("MODEL", tiny()).replace("RUN", str(run)))
    summary = json.loads((run / "summary.json").read_text())
    assert main(["eval", str(run)]) == 0
    shown = re.search(r"(?:return|reward|accuracy|loss|teacher): (\S+)", capsys.readouterr().out)[1]
    assert shown == f"{summary['final_score']:.{len(shown.partition('.')[2])}f}"
    assert main(["resume", str(run), "--steps", str(2 * summary["steps"])]) == 0
    resumed = json.loads((run / "summary.json").read_text())
    assert (resumed["steps"], resumed["initial_score"]) == (
        2 * summary["steps"],
        summary["initial_score"],
    )


if __name__ == "__main__":
    print(*public_api(), sep="\n")
