"""A server that is known to serve one version of the weights, whatever befalls it."""

import logging
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import TypeVar

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ConfigError, SamplerError
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Completions, Sampling
from rlnn_core.language.serving.connection import Connection, UnavailableError
from rlnn_core.language.serving.llama_cpp import LlamaCppServer
from rlnn_core.language.serving.server import Server, Snapshot
from rlnn_core.language.serving.verification import COUNT, TEMPERATURE, Verifier
from rlnn_core.language.serving.vllm import VllmServer

T = TypeVar("T")
PAUSES = (1, 4, 15, 40, 120)
"""The seconds before each retry. vLLM takes a minute or two to start."""
_SEEDS = 2**24
_log = logging.getLogger("rlnn")


def find_server(config: LanguageConfig, stop_ids: Sequence[int]) -> Server:
    """It is asked once, so that a wrong address is found before a model is loaded."""
    connection = Connection(str(config.sampler_url), config.sampler_timeout)
    try:
        models = connection.call("/v1/models")["data"]
        bases = [x["id"] for x in models if x["owned_by"] == "vllm" and not x.get("parent")]
        is_router = not bases and connection.call("/props").get("role") == "router"
    except UnavailableError as error:
        raise SamplerError(f"sampler_url {connection.url} is not ready: {error}") from None
    except (AttributeError, KeyError, TypeError):
        bases, is_router = [], False
    if bases:
        return VllmServer(connection, bases[0])
    if not is_router:
        raise SamplerError(
            f"sampler_url {connection.url} is neither vLLM, nor llama-server with --models-dir"
        )
    if config.sampler_folder is None:
        raise ConfigError("for llama.cpp, set sampler_folder to the server's --models-dir")
    return LlamaCppServer(connection, Path(config.sampler_folder).expanduser().absolute(), stop_ids)


class Client:
    def __init__(
        self, server: Server, config: LanguageConfig, probes: Sequence[Tokens], verifier: Verifier
    ) -> None:
        self._server, self._config, self._probes = server, config, probes
        self._verifier, self._is_loaded = verifier, False
        self._wanted: tuple[Snapshot, HostArray] | None = None
        self._closed = Event()

    def serve(self, snapshot: Snapshot, logits: HostArray) -> None:
        """From the next request on. `logits` are the trainer's after each probe."""
        if self._wanted is not None and self._wanted[0] != snapshot:
            shutil.rmtree(self._wanted[0].folder, ignore_errors=True)
        if self._wanted is None or self._wanted[0] != snapshot:
            self._wanted, self._is_loaded = (snapshot, logits), False

    def complete(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        def one(prompt: Tokens, noise: HostArray) -> tuple[list[int], list[float]]:
            return self._server.complete(prompt, sampling, int(noise[0] * _SEEDS))

        rows = self._surely(partial(self._side_by_side, one, prompts, uniform))
        return Completions([ids for ids, _ in rows], [log_probs for _, log_probs in rows])

    def close(self) -> None:
        self._closed.set()
        with suppress(SamplerError):
            if self._is_loaded:
                self._server.release()
        self._is_loaded = False

    def _surely(self, work: Callable[[], T]) -> T:
        """Checked afterwards too, since a server that restarts forgets without a word."""
        url, pauses = self._config.sampler_url, iter(PAUSES)
        while self._wanted is not None and not self._closed.is_set():
            snapshot, logits = self._wanted
            try:
                if not self._is_loaded:
                    self._server.load(snapshot)
                    if fault := self._fault(logits):
                        raise SamplerError(f"after it was given new weights, {url} {fault}")
                    self._is_loaded = True
                result = work()
                if fault := self._fault(logits):
                    raise UnavailableError(f"it {fault}")
                return result
            except UnavailableError as error:
                self._is_loaded = False
                if self._closed.is_set():
                    break
                if (pause := next(pauses, None)) is None:
                    tries = len(PAUSES) + 1
                    raise SamplerError(f"{url} failed {tries} times; at last, {error}") from None
                _log.warning("at %s, %s; trying again in %g s", url, error, pause)
                self._closed.wait(pause)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise SamplerError(f"{url} answers in a form that is unknown: {error!r}") from None
        raise SamplerError(f"{url} is no longer in use")

    def _fault(self, logits: HostArray) -> str | None:
        ask = partial(self._server.likeliest, temperature=TEMPERATURE, count=COUNT)
        return self._verifier.fault(self._side_by_side(ask, self._probes), logits)

    def _side_by_side(
        self, ask: Callable[..., T], *columns: Sequence[object] | HostArray
    ) -> list[T]:
        pool = ThreadPoolExecutor(self._config.sample_batch_size)
        try:
            return list(pool.map(ask, *columns))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
