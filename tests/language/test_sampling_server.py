"""Sampling from a server: pushes, their verification, and a server that misbehaves."""

import itertools
import json
import threading
from contextlib import closing

import numpy as np
import pytest
from post_training import gap
from stand_in_vllm import StandIn
from tiny_models import ROWS, grpo, token_ppo

import rlnn_torch
from rlnn_core import ConfigError, GRPOConfig, LoRAConfig, SamplerError
from rlnn_core.cli.main import main
from rlnn_core.language.serving import client
from rlnn_core.language.serving.verification import TEMPERATURE, Verifier

LORA = {"lora": LoRAConfig(rank=4)}
BOTH = pytest.mark.parametrize("settings", [{}, LORA], ids=["weights", "adapter"])
KEY = "sk-not-to-be-seen"


@pytest.fixture
def server(tiny, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0, 0))
    with closing(StandIn(tiny())) as own:
        yield own


def served(server, settings=None, rl=rlnn_torch, **parts):
    usual = {"sampler_url": server.url, "temperature": 0.8, "max_new_tokens": 3}
    return closing(grpo(rl, server.folder, usual | (settings or {}), **parts))


def at_completion(number, event):
    """Probes ask for one token."""
    count = itertools.count()

    def before(path, body):
        if path == "/v1/completions" and body["max_tokens"] > 1 and next(count) == number:
            return event()
        return None

    return before


@BOTH
@pytest.mark.one_backend
def test_the_server_samples_from_each_updates_weights(rl, server, settings, tmp_path):
    with served(server, settings | {"sampler_folder": str(tmp_path)}, rl) as agent:
        start, records = agent.weights(), [agent.step() for _ in range(3)]
        assert max(x["sampler_gap"] for x in records) < 1e-4
        assert gap(start, agent.weights()) > 0.01
        assert len(list(tmp_path.glob("*/*"))) == 1
        assert len(server.models) == 1 + bool(settings)
    assert (list(tmp_path.iterdir()), list(server.models)) == ([], ["base"])


def test_token_ppo_and_turns_sample_there_too(server):
    class Talk:
        def reset(self):
            return None

        def step(self, text):
            return "a", len(text), False

    with closing(token_ppo(rlnn_torch, server.folder, {"sampler_url": server.url})) as agent:
        assert agent.step()["grad_norm"] > 0
    assert sum(body["max_tokens"] == 5 for _, body, _ in server.exchanges[3:]) == 8
    settings = {"max_new_tokens": 16, "stop_strings": tuple("123"), "rewards": (), "batch_size": 1}
    with served(server, settings, environment_factory=Talk) as agent:
        record = agent.step()
    assert record["turns"] > 1
    assert record["sampler_gap"] < 1e-4


@BOTH
def test_a_server_left_on_the_base_model_is_found(server, settings):
    server.ignores_pushes = True
    with served(server, settings) as agent:
        agent.step()
        with pytest.raises(SamplerError, match="still serves the model that training began with"):
            agent.step()


def test_other_wrong_servers_are_found(server, tiny):
    with served(server) as agent:
        agent.learn(2)
        server.ignores_pushes = True
        with pytest.raises(SamplerError, match="still serves earlier weights"):
            agent.step()
    server.restart()
    server.raw_log_probs = True
    with served(server) as agent, pytest.raises(SamplerError, match="processed_logprobs"):
        agent.step()
    server.raw_log_probs = False
    with (
        served(server, {"model_name": tiny("qwen2")}) as agent,
        pytest.raises(SamplerError, match="serves another model"),
    ):
        agent.step()


@pytest.mark.parametrize("step", [0.001, 0.02, 0.05, 0.2])
@pytest.mark.slow
def test_rounding_raises_no_false_alarm_and_hides_no_stale_server(step):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(4, 200))
    verifier = Verifier(logits, four_bit=False)

    def answers(logits):
        rounded = (logits + 0.05 * rng.normal(size=logits.shape)) / TEMPERATURE
        rounded -= np.log(np.exp(rounded).sum(axis=1, keepdims=True))
        return [{int(x): row[x] for x in np.argsort(-row)[:20]} for row in rounded]

    for _ in range(100):
        logits = logits + step * rng.normal(size=logits.shape)
        assert verifier.fault(answers(logits), logits) is None
    stuck, faults = logits, []
    for _ in range(60):
        logits = logits + max(step, 0.03) * rng.normal(size=logits.shape)
        faults.append(verifier.fault(answers(stuck), logits))
    assert next(filter(None, faults)).startswith("still serves")


@BOTH
@pytest.mark.parametrize(
    "fault",
    [
        "restarts",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("hangs up", "is overloaded", "is slow")
        ),
    ],
)
def test_a_fault_that_passes_changes_no_result(server, settings, fault, caplog):
    with served(server, settings) as agent:
        expected = agent.learn(2).weights()
    server.restart()
    woken = threading.Event()
    events = {"restarts": server.restart, "hangs up": lambda: 0, "is overloaded": lambda: 503}
    server.before = at_completion(10, events.get(fault, lambda: woken.wait() and 0))
    with served(server, settings | {"sampler_timeout": 5.0 if fault == "is slow" else 60}) as agent:
        assert gap(agent.learn(2).weights(), expected) == 0
    woken.set()
    assert "trying again" in caplog.text


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_dead_server_leaves_a_saved_run_and_no_key(
    server, tmp_path, monkeypatch, capsys, staleness
):
    monkeypatch.setenv("RLNN_SAMPLER_API_KEY", KEY)
    server.key, pushes = KEY, []

    def dies(path, _):
        pushes.extend([path] * (path == "/collective_rpc"))
        return 500 if len(pushes) > 2 else None

    server.before = dies
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    settings = [f"model_name={server.folder}", f"data={tmp_path}/rows.json", "steps=6"]
    settings += [f"sampler_url={server.url}/v1", f"max_staleness={staleness}", "num_generations=2"]
    settings += ["max_new_tokens=2", "eval_max_new_tokens=1", "gradient_accumulation_steps=1"]
    run = tmp_path / "run"
    assert main(["train", "grpo", "--backend", "torch", "--out", str(run), *settings]) == 1
    said = capsys.readouterr()
    assert "failed 3 times; at last, /collective_rpc answered 500" in said.err
    assert "The run is saved" in said.err
    assert said.err.count("trying again") == 2
    assert "Bearer ***" in said.err
    assert KEY not in said.err + said.out
    server.before = lambda *_: None
    assert main(["resume", str(run)]) == 0
    log = (run / "training_log.jsonl").read_text().splitlines()
    assert [json.loads(line)["steps"] for line in log] == [1, 2, 3, 4, 5, 6]
    assert not any(KEY.encode() in x.read_bytes() for x in run.rglob("*") if x.is_file())
    server.close()
    assert main(["eval", str(run)]) == 0


def test_a_wrong_address_or_key_is_named(server):
    for url in (f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1/?key={KEY}"):
        with pytest.raises(ConfigError, match="RLNN_SAMPLER_API_KEY") as caught:
            GRPOConfig(sampler_url=url)
        assert KEY not in str(caught.value)
    for url in ("127.0.0.1:8000", "file:///model", "http://127.0.0.1:port", "http://a b"):
        with pytest.raises(ConfigError, match="must be an address such as"):
            GRPOConfig(sampler_url=url)
    server.key = KEY
    with pytest.raises(SamplerError, match="set RLNN_SAMPLER_API_KEY to its key"):
        served(server)
    server.key, server.before = None, lambda path, _: 404 if "lora" in path else None
    with served(server, LORA) as agent, pytest.raises(SamplerError, match="--enable-lora"):
        agent.step()
    server.close()
    with pytest.raises(SamplerError, match="is not ready"):
        served(server)
