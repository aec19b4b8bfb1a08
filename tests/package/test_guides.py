"""The guides' tables name settings, metrics and messages that rlnn and its peers really have."""

import re
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from folders import ROOT
from tiny_models import grpo

import rlnn_torch as rl
from rlnn_core.config import apply_overrides, env_run

GUIDES = ROOT / "docs/guides"
IN_ENVIRONMENTS = [getattr(env_run, f"{name}RunConfig")() for name in ("PPO", "SAC", "TD3", "DQN")]


def quoted_under(heading, pattern="*"):
    """The code spans in each table's column of that heading."""
    spans = []
    for page in GUIDES.glob(f"{pattern}.md"):
        for table in re.findall(r"(?m)(?:^\|.*\n)+", page.read_text()):
            header, *rows = ([x.strip() for x in line.split("|")] for line in table.splitlines())
            for row in rows if heading in header else ():
                spans += re.findall("`(.*?)`", row[header.index(heading)])
    assert spans
    return spans


def accepts(config, setting):
    if "=" not in setting:
        table, _, name = setting.rpartition(".")
        return name in vars(getattr(config, table) if table else config)
    try:
        return bool(apply_overrides(config, [setting]))
    except rl.ConfigError:
        return False


@pytest.mark.parametrize(
    ("page", "configs"),
    [
        ("from-sb3", IN_ENVIRONMENTS),
        ("from-cleanrl", IN_ENVIRONMENTS),
        ("from-trl", [rl.GRPOConfig()]),
    ],
)
def test_settings_exist(page, configs):
    named = quoted_under("rlnn's setting", page)
    assert [x for x in named if not any(accepts(config, x) for config in configs)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "sources"),
    [
        ("In SB3", {"stable_baselines3": "**/*.py", "sb3_contrib": "__init__.py"}),
        ("In TRL", {"trl": "trainer/*.py", "transformers": "training_args.py"}),
    ],
)
def test_the_peers_names_are_in_their_source(heading, sources):
    folders = {Path(find_spec(name).origin).parent: pattern for name, pattern in sources.items()}
    files = (file for folder, pattern in folders.items() for file in folder.glob(pattern))
    words = set(re.findall(r"\w+", "".join(file.read_text("utf-8") for file in files)))
    assert set(re.findall(r"[A-Za-z]\w+", " ".join(quoted_under(heading)))) - words == set()


@pytest.mark.slow
def test_the_defaults_beside_trls_are_true():
    from trl import GRPOConfig

    page = (GUIDES / "from-trl.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|$", page)
    theirs, ours = {x.name: x.default for x in fields(GRPOConfig)}, vars(rl.GRPOConfig())
    assert len(rows) == 4
    for name, in_trl, in_rlnn in rows:
        assert (theirs[name], ours[name]) == (float(in_trl), float(in_rlnn)), name


@pytest.mark.slow
def test_metrics_are_logged(tiny):
    logged = set(grpo(rl, tiny()).step())
    replaying = {"learning_starts": 8, "batch_size": 4, "buffer_size": 64}
    for learner, env, config in [
        (rl.PPO, "CartPole-v1", rl.PPOConfig(num_envs=1)),
        (rl.DQN, "CartPole-v1", rl.DQNConfig(**replaying)),
        (rl.SAC, "Pendulum-v1", rl.SACConfig(**replaying)),
    ]:
        agent = learner(env, replace(config, hidden=(4,)))
        agent.learn(16, callbacks=[lambda _, record: logged.update(record)])
    assert set(quoted_under("rlnn's metric")) - logged == set()


def test_messages_are_in_the_source():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("rlnn_core/**/*.py"))
    assert [x for x in quoted_under("The message has") if x not in source] == []
