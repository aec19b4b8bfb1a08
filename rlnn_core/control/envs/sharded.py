"""Copies of an environment, spread over ranks."""

from itertools import accumulate

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.making import EnvMaker
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.envs.stepping import Step, Stepper
from rlnn_core.control.envs.vector import Vector
from rlnn_core.errors import ConfigError
from rlnn_core.ranks import Ranks


def own_share(maker: EnvMaker, copies: int, ranks: Ranks) -> Vector:
    if maker.is_made or copies < ranks.size:
        raise ConfigError(
            f"data_parallel over {ranks.size} ranks needs num_envs of at least that, and env "
            "as an id or a function that makes one"
        )
    own = ranks.share([1] * copies)
    return maker.vector(own.stop - own.start)


class ShardedStepper(Stepper):
    """Each rank steps its share, and all see every result.

    Normalisers, returns and counters are then global without knowing of ranks.
    """

    def __init__(
        self, envs: Vector, encode: ObservationEncoder, decode: ActionDecoder, ranks: Ranks
    ) -> None:
        super().__init__(envs, encode, decode)
        self._ranks, self._starts = ranks, [0, *accumulate(ranks.gather(envs.num_envs))]
        self._own = slice(*self._starts[ranks.rank : ranks.rank + 2])

    @property
    def copies(self) -> int:
        return self._starts[-1]

    def reset(self, seed: int) -> HostArray:
        return np.concatenate(self._ranks.gather(super().reset(seed + self._own.start)))

    def step(self, actions: HostArray) -> Step:
        *columns, returns = zip(*self._ranks.gather(super().step(actions[self._own])), strict=True)
        whole = {
            start + copy: x
            for start, part in zip(self._starts, returns, strict=False)
            for copy, x in part.items()
        }
        return Step._make([*(None if x[0] is None else np.concatenate(x) for x in columns), whole])
