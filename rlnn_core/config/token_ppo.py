"""The settings of PPO on a language model's tokens."""

from dataclasses import dataclass

from rlnn_core.arguments.checks import NON_NEGATIVE, POSITIVE, UNIT
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.settings import COUNT, within


@lists_settings
@dataclass(frozen=True, kw_only=True)
class TokenPPOConfig(LanguageConfig):
    """The settings of `TokenPPO`. A step is `batch_size` prompts, and an update is several
    steps."""

    output_dir: str = "runs"
    run_name: str = "token-ppo"
    num_generations: int = within(4, COUNT)
    batch_size: int = within(4, COUNT)
    max_grad_norm: float = within(1.0, POSITIVE)
    kl_coeff: float = within(0.01, NON_NEGATIVE)
    gamma: float = within(1.0, UNIT)
    """The discount from one token to the next."""
    lam: float = within(0.95, UNIT)
    """GAE's trace decay, λ."""
    whiten_advantages: bool = True
    """Whether to whiten the advantages over all of an update's tokens."""
    value_clip_eps: float = within(0.2, NON_NEGATIVE)
    """How far a value may move in one update."""
    critic_rate_factor: float = within(1.0, NON_NEGATIVE)
    """The critic's learning rate over the actor's."""
