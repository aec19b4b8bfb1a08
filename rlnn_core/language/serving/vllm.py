"""vLLM's OpenAI-style server, as of its version 0.35."""

from contextlib import suppress
from typing import Any

from rlnn_core.errors import SamplerError
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Sampling
from rlnn_core.language.serving.connection import Connection, NotFoundError, UnavailableError
from rlnn_core.language.serving.server import Snapshot


class VllmServer:
    takes_adapters = True

    def __init__(self, connection: Connection, base: str) -> None:
        self._connection, self._base = connection, base
        self._adapter: str | None = None

    def load(self, snapshot: Snapshot) -> None:
        """An adapter gets a new name, since the prefix cache goes by that."""
        path, name = str(snapshot.folder), snapshot.folder.name
        self.release()
        if snapshot.is_adapter:
            self._adapter = name
            needs = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            self._ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, needs)
            return
        reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self._ask("/collective_rpc", reload, "VLLM_SERVER_DEV_MODE=1")
        if not self._connection.call("/reset_prefix_cache", {})["success"]:
            raise UnavailableError("the prefix cache, which holds the old weights' keys, is in use")

    def complete(
        self, prompt: Tokens, sampling: Sampling, seed: int
    ) -> tuple[list[int], list[float]]:
        choice = self._choice(prompt, sampling, seed, 0)
        if choice["finish_reason"] not in ("stop", "length"):
            raise UnavailableError(f"a completion ended with {choice['finish_reason']!r:.40}")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def likeliest(self, prompt: Tokens, temperature: float, count: int) -> dict[int, float]:
        choice = self._choice(prompt, Sampling(1, (), temperature), 0, count)
        (top,) = choice["logprobs"]["top_logprobs"]
        return {int(name.removeprefix("token_id:")): x for name, x in top.items()}

    def release(self) -> None:
        if self._adapter is not None:
            with suppress(NotFoundError):  # It has restarted.
                self._connection.call("/v1/unload_lora_adapter", {"lora_name": self._adapter})
            self._adapter = None

    def _ask(self, path: str, body: object, needs: str) -> None:
        try:
            self._connection.call(path, body)
        except NotFoundError as error:
            raise SamplerError(
                f"at {self._connection.url}, {error}. Start vLLM with {needs}, on a machine that "
                "sees sampler_folder at the same path"
            ) from None

    def _choice(self, prompt: Tokens, sampling: Sampling, seed: int, top: int) -> Any:
        """What is left unset, vLLM takes from the model's generation config."""
        request = {
            "model": self._adapter or self._base,
            "prompt": list(prompt),
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "seed": seed,
            "ignore_eos": True,
            "stop_token_ids": list(sampling.stop_ids),
            "logprobs": top,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        (choice,) = self._connection.call("/v1/completions", request)["choices"]
        return choice
