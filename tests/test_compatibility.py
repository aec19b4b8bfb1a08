"""What a release offered stays: its names and signatures, and the folders that it wrote.

`python tests/test_compatibility.py` rewrites public_api.txt. In its diff, a line may be added or
gain an optional keyword, and nothing else.
"""

import ast
import dataclasses
import inspect
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from rlnn_core.cli.main import main
from rlnn_core.storage import checkpoint
from rlnn_core.train import run_folder
from rlnn_core.train.algorithms import ALGORITHMS

LIST, STORED = Path(__file__).with_name("public_api.txt"), Path(__file__).with_name("stored")
VERL = Path(__file__).parent.parent / "rlnn_torch/integrations/verl.py"
MODULES = (
    *("rlnn_core", "rlnn_core.config", "rlnn_core.dataflow", "rlnn_torch", "rlnn_conformance"),
    *("rlnn_torch.integrations.sb3", "rlnn_torch.integrations.trl"),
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
    from rlnn_core.lm.role import LanguageRole
    from rlnn_core.memory.layers import MemoryAttention, MemoryNorm
    from rlnn_core.memory.short_term import ShortTermMemory

    lines, seen = [], set()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            lines.append(path + ("" if id(member) in seen else signature(member)))
            if inspect.isclass(member) and id(member) not in seen:
                lines += [f"{path}.{x}{signature(getattr(member, x))}" for x in members(member)]
            seen.add(id(member))
    for node in ast.parse(VERL.read_text()).body:  # Read, since importing it needs verl.
        if isinstance(node, ast.FunctionDef) and node.name[0] != "_":
            lines.append(f"rlnn_torch.integrations.verl.{node.name}({ast.unparse(node.args)})")
    lines.append(f"LanguageRole.train{signature(LanguageRole.train)}")
    for layer in (MemoryNorm, MemoryAttention, ShortTermMemory):
        lines += [f"{layer.__name__}.{x}{signature(getattr(layer, x))}" for x in members(layer)]
    for name, algorithm in ALGORITHMS.items():
        lines.append(f"rlnn train {name}: {' '.join(dataclasses.asdict(algorithm.config()))}")
    return lines


def test_the_public_api_is_the_one_listed():
    assert public_api() == LIST.read_text().splitlines()


def test_every_format_has_its_stored_runs():
    versions = f"run-{run_folder.FORMAT_VERSION}-checkpoint-{checkpoint.FORMAT_VERSION}"
    assert {path.name for path in (STORED / versions).iterdir()} == set(ALGORITHMS)


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("*/*")), ids=lambda x: f"{x.parent.name}-{x.name}"
)
def test_a_stored_run_scores_as_it_did_and_goes_on(stored, tmp_path, tiny, capsys):
    run = shutil.copytree(stored, tmp_path / "run")
    config = run / "config.resolved.json"
    config.write_text(config.read_text().replace("MODEL", tiny()))
    summary = json.loads((run / "summary.json").read_text())
    assert main(["eval", str(run)]) == 0
    shown = re.search(r"(?:return|reward|accuracy): (\S+)", capsys.readouterr().out)[1]
    assert shown == f"{summary['final_score']:.{len(shown.partition('.')[2])}f}"
    assert main(["resume", str(run), "--steps", str(2 * summary["steps"])]) == 0
    resumed = json.loads((run / "summary.json").read_text())
    assert (resumed["steps"], resumed["initial_score"]) == (
        2 * summary["steps"],
        summary["initial_score"],
    )


if __name__ == "__main__":
    LIST.write_text("\n".join(public_api()) + "\n")
