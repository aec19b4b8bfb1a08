"""GRPO through a real llama.cpp server. `make test-llama-cpp`."""

from contextlib import closing
from importlib import import_module

import pytest
from llama_server import LlamaServer
from tiny_models import grpo, write_model

from rlnn_core import LoRAConfig, ModelError, SamplerError
from rlnn_core.language.serving import client


@pytest.fixture
def server(tmp_path):
    with closing(LlamaServer(tmp_path)) as own:
        yield own


def served(server, folder, family="llama", backend="torch", **settings):
    rl, model = import_module(f"rlnn_{backend}"), write_model(folder / family, family)
    return closing(grpo(rl, model, {**server.settings, "learning_rate": 2e-3, **settings}))


@pytest.mark.parametrize(
    ("family", "backend", "settings", "tolerance"),
    [
        ("llama", "torch", {"temperature": 0.8, "top_k": 8, "top_p": 0.9}, 1e-5),
        ("qwen2", "jax", {"lora": LoRAConfig(rank=4)}, 1e-5),
        ("qwen3", "mlx", {"load_in_4bit": True}, 1e-4),
        ("llama", "torch", {"dtype": "bfloat16"}, 0.05),
    ],
)
def test_its_log_probs_are_the_trainers(server, tmp_path, family, backend, settings, tolerance):
    with served(server, tmp_path, family, backend, **settings) as agent:
        assert max(agent.step()["sampler_gap"] for _ in range(4)) < tolerance


@pytest.mark.parametrize("staleness", [0, 2])
def test_it_learns_through_a_restart(server, tmp_path, staleness):
    with served(server, tmp_path, max_staleness=staleness, num_generations=8, steps=24) as agent:
        rewards = [agent.step()["reward_mean"] for _ in range(6)]
        server.close()
        server.start()
        rewards += [agent.step()["reward_mean"] for _ in range(18)]
    assert min(rewards[-3:]) > max(rewards[:3]) + 2


def test_what_it_cannot_serve_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", ())
    with pytest.raises(ModelError, match="not this gemma2"):
        served(server, tmp_path, "gemma2")
    with (
        served(server, tmp_path, sampler_folder=str(tmp_path / "elsewhere")) as agent,
        pytest.raises(SamplerError, match="start llama-server with --models-dir"),
    ):
        agent.step()
    with served(server, tmp_path, max_new_tokens=600) as agent:
        agent._tokens = dict.fromkeys(agent._tokens, (3,) * 250)
        with pytest.raises(SamplerError, match=r"ctx-size|context size"):
            agent.step()
