"""A curriculum: every stage resolved and checked, and how far training has come through it."""

import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeAlias, cast

from rlnn_core.config.mrl import MRLConfig, MRLStage
from rlnn_core.config.references import find_function
from rlnn_core.errors import ArgumentTypeError, ConfigError, DataError
from rlnn_core.language.data.examples import report
from rlnn_core.language.data.tables import Source
from rlnn_core.memory_rl import recall
from rlnn_core.memory_rl.conversations import (
    Conversation,
    Dialogue,
    openings_to_hold_out,
    read_conversations,
    tokenized,
)
from rlnn_core.memory_rl.protocols import TurnTokenizer
from rlnn_core.memory_rl.stage_settings import StageSettings
from rlnn_core.memory_rl.tokenizers import UNKNOWN_ID, HubTurnTokenizer, WordTokenizer
from rlnn_core.storage.state import State

Listener: TypeAlias = Callable[[Any, str, dict[str, Any]], object]
"""Called with the learner, an event's name and its details."""

_NOT_INHERITED = ("steps", "data", "eval_data")


@dataclass(frozen=True)
class Stage:
    settings: StageSettings
    train: list[Dialogue]
    held_out: list[Dialogue]
    max_new_tokens: int
    listeners: Sequence[Listener]


class Curriculum:
    """`datasets` holds rows that `data` and `eval_data` may name in place of a file."""

    def __init__(
        self,
        config: MRLConfig,
        datasets: Mapping[str, Source] | None = None,
        tokenizer: TurnTokenizer | None = None,
    ) -> None:
        if not isinstance(tokenizer, TurnTokenizer | None):
            raise ArgumentTypeError("tokenizer must have vocab_size, markers, encode and decode")
        if not isinstance(datasets, Mapping | None):
            raise ArgumentTypeError("datasets must be a mapping from a name to its rows")
        self._config, self._sources = config, {**recall.datasets(), **(datasets or {})}
        self._read: dict[str, list[Conversation]] = {}
        given = config.stages or (recall.stages(config) if config.data is None else (MRLStage(),))
        self._given, texts = given, self._split(given)
        if tokenizer is None and config.tokenizer is not None:
            tokenizer = HubTurnTokenizer(config.tokenizer)
        # Not from the evaluation files, so that a run can be scored on a new one.
        known = (x for stage in given for x in self._training_file(stage))
        self.tokenizer: TurnTokenizer = tokenizer or WordTokenizer(
            text for conversation in known for turn in conversation.turns for text in turn
        )
        self.stages = self._stages(texts)
        self.epochs = sum(stage.settings.epochs for stage in self.stages)
        self.is_recall = config.data is None and not config.stages

    def vocabulary_fingerprint(self) -> int:
        pieces = [self.tokenizer.decode([i]) for i in range(self.tokenizer.vocab_size)]
        return zlib.crc32(ascii(pieces).encode())

    def data_fingerprint(self) -> int:
        turns = [[x.turns for x in rows] for rows in self._read.values()]
        return zlib.crc32(json.dumps([turns, self.held_out]).encode())

    def hold_out(self, digests: Collection[str]) -> None:
        """Hold out these in place of a drawn share, if each stage that draws one has some."""
        if not self.held_out or set(digests) == set(self.held_out):
            return
        drawing = [x for x in self._given if (x.eval_data or self._config.eval_data) is None]
        if all({x.digest for x in self._training_file(stage)} & set(digests) for stage in drawing):
            self.stages = self._stages(self._split(self._given, set(digests)))

    def _stages(self, texts: Sequence[tuple[list[Conversation], ...]]) -> list[Stage]:
        stages = []
        for number, (stage, pair) in enumerate(zip(self._given, texts, strict=True), 1):
            with _naming(number):
                stages.append(self._stage(_resolved(stage, self._config), *pair))
        return stages

    def _split(
        self, stages: Sequence[MRLStage], digests: Collection[str] = ()
    ) -> list[tuple[list[Conversation], ...]]:
        """Each stage's training and held-out conversations. What one holds out, none trains on."""
        config, withheld, pairs = self._config, set(), []
        for number, stage in enumerate(stages, 1):
            with _naming(number):
                rows = self._training_file(stage)
                if digests:
                    withheld |= {x.turns[0] for x in rows if x.digest in digests}
                elif (stage.eval_data or config.eval_data) is None:
                    withheld |= openings_to_hold_out(rows, config.eval_fraction, config.seed)
        for number, stage in enumerate(stages, 1):
            with _naming(number):
                rows, name = self._training_file(stage), stage.eval_data or config.eval_data
                train = [x for x in rows if x.turns[0] not in withheld]
                rest = [x for x in rows if x.turns[0] in withheld]
                pairs.append((train, rest if name is None else self._named(name)))
                _require_enough([*rows, *pairs[-1][1]], len(train), stage.steps, config.batch_size)
        trained = {x.turns for train, _ in pairs for x in train}
        leaked = dict.fromkeys(x for _, held_out in pairs for x in held_out if x.turns in trained)
        report(list(leaked), "evaluation rows are also trained on")
        self.held_out = sorted(Conversation((opening,), "").digest for opening in withheld)
        """The digests of the conversations that are held out of the training files."""
        return list(pairs)

    def _training_file(self, stage: MRLStage) -> list[Conversation]:
        if (name := stage.data or self._config.data) is None:
            raise ConfigError("it has no data; set data in the stage, or for all stages")
        return self._named(name)

    def _named(self, name: str) -> list[Conversation]:
        if name not in self._read:
            self._read[name] = read_conversations(self._sources.get(name, name), name)
        return self._read[name]

    def _stage(self, settings: MRLStage, *texts: list[Conversation]) -> Stage:
        config, turns = self._config, settings.steps + 1
        train, held_out = (tokenized(x, self.tokenizer, turns, config.max_seq_len) for x in texts)
        if isinstance(self.tokenizer, WordTokenizer):
            pairs = zip(texts[1], held_out, strict=True)
            unknown = [
                text for text, x in pairs if any(UNKNOWN_ID in turn.answer for turn in x[1:])
            ]
            report(unknown, "evaluation rows have an answer with a word that training lacks")
        longest = max(len(turn.answer) - 1 for x in (*train, *held_out) for turn in x[1:])
        listeners = [find_function("listeners", name) for name in settings.listeners or ()]
        if isinstance(schedule := settings.unfreeze_epoch, str):
            settings = replace(settings, unfreeze_epoch=find_function("unfreeze_epoch", schedule))
        return Stage(
            cast(StageSettings, settings),
            train,
            held_out,
            min(config.max_new_tokens or longest, config.max_seq_len),
            listeners,
        )


def _require_enough(
    conversations: Sequence[Conversation], trained: int, steps: int, batch_size: int
) -> None:
    for conversation in conversations:
        if len(conversation.turns) <= steps:
            raise DataError(
                f"{conversation.place}: steps={steps} needs that many interactions, and it has "
                f"{len(conversation.turns) - 1}"
            )
    if trained < batch_size:
        raise ConfigError(
            f"{trained} conversations are left to train on, too few for one batch; "
            f"lower batch_size={batch_size}"
        )


def _resolved(stage: MRLStage, config: MRLConfig) -> MRLStage:
    shared = {
        x.name: getattr(config, x.name)
        for x in fields(stage)
        if getattr(stage, x.name) is None
        and hasattr(config, x.name)
        and x.name not in _NOT_INHERITED
    }
    stage = replace(stage, **shared)
    follows = {"embedding_lr": stage.lr, "critic_encoder_lr": stage.critic_lr}
    return replace(stage, **{k: x for k, x in follows.items() if getattr(stage, k) is None})  # type: ignore[arg-type]


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (ConfigError, DataError) as error:
        raise type(error)(f"stage {number}: {error}") from error


@dataclass
class Progress:
    """The stage and epoch that come next, each from 0."""

    stage: int = 0
    epoch: int = 0
    best: float = -math.inf
    best_epoch: int = 0
    stopped_early: bool = False
    """The last stage was ended by the latest epoch."""
    phase: list[Any] = field(default_factory=list)

    def advance(self, epochs: int, stages: int, *, early: bool) -> None:
        """The last stage is never left, so that training can go on in it."""
        self.epoch, self.stopped_early = self.epoch + 1, early
        if (early or self.epoch >= epochs) and self.stage + 1 < stages:
            vars(self).update(vars(Progress(self.stage + 1)))

    def is_finished(self, epochs: Sequence[int]) -> bool:
        return self.stage + 1 == len(epochs) and (self.stopped_early or self.epoch >= epochs[-1])

    def stalls(self, settings: StageSettings, reward: float) -> bool:
        """Take in this epoch's evaluation, and say whether the stage should end on it."""
        if reward > self.best:
            self.best, self.best_epoch = reward, self.epoch
        stale = settings.patience is not None and self.epoch - self.best_epoch >= settings.patience
        return stale or (settings.stop_reward is not None and reward > settings.stop_reward)

    def state(self) -> State:
        return {**asdict(self), "best": repr(self.best)}  # JSON has no −inf.

    def restore(self, state: State) -> None:
        vars(self).update(state, best=float(state["best"]))
