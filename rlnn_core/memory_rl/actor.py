"""A `MemoryModel` at work: writing turns, and answering from its memory."""

from functools import partial

import numpy as np

from rlnn_core import batching
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.mrl import MRLConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.protocols import Sampling
from rlnn_core.language.sampling.generation import sample_completions
from rlnn_core.maths.linear_scores import TokenScores, linear_log_probs
from rlnn_core.maths.tokens import response_logp_positions
from rlnn_core.memory_rl.batches import Answers, Padded, Rows, with_mask
from rlnn_core.memory_rl.decoders import at_places, decoder_for
from rlnn_core.memory_rl.parts import TrainedParts
from rlnn_core.memory_rl.protocols import ACTOR_PARTS, MemoryModel, Parts, TurnTokenizer
from rlnn_core.memory_rl.short_term import fresh_memory
from rlnn_core.runtime.contract import Runtime


class Actor:
    def __init__(
        self, runtime: Runtime, model: MemoryModel, tokenizer: TurnTokenizer, config: MRLConfig
    ) -> None:
        self.runtime, self.model, self.config = runtime, model, config
        self.markers, self._vocab_size = tokenizer.markers, tokenizer.vocab_size
        self.parts = TrainedParts(runtime, model.parts, ACTOR_PARTS, config.max_grad_norm)
        self.write = self.parts.staged(self.written)
        self.track = self.parts.staged(partial(self.written, training=True))
        self._decoder = decoder_for(self.parts, model, config.max_seq_len)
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
        return np.array(self.runtime.engine.to_numpy(self.parts.staged(self.model.embed)(ids))[0])

    def written(self, parts: Parts, memory: Array, turn: Padded, training: bool = False) -> Array:
        ids, mask = self.runtime.split(turn)
        return self.model.write(parts, memory, ids, mask, training)

    def scores(
        self, parts: Parts, memory: Array, answers: Answers, *, as_sampled: bool = False
    ) -> tuple[TokenScores[Array], Array]:
        """Each answer token's log-probability and entropy, and the model's auxiliary loss."""
        places = response_logp_positions(answers.prompt_lens, answers.own.ids.shape[1])
        places = self.runtime.engine.xp.where(answers.own.mask, places, 0)
        hidden, auxiliary = self.model.decode(parts, memory, *self.runtime.split(answers.whole))
        config = self.config
        scores = linear_log_probs(
            at_places(self.runtime.engine, hidden, places),
            self.model.head(parts),
            *answers.own,
            temperature=config.temperature if as_sampled else 1.0,
            top_k=config.top_k if as_sampled else None,
            top_p=config.top_p if as_sampled else 1.0,
            entropy=True,
        )
        return scores, auxiliary

    def answer(
        self, memory: Array, prompts: Rows, uniform: HostArray, *, greedy: bool
    ) -> tuple[list[tuple[int, ...]], HostArray]:
        """Up to the end token, or one token for each column of `uniform`; and their log-probs."""
        config, most = self.config, uniform.shape[1]
        temperature = 0.0 if greedy else config.temperature
        sampling = Sampling(most, (self.markers.end,), temperature, config.top_k, config.top_p)
        limits = [min(most, config.max_seq_len - len(prompt)) for prompt in prompts]
        answers, log_probs = sample_completions(
            self.runtime.engine, self._decoder(memory), prompts, sampling, uniform, limits
        )
        return list(map(tuple, answers)), batching.padded(
            log_probs, (len(prompts), most), np.float32
        )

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

        turn = with_mask([self.markers[:3]] * 2)
        self.parts.staged(probe)(self.fresh(np.random.default_rng(0), 2), turn)
