"""On-policy distillation (Agarwal et al. 2024).

Each update samples the student's own completions, and moves its distribution at each of their
tokens towards the teacher's.
"""

from collections.abc import Collection, Sequence
from functools import partial

from rlnn_core.arrays import Array
from rlnn_core.config.post_training import DistillConfig
from rlnn_core.errors import ConfigError, ModelError
from rlnn_core.language import diagnostics
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.agents.toolkit import Toolkit
from rlnn_core.language.data.examples import Example, read_examples
from rlnn_core.language.data.tables import Source
from rlnn_core.language.data.task import Examples, additions
from rlnn_core.language.episodes import copies_of, sampling_noise
from rlnn_core.language.model.folder import longest_sequence
from rlnn_core.language.model.forward import Output, Replica
from rlnn_core.language.model.loading import load_frozen
from rlnn_core.language.model.memory_estimate import Work
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.policy import Arrays
from rlnn_core.language.model.tokenizer import HubTokenizer, load_tokenizer
from rlnn_core.language.prompts import require_room, tokenized
from rlnn_core.language.protocols import AnyTokenizer
from rlnn_core.language.role_learner import RoleLearner
from rlnn_core.learner import Record
from rlnn_core.maths.distillation import distillation_advantages, distillation_loss
from rlnn_core.maths.reductions import aggregate
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Module


class Distill(RoleLearner[DistillConfig]):
    """On-policy distillation of the language model `teacher_name` into `model_name`.

    `config` names the model and the data. Each keyword replaces one part.

    Args:
        config: A `DistillConfig`.
        data: Prompts, as a file or a list of rows.
        eval_data: Held-out rows. By default a share of `data` is held out.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer.
        device: Where to train. By default, the best device present.
    """

    algorithm = "distill"
    _config_type = DistillConfig
    _of_runs = (*RoleLearner._of_runs, "log_samples")
    _scored_by = "kl"

    def __init__(
        self,
        config: DistillConfig | None = None,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        model: Module | None = None,
        tokenizer: AnyTokenizer | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(
            config, device, data=data, eval_data=eval_data, model=model, tokenizer=tokenizer
        )
        config = self.config
        self._task = data if isinstance(data, Examples) else self._read(config, data, eval_data)
        language = self._open(model, tokenizer, eval_max_new_tokens=config.max_new_tokens)
        teacher = Origin.find(str(config.teacher_name), setting="teacher_name")
        self._require_same_tokens(teacher)
        self._tokens = tokenized(self._task.train + self._task.held_out, self.tokenizer, language)
        for limit in (self._start.longest_row, longest_sequence(teacher.config)):
            require_room(self._tokens, limit, language)
        gives: Output = "log_probs" if config.divergence == "sampled" else "logits"
        lengths = max(map(len, self._tokens.values())), config.max_new_tokens
        work = Work(*lengths, config.sequences_per_update, samples=True, frozen=[teacher])
        with self._loading(work._replace(keeps_logits=gives == "logits")):
            self._make_roles(gives, Agent.if_needed(language, self.tokenizer, Toolkit(language)))
            self._makers.finish()
            runtime = self._makers.runtime()
            taught_by = self._makers.spread(load_frozen(runtime, teacher, language))
            self._teacher = Replica(runtime, taught_by, language, gives=gives)
        self.samples: list[Record] = []
        """The latest update's completions, each with its prompt."""

    @classmethod
    def _read(
        cls,
        config: DistillConfig,
        data: Source | None = None,
        eval_data: Source | None = None,
        held_out: Collection[str] | None = None,
    ) -> Examples:
        if not config.teacher_name:
            raise ConfigError("distillation needs a teacher; set teacher_name")
        read = partial(read_examples, prompt_column=config.prompt_column, answer_column=None)
        return Examples.read_with(read, config, data, eval_data, held_out, unless_given=additions)

    def _held_out_metrics(self) -> Record:
        return self._update(self._some(self._task.held_out, self.config.eval_samples, 0), None)

    def _update(self, examples: Sequence[Example], rate: float | None) -> Record:
        """Without a `rate`, it only measures, and on the same noise each time."""
        config, student = self.config, self._actor
        uniform = sampling_noise(
            config, len(examples), *([0, 1] if rate is None else [self.updates])
        )
        episodes = student.play(
            copies_of(examples, self._tokens, uniform), config.max_new_tokens, False
        )
        sequences = student.sequences(episodes)
        numbers, pieces = {"tokens": int(sequences.mask().sum())}, [range(len(episodes))]
        metrics = student.step(
            self._loss,
            sequences,
            pieces,
            {},
            numbers,
            rate,
            lambda x: {"teacher": self._teacher.run(x)},
        )
        if rate is not None:
            self.samples = diagnostics.samples(episodes, self.tokenizer)
        return {**metrics, **diagnostics.statistics(episodes)}

    def _loss(self, outputs: Array, mask: Array, tables: Arrays, numbers: Arrays) -> Loss[Array]:
        """One micro-batch's share of the mean over an update's tokens, and of the reverse KL."""
        config, teacher, tokens = self.config, tables["teacher"], numbers["tokens"]
        if config.divergence == "sampled":
            advantages = distillation_advantages(outputs, teacher, mask)
            kl = aggregate(-advantages, mask, denominator=tokens)
            return Loss(aggregate(-advantages * outputs, mask, denominator=tokens), {"kl": kl})
        # Models of one family may pad their vocabularies to other sizes.
        size = min(outputs.shape[-1], teacher.shape[-1])
        apart = partial(
            distillation_loss, outputs[..., :size], teacher[..., :size], mask, denominator=tokens
        )
        value = apart(divergence=config.divergence, beta=config.jsd_beta)
        return Loss(value, {"kl": value if config.divergence == "reverse_kl" else apart()})

    def _require_same_tokens(self, teacher: Origin) -> None:
        if not isinstance(self.tokenizer, HubTokenizer):
            return
        theirs = load_tokenizer(teacher.tokenizer_folder).get_vocab()
        for token, number in self.tokenizer.vocabulary().items():
            if theirs.get(token) != number:
                raise ModelError(
                    f"teacher_name has another tokenizer: {token!r} is {number} to the student, "
                    f"and {theirs.get(token)} to the teacher. Choose one of the same family"
                )
