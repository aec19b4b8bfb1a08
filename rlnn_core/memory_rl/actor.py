"""A `MemoryModel` at work: writing turns, and answering from its memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.mrl import MRLConfig
from rlnn_core.errors import DivergedError, ModelError
from rlnn_core.maths.linear_scores import TokenScores, linear_log_probs
from rlnn_core.maths.token_scores import sample_tokens
from rlnn_core.maths.tokens import response_logp_positions
from rlnn_core.memory_rl.batches import Answers, Padded, Rows, padded
from rlnn_core.memory_rl.parts import Trainee
from rlnn_core.memory_rl.protocols import ACTOR_PARTS, MemoryModel, Parts, TurnTokenizer
from rlnn_core.memory_rl.short_term import fresh_memory
from rlnn_core.runtime.contract import Runtime


class Actor:
    def __init__(
        self, runtime: Runtime, model: MemoryModel, tokenizer: TurnTokenizer, config: MRLConfig
    ) -> None:
        self.runtime, self.model, self.config = runtime, model, config
        self.markers, self._vocab_size = tokenizer.markers, tokenizer.vocab_size
        self.trainee = Trainee(runtime, model.parts, ACTOR_PARTS, config.max_grad_norm)
        self.sampling: dict[str, Any] = {
            name: getattr(config, name) for name in ("temperature", "top_k", "top_p")
        }
        self.write = self.trainee.staged(self.written)
        self.track = self.trainee.staged(partial(self.written, training=True))
        self._next_tokens = self.trainee.staged(self._choose)
        self._check_model()

    def fresh(self, rng: np.random.Generator, rows: int) -> HostArray:
        layers, *rest = self.model.memory_shape
        return fresh_memory(rng, self.config.memory_init, (layers, rows, *rest))

    def opened(self, start: Array, first_turn: Padded, was_reset: bool) -> Array:
        """The memory that an episode's first turn is written to."""
        warms_up = was_reset and self.config.use_memory_warmup
        return self.write(start, first_turn) if warms_up else start

    def embeddings(self) -> HostArray:
        ids = np.arange(self._vocab_size, dtype=np.int32)[None]
        return np.array(self.runtime.engine.to_numpy(self.trainee.staged(self.model.embed)(ids))[0])

    def written(self, parts: Parts, memory: Array, turn: Padded, training: bool = False) -> Array:
        ids, mask = self.runtime.split(turn)
        return self.model.write(parts, memory, ids, mask, training)

    def scores(
        self, parts: Parts, memory: Array, answers: Answers, **sampling: Any
    ) -> tuple[TokenScores[Array], Array]:
        """Each answer token's log-probability and entropy, and the model's auxiliary loss."""
        places = response_logp_positions(answers.prompt_lens, answers.own.ids.shape[1])
        places = self.runtime.engine.xp.where(answers.own.mask, places, 0)
        hidden, auxiliary = self._hidden(parts, memory, answers.whole, places)
        head = self.model.head(parts)
        return linear_log_probs(hidden, head, *answers.own, **sampling, entropy=True), auxiliary

    def answer(
        self, memory: Array, prompts: Rows, uniform: HostArray, *, greedy: bool
    ) -> tuple[list[tuple[int, ...]], HostArray]:
        """Up to the end token, or one token for each column of `uniform`; and their log-probs."""
        room = [min(uniform.shape[1], self.config.max_seq_len - len(x)) for x in prompts]
        answers: list[tuple[int, ...]] = [() for _ in prompts]
        log_probs, going = np.zeros_like(uniform), np.ones(len(prompts), bool)
        for step in range(max(room)):
            so_far = padded([(*x, *y) for x, y in zip(prompts, answers, strict=True)])
            last = so_far.mask.sum(axis=1, keepdims=True, dtype=np.int32) - 1
            drawn, drawn_log_probs, best = map(
                self.runtime.engine.to_numpy,
                self._next_tokens(memory, so_far, last, np.ascontiguousarray(uniform[:, step])),
            )
            if not np.isfinite(drawn_log_probs).all():
                raise DivergedError("training diverged: the logits are not finite; lower lr")
            for row in np.flatnonzero(going):
                answers[row] += (token := int((best if greedy else drawn)[row]),)
                log_probs[row, step] = drawn_log_probs[row]
                going[row] = token != self.markers.end and step + 1 < room[row]
            if not going.any():
                break
        return answers, log_probs

    def _hidden(self, parts: Parts, memory: Array, rows: Padded, places: Array) -> Sequence[Array]:
        engine = self.runtime.engine
        hidden, auxiliary = self.model.decode(parts, memory, *self.runtime.split(rows))
        places = engine.xp.broadcast_to(places[..., None], (*places.shape, hidden.shape[2]))
        return engine.xp.take_along_axis(hidden, engine.as_index(places), axis=1), auxiliary

    def _choose(
        self, parts: Parts, memory: Array, so_far: Padded, last: Array, uniform: Array
    ) -> tuple[Array, ...]:
        hidden, _ = self._hidden(parts, memory, so_far, last)
        logits = hidden[:, 0, :] @ self.model.head(parts).T
        best = self.runtime.engine.xp.argmax(logits, axis=-1)
        return *sample_tokens(logits, uniform, **self.sampling), best

    def _check_model(self) -> None:
        def probe(parts: Parts, memory: Array, turn: Padded) -> None:
            after, head = self.written(parts, memory, turn), self.model.head(parts)
            hidden, auxiliary = self.model.decode(parts, memory, *turn)
            for name, got, wanted in (
                ("write", after.shape, memory.shape),
                ("decode", hidden.shape, (*turn.ids.shape, head.shape[-1])),
                ("head", head.shape, (self._vocab_size, hidden.shape[-1])),
            ):
                if tuple(got) != tuple(wanted):
                    raise ModelError(
                        f"the model's {name} gave shape {tuple(got)}, and not {tuple(wanted)}"
                    )
            if self.config.use_moe_aux_loss and auxiliary is None:
                raise ModelError(
                    "use_moe_aux_loss is set, but the model has no auxiliary loss; "
                    "the reference model needs model.num_experts above 1"
                )

        turn = padded([self.markers[:3]] * 2)
        self.trainee.staged(probe)(self.fresh(np.random.default_rng(0), 2), turn)
