"""The settings of the learners that act in an environment."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlnn_core.arguments.checks import FINITE, NON_NEGATIVE, POSITIVE, UNIT
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.settings import COUNT, NATURAL, Settings, within
from rlnn_core.errors import ConfigError
from rlnn_core.maths.schedules import Schedule
from rlnn_core.nn.mlp import Activation


@dataclass(frozen=True, kw_only=True)
class EnvLearnerConfig(Settings):
    num_envs: int = within(1, COUNT)
    """Copies of the environment."""
    learning_rate: float = within(1e-3, NON_NEGATIVE)
    """Adam's learning rate at the start."""
    schedule: Schedule = "constant"
    """`linear` and `cosine` take the learning rate down to 0 over the run."""
    gamma: float = within(0.99, UNIT)
    """The discount of later rewards."""
    env_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    """Arguments for the environment's constructor."""
    wrappers: tuple[str, ...] = ()
    """Innermost first: each a name in `gymnasium.wrappers` or `module:Class`, with any arguments
    in brackets, as in `FrameStackObservation(4)`."""
    vectorization: Literal["sync", "subprocess", "batched"] = "sync"
    """How copies step: one by one, each in its own process, or by the id's own batched code."""
    action_mask: bool = False
    """Whether to act only as the environment's action mask allows."""
    ignore_observations: tuple[str, ...] = ()
    """Fields of a Dict or Tuple observation to leave out, with a dot for each level."""
    normalize_observations: bool = False
    """Whether to normalise observations by their running mean and standard deviation."""
    network: Literal["auto", "mlp", "cnn"] = "auto"
    """`auto` puts convolutions first if the observations are images."""
    convolutions: tuple[tuple[int, ...], ...] = within((), COUNT)
    """Convolutions, each as (channels, kernel, stride). By default they suit the image."""
    hidden: tuple[int, ...] = within((256, 256), COUNT)
    """The sizes of the hidden layers of each of rlnn's own networks."""
    activation: Activation = "relu"
    """The activation of the hidden layers."""
    layer_norm: bool = False
    """Whether a LayerNorm comes before each hidden layer's activation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(layer) != 3 for layer in self.convolutions):
            raise ConfigError(
                f"convolutions needs (channels, kernel, stride) for each, got {self.convolutions}"
            )


@lists_settings
@dataclass(frozen=True, kw_only=True)
class PPOConfig(EnvLearnerConfig):
    """The settings of `PPO`."""

    num_envs: int = within(8, COUNT)
    rollout_steps: int = within(128, COUNT)
    """Steps of each copy of the environment between updates."""
    epochs: int = within(4, COUNT)
    """Passes over each rollout."""
    minibatch_size: int = within(256, COUNT)
    """The most samples in one optimiser step. A rollout is split evenly."""
    learning_rate: float = within(2.5e-3, NON_NEGATIVE)
    schedule: Schedule = "linear"
    lam: float = within(0.95, UNIT)
    """GAE's trace decay, λ."""
    clip_eps: float = within(0.2, NON_NEGATIVE)
    """The ratio of new to old probability is clipped to 1 ± `clip_eps`."""
    clip_schedule: Schedule = "constant"
    """How `clip_eps` changes over the run."""
    target_kl: float | None = within(None, POSITIVE)
    """An update ends once a minibatch's approximate KL from the old policy is above this."""
    value_clip_eps: float | None = within(None, NON_NEGATIVE)
    """How far a value may move in one update, in units of scaled return. None is no limit."""
    value_coef: float = within(0.5, NON_NEGATIVE)
    """The weight of the value loss."""
    entropy_coef: float = within(0.0, NON_NEGATIVE)
    """The weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """How `entropy_coef` changes over the run."""
    scale_rewards: bool = True
    """Whether to divide rewards by the running standard deviation of the discounted return."""
    whiten_advantages: bool = True
    """Whether to whiten the advantages in each minibatch."""
    max_grad_norm: float = within(0.5, POSITIVE)
    """The clip on the gradient's global norm."""
    data_parallel: bool = False
    """Split environments and minibatches over the launcher's ranks, or over JAX's devices."""
    adam_eps: float = within(1e-5, POSITIVE)
    """Adam's ε."""
    hidden: tuple[int, ...] = within((64, 64), COUNT)
    activation: Activation = "tanh"
    network: Literal["auto", "mlp", "cnn", "gru", "lstm"] = "auto"  # type: ignore[assignment]
    """`auto` puts convolutions first for images. `gru` and `lstm` do too, and add a memory."""
    shared_trunk: bool = False
    """Whether the actor and the critic share all but their last layer."""
    memory_size: int = within(64, COUNT)
    """The width of a recurrent cell."""
    sequence_length: int = within(32, COUNT)
    """The most steps that a recurrent policy's gradient reaches back."""
    initial_log_std: float = within(0.0, FINITE)
    """The log of a Gaussian policy's first spread, in units of half the action's range."""


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(EnvLearnerConfig):
    buffer_size: int = within(1_000_000, COUNT)
    """The most steps that the replay buffer holds."""
    batch_size: int = within(256, COUNT)
    """Transitions in each update."""
    learning_starts: int = within(1_000, NATURAL)
    """Steps of uniformly random actions before the first update."""
    train_every: int = within(1, COUNT)
    """Steps of each copy of the environment between rounds of updates."""
    gradient_steps: int = within(1, COUNT)
    """Updates in each round."""
    max_grad_norm: float | None = within(None, POSITIVE)
    """The clip on the gradient's global norm. None is no clip."""
    log_steps: int = within(1_000, COUNT)
    """Environment steps between records."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayConfig):
    """The settings of `SAC`."""

    tau: float = within(0.005, UNIT)
    """How far the targets move towards the critics at each update."""
    alpha: float = within(1.0, POSITIVE)
    """The entropy's weight: at the start with `auto_entropy`, and otherwise throughout."""
    auto_entropy: bool = True
    """Whether `alpha` is tuned so that the entropy meets `target_entropy`."""
    target_entropy: float | None = within(None, FINITE)
    """The entropy to aim for. None is minus the number of the action's dimensions."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class TD3Config(ReplayConfig):
    """The settings of `TD3`. Noise is in units of half the action's range."""

    tau: float = within(0.005, UNIT)
    """How far the targets move towards their networks at each of their updates."""
    policy_delay: int = within(2, COUNT)
    """Updates of the critics for each one of the actor and the targets."""
    exploration_noise: float = within(0.1, NON_NEGATIVE)
    """The standard deviation of the noise on actions in training."""
    target_noise: float = within(0.2, NON_NEGATIVE)
    """The standard deviation of the noise on the target policy's actions."""
    noise_clip: float = within(0.5, NON_NEGATIVE)
    """The limit on the noise that `target_noise` adds to an action."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class DQNConfig(ReplayConfig):
    """The settings of `DQN`."""

    schedule: Schedule = "linear"
    learning_rate: float = within(2.5e-3, NON_NEGATIVE)
    buffer_size: int = within(100_000, COUNT)
    batch_size: int = within(64, COUNT)
    train_every: int = within(4, COUNT)
    max_grad_norm: float | None = within(10.0, POSITIVE)
    double_dqn: bool = True
    """Whether the online network, and not the target, chooses the next action."""
    n_step: int = within(3, COUNT)
    """Steps of reward in each target, before it bootstraps."""
    target_update_every: int = within(100, COUNT)
    """Updates between copies of the network to its target."""
    final_epsilon: float = within(0.05, UNIT)
    """The chance of a random action after `exploration_steps`."""
    exploration_steps: int = within(15_000, COUNT)
    """The chance of a random action falls from 1 to `final_epsilon` over this many steps."""
    prioritized: bool = False
    """Whether transitions are drawn by their latest error, and not uniformly."""
    priority_alpha: float = within(0.6, UNIT)
    """The exponent of the priorities. 0 draws uniformly."""
    priority_beta: float = within(0.4, UNIT)
    """The importance weights' exponent at the start. It rises to 1 over the run."""
