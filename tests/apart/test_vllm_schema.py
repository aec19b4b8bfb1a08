"""rlnn's requests, and the stand-in's answers, against vLLM's own classes."""

import ast
import inspect
from contextlib import closing
from pathlib import Path

import pytest
from stand_in_vllm import StandIn
from tiny_models import grpo, write_model
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

import rlnn_torch as rl

REQUESTS = {
    "/v1/completions": CompletionRequest,
    "/v1/load_lora_adapter": LoadLoRAAdapterRequest,
    "/v1/unload_lora_adapter": UnloadLoRAAdapterRequest,
}
ENTRYPOINTS = Path(inspect.getfile(CompletionRequest)).parents[2]


@pytest.fixture(scope="module")
def exchanges(tmp_path_factory):
    with closing(StandIn(write_model(tmp_path_factory.mktemp("model")))) as server:
        for rank in (2, 0):
            settings = {"sampler_url": server.url, "lora": rl.LoRAConfig(rank=rank)}
            with closing(grpo(rl, server.folder, settings | {"temperature": 0.8})) as agent:
                agent.learn(2)
    return server.exchanges


def test_every_route_exists(exchanges):
    routes = "".join(path.read_text() for path in ENTRYPOINTS.rglob("api_router.py"))
    paths = {path for path, _, _ in exchanges}
    assert paths > set(REQUESTS)
    assert [path for path in paths if f'"{path}"' not in routes] == []


def test_every_field_is_one_that_vllm_reads(exchanges):
    for path, body, answer in exchanges:
        if path in REQUESTS:
            assert set(body) <= set(REQUESTS[path].model_fields)  # It would ignore any other.
            REQUESTS[path].model_validate(body, strict=True)
        if path == "/v1/completions":
            (choice,) = CompletionResponse.model_validate(answer).choices
            assert (choice.model_extra, choice.logprobs.model_extra) == ({}, {})


def test_no_default_of_the_model_reaches_the_sampler(exchanges):
    defaults = {"top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.1}
    body = next(x for path, x, _ in exchanges if path == "/v1/completions" and x["max_tokens"] > 1)
    used = CompletionRequest(**body).to_sampling_params(5, defaults | {"temperature": 0.6})
    assert [getattr(used, name) for name in defaults] == [0, 1, 0, 1]
    assert (used.temperature, used.logprobs, used.stop_token_ids) == (0.8, 0, [2])


def test_the_worker_has_the_method_that_reloads(exchanges):
    body = next(x for path, x, _ in exchanges if path == "/collective_rpc")
    worker = ast.parse((ENTRYPOINTS.parent / "v1/worker/gpu_worker.py").read_text())
    methods = {x.name: x for x in ast.walk(worker) if isinstance(x, ast.FunctionDef)}
    assert set(body["kwargs"]) <= {x.arg for x in methods[body["method"]].args.args}
