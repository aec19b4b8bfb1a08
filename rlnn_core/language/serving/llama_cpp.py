"""llama.cpp's server as a router, which starts a new process for each version of the weights."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlnn_core.errors import SamplerError
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Sampling
from rlnn_core.language.serving.connection import Connection, UnavailableError
from rlnn_core.language.serving.gguf_file import write_gguf
from rlnn_core.language.serving.server import Snapshot
from rlnn_core.storage.files import replace_file

_NAME = "rlnn"
_POLL_SECONDS = 0.05


class LlamaCppServer:
    takes_adapters = False
    """It reads them only from its command line."""

    def __init__(self, connection: Connection, folder: Path, stop_ids: Sequence[int]) -> None:
        self._connection, self._stop_ids = connection, stop_ids
        self._path = folder / f"{_NAME}.gguf"

    def load(self, snapshot: Snapshot) -> None:
        replace_file(self._path, lambda path: write_gguf(snapshot.folder, path, self._stop_ids))
        self.release()
        if self._status("?reload=1") is None:
            raise SamplerError(
                f"{self._connection.url} does not list {self._path}; start llama-server with "
                f"--models-dir {self._path.parent}, and with no model"
            )
        self._connection.call("/models/load", {"model": _NAME})
        if self._settled("loading") != "loaded":
            raise UnavailableError(f"it could not load {self._path}; its log says why")

    def complete(
        self, prompt: Tokens, sampling: Sampling, seed: int
    ) -> tuple[list[int], list[float]]:
        answer = self._completion(prompt, sampling, seed, 1)
        if answer["truncated"]:
            raise SamplerError(
                f"{self._connection.url} has no room for {len(prompt)} tokens and "
                f"{sampling.max_new_tokens} more; raise its --ctx-size"
            )
        return answer["tokens"], [math.log(x["prob"]) for x in answer["completion_probabilities"]]

    def likeliest(self, prompt: Tokens, temperature: float, count: int) -> dict[int, float]:
        answer = self._completion(prompt, Sampling(1, (), temperature), 0, count)
        top = answer["completion_probabilities"][0]["top_probs"]
        return {x["id"]: math.log(x["prob"]) for x in top if x["prob"] > 0}

    def release(self) -> None:
        if self._status() not in (None, "unloaded"):
            self._connection.call("/models/unload", {"model": _NAME})
            self._settled("loading", "loaded", "sleeping")

    def _completion(self, prompt: Tokens, sampling: Sampling, seed: int, top: int) -> Any:
        request = {
            "model": _NAME,
            "prompt": list(prompt),
            "n_predict": sampling.max_new_tokens,
            "samplers": ["temperature", "top_k", "top_p"],
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "seed": seed,
            "n_probs": top,
            "post_sampling_probs": True,
            "return_tokens": True,
        }
        return self._connection.call("/completion", request)

    def _status(self, query: str = "") -> str | None:
        listed = self._connection.call(f"/models{query}")["data"]
        return next((x["status"]["value"] for x in listed if x["id"] == _NAME), None)

    def _settled(self, *passing: str) -> str | None:
        deadline = time.monotonic() + self._connection.timeout
        while (status := self._status()) in passing:
            if time.monotonic() > deadline:
                raise UnavailableError(f"its model is still {status} after sampler_timeout")
            time.sleep(_POLL_SECONDS)
        return status
